"""`metrics.jsonl`: one line for each logged step, also across restarts."""

import json
import os
from pathlib import Path
from typing import Any

from loraga.errors import InputError
from loraga.storage import write_text, writing


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The complete lines. A killed run may have left half of one."""
    content = path.read_bytes() if path.exists() else b""
    lines = []
    for number, text in enumerate(content.split(b"\n")[:-1], 1):
        try:
            lines += [json.loads(text)] if text.strip() else []
        except ValueError as error:
            raise InputError(f"{path}, line {number} is damaged. Restore or remove it.") from error
    return lines


class MetricsLog:
    def __init__(self, path: Path, resumed_step: int | None, *, writes: bool) -> None:
        """Keeps the lines up to `resumed_step`, since the later steps are about to run again."""
        self._path = path
        self._writes = writes
        self.lines = (
            [] if resumed_step is None else [line for line in read_metrics(path) if line["step"] <= resumed_step]
        )
        if writes:
            draft = path.with_name(f".{path.name}.partial")
            write_text(draft, "".join(map(_encoded, self.lines)))
            with writing(path):
                draft.replace(path)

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
