"""The time of one step of standard LoRA at rank 8, ours and PEFT's. Each row of a tokenized file is one step."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from loraga.storage import read_json, write_json
from tools.bench import common
from trainer.check import timed

_RATE = 1e-4


class Step(NamedTuple):
    seconds: float  # This is the quickest step after the first. The heap still grows in the second.
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s | {self.peak_bytes / 1e9:.2f} GB"


def _read(rows: Path) -> list[dict[str, list[int]]]:
    return [json.loads(line) for line in rows.read_text().splitlines()]


def ours(model: Path, rows: Path, scratch: Path, threads: int, **changes: Any) -> Step:
    output, read = scratch / "ours", _read(rows)
    shutil.rmtree(output, ignore_errors=True)
    keys = {
        "model_name_or_path": str(model),
        "dataset_name_or_path": str(rows),
        "output_dir": str(output),
        "max_length": len(read[0]["input_ids"]),
        "target_modules": "all-linear",
        "lora_rank": 8,
        "lora_init": "standard",
        "learning_rate": _RATE,
        "device": "cpu",
        "recompute": False,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "max_steps": len(read),
        "save_strategy": "no",
    }
    command = common.command(timed.__name__, keys | changes)
    cost = common.measure(command, threads, {"LORAGA_CACHE": str(scratch / "cache")})
    return Step(read_json(output / timed.MEASURED)["quickest_step_seconds"], cost.peak_bytes)


def peer_dtypes() -> list[str]:
    """Without the processor's own instructions, a step in bfloat16 takes minutes."""
    return ["float32", "bfloat16"] if "bf16" in Path("/proc/cpuinfo").read_text() else ["float32"]


def peft(model: Path, rows: Path, scratch: Path, threads: int, **options: Any) -> Step:
    """`options` are added to the job of `torch_runs.py`."""
    job = {"steps": [[row] for row in _read(rows)], "rate": _RATE, "beta1": 0.9, "warmup_steps": 0, "padded": True}
    write_json(scratch / "job.json", job | options)
    cost = common.measure([*common.TORCH, "train", model, scratch / "job.json", scratch / "peft"], threads)
    return Step(min(json.loads((scratch / "peft" / "seconds.json").read_text())[1:]), cost.peak_bytes)
