"""What is kept of a module's curvature during the pass, and the whitening that follows from it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import paddle

from loraga.estimate.accumulate import has_gradient
from loraga.estimate.gradients import TestMatrices, ThinSums
from loraga.estimate.sizes import curvature_width
from loraga.factors.svd import Operator
from loraga.factors.whitening import Side, WhitenedGradient, fit_side
from loraga.model.tiles import Tiles
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS

_DAMPING = (0.5, 0.3)  # These are for the input and for the output gradient.
# A module's steps shrink with this power of its curvature, but by no more than this factor either way.
_PACE_POWER, _PACE_LIMIT = 0.3, 4.0


class ModuleCurvature(NamedTuple):
    """One module's curvature, on the host."""

    level: float  # It is that for one token in a typical direction of the weight, or 0 if no token had a gradient.
    scales: list[np.ndarray]  # These and the directions are the whitening of the input, and that of the output.
    directions: list[np.ndarray]


@dataclass(frozen=True)
class Curvature:
    """That of a stack of modules."""

    inputs: Side
    outputs: Side
    tokens: paddle.Tensor

    def whiten(self, gradient: Operator) -> WhitenedGradient:
        """In these units, tokens that agree on nothing give entries of about 1, so modules can be compared."""
        total = self.tokens.astype("float64") * self.inputs.level * self.outputs.level
        unit = (total + (total <= 0).astype("float64")).rsqrt().astype("float32")
        return WhitenedGradient(gradient, self.inputs.whitening, self.outputs.whitening, unit)

    def by_module(self) -> list[ModuleCurvature]:
        levels = (self.inputs.level * self.outputs.level).numpy().ravel().tolist()
        sides = self.inputs.whitening, self.outputs.whitening
        scales, directions = [side.scale.numpy() for side in sides], [side.directions.numpy() for side in sides]
        return [
            ModuleCurvature(level, [stack[slot] for stack in scales], [stack[slot] for stack in directions])
            for slot, level in enumerate(levels)
        ]


class Moment(NamedTuple):
    """What is kept of a second moment C, for a stack of modules."""

    sketch: paddle.Tensor  # This is C times the test matrix.
    diagonal: paddle.Tensor


class SecondMoments:
    """Those of x and of dy. Only tokens with a gradient count, which leaves padding out."""

    def __init__(self, sums: ThinSums, matrices: TestMatrices, other_inputs: Moment | None = None) -> None:
        """`other_inputs` are those on other text, already weighted. Their tokens are not counted."""
        self._sums, self._matrices, self._tokens = sums, matrices, sums.zeros(1, 1)
        self._widths = [curvature_width(size) for size in sums.placement.shape]
        self._tests = [matrices.rows(sums.placement, axis, "curvature", self._widths[axis]) for axis in (0, 1)]
        self._inputs, self._outputs = (Moment(sums.zeros(*t.shape), sums.zeros(len(t), 1)) for t in self._tests)
        self._other_inputs = other_inputs

    @property
    def state(self) -> list[paddle.Tensor]:
        return [*self._inputs, *self._outputs, *(self._other_inputs or ())]

    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        mixed_x, mixed_dy = (self._sums.over_features(z @ self._tests[axis], axis) for axis, z in enumerate((x, dy)))
        counts = has_gradient(mixed_dy).astype("float32")
        tiles.add_products(self._tokens, counts, counts)
        for moment, z, mixed in ((self._inputs, x, mixed_x * counts), (self._outputs, dy, mixed_dy)):
            tiles.add_products(moment.sketch, z, mixed)
            tiles.add_products(moment.diagonal, z * z, counts)

    def weighted_inputs(self, weight: float) -> Moment:
        return Moment(self._inputs.sketch * weight, self._inputs.diagonal * weight)

    def is_finite(self) -> bool:
        return all(bool(paddle.isfinite(moment.diagonal.sum())) for moment in (self._inputs, self._outputs))

    def part(self, start: int, stop: int) -> "SecondMoments":
        """The moments of these modules, in the same memory."""

        def sliced(moment: Moment) -> Moment:
            return Moment(moment.sketch._slice(start, stop), moment.diagonal._slice(start, stop))

        part = copy.copy(self)
        part._tokens = self._tokens._slice(start, stop)
        part._inputs, part._outputs = sliced(self._inputs), sliced(self._outputs)
        part._other_inputs = sliced(self._other_inputs) if self._other_inputs else None
        return part

    def curvature(self) -> Curvature:
        """Call it once, on every process that holds a part of the modules."""
        tokens = self._sums.over_tokens(self._tokens.clone())

        def fit(axis: int, moment: Moment, prior: paddle.Tensor | None) -> Side:
            own = paddle.concat(list(moment), axis=2)
            whole = self._sums.whole(own, axis) if axis == self._sums.placement.axis else self._sums.over_tokens(own)
            test = self._matrices.whole(whole.shape[1], "curvature", self._widths[axis])
            sketch, diagonal = whole[..., :-1].contiguous(), whole[..., -1:].contiguous()
            return fit_side(sketch, test, diagonal, tokens, _DAMPING[axis], prior)

        # Only the task's own inputs tell how narrow it is. Output gradients span few directions on varied text too.
        task, other = self._inputs, self._other_inputs
        inputs = fit(0, task, None)
        if other:
            inputs = fit(0, Moment(task.sketch + other.sketch, task.diagonal + other.diagonal), inputs.prior)
        return Curvature(inputs, fit(1, self._outputs, inputs.prior), tokens)


def choose_paces(own: Mapping[str, ModuleCurvature], layout: Layout) -> dict[str, float]:
    """Each module's step size, relative to that of the typical module. Call it on every rank."""
    levels = {n: level for part in layout.gather({n: c.level for n, c in own.items()}) for n, level in part.items()}
    typical = geometric_mean([level for level in levels.values() if level] or [1.0])
    return {
        name: min(max((typical / level) ** _PACE_POWER, 1 / _PACE_LIMIT), _PACE_LIMIT) if level else 1.0
        for name, level in levels.items()
    }


def whitening_tensors(name: str, curvature: ModuleCurvature, pace: float) -> dict[str, np.ndarray]:
    """A module's whitening in its stored form. The pace goes into the scale."""
    tensors = {}
    for which, scale, directions in zip(FACTORS, curvature.scales, curvature.directions, strict=True):
        tensors[f"{name}.{which}.scale"] = scale * np.float32(pace)
        tensors[f"{name}.{which}.directions"] = directions
    return tensors
