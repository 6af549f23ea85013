"""Reads MXFP4, the 4-bit format of the OCP Microscaling standard in which GPT-OSS's experts are published."""

from collections.abc import Iterator, Mapping

import numpy as np

from loraga.errors import InputError
from loraga.spec.storage import Columns
from loraga.tensor_file import BFLOAT16

_BLOCK = 32  # This many consecutive inputs share one power of two.
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The two values in each possible byte. The low four bits come first.
_BYTE_VALUES = np.stack([_VALUES[np.arange(256) % 16], _VALUES[np.arange(256) // 16]], axis=1)


class PackedExperts:
    """Stands for a tensor [experts, in, out]. Bfloat16 holds each of its values exactly."""

    dtype = BFLOAT16

    def __init__(self, blocks: np.ndarray, scales: np.ndarray) -> None:
        """`blocks` is [experts, out, in / 32, 16] bytes, and `scales` has each block's exponent plus 127."""
        self._blocks, self._scales = blocks, scales
        self.shape = (len(blocks), blocks.shape[2] * _BLOCK, blocks.shape[1])

    def unpack(self, expert: int, columns: Columns = slice(None)) -> np.ndarray:
        """These columns of one expert's matrix."""
        blocks, exponents = self._blocks[expert, columns], self._scales[expert, columns].astype(np.int32) - 127
        values = _BYTE_VALUES.take(blocks, axis=0).reshape(len(blocks), -1, _BLOCK)
        return np.ldexp(values, exponents[..., None]).astype(BFLOAT16).reshape(len(blocks), -1).T


class Unpacked(Mapping[str, np.ndarray | PackedExperts]):
    """A checkpoint's tensors, in which each pair of `NAME_blocks` and `NAME_scales` appears as `NAME`."""

    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        self._stored = stored
        stems = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
        self.packed = {stem for stem in stems if f"{stem}_scales" in stored}
        parts = {f"{stem}_{part}" for stem in self.packed for part in ("blocks", "scales")}
        self._names = dict.fromkeys([*(name for name in stored if name not in parts), *sorted(self.packed)])

    def __getitem__(self, name: str) -> np.ndarray | PackedExperts:
        if name not in self.packed:
            return self._stored[name]
        blocks, scales = self._stored[f"{name}_blocks"], self._stored[f"{name}_scales"]
        are_bytes = blocks.dtype == scales.dtype == np.uint8
        if not are_bytes or scales.ndim != 3 or blocks.shape != (*scales.shape, _BLOCK // 2):
            raise InputError(f"{name}_blocks and {name}_scales don't have the dtype and shapes of MXFP4")
        return PackedExperts(blocks, scales)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
