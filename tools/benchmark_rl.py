"""The shipped GRPO and PPO recipes: their reward beside standard LoRA's, and what a refit costs.

    python -m tools.benchmark_rl --output outputs/rl curves refit

`curves` writes rl.png, and goes on where it was if it is stopped. `refit` needs glibc.
"""

import argparse
import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from loraga.console import byte_size
from tools.bench.common import ROOT, command
from trainer.metrics import read_metrics

ALGORITHMS = ("grpo", "ppo")
INITS = ("lora_ga", "standard")


def _recipe(algorithm: str, output: Path, **values: object) -> list[str]:
    files = {"config": ROOT / "configs" / f"{algorithm}.yaml", "dataset_name_or_path": ROOT / "configs" / "counts"}
    paths = {key: str(path) for key, path in (files | {"output_dir": output}).items()}
    return command(f"trainer.{algorithm}", paths | values | {"disable_tqdm": True})


def curves(args: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = dict(zip(ALGORITHMS, figure.subplots(1, 2, sharey=True), strict=True))
    table = ["| | Init | Seed | Held-out reward before | After | Largest gen_kl_error |", "| --- " * 6 + "|"]
    for algorithm, init, seed in itertools.product(ALGORITHMS, INITS, args.seeds):
        folder = args.output / f"{algorithm}-{init}-{seed}"
        subprocess.run(_recipe(algorithm, folder, lora_init=init, seed=seed), check=True)
        first, *steps = read_metrics(folder / "metrics.jsonl")
        label = init if seed == args.seeds[0] else None
        points = ([line[key] for line in steps] for key in ("step", "reward"))
        panels[algorithm].plot(*points, color=f"C{INITS.index(init)}", marker=".", label=label)
        table.append(
            f"| {algorithm.upper()} | {init} | {seed} | {first['eval_reward']:.2f} | {steps[-1]['eval_reward']:.2f} "
            f"| {max(line['gen_kl_error'] for line in steps):.0e} |"
        )
    for algorithm, axes in panels.items():
        axes.set(title=algorithm.upper(), xlabel="step", ylabel="mean reward of the step's rollouts")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(args.output / "rl.png", dpi=100)
    print("\n".join(table))


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`. Resident memory would hide a refit, since freed blocks are used again."""

    _fields_ = (("counters", ctypes.c_size_t * 10),)

    @classmethod
    def in_use(cls) -> int:
        read = ctypes.CDLL(None).mallinfo2
        read.restype = cls
        counters = read().counters
        return counters[4] + counters[7]  # in mapped blocks, and in the heap


def refit(args: argparse.Namespace) -> None:
    """GRPO's recipe in this process, with each engine. The memory is the trainer's process's."""
    from loraga.compat import cpu

    cpu.choose_mkl_kernels()
    from trainer import grpo
    from trainer.rl import rollouts

    stream, growth = rollouts.engine_weights, []

    def measured(model: Any) -> Iterator[Any]:
        before = peak = _Heap.in_use()
        for item in stream(model):
            peak = max(peak, _Heap.in_use())
            yield item
        growth.append(peak - before)

    rollouts.engine_weights = measured
    table = ["| Engine | Step, with its refit | Refit | Added memory during a refit |", "| --- " * 4 + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        for engine in ("local", "process"):
            output = Path(scratch, engine)
            keys = {"rollout_engine": engine, "max_steps": 5, "do_eval": False, "loraga_init_samples": 32}
            if status := grpo.main(_recipe("grpo", output, **keys)[3:]):
                sys.exit(status)
            lines = read_metrics(output / "metrics.jsonl")
            step, own = (median(line[key] for line in lines) for key in ("step_seconds", "refit_seconds"))
            table.append(f"| {engine} | {step:.2f} s | {own:.2f} s | {byte_size(max(growth[-5:]))} |")
    print("\n".join(table))


def main() -> None:
    parts = {part.__name__: part for part in (curves, refit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--output", type=Path, default=Path("outputs/rl"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 43])
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
