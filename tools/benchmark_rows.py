"""The memory and time of one long row, and the dry run's estimate of that memory.

    python -m tools.benchmark_rows lengths window estimates

`lengths` and `window` run the whole of `loraga sft` with its default init and rate, for three steps of one row. The
model is a random Llama with two layers of width 64, so that attention dominates. In `window`, each token sees 512.
The growth of the resident memory over the first row stands beside the growth that the dry run expects.
The targets are a peak at 12,288 tokens under 400 MB above that at 1,024, and one under 2 GB at 32,768.
`estimates` compares the dry run with the allocator's peaks, which it should meet within 25%.
"""

import argparse
from pathlib import Path
from typing import Any

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.job.memory import resident, stage_memory, training_peak
from loraga.job.model_plan import ModelPlan
from loraga.storage import read_json
from tools import benchmark_memory
from tools.bench import common
from trainer.check import timed

_WINDOW = {"model_type": "mistral", "sliding_window": 512}


def _time_rows(args: argparse.Namespace, folder: Path, **config: Any) -> None:
    model = write_random_model(
        folder / "model", 64, 256, layers=2, num_attention_heads=4, max_position_embeddings=max(args.tokens), **config
    )
    print("\n| Tokens in the row | Peak memory | Growth | Dry run | Step | For each token |\n" + "| --- " * 6 + "|")
    peaks, estimated = [], []
    for tokens in args.tokens:
        output = folder / str(tokens)
        keys = {
            "model_name_or_path": str(model),
            "dataset_name_or_path": str(write_random_rows(folder / f"{tokens}.jsonl", 1, tokens)),
            "output_dir": str(output),
            "max_length": tokens,
            "device": "cpu",
            "per_device_train_batch_size": 1,
            "max_steps": 3,
        }
        cost = common.measure(
            common.command(timed.__name__, keys), args.threads, {"LORAGA_CACHE": str(folder / "cache")}
        )
        peaks.append(cost.peak_bytes / 1e6)
        seconds = read_json(output / timed.MEASURED)["quickest_step_seconds"]
        plan = ModelPlan.make(check_config(keys, RunConfig), "cpu")
        estimated.append(resident(plan, training_peak(plan, stage_memory(plan)[0], 0)) / 1e6)
        sizes = peaks[-1], peaks[-1] - peaks[0], estimated[-1] - estimated[0]
        memory = " | ".join(f"{size:,.0f} MB" for size in sizes)
        print(f"| {tokens:,} | {memory} | {seconds:.2f} s | {1e6 * seconds / tokens:.0f} µs |", flush=True)


def lengths(args: argparse.Namespace, folder: Path) -> None:
    _time_rows(args, folder / "lengths")


def window(args: argparse.Namespace, folder: Path) -> None:
    _time_rows(args, folder / "window", **_WINDOW)


def estimates(args: argparse.Namespace, folder: Path) -> None:
    print("\n" + benchmark_memory.HEADING)
    for number, (model, tokens) in enumerate([("Llama", 2048), ("Llama", 8192), ("Gemma 2", 4096), ("Gemma 4", 4096)]):
        keys = {"max_length": tokens, "per_device_train_batch_size": 1, "loraga_init_samples": 1}
        benchmark_memory.compare(f"{tokens:,} tokens", model, keys, "cpu", folder / f"estimate-{number}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 12288, 32768], help="the rows' lengths")
    parser.add_argument("--threads", type=int, default=1)
    common.run_parts(parser, lengths, window, estimates)


if __name__ == "__main__":
    main()
