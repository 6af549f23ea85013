"""The study's tables and curves. A row whose runs are not all finished says so."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from tools.study import questions
from tools.study.runs import BASES, PendingError, Results, Run

Row = Callable[[Results, Run], list[str]]


def title(cell: Run) -> str:
    return f"{cell.task}, {cell.model}, {cell.steps} steps of {cell.rows} rows"


def spread(losses: list[float]) -> str:
    return f"{mean(losses):.3f}" + f" ± {(max(losses) - min(losses)) / 2:.3f}" * (len(losses) > 1)


def _rates(results: Results, run: Run) -> str:
    rates = sorted({1e3 * results[replace(run, seed=seed)]["rate"] for seed in questions.SEEDS})
    return f"{rates[0]:g}" + f" to {rates[-1]:g}" * (len(rates) > 1)


def _cell_row(results: Results, cell: Run) -> list[str]:
    tuned = questions.tuned_baseline(results, cell)
    baseline, by_length = questions.over_seeds(results, tuned), questions.whitened_by_length(results, cell)
    shortest, steps = min(by_length), questions.steps_to_reach(mean(baseline), by_length)
    if shortest == cell.steps:
        saving = "no clear gain"
    else:
        saving = f"{cell.steps / steps:.2f}" if steps else f"over {cell.steps / shortest:.1f}"
    shorter = [f"{mean(losses):.3f} in {n}" for n, losses in sorted(by_length.items()) if n != cell.steps]
    return [
        f"{_rates(results, tuned)}, β₁ = {tuned.beta1:g}",
        spread(baseline),
        _rates(results, replace(cell, variant="whitened")),
        spread(by_length[cell.steps]),
        ", ".join(shorter),
        saving,
    ]


def _ablation_row(results: Results, run: Run) -> list[str]:
    found = results[run]
    scores = [f"{found['loss']:.3f}", f"{found['exact_match']:.0%}"] if found["loss"] else ["diverged", ""]
    return [f"{1e3 * found['rate']:g}", *scores]


def _rate_row(results: Results, run: Run) -> list[str]:
    sweep = questions.rate_sweep(results, run)
    losses = [f"{sweep[multiple]:.3f}" if multiple in sweep else "" for multiple in (0.25, 0.5, 1, 2, 4)]
    return [f"{1e3 * results[run]['rate']:g}", *losses, f"{min(sweep, key=sweep.__getitem__):g}"]


def _table(results: Results, headings: list[str], runs: Iterable[Run], name: Callable[[Run], str], row: Row) -> str:
    lines = [["", *headings], ["---"] * (len(headings) + 1)]
    for run in runs:
        try:
            lines.append([name(run), *row(results, run)])
        except PendingError:
            lines.append([name(run), "not finished", *[""] * (len(headings) - 1)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells_table(results: Results) -> str:
    headings = ["Tuned rate", "Tuned LoRA", "Auto rate", "Whitened", "Whitened, in fewer steps", "Times fewer steps"]
    return _table(results, headings, questions.CELLS, title, _cell_row)


def ablations_table(results: Results) -> str:
    headings = ["Rate", "Loss", "Exact match"]
    return _table(results, headings, questions.ABLATIONS, lambda run: run.variant, _ablation_row)


def rates_table(results: Results) -> str:
    def name(run: Run) -> str:
        return f"{run.model}, rank {run.lora_rank}, `{run.variant}`"

    headings = ["Auto rate", "Loss at ¼ of it", "At ½", "At 1", "At 2", "At 4", "Best multiple"]
    return _table(results, headings, questions.RATE_CHECKS, name, _rate_row)


def bases_table(results: Results) -> str:
    def row(results: Results, run: Run) -> list[str]:
        return [spread(losses) for losses in questions.over_bases(results, run)]

    return _table(results, list(BASES), questions.ON_EVERY_BASE, lambda run: f"`{run.variant}`", row)


def plot_curves(results: Results, path: Path) -> None:
    """For each cell, the training loss by step above, and the held-out loss by the run's length below."""
    figure = Figure(figsize=(3 * len(questions.CELLS), 5.6), layout="constrained")
    for cell, (above, below) in zip(questions.CELLS, figure.subplots(2, len(questions.CELLS)).T, strict=True):
        above.set_title(title(cell).replace("M, ", "M\n"), fontsize=10)
        try:
            _plot_cell(results, cell, above, below)
        except PendingError:
            above.text(0.5, 0.5, "not finished", ha="center", transform=above.transAxes)
    figure.axes[0].set_ylabel("training loss, mean of the seeds")
    figure.axes[len(questions.CELLS)].set_ylabel("final held-out loss of each seed")
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def _plot_cell(results: Results, cell: Run, above: Axes, below: Axes) -> None:
    tuned = questions.tuned_baseline(results, cell)
    baseline, by_length = questions.over_seeds(results, tuned), questions.whitened_by_length(results, cell)
    runs = {"tuned LoRA": tuned, "whitened": replace(cell, variant="whitened")}
    for (label, run), finals in zip(runs.items(), ({cell.steps: baseline}, by_length), strict=True):
        losses = np.mean([results[replace(run, seed=seed)]["training_losses"] for seed in questions.SEEDS], axis=0)
        window = max(1, cell.steps // 20)
        smooth = np.convolve(losses, np.ones(window) / window, "valid")
        (line,) = above.plot(np.arange(len(smooth)) + (window + 1) / 2, smooth, label=label)
        lengths = sorted(finals)
        below.plot(lengths, [finals[steps] for steps in lengths], ".", color=line.get_color())
        below.plot(lengths, [mean(finals[steps]) for steps in lengths], color=line.get_color())
    below.axhline(mean(baseline), linestyle=":")
    above.set(xlabel="step", yscale="log")
    above.minorticks_off()
    above.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    above.yaxis.set_major_formatter("{x:g}")
    below.set(xlabel="steps in the run")
