"""Checks the automatic rate of DPO, GRPO and distillation: each recipe runs at multiples of it.

python -m tools.benchmark_rates dpo grpo distill
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from loraga.config.method import AUTO_RATE_GAMMA
from tools.bench.common import measure, recipe, training_record
from trainer.metrics import read_metrics

# For each recipe, these are a metric to average over the steps, and the held-out ones to report at the end.
# Distillation's steps all have new prompts, and a third of them sample far more tokens than its evaluation does.
METRICS = {
    "dpo": ("loss", ["eval_loss", "eval_accuracy", "eval_chosen_nll", "eval_drift"]),
    "grpo": ("reward", ["eval_reward", "eval_drift"]),
    "distill": ("kl", ["eval_kl", "eval_drift"]),
}


def _row(name: str, multiple: float, keys: dict[str, Any]) -> float:
    """Run the recipe, print its row of the table, and return its rate."""
    averaged, held_out = METRICS[name]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch)
        measure(recipe(name, output, evaluation_strategy="no", **keys), threads=1)
        rate = training_record(output)["learning_rate"]
        first, *steps = read_metrics(output / "metrics.jsonl")
    values = [step[averaged] for step in steps]
    means = f"{mean(values):.3f} | {mean(values[-len(values) // 3 :]):.3f}"
    changes = " | ".join(f"{first[key]:.3f} to {steps[-1][key]:.3f}" for key in held_out)
    print(f"| {multiple:g} | {rate:.2g} | {means} | {changes} |", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="+", choices=METRICS)
    parser.add_argument("--multiples", nargs="*", type=float, default=[0.25, 4])
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    for name in args.recipes:
        averaged, held_out = METRICS[name]
        headings = [name, "Rate", f"Mean {averaged}", "In the last third", *held_out]
        print(f"\n| {' | '.join(headings)} |\n|" + " --- |" * len(headings))
        automatic = _row(name, 1, {"seed": args.seed, "learning_rate": "auto"})
        same_method = {"seed": args.seed, "optim": "whitened", "loraga_stable_gamma": AUTO_RATE_GAMMA["lora_ga"]}
        for multiple in args.multiples:
            _row(name, multiple, same_method | {"learning_rate": multiple * automatic})


if __name__ == "__main__":
    main()
