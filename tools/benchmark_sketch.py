"""The sketch against the exact estimator: captured energy, training loss, and memory at a 7B model's width.

    python -m tools.benchmark_sketch --data gsm8k/train.jsonl energy training memory

`energy` needs the environment that `make test-peers` creates.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import mean

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.console import byte_size
from tools.bench import common
from tools.benchmark_init import captured_energy
from trainer.metrics import read_metrics

ESTIMATORS = ("exact", "sketch")


def _run(module: str, args: argparse.Namespace, folder: Path, estimator: str, **values: object) -> common.Cost:
    settings = common.settings(args, folder / estimator) | {"loraga_estimator": estimator} | values
    return common.measure(common.command(module, settings), args.threads)


def energy(args: argparse.Namespace, folder: Path) -> None:
    for estimator in ESTIMATORS:
        _run("loraga.init", args, folder, estimator)
    files = {estimator: folder / estimator / "init" / "init.safetensors" for estimator in ESTIMATORS}
    print("| Estimator | Captured energy, mean | Worst module |\n| --- | --- | --- |")
    for estimator, shares in captured_energy(args.model, folder / "sample.jsonl", files).items():
        print(f"| {estimator} | {mean(shares):.3%} | {min(shares):.3%} |", flush=True)


def training(args: argparse.Namespace, folder: Path) -> None:
    """Both see the same rows at each step, each for the first time."""
    print(f"| Estimator | Loss at step 1 | Mean of the last 5 of {args.steps} steps |\n| --- | --- | --- |")
    for estimator in ESTIMATORS:
        _run("trainer.sft", args, folder, estimator, max_steps=args.steps)
        losses = [line["loss"] for line in read_metrics(folder / estimator / "metrics.jsonl")]
        print(f"| {estimator} | {losses[0]:.4f} | {mean(losses[-5:]):.4f} |", flush=True)


def memory(args: argparse.Namespace, folder: Path) -> None:
    """Three random layers of Llama 2 7B's shape."""
    model = write_random_model(folder / "model", 4096, 11008, layers=3)
    data = write_random_rows(folder / "rows.jsonl")
    values = {
        "model_name_or_path": str(model),
        "dataset_name_or_path": str(data),
        "src_field": None,
        "tgt_field": None,
    }
    print("| Estimator | Gradient state | Peak memory |\n| --- | --- | --- |")
    for estimator in ESTIMATORS:
        cost = _run("loraga.init", args, folder / "wide", estimator, **values)
        (process,) = common.manifest(folder / "wide" / estimator)["processes"]
        print(
            f"| {estimator} | {byte_size(process['gradient_bytes'])} | {byte_size(cost.peak_bytes)} |",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (energy, training, memory)}
    parser = common.parser(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--steps", type=int, default=20, help="for training")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common.prepare(common.settings(args, Path(scratch)), Path(scratch, "sample.jsonl"))
        for name in args.parts:
            if name == "memory":  # its model should not stay in the user's cache
                os.environ["LORAGA_CACHE"] = scratch
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
