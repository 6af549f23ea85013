"""Arguments, rows and measured commands."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.data.batches.rows import Row
from loraga.job.plan import Plan

ROOT = Path(__file__).parents[2]
TORCH = [ROOT / ".venv-peers" / "bin" / "python", ROOT / "tools" / "bench" / "torch_runs.py"]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    result.add_argument("--data", type=Path, required=True, help="a data file")
    result.add_argument("--src_field", default="question")
    result.add_argument("--tgt_field", default="answer")
    result.add_argument("--prompt_template")
    result.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    result.add_argument("--rows", type=int, default=64, help="rows in the estimate")
    result.add_argument("--threads", type=int, default=1)
    return result


def run_parts(parser: argparse.ArgumentParser, *parts: Callable[[argparse.Namespace, Path], None]) -> None:
    """Run those of a benchmark's `parts` that the command line names, in one scratch folder."""
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="+", choices=by_name)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts:
            by_name[name](args, Path(scratch))


def settings(args: argparse.Namespace, output: Path) -> dict[str, Any]:
    return {
        "model_name_or_path": args.model,
        "dataset_name_or_path": str(args.data),
        "src_field": args.src_field,
        "tgt_field": args.tgt_field,
        "prompt_template": args.prompt_template,
        "loraga_init_samples": args.rows,
        "learning_rate": 5e-4,  # With AdamW, the init is LoRA-GA's alone, as in the other libraries.
        "output_dir": str(output),
        "overwrite_output_dir": True,
        "disable_tqdm": True,
    }


def prepare(values: dict[str, Any], rows_file: Path) -> Plan:
    """Download and convert the model, and write the sample as tokenized rows that any tool can read."""
    plan = Plan(check_config(values, RunConfig))
    plan.convert_model()
    assert plan.request.sample
    with rows_file.open("w") as file:
        for row in plan.request.sample.rows:
            print(json.dumps(as_torch_row(row)), file=file)
    return plan


def as_torch_row(row: Row) -> dict[str, list[int]]:
    """Transformers shifts the labels itself."""
    ids, labels = row.input_ids.tolist(), row.labels.tolist()
    return {"input_ids": [*ids, labels[-1]], "labels": [-100, *labels]}


def command(module: str, values: Mapping[str, Any]) -> list[str]:
    words = [[f"--{key}", value if isinstance(value, str) else json.dumps(value)] for key, value in values.items()]
    return [sys.executable, "-m", module, *(word for pair in words for word in pair)]


def recipe(name: str, output: Path, **values: object) -> list[str]:
    """The command of a shipped recipe, with other `values` for some keys."""
    keys = {"config": str(ROOT / "configs" / f"{name}.yaml"), "output_dir": str(output), "disable_tqdm": True}
    return command(f"trainer.{name}", keys | values)


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def measure(
    words: Sequence[object], threads: int, environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> Cost:
    """The wall time and peak resident memory of a whole command, run in `folder`."""
    variables = {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        **(environment or {}),
    }
    with tempfile.TemporaryFile() as log, tempfile.NamedTemporaryFile() as peak:
        watched = [sys.executable, ROOT / "tools" / "bench" / "peak_memory.py", peak.name, *words]
        start = time.perf_counter()
        status = subprocess.call(list(map(str, watched)), env=variables, cwd=folder, stdout=log, stderr=log)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{words[:3]} failed:\n{log.read().decode()[-3000:]}")
        return Cost(seconds, int(peak.read()))


def manifest(output: Path) -> dict[str, Any]:
    return json.loads((output / "init" / "manifest.json").read_text())


def training_record(output: Path) -> dict[str, Any]:
    """What a finished run's adapter says of its training, such as the rate."""
    return json.loads((output / "adapter" / "loraga.json").read_text())["training"]
