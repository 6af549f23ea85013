"""What an adapter adds to the base's tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loraga.adapter.files import Adapter, Tensors, module_shapes
from loraga.base.checkpoint import Checkpoint
from loraga.spec.fusion import GATE_UP, QKV
from loraga.spec.storage import Place
from loraga.tensor_file import BFLOAT16

_BLOCK = 2**18  # elements that are merged at a time

Pair = tuple[np.ndarray, np.ndarray]  # left @ right is added to a weight[in, out]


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


def difference_pair(now: Pair, start: Pair) -> Pair:
    """A·B − A₀·B₀ as [A − A₀, A₀]·[B; B − B₀], which is exactly zero at step 0 and cancels no small update away."""
    (a, b), (a0, b0) = now, start
    return np.hstack([a - a0, a0]), np.vstack([b, b - b0])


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


class Update:
    """The adapter's change to each weight or, with `offset`, just the `−s·A₀·B₀` in it."""

    def __init__(self, adapter: Adapter, base: Checkpoint, *, offset: bool = False) -> None:
        self._adapter = unfused(adapter, base)
        self._offset = offset

    def pair(self, name: str) -> Pair | None:
        """For an unfused tensor of the table."""
        adapter, scaling = self._adapter, np.float32(self._adapter.spec.scaling)
        keys = [f"{name.removesuffix('.weight')}.lora_{which}" for which in "AB"]
        if keys[0] not in adapter.factors:
            return None
        a, b = (adapter.factors[key] for key in keys)
        if adapter.start is None:
            return None if self._offset else (scaling * a, b)
        a0, b0 = (adapter.start[key] for key in keys)
        left, right = (-a0, b0) if self._offset else difference_pair((a, b), (a0, b0))
        return scaling * left, right


@dataclass
class Rounding:
    """Sums of squares of the update, and of what rounding changed in it."""

    update: float = 0.0
    error: float = 0.0
    in_float16: "Rounding | None" = None  # In a merge into bfloat16, this is measured on each tensor's first rows.

    def add(self, block: np.ndarray, update: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """`block + update` rounded to `dtype`. Both are float32."""
        merged = np.where(update == 0, block, block + update).astype(dtype)  # −0 + 0 would change a bit
        error = merged.astype(np.float32) - block.astype(dtype).astype(np.float32) - update
        self.update += float(np.vdot(update, update))
        self.error += float(np.vdot(error, error))
        return merged

    @property
    def survived(self) -> float:
        return max(0.0, 1 - self.error / self.update) if self.update else 1.0


def merged_blocks(weight: np.ndarray, pair: Pair | None, dtype: np.dtype, rounding: Rounding) -> Iterator[np.ndarray]:
    """`weight + left @ right` in blocks of rows, formed in float32 and rounded once."""
    weight = np.atleast_1d(weight)
    rows = max(1, _BLOCK * len(weight) // max(weight.size, 1))
    for start in range(0, len(weight), rows):
        block = weight[start : start + rows]
        if pair is None:
            yield block.astype(dtype, copy=False)
            continue
        block, update = block.astype(np.float32), pair[0][start : start + rows] @ pair[1]
        if start == 0 and dtype == BFLOAT16:
            rounding.in_float16 = rounding.in_float16 or Rounding()
            with np.errstate(over="ignore", invalid="ignore"):  # An overflow counts as a loss of everything.
                rounding.in_float16.add(block, update, np.dtype("float16"))
        yield rounding.add(block, update, dtype)
