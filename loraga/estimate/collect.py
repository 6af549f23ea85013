"""What the init collects about each module in its one pass over the sample."""

from dataclasses import dataclass

import paddle

from loraga.adapter.request import InitRequest
from loraga.estimate.accumulate import accumulate
from loraga.estimate.curvature import SecondMoments
from loraga.estimate.gradients import ExactGradient, Gradient, SketchedGradient, TestMatrices, ThinSums
from loraga.estimate.setup import Setup
from loraga.objective import Objective
from loraga.parallel.placement import Target


@dataclass
class ModuleSums:
    gradient: Gradient
    moments: SecondMoments | None  # The whitened init and the whitened optimizer need them.
    first_half: paddle.Tensor | None = None  # This is `gradient.probe()` as it stood after half of the sample.

    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        self.gradient.add(x, dy)
        if self.moments:
            self.moments.add(x, dy)

    def is_finite(self) -> bool:
        return self.gradient.is_finite() and (self.moments is None or self.moments.is_finite())

    def note_first_half(self) -> None:
        self.first_half = self.gradient.probe()

    @property
    def byte_count(self) -> int:
        kept = [self.first_half, *self.gradient.state, *(self.moments.state if self.moments else [])]
        return 4 * sum(int(tensor.size) for tensor in kept if tensor is not None)


@dataclass(frozen=True)
class Totals:
    loss: float
    state_bytes: int  # This process held this much for the gradients and the curvature.


Modules = list[tuple[Target, ModuleSums, int]]


def collect(setup: Setup, request: InitRequest, objective: Objective) -> tuple[Modules, Totals]:
    """Each of this process's targets, with its sums and the number of tokens that reached it."""
    config, matrices = request.config, TestMatrices(request.seed)
    whitens = config.method == "whitened" or request.measures_curvature

    def start(target: Target) -> ModuleSums:
        sums = ThinSums.of(target, setup)
        moments = SecondMoments(sums, matrices) if whitens else None
        if config.estimator == "sketch":
            width = config.sketch_columns(target.layer.r)
            return ModuleSums(SketchedGradient(sums, matrices, setup.product_dtype, width=width), moments)
        return ModuleSums(ExactGradient(sums, matrices, setup.product_dtype, offload=config.gradient_offload), moments)

    with setup.phases.measure("estimate"):
        found = accumulate(setup, objective, start, halfway=ModuleSums.note_first_half, separate=whitens)
    return found.modules, Totals(found.loss, matrices.byte_count + sum(sums.byte_count for _, sums, _ in found.modules))
