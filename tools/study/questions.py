"""What the study asks. Each answer is plain code over `Results`, which makes the runs that it lacks."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from statistics import mean

from tools.study.runs import BASES, PendingError, Results, Run

SEEDS = (1, 2, 3)
# Each cell has the exponent of 2 at which its baseline's sweep starts, in units of 1e-3.
CELLS = {
    Run("banking77", "135M", 16, 40): 2,
    Run("advising", "135M", 4, 40): 1,
    Run("gsm8k", "135M", 4, 40): 0,
    Run("banking77", "135M", 4, 200): 1,
    Run("banking77", "360M", 16, 20): 2,
}
# These run at the automatic rate, but for PEFT's defaults. AdamW gets the β₁ that was best for this cell's baseline.
ABLATIONS = [
    Run("banking77", "135M", 16, 40, variant, beta1=beta1, seed=1)
    for variant, beta1 in {
        "whitened": None,
        "whitened, from the sketch": None,
        "optimizer alone": None,
        "init alone": 0.6,
        "lora_ga": 0.6,
        "lora_ga, γ = 1024": 0.6,
        "standard": 0.6,
        "PEFT-style defaults": None,
    }.items()
]
# Each is run on every base. Standard LoRA has the rate and β₁ that were best in float32.
ON_EVERY_BASE = [
    Run("banking77", "135M", 16, 40, "standard", rate=4e-3, beta1=0.6),
    Run("banking77", "135M", 16, 40, "lora_ga", beta1=0.6),
    Run("banking77", "135M", 16, 40, "whitened"),
]
RATE_CHECKS = [
    Run("banking77", model, 16, 20, variant, lora_rank)
    for model in ("135M", "360M")
    for lora_rank in (8, 32)
    for variant in ("whitened", "lora_ga", "standard")
]
_BETAS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95)


def tuned_baseline(results: Results, cell: Run) -> Run:
    """Standard LoRA at its best rate to a factor of 2, then at its best β₁, and then at its best rate to √2."""

    def run(exponent: float, beta: int) -> Run:
        return replace(cell, rate=float(f"{1e-3 * 2**exponent:.2g}"), beta1=_BETAS[beta])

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


def whitened_by_length(results: Results, cell: Run) -> dict[int, list[float]]:
    """The whitened method's losses for the cell's own length, and for shorter runs with their own schedules.

    If every seed beats every one of the baseline's, it tries two thirds of the steps. Then it tries half if that
    reached the baseline's mean loss, or else four fifths.
    """

    def at(share: float) -> dict[int, list[float]]:
        steps = int(cell.steps * share)
        return {steps: over_seeds(results, replace(cell, variant="whitened", steps=steps))}

    found, baseline = at(1), over_seeds(results, tuned_baseline(results, cell))
    if max(found[cell.steps]) >= min(baseline):
        return found
    shorter = at(2 / 3)
    return found | shorter | at(1 / 2 if mean(*shorter.values()) <= mean(baseline) else 4 / 5)


def steps_to_reach(loss: float, by_length: dict[int, list[float]]) -> float | None:
    """Where the mean loss crosses `loss`, interpolated between two lengths. It is None if no two enclose it."""
    points = sorted((steps, mean(losses)) for steps, losses in by_length.items())
    for (short, above), (long, below) in pairwise(points):
        if above > loss >= below:
            return short + (long - short) * math.log(above / loss) / math.log(above / below)
    return None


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


def fewest_whitened_steps(results: Results, cell: Run) -> int:
    """The length of the shortest whitened run that reached tuned LoRA's mean loss, or else the cell's own length."""
    loss = mean(over_seeds(results, tuned_baseline(results, cell)))
    by_length = whitened_by_length(results, cell)
    return min((steps for steps, losses in by_length.items() if mean(losses) <= loss), default=cell.steps)
