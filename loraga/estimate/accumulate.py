"""Runs the sample through the frozen base, with a tap on each target that sums its gradient."""

from collections import Counter
from dataclasses import dataclass

import paddle

from loraga import console
from loraga.adapter.request import InitRequest
from loraga.errors import InputError, LoRAGAError, abbreviate
from loraga.estimate.gradients import ExactGradient, Gradient, SketchedGradient, TestMatrices
from loraga.estimate.objective import Objective
from loraga.estimate.setup import Setup
from loraga.estimate.taps import Tap, tapped
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from loraga.parallel.placement import Target, find_targets, unwrap
from loraga.spec.names import expert_index


@dataclass(frozen=True)
class ModuleGradient:
    target: Target
    gradient: Gradient
    first_half: paddle.Tensor  # This is `gradient.probe()` as it stood after half of the sample.
    tokens: int  # This many tokens reached the module, in all replicas together.


@dataclass(frozen=True)
class Totals:
    loss: float
    state_bytes: int  # This process held this much for the gradients.


def accumulate(setup: Setup, request: InitRequest, objective: Objective) -> tuple[list[ModuleGradient], Totals]:
    """The gradient of each of this process's targets."""
    passes, loss_scale = Passes(unwrap(setup.model), setup.autocast, forward=objective.forward), setup.loss_scale
    with setup.phases.measure("estimate"):
        while (result := _attempt(setup, request, objective, passes, loss_scale)) is None:
            loss_scale = max(1.0, loss_scale / 16)
            console.say(f"The gradient overflowed. Estimating again with loss scale {loss_scale:g}.")
    return result


def _attempt(
    setup: Setup, request: InitRequest, objective: Objective, passes: Passes, loss_scale: float
) -> tuple[list[ModuleGradient], Totals] | None:
    """One pass over the sample. It gives None after an overflow that a lower `loss_scale` may avoid."""
    sample, layout, matrices = request.sample, setup.layout, TestMatrices(request.seed)
    assert sample is not None
    taps = []
    for target in find_targets(setup.model):
        padded = objective.routes_padding and expert_index(target.name) is not None
        taps.append(Tap(target, _empty_gradient(setup, request, target, matrices), loss_scale, padded=padded))
    middle, label_count, losses = len(sample.rows) // 2, sample.label_count, []
    with layout.all_or_raise():
        first, second = objective.batches(sample, [slice(middle), slice(middle, None)])

    def loss(output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        share = objective.summed_loss(output, labels) / label_count
        losses.append(share.detach())
        return share * loss_scale

    bar = console.progress("Estimating gradients", len(first + second), "batch", hidden=setup.hide_progress)
    with bar, tapped(setup.model, taps):
        halves = passes.run_around(first, lambda: [tap.gradient.probe() for tap in taps], second, loss, bar.update)

    tokens, broken = _tally(taps, layout)
    if idle := [name for name in request.modules if not tokens[name] and expert_index(name) is None]:
        raise InputError(
            f"no gradient reached {abbreviate(idle)}: the loss never calls them. Leave them out of target_modules."
        )
    if broken and loss_scale > 1:
        return None
    if broken:
        names = [name for name in request.modules if name in broken]
        raise LoRAGAError(f"the gradient is NaN or infinite in {abbreviate(names)}. Check the weights and the data.")
    (mean,) = layout.sum_over_world([float(sum(losses)) if layout.tp_rank == 0 else 0.0])
    kept = [*halves, *(tensor for tap in taps for tensor in tap.gradient.state)]
    gradients = [
        ModuleGradient(tap.target, tap.gradient, half, tokens[tap.target.name])
        for tap, half in zip(taps, halves, strict=True)
    ]
    return gradients, Totals(mean, matrices.byte_count + 4 * sum(int(tensor.size) for tensor in kept))


def _empty_gradient(setup: Setup, request: InitRequest, target: Target, matrices: TestMatrices) -> Gradient:
    config, weight = request.config, target.weight
    partial = weight.axis is not None or bool(getattr(setup.model.config, "sequence_parallel", False))
    if config.estimator == "sketch":
        width = config.sketch_columns(target.layer.r)
        return SketchedGradient(weight, setup.layout, matrices, partial=partial, width=width)
    return ExactGradient(weight, setup.layout, matrices, partial=partial, offload=config.gradient_offload)


def _tally(taps: list[Tap], layout: Layout) -> tuple[Counter[str], set[str]]:
    """Over all processes: the tokens that each module saw, and the modules whose gradient is not finite."""
    tokens: Counter[str] = Counter()
    broken: set[str] = set()
    own = [(tap.target.name, tap.tokens if layout.tp_rank == 0 else 0, tap.gradient.is_finite()) for tap in taps]
    for report in layout.gather(own):
        tokens.update({name: count for name, count, _ in report})
        broken.update(name for name, _, finite in report if not finite)
    return tokens, broken
