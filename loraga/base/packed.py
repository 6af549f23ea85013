"""A quantized matrix on the host: making it from floats, cutting it, and reading its values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from loraga.spec.quantization import INT8, NF4, Scheme
from loraga.spec.storage import Columns
from loraga.tensor_file import Shape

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


class PackedTensor(Protocol):
    """Stands for a quantized tensor in a checkpoint. Its shape and dtype are those that the float tensor would have."""

    scheme: Scheme
    shape: Shape
    dtype: np.dtype
    is_transposed: bool  # Its shape ends in [out, in].

    def matrix(self, expert: int, outputs: Columns = ...) -> Packed:
        """These outputs of one of the stacked matrices, or of the only one. It reads little else."""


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
