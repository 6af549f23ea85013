"""The study's tables and its picture. A row whose runs are not all finished says so."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tools.study import questions
from tools.study.questions import DEFAULT, TUNED, WHITENED, Point
from tools.study.runs import BASES, PendingError, Results, Run

Row = Callable[[Results, Run], list[str]]
_SCORES = {
    "loss": "Held-out loss",
    "unseen_drift": "Forgetting",
    "unseen_rise": "Rise of that text's loss",
    "own_drift": "`eval_drift`",
    "skills": "Skills kept",
}
_COLOURS = {TUNED: "C3", WHITENED: "C0", DEFAULT: "C2"}


def title(cell: Run) -> str:
    return f"{cell.task}, {cell.model}, {cell.steps} steps of {cell.rows} row{'s' * (cell.rows > 1)}"


def spread(values: list[float]) -> str:
    return f"{mean(values):.3f}" + f" ± {(max(values) - min(values)) / 2:.3f}" * (len(values) > 1)


def _markdown(headings: list[str], lines: list[list[str]]) -> str:
    filled = [line + [""] * (len(headings) - len(line)) for line in (headings, ["---"] * len(headings), *lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in filled)


def _table(results: Results, headings: list[str], runs: Iterable[Run], name: Callable[[Run], str], row: Row) -> str:
    lines = []
    for run in runs:
        try:
            lines.append([name(run), *row(results, run)])
        except PendingError:
            lines.append([name(run), "not finished"])
    return _markdown(["", *headings], lines)


def _points(results: Results, cell: Run) -> list[Point]:
    """Those that are known. A point may have to wait for its sweep."""
    known = []
    with suppress(PendingError):
        for point in questions.points(results, cell):
            known.append(point)  # noqa: PERF402
    return known


def cell_table(results: Results, cell: Run) -> str:
    keys, lines = [key for key in _SCORES if key != "skills" or cell.is_chat_model], []
    for point in _points(results, cell):
        found = point.results(results)
        scores = ["diverged" if found else "not finished"]
        if found and all(result["loss"] for result in found):
            rates = sorted({1e3 * result["rate"] for result in found})
            scores = [f"{rates[0]:g}" + f" to {rates[-1]:g}" * (len(rates) > 1)]
            scores += [spread([result[key] for result in found]) if key in found[0] else "" for key in keys]
        lines.append([point.name, str(len(found)), *scores])
    return _markdown([title(cell), "Seeds", "Rate", *map(_SCORES.__getitem__, keys)], lines or [["not finished"]])


def steps_table(results: Results) -> str:
    def row(results: Results, cell: Run) -> list[str]:
        run = questions.shortest_whitened(results, cell)
        return [str(run.steps), spread(questions.over_seeds(results, run))] if run else ["never"]

    headings = ["Steps in which `whitened` reaches tuned LoRA's loss", "Its loss"]
    return _table(results, headings, questions.CELLS_WITH_A_LEAD, title, row)


def rates_table(results: Results) -> str:
    def name(run: Run) -> str:
        return f"{run.model}, rank {run.lora_rank}, `{run.variant}` under AdamW"

    def row(results: Results, run: Run) -> list[str]:
        sweep = questions.rate_sweep(results, run)
        losses = [f"{sweep[multiple]:.3f}" if multiple in sweep else "" for multiple in (0.25, 0.5, 1, 2, 4)]
        return [f"{1e3 * results[run]['rate']:g}", *losses, f"{min(sweep, key=sweep.__getitem__):g}"]

    headings = ["Auto rate", "Loss at ¼ of it", "At ½", "At 1", "At 2", "At 4", "Best multiple"]
    return _table(results, headings, questions.RATE_CHECKS, name, row)


def bases_table(results: Results) -> str:
    def row(results: Results, run: Run) -> list[str]:
        return [spread(losses) for losses in questions.over_bases(results, run)]

    return _table(results, list(BASES), questions.ON_EVERY_BASE, lambda run: f"`{run.variant}`", row)


def plot(results: Results, path: Path) -> None:
    """Loss against forgetting for the 135M base model, wherever tuned LoRA and `whitened` have all their seeds."""
    cells = {cell: _points(results, cell) for cell in questions.CELLS if cell.model == "135M"}
    cells = {cell: own for cell, own in cells.items() if own and all(_is_finished(p, results) for p in own[:2])}
    if not cells:
        return
    columns = min(len(cells), 3)
    rows = -(-len(cells) // columns)
    figure = Figure(figsize=(3.4 * columns, 0.4 + 2.5 * rows), layout="constrained")
    for place, (cell, points) in enumerate(cells.items()):
        axes = figure.add_subplot(rows, columns, place + 1)
        for point in points:
            _plot_point(axes, point, results)
        axes.set(xscale="log", xlabel="forgetting, in nats", ylabel="held-out loss" * (place % columns == 0))
        axes.set_title(title(cell), fontsize=10)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlim=(0.007, 2), ylim=(0, 1.12 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    marks, names = figure.axes[0].get_legend_handles_labels()
    legend = dict(zip(names, marks, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=90)


def _is_finished(point: Point, results: Results) -> bool:
    return len(point.results(results)) == len(point.seeds)


def _plot_point(axes: Axes, point: Point, results: Results) -> None:
    """A large mark is a mean, and the small ones around it are its seeds."""
    found = [result for result in point.results(results) if result["loss"]]
    x, y = ([result[key] for result in found] for key in ("unseen_drift", "loss"))
    if found and point.name in _COLOURS:
        axes.scatter(x, y, s=10, alpha=0.5, color=_COLOURS[point.name])
        axes.scatter(mean(x), mean(y), s=70, color=_COLOURS[point.name], label=point.name.replace("`", ""))
    elif found and point.run.variant.startswith("standard"):
        axes.scatter(x, y, marker="x", color=_COLOURS[TUNED], label="LoRA with another rate, batch or mix")
