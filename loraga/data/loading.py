"""Reads and checks every row of the data files, and keeps the examples on disk."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from loraga.data.columns import LEFT_OUT, Fields
from loraga.data.examples import parse_record, unused_values
from loraga.data.messages import MARKS
from loraga.data.readers import UNLOADED, Record, read_records
from loraga.data.spool import Spool
from loraga.errors import InputError, errors_at

_MOST_REMARKS = 20  # about one data set


@dataclass(frozen=True)
class Reading:
    """How the files are read."""

    encoding: str | None = None  # of text that isn't Unicode
    keeps_blank_rows: bool = False  # A row whose values are all empty then counts as one with an empty prompt.
    earlier_rules: bool = False


@dataclass
class Loaded:
    examples: Spool = field(default_factory=Spool)  # Each is the JSON of a place, an example and its file's number.
    remarks: dict[str, Path] = field(default_factory=dict)  # They say what is not read, and in which file first.

    def remark(self, path: Path, text: str) -> None:
        if len(self.remarks) < _MOST_REMARKS:
            self.remarks.setdefault(text, path)

    def said(self, *, asked_for: bool) -> list[str]:
        """The remarks about what the config asked to leave out, or else the other ones."""
        ending = LEFT_OUT.partition("}")[2]
        return [f"{path}: {text}" for text, path in self.remarks.items() if text.endswith(ending) == asked_for]


def load_examples(paths: Sequence[Path], fields: Fields, vocab_size: int, reading: Reading) -> Loaded:
    loaded, marks = Loaded(), ("weight",) if reading.earlier_rules else MARKS
    text_is_plain: set[bool] = set()  # for the rows that have a column called text
    for number, path in enumerate(paths):
        before, last, say = len(loaded.examples), {}, partial(loaded.remark, path)
        for place, record in read_records(
            path, fields.used_columns, reading.encoding, say, as_stored=reading.earlier_rules
        ):
            if all(value in (None, "", UNLOADED) for value in record.values()):
                if reading.keeps_blank_rows and record:
                    loaded.examples.append(json.dumps([place, {"messages": []}, number]).encode())
                continue
            with errors_at(f"{path}, {place}"):
                remarks = fields.unread(record)
                example = parse_record(record, fields, vocab_size, marks)
                if "text" in example or fields.roles(list(record)).get("src", "").strip().lower() == "text":
                    text_is_plain.add("text" in example)
                if len(text_is_plain) > 1:
                    raise InputError("some rows have an answer beside their text, and others have none")
                for remark in remarks + unused_values(record, fields, example):
                    say(remark)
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
