"""What a quantized base costs and saves. Run all but `losses` on an otherwise idle machine.

    python -m tools.benchmark_quantized step generate large
    python -m tools.benchmark_quantized losses [--data DATA]

`losses` prints stored results of tools.compare_inits, and with DATA first makes the runs that those lack.
`large` writes 18 GB to the temporary folder.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.console import byte_size
from loraga.job.memory import stage_memory
from loraga.job.model_plan import ModelPlan
from tools.bench import common
from tools.study import report
from tools.study.runs import BASES, STORED, Results

_MODEL = "HuggingFaceTB/SmolLM2-135M"


def step(args: argparse.Namespace, folder: Path) -> None:
    """Whole steps on rows of 256 tokens. The bases take turns, since a machine's speed drifts."""
    os.environ["OMP_NUM_THREADS"] = "1"
    from loraga.compat.cpu import choose_mkl_kernels

    choose_mkl_kernels()
    from trainer import sft
    from trainer.loop import AdapterTrainer

    starts: list[float] = []
    backward = AdapterTrainer.forward_backward

    def timed(trainer: AdapterTrainer, objective: Any, batches: Any) -> Any:
        starts.append(time.perf_counter())
        return backward(trainer, objective, batches)

    def seconds(keys: dict[str, Any]) -> float:
        starts.clear()
        if status := sft.main(common.command("trainer.sft", keys | {"output_dir": tempfile.mkdtemp(dir=folder)})[3:]):
            sys.exit(status)
        return median(end - start for start, end in pairwise(starts[1:]))  # The first step allocates.

    AdapterTrainer.forward_backward = timed  # type: ignore[method-assign, assignment]
    # Only a row's last 32 tokens have a label, since the head's time would hide that of dequantizing.
    rows = [{"input_ids": [*range(n, n + 257)], "labels": [-100] * 225 + [*range(n + 225, n + 257)]} for n in range(20)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = {
        "model_name_or_path": _MODEL,
        "dataset_name_or_path": str(folder / "rows.jsonl"),
        "per_device_train_batch_size": args.rows,
        "lora_init": args.lora_init,
        "loraga_init_samples": 2,
        "max_steps": 4,
        "disable_tqdm": True,
    }
    configs = {base: shared | {"weight_quantize_algo": algorithm} for base, algorithm in BASES.items()}
    rounds = [{base: seconds(keys) for base, keys in configs.items()} for _ in range(args.repeats)]
    print(f"| Base | Weights | Step of {256 * args.rows} tokens | Median ratio to float32 |\n| --- | --- | --- | --- |")
    for base, keys in configs.items():
        (stage,) = stage_memory(ModelPlan.make(check_config(keys, RunConfig), "cpu"))
        own, ratio = median(one[base] for one in rounds), median(one[base] / one["float32"] for one in rounds)
        print(f"| {base} | {byte_size(stage.weights)} | {own:.2f} s | {ratio:.2f} |", flush=True)


def generate(args: argparse.Namespace, folder: Path) -> None:
    """Whole commands that continue 32 prompts by 64 tokens."""
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"src": f"Counting on: {n}, {n + 1},"}) + "\n" for n in range(32)))
    print("| Base | Time | Peak memory |\n| --- | --- | --- |")
    for base, algorithm in BASES.items():
        keys = {"model": _MODEL, "input": str(prompts), "output": str(folder / base), "max_new_tokens": 64}
        keys |= {"weight_quantize_algo": algorithm} if algorithm else {}
        cost = common.measure(common.command("loraga.generate", keys), threads=1)
        print(f"| {base} | {cost.seconds:.0f} s | {byte_size(cost.peak_bytes)} |", flush=True)


def large(args: argparse.Namespace, folder: Path) -> None:
    """One command on a random model of Llama 2 7B's shape: quantizing, the init with the sketch, and a step."""
    model = write_random_model(folder / "model", 4096, 11008, layers=args.layers, shards=2, vocab_size=32000)
    keys = {
        "model_name_or_path": str(model),
        "dataset_name_or_path": str(write_random_rows(folder / "rows.jsonl", 4, length=33)),
        "output_dir": str(folder / "large"),
        "weight_quantize_algo": "nf4",
        "loraga_estimator": "sketch",
        "per_device_train_batch_size": 4,
        "max_steps": 1,
    }
    cost = common.measure(common.command("trainer.sft", keys), threads=2, environment={"LORAGA_CACHE": str(folder)})
    (process,) = common.manifest(folder / "large")["processes"]
    print("| Phase | Time | Peak memory so far |\n| --- | --- | --- |")
    for name, phase in process["phases"].items():
        print(f"| {name} | {phase['seconds']:.0f} s | {byte_size(phase['peak_bytes'])} |")
    print(f"| the whole command | {cost.seconds:.0f} s | {byte_size(cost.peak_bytes)} |")


def losses(args: argparse.Namespace, folder: Path) -> None:
    print(report.bases_table(Results(args.results, args.data)))


def main() -> None:
    parts = {part.__name__: part for part in (step, generate, large, losses)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rows", type=int, default=4, help="for step")
    parser.add_argument("--repeats", type=int, default=3, help="for step")
    parser.add_argument("--lora_init", default="lora_ga", help="for step")
    parser.add_argument("--layers", type=int, default=32, help="for large")
    parser.add_argument("--data", type=Path, help="for losses")
    parser.add_argument("--results", type=Path, default=STORED, help="for losses")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
