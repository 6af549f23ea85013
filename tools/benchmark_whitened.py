"""What the whitened method costs and saves, side by side. Run it on an otherwise idle machine.

    python -m tools.benchmark_whitened --data DATA init step whole drift

DATA is the folder that tools.compare_inits takes. `whole` first makes the runs of that study that it needs and lacks.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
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
            keys |= {"loraga_init_samples": 64, "keep_other_text": 0}
            seconds[variant].append(_seconds("loraga.init", keys, folder))
        plain, whitened = map(median, seconds.values())
        print(f"| {task} | {plain:.1f} s | {whitened:.1f} s | {whitened / plain:.2f} |", flush=True)


def step(args: argparse.Namespace, folder: Path) -> None:
    """The time from one step's start to the next one's.

    A machine's speed can drift by more than the optimizers differ. So one run repeats its first batch, and they take
    turns. That works because their states have the same shapes.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    from loraga.compat.cpu import choose_mkl_kernels

    choose_mkl_kernels()
    from paddle.optimizer import AdamW

    from loraga.adapter.optimizer import WhitenedOptimizer
    from trainer import sft
    from trainer.loop import AdapterTrainer

    starts: list[float] = []
    batches: list[Any] = []
    backward = AdapterTrainer.forward_backward
    updates = (AdamW._create_optimization_pass, WhitenedOptimizer._create_optimization_pass)

    def in_turn(trainer: AdapterTrainer, *inputs: Any) -> Any:
        WhitenedOptimizer._create_optimization_pass = updates[len(starts) % 2]  # type: ignore[method-assign]
        batches.append(inputs)
        starts.append(time.perf_counter())
        return backward(trainer, *batches[0])

    AdapterTrainer.forward_backward = in_turn  # type: ignore[method-assign, assignment]
    lines = ["| Step | Tokens | AdamW | `whitened` | Median ratio of a pair |", "| --- | --- | --- | --- | --- |"]
    for task, rows, pairs in (("banking77", 4, 20), ("banking77", 16, 10), ("gsm8k", 4, 5)):
        starts.clear()
        batches.clear()
        keys = Run(task, "135M", rows, 2 * pairs + 3, "whitened", rate=1e-6).keys(args.data)
        keys |= {"loraga_init_samples": 4, "keep_other_text": 0, "output_dir": tempfile.mkdtemp(dir=folder)}
        if status := sft.main(common.command("trainer.sft", keys)[3:]):
            sys.exit(status)
        seconds = [end - start for start, end in pairwise(starts[2:])]  # The first pair allocates.
        plain, whitened = seconds[::2], seconds[1::2]
        ratio = median(second / first for first, second in zip(plain, whitened, strict=True))
        times = f"{median(plain):.2f} s | {median(whitened):.2f} s | {ratio:.2f}"
        lines.append(f"| {rows} rows of {task} | {int(batches[0][1][0].labels.size)} | {times} |")
    print(*lines, sep="\n", flush=True)


def whole(args: argparse.Namespace, folder: Path) -> None:
    """One run of tuned LoRA, against the study's shortest whitened run that reached its mean loss."""
    results = Results(STORED, args.data, folder)
    print("| | Tuned LoRA | Whitened | Its steps | Ratio |\n| --- | --- | --- | --- | --- |")
    for cell in (cell for cell in questions.CELLS_WITH_A_LEAD if cell.task in args.tasks):
        shortest = questions.shortest_whitened(results, cell)
        runs = (questions.tuned_baseline(results, cell), shortest or replace(cell, variant="whitened"))
        plain, whitened = (_seconds("trainer.sft", replace(run, seed=1).keys(args.data), folder) for run in runs)
        length = f"{runs[1].steps}" + ", short of that loss" * (shortest is None)
        print(f"| {title(cell)} | {plain:.0f} s | {whitened:.0f} s | {length} | {whitened / plain:.2f} |", flush=True)


def drift(args: argparse.Namespace, folder: Path) -> None:
    """The share of `eval_drift` in a run with nothing set but its length and its held-out rows."""
    os.environ["OMP_NUM_THREADS"] = "1"
    from loraga.compat.cpu import choose_mkl_kernels

    choose_mkl_kernels()
    from trainer import sft
    from trainer.drift import Drift

    seconds: list[float] = []
    measure = Drift.measure

    def timed(*inputs: Any) -> float:
        start, value = time.perf_counter(), measure(*inputs)
        seconds.append(time.perf_counter() - start)
        return value

    Drift.measure = timed  # type: ignore[method-assign, assignment]
    keys = Run("banking77", "135M", 8, args.steps, "default").keys(args.data)
    keys |= {"eval_split": 200, "output_dir": tempfile.mkdtemp(dir=folder)}
    start = time.perf_counter()
    if status := sft.main(common.command("trainer.sft", keys)[3:]):
        sys.exit(status)
    total = time.perf_counter() - start
    print(
        f"{len(seconds)} measures of the drift took {sum(seconds):.1f} s of {total:.0f} s: {sum(seconds) / total:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["banking77", "advising", "gsm8k"], help="for init and whole")
    parser.add_argument("--repeats", type=int, default=1, help="for init")
    parser.add_argument("--steps", type=int, default=400, help="for drift")
    common.run_parts(parser, init, step, whole, drift)


if __name__ == "__main__":
    main()
