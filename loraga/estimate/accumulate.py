"""Runs a sample through the frozen base, with a tap on each target that feeds its collector."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import paddle

from loraga import console
from loraga.data.batches.rows import Sample
from loraga.errors import InputError, LoRAGAError, abbreviate
from loraga.estimate.objective import Objective
from loraga.estimate.setup import Setup
from loraga.estimate.taps import Collector, Tap, tapped
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Target, find_targets
from loraga.spec.names import expert_index

C = TypeVar("C", bound=Collector)


@dataclass(frozen=True)
class Collected(Generic[C]):
    modules: list[tuple[Target, C, int]]  # The number is of the tokens that reached it, in all replicas together.
    loss: float


def accumulate(
    setup: Setup,
    sample: Sample,
    objective: Objective,
    start: Callable[[Target], C],
    *,
    halfway: Callable[[C], None] | None = None,
    separate: bool = False,
    hide_progress: bool = False,
) -> Collected[C]:
    """`start` makes each target's empty collector. `halfway` is called for each after half of the sample.

    A token that rows share brings the sum of their gradients. A collector that is not linear in the gradient needs
    the rows to be `separate`.
    """
    passes, layout, loss_scale = setup.passes(objective), setup.layout, setup.loss_scale
    middle, label_count = len(sample.rows) // 2 if halfway else 0, sample.label_count
    with layout.all_or_raise():
        first, second = objective.batches(sample, [slice(middle), slice(middle, None)], separate=separate)

    def attempt() -> Collected[C] | None:
        """One pass over the sample. It gives None after an overflow that a lower loss scale may avoid."""
        targets, losses = find_targets(setup.model), []
        collectors = [start(target) for target in targets]
        taps = [
            Tap(t, collector, loss_scale, padded=objective.is_padded and expert_index(t.name) is not None)
            for t, collector in zip(targets, collectors, strict=True)
        ]

        def loss(output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
            share = objective.summed_loss(output, labels) / label_count
            losses.append(share.detach())
            return share * loss_scale

        def note_half() -> None:
            for collector in collectors:
                if halfway:
                    halfway(collector)

        hidden = hide_progress or setup.hide_progress
        bar = console.progress("Estimating gradients", len(first + second), "batch", hidden=hidden)
        with bar, tapped(setup.model, taps):
            passes.run_around(first, note_half, second, loss, bar.update)

        tokens, broken = _tally(taps, layout)
        if idle := [name for name, count in tokens.items() if not count and expert_index(name) is None]:
            raise InputError(
                f"no gradient reached {abbreviate(idle)}: the loss never calls them. Leave them out of target_modules."
            )
        if broken and loss_scale > 1:
            return None
        if broken:
            raise LoRAGAError(
                f"the gradient is NaN or infinite in {abbreviate(broken)}. Check the weights and the data."
            )
        if not objective.is_padded:  # A token that was shared or skipped counts as seen.
            total = sum(row.size for row in sample.rows)
            tokens = Counter({name: total if expert_index(name) is None else count for name, count in tokens.items()})
        (mean,) = layout.sum_over_world([float(sum(losses)) if layout.tp_rank == 0 else 0.0])
        return Collected([(t, c, tokens[t.name]) for t, c in zip(targets, collectors, strict=True)], mean)

    while (result := attempt()) is None:
        loss_scale = max(1.0, loss_scale / 16)
        console.say(f"The gradient overflowed. Estimating again with loss scale {loss_scale:g}.")
    return result


def _tally(taps: list[Tap], layout: Layout) -> tuple[Counter[str], list[str]]:
    """Over all processes: the tokens that each module saw, and the modules whose sums are not finite."""
    tokens: Counter[str] = Counter()
    broken: set[str] = set()
    own = [(tap.target.name, tap.tokens if layout.tp_rank == 0 else 0, tap.collector.is_finite()) for tap in taps]
    for report in layout.gather(own):
        tokens.update({name: count for name, count, _ in report})
        broken.update(name for name, _, finite in report if not finite)
    return tokens, [name for name in tokens if name in broken]
