"""The quantized tensors in a checkpoint's files, each of which is spread over one or more stored ones."""

import json
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from loraga.base.packed import Packed, PackedTensor, join_halves, scales_by_group, split_halves
from loraga.errors import InputError
from loraga.spec.quantization import MXFP4, NF4, SCHEMES, Scheme
from loraga.spec.storage import Columns
from loraga.tensor_file import BFLOAT16, FLOAT_DTYPES, Shape

Files = Mapping[str, np.ndarray]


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
        kinds = ("absmax", "quant_map", *["nested_absmax", "nested_quant_map"] * self._is_nested)
        self.parts = [name, marked, *(f"{name}.{kind}" for kind in kinds)]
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


_FORMS = (MXFP4Experts, BitsAndBytesWeight, CachedWeight)


class StoredTensors(Mapping[str, np.ndarray | PackedTensor]):
    """A checkpoint's tensors, in which the parts of a quantized one appear as one, under the float tensor's name."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.packed: dict[str, MXFP4Experts | BitsAndBytesWeight | CachedWeight] = {}
        for match, form in ((form.marker.fullmatch(marked), form) for marked in files for form in _FORMS):
            if match:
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
