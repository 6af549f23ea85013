"""`metrics.jsonl`: one line for each logged step, also across restarts."""

import json
import os
from pathlib import Path
from typing import Any

from loraga.errors import InputError
from loraga.storage import hidden_beside, write_text, writing

METRICS = "metrics.jsonl"


def is_lower_better(metric: str) -> bool:
    return metric.endswith(("loss", "kl", "nll", "drift"))


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The complete lines. A killed run may have left half of one."""
    content = path.read_bytes() if path.is_file() else b""
    lines = []
    for number, text in enumerate(content.split(b"\n")[:-1], 1):
        try:
            if text.strip():
                lines.append(json.loads(text))
        except ValueError as error:
            raise InputError(f"{path}, line {number} is damaged. Restore or remove it.") from error
    return lines


def is_training_log(path: Path) -> bool:
    """Whether there is a file that this package wrote, as far as its lines can tell."""
    try:
        lines = read_metrics(path)
    except InputError:
        return False
    if not lines:
        return path.is_file() and path.stat().st_size == 0
    marks = [{"step", "loss", "learning_rate", "grad_norm"}]
    marks += [{"step", key} for key in ("eval_exact_match", "eval_reward", "eval_margin", "eval_kl")]
    return all(isinstance(line, dict) and any(mark <= line.keys() for mark in marks) for line in lines)


class MetricsLog:
    def __init__(self, path: Path, resumed_step: int | None, *, writes: bool) -> None:
        """Keeps the lines up to `resumed_step`, since the later steps are about to run again."""
        self._path = path
        self._writes = writes
        self.lines = [] if resumed_step is None else read_metrics(path)
        self.forget_after(resumed_step or 0)

    def forget_after(self, step: int) -> None:
        self.lines = [line for line in self.lines if line["step"] <= step]
        if self._writes:
            draft = hidden_beside(self._path, "partial")
            write_text(draft, "".join(map(_encoded, self.lines)))
            with writing(self._path):
                draft.replace(self._path)

    def record(self, step: int, values: dict[str, Any]) -> None:
        """Add `values` to the line of `step`."""
        outdated = 0
        if self.lines and self.lines[-1]["step"] == step:
            outdated = len(_encoded(self.lines[-1]))
        else:
            self.lines.append({"step": step})
        self.lines[-1] |= values
        if self._writes:
            with writing(self._path), self._path.open("r+b") as file:
                file.seek(-outdated, os.SEEK_END)
                file.write(_encoded(self.lines[-1]).encode())
                file.truncate()


def _encoded(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"
