"""Reads and checks every row of the data files, and keeps the examples on disk."""

import json
from collections.abc import Sequence
from pathlib import Path

from loraga.data.columns import Fields
from loraga.data.examples import parse_record, unused_values
from loraga.data.messages import MARKS
from loraga.data.readers import UNLOADED, Record, read_records
from loraga.data.spool import Spool
from loraga.errors import InputError

_MOST_NOTES = 20  # about the columns of one data set


def load_examples(
    paths: Sequence[Path], fields: Fields, vocab_size: int, encoding: str | None, *, earlier_rules: bool = False
) -> tuple[Spool, list[str]]:
    """Each item is the JSON of a place, its example and its file's number. The notes are about unread columns."""
    examples, kinds = Spool(), set()
    notes: dict[str, str] = {}
    for number, path in enumerate(paths):
        before, last = len(examples), {}
        for place, record in read_records(path, fields.used_columns, encoding, as_stored=earlier_rules):
            if all(value in (None, "", UNLOADED) for value in record.values()):
                continue
            try:
                unread = fields.unread(record)
                example = parse_record(record, fields, vocab_size, ("weight",) if earlier_rules else MARKS)
                unread += unused_values(record, fields, example)
                kinds.add(("text" in example, "text" in map(str.casefold, map(str.strip, record))))
                if {(True, True), (False, True)} <= kinds:
                    raise InputError("some rows have an answer beside their text, and others have none")
            except InputError as error:
                raise InputError(f"{path}, {place}: {error}") from error
            for note in unread:
                if len(notes) < _MOST_NOTES:
                    notes.setdefault(note, f"{path}: {note}")
            examples.append(json.dumps([place, example, number]).encode())
            last = record
        if len(examples) == before:
            raise InputError(f"{path} is empty: it has no rows")
        if len(examples) == before + 1:
            _refuse_columns(last, fields, path)
    return examples, list(notes.values())


def _refuse_columns(only_row: Record, fields: Fields, path: Path) -> None:
    """Lists under `src` and `tgt` are PaddleNLP's turns. Under other names, they may as well be whole columns."""
    column = fields.roles(list(only_row)).get("src", "src")
    prompts = only_row.get(column)
    if column.strip().lower() != "src" and isinstance(prompts, list) and prompts[1:] and isinstance(prompts[0], str):
        raise InputError(
            f"{path} is ambiguous: its one object may be {len(prompts)} rows stored by column, or one conversation. "
            "Write an object for each row, as pandas does with orient='records', or call the turns src and tgt."
        )
