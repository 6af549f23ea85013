"""What is kept of a module's curvature during the pass, and the whitening that follows from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
import paddle

from loraga.estimate.accumulate import has_gradient
from loraga.estimate.gradients import TestMatrices, ThinSums
from loraga.estimate.sizes import curvature_width
from loraga.factors.svd import Operator
from loraga.factors.whitening import Side, WhitenedGradient, fit_side
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS

_DAMPING = (0.5, 0.3)  # These are for the input and for the output gradient.
# A module's steps shrink with this power of its curvature, but by no more than this factor either way.
_PACE_POWER, _PACE_LIMIT = 0.3, 4.0


@dataclass(frozen=True)
class Curvature:
    inputs: Side
    outputs: Side
    tokens: int

    @property
    def level(self) -> float:
        """The curvature for one token in a typical direction of the weight. It is 0 if no token had a gradient."""
        return self.inputs.level * self.outputs.level

    def whiten(self, gradient: Operator) -> WhitenedGradient:
        """In these units, tokens that agree on nothing give entries of about 1, so modules can be compared."""
        unit = 1 / math.sqrt(self.tokens * self.level) if self.level else 1.0
        return WhitenedGradient(gradient, self.inputs.whitening, self.outputs.whitening, unit)


class SecondMoments:
    """For x and for dy, the second moment's diagonal and its product with a test matrix.

    Only tokens with a gradient count, which leaves padding out.
    """

    def __init__(self, sums: ThinSums, matrices: TestMatrices) -> None:
        self._sums, self._matrices, self._tokens = sums, matrices, paddle.zeros([1, 1], "float32")
        self._widths = [curvature_width(size) for size in sums.placement.shape]
        self._tests = [matrices.rows(sums.placement, axis, "curvature", self._widths[axis]) for axis in (0, 1)]
        self._sketches = [paddle.zeros_like(test) for test in self._tests]
        self._diagonals = [paddle.zeros([len(test), 1], "float32") for test in self._tests]
        self.state = [*self._sketches, *self._diagonals]

    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        mixed_x, mixed_dy = (self._sums.over_features(z @ self._tests[axis], axis) for axis, z in enumerate((x, dy)))
        counts = has_gradient(mixed_dy).astype("float32")
        self._tokens.add_(counts.sum(0, keepdim=True))
        for axis, (z, mixed) in enumerate(((x, mixed_x * counts), (dy, mixed_dy))):
            self._sketches[axis].add_(paddle.matmul(z, mixed, transpose_x=True))
            self._diagonals[axis].add_(paddle.matmul(z * z, counts, transpose_x=True))

    def is_finite(self) -> bool:
        return all(bool(paddle.isfinite(diagonal.sum())) for diagonal in self._diagonals)

    def curvature(self) -> Curvature:
        """Call it once, on every process that holds a part of the module."""
        tokens = round(float(self._sums.over_tokens(self._tokens)))
        sides: list[Side] = []
        for axis in (0, 1):
            own = paddle.concat([self._sketches[axis], self._diagonals[axis]], axis=1)
            whole = self._sums.whole(own, axis) if axis == self._sums.placement.axis else self._sums.over_tokens(own)
            test = self._matrices.whole(len(whole), "curvature", self._widths[axis])
            sketch, diagonal = whole[:, :-1].contiguous(), whole[:, -1:].contiguous()
            # Only the inputs tell how narrow the sample is. Output gradients span few directions on varied text too.
            prior = sides[0].prior if sides else None
            sides.append(fit_side(sketch, test, diagonal, tokens, _DAMPING[axis], prior))
        return Curvature(sides[0], sides[1], tokens)


def choose_paces(own: Mapping[str, Curvature], layout: Layout) -> dict[str, float]:
    """Each module's step size, relative to that of the typical module. Call it on every rank."""
    levels = {n: level for part in layout.gather({n: c.level for n, c in own.items()}) for n, level in part.items()}
    typical = geometric_mean([level for level in levels.values() if level] or [1.0])
    return {
        name: min(max((typical / level) ** _PACE_POWER, 1 / _PACE_LIMIT), _PACE_LIMIT) if level else 1.0
        for name, level in levels.items()
    }


def whitening_tensors(name: str, curvature: Curvature, pace: float) -> dict[str, np.ndarray]:
    """A module's whitening in its stored form. The pace goes into the scale."""
    tensors = {}
    for which, side in zip(FACTORS, (curvature.inputs, curvature.outputs), strict=True):
        tensors[f"{name}.{which}.scale"] = side.whitening.scale.numpy() * np.float32(pace)
        tensors[f"{name}.{which}.directions"] = side.whitening.directions.numpy()
    return tensors
