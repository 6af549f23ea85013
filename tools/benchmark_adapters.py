"""The memory that a merge takes, and the step time that `loraga_keep_base` costs.

python -m tools.benchmark_adapters --data gsm8k/train.jsonl merge keep_base
"""

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.console import byte_size
from tools.bench import common


def merge(args: argparse.Namespace, folder: Path) -> None:
    """A random bfloat16 Llama in 16 shards. The idle process is the same command, showing its help."""
    model = write_random_model(folder / "model", 1024, 2816, layers=16, shards=16)
    values = {
        "model_name_or_path": str(model),
        "dataset_name_or_path": str(write_random_rows(folder / "rows.jsonl")),
    }
    train = common.command("trainer.sft", values | {"output_dir": str(folder / "run"), "max_steps": 1})
    common.measure(train, args.threads, {"LORAGA_CACHE": str(folder)})
    export = [sys.executable, "-m", "loraga.export"]
    idle = common.measure([*export, "--help"], args.threads)
    cost = common.measure(
        [*export, "--adapter", folder / "run", "--format", "merged", "--output", folder / "merged"],
        args.threads,
    )
    sizes = [path.stat().st_size for path in model.glob("*.safetensors")]
    print("| Model | Median shard | Idle | Peak above idle | Time |\n| --- | --- | --- | --- | --- |")
    figures = map(byte_size, (sum(sizes), median(sizes), idle.peak_bytes, cost.peak_bytes - idle.peak_bytes))
    print(f"| {' | '.join(figures)} | {cost.seconds:.1f} s |", flush=True)


def keep_base(args: argparse.Namespace, folder: Path) -> None:
    """Forward and backward time of the same steps, in turns."""
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    from loraga.compat.cpu import choose_mkl_kernels

    choose_mkl_kernels()
    from trainer import sft
    from trainer.loop import AdapterTrainer

    seconds: dict[bool, list[float]] = {False: [], True: []}
    step = AdapterTrainer.forward_backward

    def timed(trainer: AdapterTrainer, *inputs: Any, **options: Any) -> Any:
        start = time.perf_counter()
        loss = step(trainer, *inputs, **options)
        seconds[bool(trainer.config.loraga_keep_base)].append(time.perf_counter() - start)
        return loss

    AdapterTrainer.forward_backward = timed  # type: ignore[method-assign, assignment]
    values = common.settings(args, folder / "steps") | {
        "loraga_init_samples": 4,
        "per_device_train_batch_size": 2,
        "max_steps": 5,
    }
    for keep in (False, True, True, False):
        if status := sft.main(common.command("trainer.sft", values | {"loraga_keep_base": keep})[3:]):
            sys.exit(status)
    ratio = median(kept / offset for offset, kept in zip(seconds[False], seconds[True], strict=True))
    print("| Median step with the offset | With the base kept | Median ratio of equal steps |\n| --- | --- | --- |")
    print(f"| {median(seconds[False]):.2f} s | {median(seconds[True]):.2f} s | {ratio:.3f} |")


def main() -> None:
    parser = common.parser(__doc__)
    common.run_parts(parser, merge, keep_base)


if __name__ == "__main__":
    main()
