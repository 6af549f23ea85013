"""What the study asks. Each answer is plain code over `Results`, which makes the runs that it lacks."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

from tools.study.runs import BASES, PendingError, Results, Run

SEEDS = (1, 2, 3)
# Each cell has the exponent of 2 at which its baseline's sweep starts, in units of 1e-3.
SHORT_CELLS = {
    Run("banking77", "135M", 16, 40): 2,
    Run("advising", "135M", 4, 40): 1,
    Run("gsm8k", "135M", 4, 40): 0,
    Run("banking77", "360M", 16, 20): 2,
}
CELLS = SHORT_CELLS | {
    Run("banking77", "135M-Instruct", 16, 40): 2,
    Run("banking77", "135M", 8, 400): 1,
    Run("advising", "135M", 1, 400): 0,
    Run("gsm8k", "135M", 1, 400): 0,
}
FIRST_CELL = next(iter(CELLS))
# Only in these is `whitened` far enough ahead to reach tuned LoRA's loss with steps to spare.
CELLS_WITH_A_LEAD = [*(cell for cell in SHORT_CELLS if cell.model == "135M"), Run("advising", "135M", 1, 400)]
TUNED, WHITENED, DEFAULT = "tuned LoRA", "`whitened`", "the default"
# Each is run on every base. Standard LoRA has the rate and β₁ that were best in float32.
ON_EVERY_BASE = [replace(FIRST_CELL, rate=4e-3, beta1=0.6), replace(FIRST_CELL, variant="lora_ga", beta1=0.6)]
RATE_CHECKS = [
    Run("banking77", model, 16, 20, variant, lora_rank)
    for model in ("135M", "360M")
    for lora_rank in (8, 32)
    for variant in ("lora_ga", "standard")
]
_BETAS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95)


class Point(NamedTuple):
    """One way to train in a cell. Claims rest on those that have all the seeds."""

    name: str
    run: Run
    seeds: tuple[int, ...] = SEEDS[:1]

    def results(self, results: Results) -> list[dict[str, Any]]:
        """Those that are finished. A run that has diverged has no loss."""
        found = []
        for seed in self.seeds:
            with suppress(PendingError):
                found.append(results[replace(self.run, seed=seed)])
        return found


def points(results: Results, cell: Run) -> Iterator[Point]:
    """The cell's ways to train. The cheaper its runs are, the more ways it has."""
    tuned = tuned_baseline(results, cell)
    assert tuned.rate
    yield Point(TUNED, tuned, SEEDS)
    yield Point(WHITENED, replace(cell, variant="whitened"), SEEDS)
    yield Point(DEFAULT, replace(cell, variant="default"), SEEDS)
    if cell.model == "135M":
        yield Point("LoRA at 1/2 of that rate", replace(tuned, rate=tuned.rate / 2))
    if cell.is_chat_model:
        yield Point("the default, with chats mixed in", replace(cell, variant="default, with chats"))
    if cell == FIRST_CELL:
        yield from _other_ways(results, tuned)


def _other_ways(results: Results, tuned: Run) -> Iterator[Point]:
    """What else a user might try in the first cell, to learn more or to forget less."""
    assert tuned.rate
    yield Point("LoRA at 1/4 of that rate", replace(tuned, rate=tuned.rate / 4))
    for divisor in (2, 4):
        smaller = replace(tuned, rows=tuned.rows // divisor, steps=tuned.steps * divisor, rate=tuned.rate / divisor)
        yield Point(f"LoRA in steps of {smaller.rows} rows", smaller)
    yield Point("LoRA with general text", replace(tuned, variant="standard, with general text"))
    whitened = replace(FIRST_CELL, variant="whitened", seed=SEEDS[0])
    for weight in (0, 2):
        yield Point(
            f"`whitened`, `keep_other_text: {weight}`", replace(whitened, variant=f"whitened, keeping {weight}")
        )
    automatic = results[whitened]["rate"]
    for multiple in (0.5, 2):
        yield Point(f"`whitened` at {multiple} times its rate", replace(whitened, rate=multiple * automatic))

    def full(exponent: int) -> Run:
        return replace(tuned, variant="full", rate=4e-4 * 2**exponent, seed=SEEDS[0])

    yield Point("all weights, at their best rate", full(_descend(lambda x: results.loss(full(x)), 0)))


def tuned_baseline(results: Results, cell: Run) -> Run:
    """Standard LoRA at its best rate to a factor of 2, then at its best β₁, and then at its best rate to √2.

    The other cells cost too much for that. The first reported seed chooses their rate, which can only flatter LoRA.
    """

    def run(exponent: float, beta: int) -> Run:
        return replace(cell, rate=float(f"{1e-3 * 2**exponent:.2g}"), beta1=_BETAS[beta])

    if cell not in SHORT_CELLS:
        return run(_descend(lambda x: results.loss(replace(run(x, 2), seed=SEEDS[0])), CELLS[cell]), 2)
    coarse = _descend(lambda x: results.loss(run(x, 2)), CELLS[cell])
    beta = _descend(lambda x: results.loss(run(coarse, x)) if 0 <= x < len(_BETAS) else math.inf, 2)
    toward = min((-1, 1), key=lambda side: results.loss(run(coarse + side, 2)))
    return min(run(coarse, beta), run(coarse + toward / 2, beta), key=results.loss)


def over_seeds(results: Results, run: Run) -> list[float]:
    return _all(lambda seed: results.loss(replace(run, seed=seed)), SEEDS)


def over_bases(results: Results, run: Run) -> list[list[float]]:
    """Each base's losses over the seeds."""
    runs = [replace(run, base=base, seed=seed) for base in BASES for seed in SEEDS]
    losses = _all(lambda index: results.loss(runs[index]), tuple(range(len(runs))))
    return [losses[start : start + len(SEEDS)] for start in range(0, len(runs), len(SEEDS))]


def shortest_whitened(results: Results, cell: Run) -> Run | None:
    """The shortest whitened run that reaches tuned LoRA's mean loss, by bisection over tenths of its length."""
    loss = mean(over_seeds(results, tuned_baseline(results, cell)))
    *shorter, whole = (replace(cell, variant="whitened", steps=cell.steps * tenths // 10) for tenths in range(3, 11))

    def reaches(run: Run) -> bool:
        return mean(over_seeds(results, run)) <= loss

    return [*shorter, whole][bisect_left(shorter, True, key=reaches)] if reaches(whole) else None


def rate_sweep(results: Results, run: Run) -> dict[float, float]:
    """The loss by multiple of the automatic rate, widened until the best one lies inside."""
    automatic, losses = results[run]["rate"], {}

    def loss(exponent: int) -> float:
        losses[2.0**exponent] = results.loss(replace(run, rate=automatic * 2**exponent) if exponent else run)
        return losses[2.0**exponent]

    _descend(loss, 0)
    return dict(sorted(losses.items()))


def _descend(loss: Callable[[int], float], start: int) -> int:
    """The nearest whole number whose two neighbours are no better."""
    places = (start, start - 1, start + 1)
    losses = _all(loss, places)
    best = places[losses.index(min(losses))]
    return start if best == start else _descend(loss, best)


def _all(loss: Callable[[int], float], places: tuple[int, ...]) -> list[float]:
    """Every place's loss. While another copy of the study is busy with one, this goes on to the next."""
    losses, waits = [], False
    for place in places:
        try:
            losses.append(loss(place))
        except PendingError:
            waits = True
    if waits:
        raise PendingError
    return losses
