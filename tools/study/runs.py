"""One training run of the study, and the file that keeps every finished run's result."""

import csv
import hashlib
import json
import math
import os
import random
import shutil
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tools.bench.common import command, training_record
from tools.study.full import train_all_weights
from tools.study.other_text import general_rows, write_other_chats, write_unseen
from tools.study.skills import skills_kept
from trainer import sft
from trainer.metrics import read_metrics


@dataclass(frozen=True)
class Task:
    train: str
    held_out: str
    choosing_rows: int  # This many held-out rows choose the settings.
    reported_rows: int  # This many others give the reported loss.
    keys: dict[str, str]


TASKS = {
    "banking77": Task("train.csv", "test.csv", 192, 320, {"prompt_template": "Query: {src}\nIntent:\n"}),
    "advising": Task("train.jsonl", "dev.jsonl", 56, 112, {"prompt_template": "Question: {src}\nSQL:\n"}),
    "gsm8k": Task("train.jsonl", "test.jsonl", 48, 96, {"prompt_template": "Question: {src}\nAnswer:\n"}),
}
_ADAMW = {"optim": "adamw", "warmup_ratio": 0.1, "loraga_init_samples": 64}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {"lora_init": "lora_ga"},
    "default, with chats": {"lora_init": "lora_ga", "dataset_weights": [15, 1]},
    "whitened": {"lora_init": "whitened"},
    "whitened, keeping 0": {"lora_init": "whitened", "keep_other_text": 0},
    "whitened, keeping 2": {"lora_init": "whitened", "keep_other_text": 2},
    "standard": {"lora_init": "standard"} | _ADAMW,
    "standard, with general text": {"lora_init": "standard", "dataset_weights": [15, 1]} | _ADAMW,
    "lora_ga": {"lora_init": "lora_ga", "loraga_stable_gamma": 64} | _ADAMW,
    "full": {"lora_init": "standard"} | _ADAMW,  # These keys give only its rows and its schedule.
}
BASES = {"float32": None, "int8": "weight_only_int8", "NF4": "nf4"}
STORED = Path(__file__).with_name("results.jsonl")  # These are the results that the docs report.
CHOOSING_SEED = 0  # Runs with this seed are scored on the choosing rows, and all others on the reported rows.


