"""Plots the loss or the reward of one run, or of several over each other."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from loraga.storage import writing


def plot_metric(
    runs: Mapping[str, Sequence[Mapping[str, Any]]], path: Path, metric: str, kind: str | None = None
) -> None:
    """`runs` holds the lines of each run's metrics.jsonl, by name. `kind` is the image format, or else the suffix's."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    styles: dict[str, dict[str, Any]] = {
        "training": {"alpha": 0.6},
        "held-out": {"marker": "o", "linestyle": "--"},
    }
    handles, labels = [], []
    for index, (name, lines) in enumerate(runs.items()):
        for key, title in ((metric, "training"), (f"eval_{metric}", "held-out")):
            if points := [(line["step"], line[key]) for line in lines if key in line]:
                handles += axes.plot(*zip(*points, strict=True), color=f"C{index}", **styles[title])
                labels.append((f"{name}, {title}" if len(runs) > 1 else title).replace("$", r"\$"))
        for key in dict.fromkeys(key for line in lines for key in line if key.startswith(f"{metric}/")):
            points = [(line["step"], line[key]) for line in lines if key in line]
            handles += axes.plot(*zip(*points, strict=True), color=f"C{len(runs) + len(handles)}", linewidth=1)
            labels.append(f"{name}, " * (len(runs) > 1) + key.partition("/")[2].lstrip("_"))
    axes.set(xlabel="step", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(handles, labels)
    with writing(path):
        figure.savefig(path, dpi=110, format=kind)
