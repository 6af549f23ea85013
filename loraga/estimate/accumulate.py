"""Runs an objective's sample through the frozen base, with a tap on each target that feeds its collector."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from loraga import console
from loraga.errors import InputError, LoRAGAError, abbreviate
from loraga.estimate.setup import Setup
from loraga.estimate.taps import Collector, Tap, tapped
from loraga.objective import Objective
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Pause
from loraga.parallel.placement import Target, find_targets
from loraga.spec.names import expert_index

C = TypeVar("C", bound=Collector)


@dataclass(frozen=True)
class Collected(Generic[C]):
    modules: list[tuple[Target, C, int]]  # The number is of the tokens that reached it, in all replicas together.
    loss: float


def accumulate(
    setup: Setup,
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
    sample, layout, is_padded = objective.sample, setup.layout, setup.batcher.is_padded
    with layout.all_or_raise():
        first, second = setup.batcher.halves(sample, len(sample.rows) // 2 if halfway else 0, separate=separate)
    targets, loss_scale = find_targets(setup.model), setup.loss_scale
    collectors: list[C] = []

    def note_first_half() -> None:
        if halfway:
            for collector in collectors:
                halfway(collector)

    while True:
        collectors[:] = [start(target) for target in targets]
        taps = [
            Tap(target, collector, loss_scale, padded=is_padded and expert_index(target.name) is not None)
            for target, collector in zip(targets, collectors, strict=True)
        ]
        hidden = hide_progress or setup.hide_progress
        bar = console.progress("Estimating gradients", len(first + second), "batch", hidden=hidden)
        with bar, tapped(setup.model, taps):
            pause = Pause(len(first), note_first_half)
            loss = objective.backward(setup.passes, first + second, loss_scale, bar.update, pause)
        tokens, broken = _tally(taps, layout)
        if idle := [name for name, count in tokens.items() if not count and expert_index(name) is None]:
            raise InputError(
                f"no gradient reached {abbreviate(idle)}: the loss never calls them. Leave them out of target_modules."
            )
        if not broken:
            break
        if loss_scale <= 1:
            raise LoRAGAError(
                f"the gradient is NaN or infinite in {abbreviate(broken)}. Check the weights and the data."
            )
        loss_scale = max(1.0, loss_scale / 16)
        console.say(f"The gradient overflowed. Estimating again with loss scale {loss_scale:g}.")
        taps.clear()  # The next attempt needs their memory.
        collectors.clear()

    if not is_padded:  # A token that was shared or skipped counts as seen.
        total = sum(row.size for row in sample.rows)
        tokens = Counter({name: total if expert_index(name) is None else count for name, count in tokens.items()})
    return Collected([(t, c, tokens[t.name]) for t, c in zip(targets, collectors, strict=True)], loss)


def _tally(taps: list[Tap], layout: Layout) -> tuple[Counter[str], list[str]]:
    """Over all processes: the tokens that each module saw, and the modules whose sums are not finite."""
    tokens: Counter[str] = Counter()
    broken: set[str] = set()
    own = [(tap.target.name, tap.tokens if layout.tp_rank == 0 else 0, tap.collector.is_finite()) for tap in taps]
    for report in layout.gather(own):
        tokens.update({name: count for name, count, _ in report})
        broken.update(name for name, _, finite in report if not finite)
    return tokens, [name for name in tokens if name in broken]
