"""What an adapter adds to the base's tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loraga.adapter.files import Adapter, Tensors, module_shapes
from loraga.base.checkpoint import Checkpoint
from loraga.spec.names import GATE_UP, QKV
from loraga.spec.storage import Place

_BLOCK = 2**18  # This many entries are merged at a time.

Pair = tuple[np.ndarray, np.ndarray]  # left @ right is added to a weight of shape [in, out].


def unfused(adapter: Adapter, base: Checkpoint, kinds: tuple[str, ...] = (QKV, GATE_UP)) -> Adapter:
    """`adapter` with one pair of factors for each part of its fused modules. The parts share A."""

    def split(factors: Tensors) -> dict[str, np.ndarray]:
        result = {}
        for module in module_shapes(factors):
            parts = base.parts(f"{module}.weight") if module.endswith(kinds) else {f"{module}.weight": slice(None)}
            for name, columns in parts.items():
                part = name.removesuffix(".weight")
                result[f"{part}.lora_A"] = factors[f"{module}.lora_A"]
                result[f"{part}.lora_B"] = factors[f"{module}.lora_B"][:, columns]
        return result

    return replace(adapter, factors=split(adapter.factors), start=adapter.start and split(adapter.start))


def joined_pair(parts: Sequence[tuple[Place, Pair]]) -> Pair:
    """One pair for modules that lie side by side in a stored weight. Parts that share their left matrix add no rank."""
    lefts: list[np.ndarray] = []
    rights: list[np.ndarray] = []
    for place, (left, right) in parts:
        index = next((i for i, other in enumerate(lefts) if np.array_equal(left, other)), len(lefts))
        if index == len(lefts):
            lefts.append(left)
            rights.append(np.zeros((len(right), place.width), np.float32))
        rights[index][:, place.columns] = right
    return np.hstack(lefts), np.vstack(rights)


def updates(adapter: Adapter, base: Checkpoint, *, offset: bool = False) -> dict[str, Pair]:
    """The adapter's change to each unfused module or, with `offset`, just the `−s·A₀·B₀` in it."""
    adapter = unfused(adapter, base)
    factors = (adapter.start or {}) if offset else adapter.plain(as_difference=True)[0]
    scaling = np.float32(-adapter.spec.scaling if offset else adapter.spec.scaling)
    return {name: (scaling * factors[f"{name}.lora_A"], factors[f"{name}.lora_B"]) for name in module_shapes(factors)}


@dataclass
class Rounding:
    """Sums of squares of the update, and of what rounding changed in it."""

    update: float = 0.0
    error: float = 0.0
    has_overflowed: bool = False

    def cast(self, block: np.ndarray, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):
            rounded = block.astype(dtype, copy=False)
        if dtype == np.float16 and np.isinf(rounded).any():
            self.has_overflowed |= bool((np.isinf(rounded) & np.isfinite(block)).any())
        return rounded

    def add(self, block: np.ndarray, update: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """`block + update` rounded to `dtype`. Both are float32."""
        merged = self.cast(np.where(update == 0, block, block + update), dtype)  # −0 + 0 would change a bit.
        self.update += float(np.vdot(update, update))
        if not self.has_overflowed:
            error = merged.astype(np.float32) - block.astype(dtype).astype(np.float32) - update
            self.error += float(np.vdot(error, error))
        return merged

    @property
    def survived(self) -> float:
        """1 − ‖error‖² / ‖update‖². A weight that has become infinite leaves nothing of the model."""
        if self.has_overflowed:
            return 0.0
        return max(0.0, 1 - self.error / self.update) if self.update else 1.0


def merged_blocks(weight: np.ndarray, pair: Pair | None, dtype: np.dtype, rounding: Rounding) -> Iterator[np.ndarray]:
    """`weight + left @ right` in blocks of rows, formed in float32 and rounded once."""
    weight = np.atleast_1d(weight)
    rows = max(1, _BLOCK * len(weight) // max(weight.size, 1))
    for start in range(0, len(weight), rows):
        block = weight[start : start + rows]
        if pair is None:
            yield rounding.cast(block, dtype)
        else:
            yield rounding.add(block.astype(np.float32), pair[0][start : start + rows] @ pair[1], dtype)
