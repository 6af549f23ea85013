"""Reads and checks every row of the data files, and keeps the examples on disk."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from loraga.data.columns import Fields, Remark
from loraga.data.examples import parse_record, unused_values
from loraga.data.readers import UNLOADED, Record, read_records
from loraga.data.spool import Spool
from loraga.errors import InputError, errors_at

_MOST_REMARKS = 20  # Further remarks about the same data set are dropped.


@dataclass(frozen=True)
class Reading:
    """How the files are read."""

    encoding: str | None = None  # of text that isn't Unicode
    keeps_blank_rows: bool = False  # A row whose values are all empty then counts as one with an empty prompt.
    earlier_rules: bool = False  # Rows are read as the first release read them. See `earlier_rules.py`.


@dataclass
class Loaded:
    examples: Spool = field(default_factory=Spool)  # Each is the JSON of a place, an example and its file's number.
    remarks: dict[Remark, Path] = field(default_factory=dict)  # Each has the first file to which it applies.

    def add_remark(self, path: Path, text: str, is_warning: bool = True) -> None:
        if len(self.remarks) < _MOST_REMARKS:
            self.remarks.setdefault(Remark(text, is_warning), path)

    @property
    def warnings(self) -> list[str]:
        return [f"{path}: {remark.text}" for remark, path in self.remarks.items() if remark.is_warning]

    @property
    def hints(self) -> list[str]:
        return [f"{path}: {remark.text}" for remark, path in self.remarks.items() if not remark.is_warning]


def load_examples(paths: Sequence[Path], fields: Fields, vocab_size: int, reading: Reading) -> Loaded:
    loaded = Loaded()
    # A column called text is plain text in a row without an answer, and otherwise the prompt. Rows must not mix both.
    text_is_plain: set[bool] = set()
    for number, path in enumerate(paths):
        before, last, say = len(loaded.examples), {}, partial(loaded.add_remark, path)
        for place, record in read_records(
            path, fields.used_columns, reading.encoding, say, as_stored=reading.earlier_rules
        ):
            if all(value in (None, "", UNLOADED) for value in record.values()):
                if reading.keeps_blank_rows and record:
                    loaded.examples.append(json.dumps([place, {"messages": []}, number]).encode())
                continue
            with errors_at(f"{path}, {place}"):
                remarks = fields.unread(record)
                example = parse_record(record, fields, vocab_size, earlier_rules=reading.earlier_rules)
                if "text" in example or fields.roles(list(record)).get("src", "").strip().lower() == "text":
                    text_is_plain.add("text" in example)
                if len(text_is_plain) > 1:
                    raise InputError("some rows have an answer beside their text, and others have none")
                for remark in [*remarks, *map(Remark, unused_values(record, fields, example))]:
                    say(remark.text, remark.is_warning)
            loaded.examples.append(json.dumps([place, example, number]).encode())
            last = record
        if len(loaded.examples) == before:
            raise InputError(f"{path} is empty: it has no rows")
        if len(loaded.examples) == before + 1 and last:
            _refuse_columns(last, fields, path)
    return loaded


def _refuse_columns(only_row: Record, fields: Fields, path: Path) -> None:
    """Lists under `src` and `tgt` are PaddleNLP's turns. Under other names, they may as well be whole columns."""
    column = fields.roles(list(only_row)).get("src", "src")
    prompts = only_row.get(column)
    if column.strip().lower() != "src" and isinstance(prompts, list) and prompts[1:] and isinstance(prompts[0], str):
        raise InputError(
            f"{path} is ambiguous: its one object may be {len(prompts)} rows stored by column, or one conversation. "
            "Write an object for each row, as pandas does with orient='records', or call the turns src and tgt."
        )
