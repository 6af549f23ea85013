"""What a run learns and what it forgets with no key set, on SmolLM2-135M.

    python -m tools.benchmark_defaults --data DATA banking77 narrow

DATA is the folder that tools.compare_inits takes. Forgetting is the rise of the loss on GSM8K's first test questions,
read as plain text.
"""

import argparse
import contextlib
import io
import json
import random
import string
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from tools.bench.common import command, run_parts, training_record
from tools.study.runs import TASKS, Run, write_held_out
from trainer import sft
from trainer.metrics import read_metrics

Keys = dict[str, Any]
SETTINGS: dict[str, Keys] = {
    "default": {},
    "whitened": {"lora_init": "whitened"},
    "standard": {"lora_init": "standard"},
    "lora_one": {"lora_init": "lora_one"},
    "tuned LoRA": {"lora_init": "standard", "learning_rate": 4e-3, "adam_beta1": 0.6, "warmup_ratio": 0.1},
    "rate 5e-4": {"learning_rate": 5e-4},
}
_SUMS = [(f"{a} + {b} =", f" {a + b}") for a in range(10) for b in range(10)]
_LETTERS = string.ascii_lowercase
NARROW = {
    "100 sums": _SUMS,
    "5 sums, 13 times": random.Random(0).sample(_SUMS, 5) * 13,
    "odd or even": [(f"{number} is", " odd" if number % 2 else " even") for number in range(100)],
    "later letters": [
        (f"{k} after {_LETTERS[i]}:", f" {_LETTERS[(i + k) % 26]}") for i in range(26) for k in (1, 2, 3)
    ],
}
_OTHER_QUESTIONS = 12


def _write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _run(keys: Keys) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if sft.main(command("", keys | {"disable_tqdm": True, "save_strategy": "no"})[3:]):
            raise SystemExit(f"this run failed: {keys}")


def _loss(keys: Keys, rows: Path) -> float:
    """The loss of the adapter in `output_dir`, or of the base model if there is none."""
    _run(keys | {"do_train": False, "eval_dataset_name_or_path": str(rows)})
    return read_metrics(Path(keys["output_dir"], "evaluations.jsonl"))[-1]["eval_loss"]


def _train(keys: Keys, args: argparse.Namespace, folder: Path) -> tuple[Keys, str, float]:
    """The run's whole config, its rate as text, and its forgetting."""
    questions = read_metrics(args.data / "gsm8k" / "test.jsonl")[:_OTHER_QUESTIONS]
    other = _write(folder / "other.jsonl", [{"text": row["question"]} for row in questions])
    keys = keys | {"max_steps": 40, "seed": args.seed, "output_dir": tempfile.mkdtemp(dir=folder)}
    before = _loss(keys | {"output_dir": tempfile.mkdtemp(dir=folder)}, other)
    _run(keys)
    training = training_record(Path(keys["output_dir"]))
    rate = training["learning_rate"]
    first_rate = (training["auto_rate"] or {}).get("value", rate)
    return keys, f"{1e3 * rate:g}" + ", after going back" * (rate != first_rate), _loss(keys, other) - before


def banking77(args: argparse.Namespace, folder: Path) -> None:
    held_out = write_held_out(Run("banking77", "135M", 16, 40, seed=1), args.data, folder)
    keys = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
        "dataset_name_or_path": str(args.data / "banking77" / "train.csv"),
        "per_device_train_batch_size": 16,
    }
    if not args.bare:
        keys |= TASKS["banking77"].keys
    print("| | Rate | Held-out loss | Forgetting |\n| --- | --- | --- | --- |")
    for name in args.settings or SETTINGS:
        run, rate, forgetting = _train(keys | SETTINGS[name], args, folder)
        print(f"| {name} | {rate} | {_loss(run, held_out):.3f} | {forgetting:.2f} |", flush=True)


def narrow(args: argparse.Namespace, folder: Path) -> None:
    print(
        "| Rows | | Rate | First loss | Highest later one | Mean of the last five | Forgetting |" + "\n|" + " --- |" * 7
    )
    for task, pairs in NARROW.items():
        data = _write(folder / "narrow.jsonl", [{"src": src, "tgt": tgt} for src, tgt in pairs])
        keys = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset_name_or_path": str(data)}
        for name in args.settings or ("default", "whitened"):
            run, rate, forgetting = _train(keys | {"chat_template": "none"} | SETTINGS[name], args, folder)
            first, *later = (line["loss"] for line in read_metrics(Path(run["output_dir"], "metrics.jsonl")))
            losses = f"{first:.2f} | {max(later):.2f} | {mean(later[-5:]):.2f}"
            print(f"| {task} | {name} | {rate} | {losses} | {forgetting:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--bare", action="store_true", help="banking77's queries get no prompt template")
    parser.add_argument("--seed", type=int, default=42)
    run_parts(parser, banking77, narrow)


if __name__ == "__main__":
    main()
