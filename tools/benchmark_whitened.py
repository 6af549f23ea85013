"""What the whitened method costs and saves, side by side. Run it on an otherwise idle machine.

    python -m tools.benchmark_whitened --data DATA init step whole

DATA is the folder that tools.compare_inits takes. `whole` reads that study's stored results.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from tools.bench import common
from tools.study import questions
from tools.study.report import title
from tools.study.runs import STORED, Results, Run


def _seconds(module: str, keys: dict[str, Any], folder: Path) -> float:
    words = common.command(module, keys | {"output_dir": tempfile.mkdtemp(dir=folder)})
    return common.measure(words, threads=1).seconds


def init(args: argparse.Namespace, folder: Path) -> None:
    """Whole commands, in turns. The rate is given, since `auto` is a cost of its own that any init can have."""
    print("| Task | `lora_ga` | `whitened` | Ratio |\n| --- | --- | --- | --- |")
    for task in args.tasks:
        seconds: dict[str, list[float]] = {"lora_ga": [], "whitened": []}
        for variant in [*seconds] * args.repeats:
            keys = Run(task, "135M", 16, 40, variant, rate=1e-3).keys(args.data)
            seconds[variant].append(_seconds("loraga.init", keys, folder))
        plain, whitened = map(median, seconds.values())
        print(f"| {task} | {plain:.1f} s | {whitened:.1f} s | {whitened / plain:.2f} |", flush=True)


def step(args: argparse.Namespace, folder: Path) -> None:
    """The time from one step's start to the next one's, for the same steps with each optimizer in turn."""
    os.environ["OMP_NUM_THREADS"] = "1"
    from loraga.compat.cpu import choose_mkl_kernels

    choose_mkl_kernels()
    from trainer import sft
    from trainer.base import AdapterTrainer

    starts: list[float] = []
    training_step = AdapterTrainer.training_step

    def noted(trainer: AdapterTrainer, *inputs: Any, **options: Any) -> Any:
        starts.append(time.perf_counter())
        return training_step(trainer, *inputs, **options)

    AdapterTrainer.training_step = noted  # type: ignore[method-assign, assignment]
    lines = ["| Step | AdamW | `whitened` | Median ratio of equal steps |", "| --- | --- | --- | --- |"]
    for task, rows in (("banking77", 4), ("banking77", 16), ("gsm8k", 4)):
        keys = Run(task, "135M", rows, 7, rate=1e-4).keys(args.data) | {"loraga_init_samples": 4}
        seconds: dict[str, list[float]] = {"adamw": [], "whitened": []}
        for optim in ("adamw", "whitened", "whitened", "adamw"):
            starts.clear()
            own = {"optim": optim, "output_dir": tempfile.mkdtemp(dir=folder)}
            if status := sft.main(common.command("trainer.sft", keys | own)[3:]):
                sys.exit(status)
            seconds[optim] += [end - start for start, end in pairwise(starts[1:])]  # The first step allocates.
        ratio = median(whitened / plain for plain, whitened in zip(*seconds.values(), strict=True))
        times = " | ".join(f"{median(values):.2f} s" for values in seconds.values())
        lines.append(f"| {rows} rows of {task} | {times} | {ratio:.2f} |")
    print(*lines, sep="\n", flush=True)


def whole(args: argparse.Namespace, folder: Path) -> None:
    """One run of tuned LoRA, against the study's shortest whitened run that reached its mean loss."""
    results = Results(STORED)
    print("| | Tuned LoRA | Whitened | Its steps | Ratio |\n| --- | --- | --- | --- | --- |")
    for cell in (cell for cell in questions.CELLS if cell.task in args.tasks):
        tuned = questions.tuned_baseline(results, cell)
        loss, by_length = mean(questions.over_seeds(results, tuned)), questions.whitened_by_length(results, cell)
        steps = min((steps for steps, losses in by_length.items() if mean(losses) <= loss), default=cell.steps)
        runs = (tuned, replace(cell, variant="whitened", steps=steps))
        plain, whitened = (_seconds("trainer.sft", replace(run, seed=1).keys(args.data), folder) for run in runs)
        length = f"{steps}" + ", short of that loss" * (mean(by_length[steps]) > loss)
        print(f"| {title(cell)} | {plain:.0f} s | {whitened:.0f} s | {length} | {whitened / plain:.2f} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (init, step, whole)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["banking77", "advising", "gsm8k"], help="for init and whole")
    parser.add_argument("--repeats", type=int, default=1, help="for init")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
