"""What a large data file costs: the time to the third step, a restart, a preview, and the memory of one long row.

    python -m tools.benchmark_files launch restart preview long_row --data gsm8k/train.jsonl

The rows are those of --data, repeated with other numbers in them, so that no two are equal. The model is a random one
of two layers and width 64, with the tokenizer of --model. It trains on one thread, and the data is prepared on all
cores. Each time is that of a whole command, which ends after its third step. Every first launch has an empty cache.
"""

import argparse
import csv
import json
import os
import re
import shutil
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from loraga.base.hub import locate
from loraga.base.random_model import write_random_model
from loraga.storage import read_json
from loraga.workers import usable_cores
from tools.bench import common

FORMS = ("prompt and answer", "chat")
FEW, MANY = 1000, 100_000
LONG_ROW = 16_000_000


class Result(NamedTuple):
    seconds: float
    processor_seconds: float  # This is the sum over all processes.
    peak_bytes: int  # This is that of the largest process.

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s | {self.processor_seconds:.1f} s | {self.peak_bytes / 1e9:.2f} GB"


@cache
def _model(name: str, folder: Path) -> Path:
    source = locate(name, weights=False)
    config = read_json(source / "config.json")
    sizes = {"vocab_size": config["vocab_size"], "num_attention_heads": 2, "max_position_embeddings": 2048}
    model = write_random_model(folder / "model", 64, 128, layers=2, shards=1, **sizes)
    for path in source.glob("*token*"):
        shutil.copy(path, model)
    return model


def _texts(args: argparse.Namespace) -> list[tuple[str, str]]:
    with args.data.open(newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file) if args.data.suffix == ".csv" else map(json.loads, file)
        return [(row[args.src_field], row[args.tgt_field]) for row in rows]


def _line(form: str, prompt: str, answer: str) -> str:
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages} if form == "chat" else {"prompt": prompt, "completion": answer}) + "\n"


def _raised(text: str, amount: int) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + amount), text)


def _rows(args: argparse.Namespace, folder: Path, form: str, count: int) -> Path:
    path, texts = folder / f"{form.split()[0]}-{count}.jsonl", _texts(args)
    if not path.exists():
        with path.open("w") as file:
            for index, (prompt, answer) in enumerate(islice(cycle(texts), count)):
                copy = index // len(texts)
                file.write(_line(form, f"{index}. {_raised(prompt, copy)}", _raised(answer, copy)))
    return path


def _run(args: argparse.Namespace, module: str, form: str, data: Path, *, is_first: bool = True, **more: Any) -> Result:
    folder = data.parent
    if is_first:
        for name in ("out", "cache"):
            shutil.rmtree(folder / name, ignore_errors=True)
    keys = {
        "model_name_or_path": str(_model(args.model, folder)),
        "dataset_name_or_path": str(data),
        "output_dir": str(folder / "out"),
        "chat_template": args.chat_template if form == "chat" else "none",
        "max_length": 1024,
        "learning_rate": 1e-4,
        "loraga_init_samples": 8,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "max_steps": 3,
        "device": "cpu",
    }
    before = os.times()
    cost = common.measure(common.command(module, keys | more), 1, {"LORAGA_CACHE": str(folder / "cache")})
    after = os.times()
    processor_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Result(cost.seconds, processor_seconds, cost.peak_bytes)


def _heading(what: str) -> None:
    print(f"\n| {what}, on {usable_cores()} cores | Time | Processor time | Peak memory |\n| --- | --- | --- | --- |")


def launch(args: argparse.Namespace, folder: Path) -> None:
    _heading("First launch")
    for form in args.forms:
        few, many = (_run(args, "trainer.sft", form, _rows(args, folder, form, count)) for count in (FEW, MANY))
        print(f"| {form}, {FEW:,} rows | {few} |\n| {form}, {MANY:,} rows | {many} |")
        print(f"| the difference, which should be within 15 s | {many.seconds - few.seconds:.1f} s | | |", flush=True)


def restart(args: argparse.Namespace, folder: Path) -> None:
    _heading(f"{args.rows:,} rows")
    for form in args.forms:
        data = _rows(args, folder, form, args.rows)
        print(f"| {form}, first launch | {_run(args, 'trainer.sft', form, data)} |", flush=True)
        resumed = _run(args, "trainer.sft", form, data, is_first=False, max_steps=6)
        print(f"| {form}, restart, which should be within 30 s | {resumed} |", flush=True)


def preview(args: argparse.Namespace, folder: Path) -> None:
    _heading("Preview of one row")
    for form in args.forms:
        for count in (FEW, args.rows):
            result = _run(args, "loraga.preview", form, _rows(args, folder, form, count), rows=1)
            print(f"| {form}, {count:,} rows | {result} |", flush=True)


def long_row(args: argparse.Namespace, folder: Path) -> None:
    _heading(f"A row of {LONG_ROW:,} characters")
    prose = " ".join(prompt for prompt, _ in _texts(args) if prompt.isascii()).replace('"', "'")
    text, path = (prose * (LONG_ROW // len(prose) + 1))[:LONG_ROW], folder / "long.jsonl"
    rows = {"a short row instead": ("Why?", "So."), "in the prompt": (text, "So."), "in the answer": ("Why?", text)}
    for form in args.forms:
        for name, (prompt, answer) in rows.items():
            path.write_text(_line(form, prompt, answer))
            print(f"| {form}, {name} | {_run(args, 'trainer.sft', form, path)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines or CSV of prompts and answers")
    parser.add_argument("--src_field", default="question")
    parser.add_argument("--tgt_field", default="answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="its tokenizer is used")
    parser.add_argument("--chat_template", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows in the restart and the preview")
    common.run_parts(parser, launch, restart, preview, long_row)


if __name__ == "__main__":
    main()
