"""The study of loss against forgetting. A run's forgetting is its drift on text that no run has seen."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tools.study import questions
from tools.study.report import spread, title
from tools.study.runs import STORED, PendingError, Results, Run

FORGETTING = STORED.with_name("forgetting.jsonl")
CELLS = list(questions.CELLS)[:3]
TUNED = "tuned LoRA"


class Point(NamedTuple):
    name: str
    run: Run
    seeds: tuple[int, ...]

    def results(self, results: Results) -> list[dict[str, Any]]:
        """Those that are finished. A run that has diverged has no loss."""
        found = []
        for seed in self.seeds:
            with suppress(PendingError):
                found.append(results[replace(self.run, seed=seed)])
        return found


def points(cell: Run) -> Iterator[Point]:
    """Claims rest on the first five. The others have one seed, and show what else a user could do with LoRA."""
    tuned, seeds = questions.tuned_baseline(Results(STORED), cell), questions.SEEDS
    assert tuned.rate
    yield Point(TUNED, tuned, seeds)
    yield Point("`whitened`", replace(cell, variant="whitened"), seeds)
    yield Point("the default", replace(cell, variant="default"), seeds)
    yield Point("`whitened`, keeping", replace(cell, variant="whitened, keeping"), seeds)
    yield Point("the default, keeping", replace(cell, variant="default, keeping"), seeds)
    yield Point("LoRA with general text", replace(tuned, variant="standard, with general text"), seeds[:1])
    for divisor in (2, 4):
        yield Point(f"LoRA at 1/{divisor} of that rate", replace(tuned, rate=tuned.rate / divisor), seeds[:1])
    halved = replace(tuned, rows=cell.rows // 2, steps=2 * cell.steps, rate=tuned.rate / 2)
    yield Point("LoRA at half the rate, in steps of half the rows", halved, seeds[:1])


def table(results: Results, cell: Run) -> str:
    keys = {"loss": "Held-out loss", "unseen_drift": "Forgetting", "unseen_rise": "Rise of that text's loss"}
    keys["own_drift"] = "`eval_drift`"
    lines = [[title(cell), "Seeds", *keys.values()], ["---"] * (len(keys) + 2)]
    for point in points(cell):
        found = point.results(results)
        cells = ["diverged" if found else "not finished", *[""] * (len(keys) - 1)]
        if found and all(result["loss"] for result in found):
            cells = [spread([result[key] for result in found]) for key in keys]
        lines.append([point.name, str(len(found)), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results, path: Path) -> None:
    """A large mark is a mean, and the small ones around it are its seeds. A task that lacks a mark is left out."""
    cells = [cell for cell in CELLS if all(point.results(results) for point in points(cell))]
    if not cells:
        return
    figure = Figure(figsize=(3.6 + 4 * len(cells), 4), layout="constrained")
    for cell, axes in zip(cells, figure.subplots(1, len(cells), squeeze=False)[0], strict=True):
        for index, point in enumerate(points(cell)):
            if found := [result for result in point.results(results) if result["loss"]]:
                x, y = ([result[key] for result in found] for key in ("unseen_drift", "loss"))
                style: dict[str, Any] = {"color": f"C{index}", "marker": "o" if len(point.seeds) > 1 else "x"}
                axes.scatter(x, y, s=8, alpha=0.5, **style)
                axes.scatter(mean(x), mean(y), s=55, label=point.name.replace("`", ""), **style)
        axes.set(xscale="log", xlabel="forgetting: drift on unseen text, in nats")
        axes.set_title(title(cell), fontsize=10)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("held-out loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=9)
    figure.savefig(path, dpi=90)
