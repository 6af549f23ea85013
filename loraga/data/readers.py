"""Reads a data file as records, each with the line that it starts on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loraga.errors import InputError

Record = dict[str, Any]


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    try:
        with path.open("rb") as file:
            for line, raw in enumerate(file, 1):
                if not raw.strip():
                    continue
                try:
                    record = json.loads(raw)
                except ValueError as error:
                    raise InputError(f"{path}, line {line}: not valid JSON ({error})") from error
                if not isinstance(record, dict):
                    raise InputError(f"{path}, line {line}: a row must be a JSON object")
                yield line, record
    except OSError as error:
        raise InputError(f"could not read {path}: {error.strerror}") from error
