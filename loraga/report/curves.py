"""Plots the loss or the reward of one run, or of several over each other."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from loraga.storage import writing

IMAGE_FORMATS = ("png", "jpg", "jpeg", "svg", "pdf")
Lines = Sequence[Mapping[str, Any]]  # the lines of a run's metrics.jsonl


def curve(lines: Lines, key: str) -> dict[int, float]:
    """The values of `key`, by step."""
    return {line["step"]: line[key] for line in lines if line.get(key) is not None}


def plot_metric(runs: Mapping[str, Lines], path: Path, metric: str, image_format: str) -> None:
    """A lower panel has the drift, if any run has logged it."""
    drifts = [curve(lines, "eval_drift") for lines in runs.values()]
    heights = (4, 1.5) if any(drifts) and metric != "drift" else (4,)
    figure = Figure(figsize=(7, sum(heights)), layout="constrained")
    axes, *lower = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    labels = []

    def draw(run: str, key: str, title: str, **style: Any) -> None:
        if points := curve(runs[run], key):
            axes.plot(list(points), list(points.values()), **style)
            label = f"{run}, {title}" if len(runs) > 1 else title
            labels.append(label.replace("$", r"\$"))  # Matplotlib reads text between dollar signs as a formula.

    for index, (run, lines) in enumerate(runs.items()):
        draw(run, metric, "training", color=f"C{index}", alpha=0.6)
        draw(run, f"eval_{metric}", "held-out", color=f"C{index}", marker="o", linestyle="--")
        # A sum of several rewards has a thin line for each of them.
        for key in dict.fromkeys(key for line in lines for key in line if key.startswith(f"{metric}/")):
            draw(run, key, key.partition("/")[2].lstrip("_"), color=f"C{len(runs) + len(labels)}", linewidth=1)
    for panel in lower:
        for index, drift in enumerate(drifts):
            panel.plot(list(drift), list(drift.values()), color=f"C{index}", marker="o", linestyle="--")
        panel.set(ylabel="drift on\nother text", ylim=(0, None))
        panel.grid(alpha=0.3)
    figure.axes[-1].set(xlabel="step")
    axes.set(ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(axes.lines, labels)
    with writing(path):
        figure.savefig(path, dpi=110, format=image_format)
