"""Training and generation beside PEFT and Transformers, as whole commands on one thread.

    python -m tools.benchmark_peft --data DATA sft prefix loss generate

DATA is the folder that tools.compare_inits takes. It needs the environment that `make test-peers` creates. PEFT gets
the same rows in the same steps, already tokenized. tools.benchmark_init compares the init.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from loraga.base.hub import locate
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.storage import write_json, write_lines
from tools.bench import common
from tools.bench.common import TORCH
from tools.bench.steps import peer_dtypes
from tools.study import questions
from tools.study.runs import STORED, TASKS, Results, Run, write_held_out
from trainer.plan import SFTPlan

MODEL = "HuggingFaceTB/SmolLM2-135M"


def _some_rows(data: Path, task: str, count: int, folder: Path) -> Path:
    """Rows from all over the task's training file."""
    with (data / task / TASKS[task].train).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file) if TASKS[task].train.endswith(".csv") else map(json.loads, file))
    write_lines(path := folder / f"{task}.jsonl", map(json.dumps, islice(rows[:: len(rows) // count], count)))
    return path


def _plan(keys: dict[str, Any], folder: Path) -> SFTPlan:
    plan = SFTPlan(check_config(keys | {"output_dir": str(folder / "planned")}, RunConfig))
    plan.convert_model()  # No timed command should have to.
    return plan


def _torch_output(task: str, job: dict[str, Any], folder: Path, *words: object) -> Any:
    write_json(folder / "job.json", job)
    command = map(str, [*TORCH, task, locate(MODEL), folder / "job.json", *words])
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.run(list(command), capture_output=True, check=True, env=environment).stdout)


def _train_ours(keys: dict[str, Any], output: Path) -> common.Cost:
    return common.measure(common.command("trainer.sft", keys | {"output_dir": str(output)}), threads=1)


def _train_peft(plan: SFTPlan, folder: Path, *, padded: bool, dtype: str = "float32") -> common.Cost:
    config, steps = plan.config, plan.steps
    job = {
        "steps": [[common.as_torch_row(steps.rows[i]) for i in steps.indices(step)] for step in range(steps.total)],
        "rate": config.learning_rate,
        "beta1": config.adam_beta1,
        "warmup_steps": int(config.warmup_ratio * steps.total),
        "padded": padded,
        "dtype": dtype,
    }
    write_json(folder / "job.json", job)
    return common.measure([*TORCH, "train", locate(MODEL), folder / "job.json", folder / "peft"], threads=1)


def _compare_training(data: Path, task: str, folder: Path, our_rows: list[int], instructions: str = "") -> None:
    """Steps of four rows. We take `our_rows` of them at a time, and PEFT takes one, or all four with padding."""
    keys = Run(task, "135M", rows=4, steps=12, rate=1e-3).keys(data)
    keys["dataset_name_or_path"] = str(_some_rows(data, task, 48, folder))
    keys["prompt_template"] = instructions + keys["prompt_template"]
    plan = _plan(keys, folder)
    print(f"\n| 48 rows of {task}, {sum(plan.steps.rows.sizes):,} tokens | Rows at a time | Time | Peak memory |")
    print("| --- | --- | --- | --- |")

    def report(name: str, rows: int, cost: common.Cost) -> None:
        print(f"| {name} | {rows} | {cost.seconds:.1f} s | {cost.peak_bytes / 1e9:.2f} GB |", flush=True)

    for rows in our_rows:
        split = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 4 // rows}
        report("loraga", rows, _train_ours(keys | split, folder / f"ours-{rows}"))
    for dtype, rows in product(peer_dtypes(), (1, 4)):
        report(f"PEFT, {dtype}", rows, _train_peft(plan, folder, padded=rows > 1, dtype=dtype))


def sft(data: Path, folder: Path) -> None:
    _compare_training(data, "gsm8k", folder, [2, 4])


def prefix(data: Path, folder: Path) -> None:
    """Each query stands behind the same 200 tokens of instructions."""
    with (data / "banking77" / "train.csv").open(newline="", encoding="utf-8") as file:
        intents = ", ".join(dict.fromkeys(row["category"] for row in csv.DictReader(file)))
    tokenizer = Tokenizer(locate(MODEL))
    tokens = tokenizer.encode(f"Name the intent of a bank customer's query. Some intents are {intents}")[:199]
    _compare_training(data, "banking77", folder, [4], tokenizer.decode_answer(tokens, frozenset()) + "\n")


def loss(data: Path, folder: Path) -> None:
    """PEFT at the study's tuned settings, against the study's shortest whitened run that reached that loss."""
    results, cell = Results(STORED, data, folder), questions.FIRST_CELL
    tuned = replace(questions.tuned_baseline(results, cell), seed=1)
    whitened = replace(questions.shortest_whitened(results, cell) or replace(cell, variant="whitened"), seed=1)
    plan = _plan(tuned.keys(data) | {"eval_dataset_name_or_path": str(write_held_out(tuned, data, folder))}, folder)
    assert plan.eval_rows
    held_out = {"rows": [common.as_torch_row(plan.eval_rows[index]) for index in range(len(plan.eval_rows))]}

    def report(name: str, run: Run, cost: common.Cost, adapter: Path) -> None:
        value = _torch_output("loss", held_out, folder, adapter)
        print(f"| {name} | {run.steps} | {cost.seconds:.0f} s | {value:.3f} |", flush=True)

    print(f"\n| {cell.task}, {cell.rows} rows a step | Steps | Time | Held-out loss |\n| --- | --- | --- | --- |")
    cost = _train_ours(whitened.keys(data), folder / "ours")
    export = {"adapter": str(folder / "ours"), "format": "peft", "output": str(folder / "exported")}
    common.measure(common.command("loraga.export", export), threads=1)
    report("loraga, `whitened`, nothing tuned", whitened, cost, folder / "exported")
    report("PEFT, tuned", tuned, _train_peft(plan, folder, padded=True), folder / "peft")


def generate(data: Path, folder: Path) -> None:
    """Our whole command against Transformers' `generate` call alone, for 32 prompts and 64 greedy tokens."""
    tokenizer = Tokenizer(locate(MODEL))
    print("\n| Prompts | Their tokens | `loraga.generate` | Transformers' `generate` | Equal answers |")
    print("| --- | --- | --- | --- | --- |")
    for task in ("gsm8k", "banking77"):
        template, output = TASKS[task].keys["prompt_template"], folder / f"{task}-answers.jsonl"
        keys = {"model": MODEL, "input": str(_some_rows(data, task, 32, folder)), "output": str(output)}
        cost = common.measure(
            common.command("loraga.generate", keys | {"prompt_template": template, "max_new_tokens": 64}), threads=1
        )
        answers = [json.loads(line) for line in output.read_text(encoding="utf-8").splitlines()]
        prompts = [tokenizer.encode(template.replace("{src}", answer["prompt"])) for answer in answers]
        theirs = _torch_output("generate", {"prompts": prompts, "new_tokens": 64}, folder)
        texts = [tokenizer.decode_answer(tokens, frozenset()) for tokens in theirs["tokens"]]
        equal = sum(text == answer["prediction"] for text, answer in zip(texts, answers, strict=True))
        times = f"{cost.seconds:.1f} s | {theirs['seconds']:.1f} s"
        print(f"| {task} | {sum(map(len, prompts)):,} | {times} | {equal} of {len(answers)} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (sft, prefix, loss, generate)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    args = parser.parse_args()
    if not TORCH[0].exists():
        sys.exit("run `make .venv-peers/installed` first")
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](args.data, Path(scratch))


if __name__ == "__main__":
    main()
