"""Quantized matrices on the host: making them from floats, cutting them, and finding them in a checkpoint's files."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from loraga.errors import InputError
from loraga.spec.quantization import INT8, MXFP4, NF4, SCHEMES, Scheme
from loraga.spec.storage import Columns
from loraga.tensor_file import BFLOAT16, FLOAT_DTYPES, Shape

Files = Mapping[str, np.ndarray]

_ROWS = 64  # This many outputs are quantized at a time. They are whole blocks, and stay in the processor's cache.
_LEAST_SCALE = np.float32(1e-38)  # A block of zeros is divided by this.


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight [in, out], kept as a row of codes and a row of scales for each output.

    A byte holds one int8 code, or two 4-bit codes with the earlier one in its high half.
    """

    scheme: Scheme
    inputs: int
    codes: np.ndarray
    scales: np.ndarray  # The inputs form equal groups, and each group has a scale here.

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[1]

    def take_outputs(self, outputs: Columns) -> "Packed":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs])

    def take_inputs(self, start: int, count: int) -> "Packed":
        """The share of one tensor shard. `count` divides both `start` and the number of inputs."""
        group, stop = self.scheme.group(self.inputs, count), start + count
        if not self.scheme.levels:
            codes = self.codes[:, start:stop]
        elif count % 2:
            codes = join_halves(split_halves(self.codes)[:, start:stop])
        else:
            codes = self.codes[:, start // 2 : stop // 2]
        return Packed(self.scheme, count, codes, self.scales[:, np.arange(start, stop, group) // self.group])

    def values(self) -> np.ndarray:
        """The float32 weight [in, out]."""
        if self.scheme.levels:
            levels = byte_levels(self.scheme).take(self.codes, axis=0).reshape(len(self.codes), -1)[:, : self.inputs]
        else:
            levels = self.codes.astype(np.float32)
        scales = powers_of_two()[self.scales] if self.scales.dtype == np.uint8 else self.scales
        return (levels.reshape(*scales.shape, -1) * scales[..., None]).reshape(len(scales), -1).T


def byte_levels(scheme: Scheme) -> np.ndarray:
    """The two levels in each possible byte, as [256, 2]."""
    return np.array(scheme.levels, np.float32)[split_halves(np.arange(256, dtype=np.uint8)[:, None])]


def powers_of_two() -> np.ndarray:
    """What each uint8 scale stands for. The last one is not a number."""
    return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def split_halves(pairs: np.ndarray) -> np.ndarray:
    """A 4-bit code in each byte, from rows that have two."""
    return np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(len(pairs), -1)


def join_halves(codes: np.ndarray) -> np.ndarray:
    """The inverse of `split_halves`. A row of odd length gets a spare code."""
    pairs = codes[:, ::2] << 4
    pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2]
    return pairs


def scales_by_group(scales: np.ndarray, block: int, outputs: np.ndarray, inputs: int) -> np.ndarray:
    """NF4's scales for these outputs, from those of blocks that run through the flattened [out, in]."""
    return scales[(outputs[:, None] * inputs + np.arange(0, inputs, NF4.group(inputs, inputs))) // block]


def side_by_side(parts: Sequence[Packed]) -> Packed:
    codes, scales = np.concatenate([part.codes for part in parts]), np.concatenate([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales)


def quantize(weight: np.ndarray, scheme: Scheme) -> Packed:
    """`weight` is [in, out], in any float dtype. Only a few of its outputs are ever in float32."""
    round_rows = {NF4: _to_nf4, INT8: _to_int8}[scheme]
    chunks = (weight.T[start : start + _ROWS] for start in range(0, weight.shape[1], _ROWS))
    with np.errstate(invalid="ignore"):  # A weight that isn't finite spoils its scale, so the run reports it.
        return side_by_side([round_rows(np.ascontiguousarray(rows, np.float32)) for rows in chunks])


def _to_nf4(rows: np.ndarray) -> Packed:
    """A block's scale is its largest magnitude, and each value gets the nearest level.

    A value near the middle of two levels goes where float32 sends it. The steps here round as bitsandbytes' do,
    which multiplies whole blocks by the reciprocal of their scale and divides a short last one.
    """
    block, levels = NF4.block, np.array(NF4.levels, np.float32)
    assert block is not None
    spare = -rows.size % block
    blocks = (np.pad(rows.ravel(), (0, spare)) if spare else rows).reshape(-1, block)
    scales = np.abs(blocks).max(axis=1)
    divisors = np.maximum(scales, _LEAST_SCALE)
    scaled = blocks * np.reciprocal(divisors)[:, None]
    if spare:
        scaled[-1] = blocks[-1] / divisors[-1]
    codes = np.zeros(scaled.shape, np.uint8)
    for middle in (levels[:-1] + levels[1:]) / 2:  # These comparisons are several times quicker than a search.
        codes += (scaled > middle).view(np.uint8)
    outputs, inputs = rows.shape
    pairs = join_halves(codes.ravel()[: rows.size].reshape(rows.shape))
    return Packed(NF4, inputs, pairs, scales_by_group(scales, block, np.arange(outputs), inputs))


def _to_int8(rows: np.ndarray) -> Packed:
    """Each output's largest magnitude becomes 127."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
    return Packed(INT8, rows.shape[1], np.rint(rows / np.maximum(scales, _LEAST_SCALE)).astype(np.int8), scales)


class MXFP4Experts:
    """GPT-OSS's experts [experts, in, out], in the 4-bit format of the OCP Microscaling standard."""

    marker = re.compile(r"(.+)_blocks")
    scheme, dtype = MXFP4, BFLOAT16  # Bfloat16 holds each of its values exactly.
    is_transposed = False

    def __init__(self, files: Files, name: str, marked: str) -> None:
        """The blocks are [experts, out, in / 32, 16] bytes, and the scales have each block's exponent plus 127."""
        self._files, self.parts = files, [marked, f"{name}_scales"]
        blocks, scales = (files[part] for part in self.parts)
        if not blocks.dtype == scales.dtype == np.uint8 or scales.ndim != 3 or blocks.shape != (*scales.shape, 16):
            raise ValueError("its blocks and scales don't have the dtype and shapes of MXFP4")
        self.shape: Shape = (len(blocks), blocks.shape[2] * 32, blocks.shape[1])

    def matrix(self, expert: int, outputs: Columns = slice(None)) -> Packed:
        blocks, scales = (self._files[part][expert, outputs] for part in self.parts)
        pairs = blocks.reshape(len(blocks), -1)
        return Packed(MXFP4, self.shape[1], pairs << 4 | pairs >> 4, scales)  # The files have the low half first.


class BitsAndBytesWeight:
    """A weight [out, in] that bitsandbytes saved in NF4. Its codes and scales run through the flattened matrix."""

    marker = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")
    scheme, is_transposed = NF4, True

    def __init__(self, files: Files, name: str, marked: str) -> None:
        self._files, self._name = files, name
        state = self._state = json.loads(files[marked].tobytes())
        if state["quant_type"] != NF4.name or state["blocksize"] % NF4.block:
            raise InputError(
                f"{name} is stored in bitsandbytes' {state['quant_type']} with blocks of {state['blocksize']}, and "
                "only nf4 with blocks of 64 or a multiple is supported. Use the float model."
            )
        self.shape: Shape = tuple(state["shape"])
        self.dtype = FLOAT_DTYPES[state["dtype"]]
        self._is_nested = "nested_blocksize" in state
        self.parts = [name, marked, f"{name}.absmax", f"{name}.quant_map"]
        if self._is_nested:
            self.parts += [f"{name}.nested_absmax", f"{name}.nested_quant_map"]
        count = math.prod(self.shape)
        if len(self._scales()) != -(-count // state["blocksize"]) or not 0 <= 2 * files[name].nbytes - count < 8:
            raise ValueError(f"its codes and scales don't fit the shape {self.shape}")

    def _scales(self) -> np.ndarray:
        """With double quantization, the scales are themselves 8-bit codes, in blocks around a common offset."""
        files, name, state = self._files, self._name, self._state
        scales = files[f"{name}.absmax"]
        if not self._is_nested:
            return scales.astype(np.float32, copy=False)
        outer = np.repeat(files[f"{name}.nested_absmax"], state["nested_blocksize"])[: len(scales)]
        return files[f"{name}.nested_quant_map"][scales] * outer + np.float32(state["nested_offset"])

    def matrix(self, expert: int, outputs: Columns = slice(None)) -> Packed:
        count, inputs = self.shape
        pairs = self._files[self._name].reshape(-1).view(np.uint8)  # For FSDP, the bytes are stored as floats.
        if inputs % 2:  # Every other row starts in the middle of a byte.
            pairs = join_halves(split_halves(pairs[None])[0, : count * inputs].reshape(self.shape))
        else:
            pairs = pairs[: count * inputs // 2].reshape(count, -1)
        scales = scales_by_group(self._scales(), self._state["blocksize"], np.arange(count)[outputs], inputs)
        return Packed(NF4, inputs, pairs[outputs], scales)


class CachedWeight:
    """A weight [in, out] in the model cache. It is one tensor of bytes, with each output's codes and then scales."""

    marker = re.compile(r"(.+)\.packed\.\w+\.\d+")
    dtype, is_transposed = FLOAT_DTYPES["float32"], False

    def __init__(self, files: Files, name: str, marked: str) -> None:
        self._files, self.parts = files, [marked]
        scheme, inputs = marked.split(".")[-2:]
        self.scheme = SCHEMES[scheme]
        self.shape: Shape = (int(inputs), len(files[marked]))

    @staticmethod
    def stored_name(name: str, scheme: Scheme, inputs: int) -> str:
        return f"{name}.packed.{scheme.name}.{inputs}"

    @staticmethod
    def stored_bytes(packed: Packed) -> np.ndarray:
        return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in (packed.codes, packed.scales)])

    def matrix(self, expert: int, outputs: Columns = slice(None)) -> Packed:
        scheme, inputs = self.scheme, self.shape[0]
        codes, scales = np.hsplit(self._files[self.parts[0]][outputs], [scheme.code_bytes(inputs)])
        codes = codes if scheme.levels else codes.view(np.int8)
        return Packed(scheme, inputs, codes, np.ascontiguousarray(scales).view(scheme.scale_dtype))


# Each stands for a quantized tensor in a checkpoint, and has the shape and dtype that the float tensor would have.
# `matrix` gives some outputs of one of its stacked matrices, or of the only one, and reads little else.
PackedTensor = MXFP4Experts | BitsAndBytesWeight | CachedWeight


class StoredTensors(Mapping[str, np.ndarray | PackedTensor]):
    """A checkpoint's tensors, in which the parts of a quantized one appear as one, under the float tensor's name."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.packed: dict[str, PackedTensor] = {}
        for stored_name, form in product(files, (MXFP4Experts, BitsAndBytesWeight, CachedWeight)):
            if match := form.marker.fullmatch(stored_name):
                try:
                    self.packed[match[1]] = form(files, match[1], match[0])
                except KeyError as error:
                    raise InputError(f"the quantized tensor {match[1]} lacks {error}. Restore the model.") from error
                except (ValueError, IndexError) as error:
                    raise InputError(f"the quantized tensor {match[1]} is damaged: {error}") from error
        parts = {part for tensor in self.packed.values() for part in tensor.parts}
        self._names = dict.fromkeys([*(name for name in files if name not in parts), *sorted(self.packed)])

    def parts(self, name: str) -> list[str]:
        """The names in the files that hold the tensor `name`."""
        return self.packed[name].parts if name in self.packed else [name]

    def __getitem__(self, name: str) -> np.ndarray | PackedTensor:
        return self.packed[name] if name in self.packed else self._files[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