@dataclass(frozen=True)
class Run:
    task: str
    model: str
    rows: int
    steps: int
    variant: str = "standard"
    lora_rank: int = 8
    rate: float | None = None  # None is `auto`, unless the variant has a rate.
    beta1: float | None = None
    seed: int = CHOOSING_SEED
    base: str = "float32"

    @property
    def is_chat_model(self) -> bool:
        return self.model.endswith("Instruct")

    def keys(self, data: Path) -> dict[str, Any]:
        """The config, but for `output_dir`."""
        task, chosen = TASKS[self.task], {"learning_rate": self.rate, "adam_beta1": self.beta1}
        keys = {
            "model_name_or_path": f"HuggingFaceTB/SmolLM2-{self.model}",
            "dataset_name_or_path": str(data / self.task / task.train),
            "per_device_train_batch_size": self.rows,
            "max_steps": self.steps,
            "lora_rank": self.lora_rank,
            "weight_quantize_algo": BASES[self.base],
            "seed": self.seed,
            "learning_rate": "auto",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        if not self.is_chat_model:  # It has a template of its own.
            keys |= task.keys
        return keys | VARIANTS[self.variant] | {key: x for key, x in chosen.items() if x is not None}


class PendingError(Exception):
    """The run has no result yet, and this process isn't to make it."""


class Results:
    """Gives a run's result from a JSON Lines file. With `data`, a missing one is made first and appended."""

    def __init__(self, path: Path, data: Path | None = None, scratch: Path = Path("outputs/comparison")) -> None:
        self._path, self._data, self._scratch = path, data, scratch

    def __getitem__(self, run: Run) -> dict[str, Any]:
        if (stored := self._stored(run)) is not None:
            return stored
        if self._data is None:
            raise PendingError
        folder = self._scratch / _short_name(run)
        self._scratch.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder.with_suffix(".lock"), timeout=0):
                if self._stored(run) is None:  # Another copy may have finished it just now.
                    line = json.dumps({"run": asdict(run)} | self._make(run, self._data, folder), separators=(",", ":"))
                    with self._path.open("a", encoding="utf-8") as file:
                        file.write(line + "\n")
                    shutil.rmtree(folder, ignore_errors=True)
        except Timeout:
            raise PendingError from None
        return self[run]

    def loss(self, run: Run) -> float:
        return self[run]["loss"] or math.inf

    def _stored(self, run: Run) -> dict[str, Any] | None:
        return next((line for line in read_metrics(self._path) if Run(**line["run"]) == run), None)

    def _make(self, run: Run, data: Path, folder: Path) -> dict[str, Any]:
        print(run, flush=True)
        keys = run.keys(data) | {"output_dir": str(folder)}
        folder.mkdir(exist_ok=True)
        held_out, unseen = write_held_out(run, data, folder), write_unseen(run.task, data, folder)
        if run.variant == "full":
            return train_all_weights(keys, held_out, unseen)
        if "dataset_weights" in keys:
            model = keys["model_name_or_path"]
            general = write_other_chats(data, folder) if run.is_chat_model else general_rows(model, self._scratch)
            keys["dataset_name_or_path"] = [keys["dataset_name_or_path"], str(general)]
        if run.seed == CHOOSING_SEED and keys["lora_init"] != "standard":  # A sweep's runs share one init.
            shared = self._scratch / f"init-{_short_name(Run(run.task, run.model, 1, 1, run.variant, run.lora_rank))}"
            _execute("loraga.init", keys | {"output_dir": str(shared), "learning_rate": 0})
            keys["loraga_init_path"] = str(shared)
        if not _execute("trainer.sft", keys | {"overwrite_output_dir": True}):
            return {"rate": run.rate, "loss": None}

        # Each evaluation is a command of its own, since a training run would also evaluate the base model.
        scores = _evaluate(keys, held_out)
        base = self._scratch / f"base-{run.task}-{run.model}-{run.base}"  # All runs on one base share its loss.
        with FileLock(base.with_suffix(".lock")):
            known = read_metrics(base / "evaluations.jsonl")
            before = known[-1] if known else _evaluate(keys | {"output_dir": str(base), "eval_drift": False}, unseen)
        after = _evaluate(keys | {"drift_dataset_name_or_path": str(unseen)}, unseen)
        skills = {"skills": skills_kept(keys["model_name_or_path"], folder, folder)} if run.is_chat_model else {}
        return {
            "rate": training_record(folder)["learning_rate"],
            "loss": round(scores["eval_loss"], 4),
            "exact_match": round(scores["eval_exact_match"], 3),
            "own_drift": round(scores["eval_drift"], 4),
            "unseen_drift": round(after["eval_drift"], 4),
            "unseen_rise": round(after["eval_loss"] - before["eval_loss"], 4),
        } | skills


def _evaluate(keys: dict[str, Any], rows: Path) -> dict[str, float]:
    """The scores of the adapter in `output_dir`, or of the base model if there is none."""
    if sft.main(command("", keys | {"do_train": False, "eval_dataset_name_or_path": str(rows)})[3:]):
        raise SystemExit(f"the evaluation of {keys['output_dir']} failed")
    return read_metrics(Path(keys["output_dir"], "evaluations.jsonl"))[-1]


def _short_name(run: Run) -> str:
    return hashlib.sha256(repr(run).encode()).hexdigest()[:12]


def _execute(module: str, keys: dict[str, Any]) -> bool:
    """Run a command on one thread. It gives False if the training diverged, which is a result too."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command(module, keys), env=environment, capture_output=True, text=True, check=False)
    if done.returncode and "Lower learning_rate" not in done.stderr:
        raise SystemExit(f"{module} failed:\n{done.stderr[-3000:]}")
    return not done.returncode


def write_held_out(run: Run, data: Path, folder: Path) -> Path:
    task = TASKS[run.task]
    with (data / run.task / task.held_out).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file) if task.held_out.endswith(".csv") else map(json.loads, file))
    drawn = random.Random(0).sample(rows, task.choosing_rows + task.reported_rows)
    kept = drawn[: task.choosing_rows] if run.seed == CHOOSING_SEED else drawn[task.choosing_rows :]
    path = folder / "scored.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")
    return path
