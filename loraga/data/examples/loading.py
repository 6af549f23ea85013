"""Reads and checks every row of the data files, and keeps the examples on disk."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from loraga.data.examples.columns import Fields, Remark
from loraga.data.examples.records import Example, parse_record, prompt_of, unused_values
from loraga.data.examples.values import map_texts
from loraga.data.files.readers import UNLOADED, Record, read_records
from loraga.data.files.spool import Spool
from loraga.errors import InputError, errors_at

_MOST_REMARKS = 20  # Further remarks about the same data set are dropped.


@dataclass(frozen=True)
class Reading:
    """How the files are read."""

    encoding: str | None = None  # of text files; by default they are Unicode
    keeps_blank_rows: bool = False  # A row whose values are all empty then counts as one with an empty prompt.


@dataclass
class Loaded:
    examples: Spool = field(default_factory=Spool)  # Each is the JSON of a place, an example and its file's number.
    remarks: dict[Remark, Path] = field(default_factory=dict)  # Each has the first file to which it applies.
    copies: array = field(default_factory=lambda: array("Q"))  # Examples that are alike have the same number here,
    prompts: array = field(default_factory=lambda: array("Q"))  # and those that share their prompt have it here.
    source_digest: str = ""  # This covers the records as the files hold them, whatever is made of them.
    has_text: bool = False  # Otherwise all rows came tokenized.

    def add(self, place: str, example: Example, file_number: int) -> None:
        self.examples.append(json.dumps([place, example, file_number]).encode())
        self.copies.append(_hashed({key: value for key, value in example.items() if key != "for_reward"}))
        self.prompts.append(_hashed(prompt_of(example)))
        self.has_text |= "input_ids" not in example

    def add_remark(self, path: Path, text: str, is_warning: bool = True) -> None:
        if len(self.remarks) < _MOST_REMARKS:
            self.remarks.setdefault(Remark(text, is_warning), path)

    @property
    def warnings(self) -> list[str]:
        return [f"{path}: {remark.text}" for remark, path in self.remarks.items() if remark.is_warning]

    @property
    def hints(self) -> list[str]:
        return [f"{path}: {remark.text}" for remark, path in self.remarks.items() if not remark.is_warning]


def _hashed(value: object) -> int:
    """Case and the amount of white space make no difference."""
    text = json.dumps(map_texts(value, lambda text: " ".join(text.casefold().split())), sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def load_examples(paths: Sequence[Path], fields: Fields, vocab_size: int, reading: Reading) -> Loaded:
    loaded, source = Loaded(), hashlib.sha256()
    # A column called text is plain text in a row without an answer, and otherwise the prompt. Rows must not mix both.
    text_is_plain: set[bool] = set()
    for number, path in enumerate(paths):
        before, last, say = len(loaded.examples), {}, partial(loaded.add_remark, path)
        has_prompts = False
        for place, record in read_records(path, fields.used_columns, reading.encoding, say):
            if _is_blank(record, fields):
                if reading.keeps_blank_rows and record:
                    loaded.add(place, {"messages": []}, number)
                continue
            with errors_at(f"{path}, {place}"):
                remarks = fields.unread(record)
                example = parse_record(record, fields, vocab_size)
                if "text" in example or fields.roles(list(record)).get("src", "").strip().lower() == "text":
                    text_is_plain.add("text" in example)
                if len(text_is_plain) > 1:
                    raise InputError("some rows have an answer beside their text, and others have none")
                for remark in [*remarks, *map(Remark, unused_values(record, fields, example))]:
                    say(remark.text, remark.is_warning)
            loaded.add(place, example, number)
            source.update(ascii([value for value in record.values() if value is not UNLOADED]).encode())
            has_prompts = has_prompts or "src" not in fields.roles(list(record)) or _has_prompt(example)
            last = record
        if len(loaded.examples) == before:
            raise InputError(f"{path} is empty: it has no rows")
        if last and not has_prompts:
            column = fields.roles(list(last))["src"]
            raise InputError(
                f"{path}: the prompt's column {column!r} is empty in every row. Name the right one in src_field or, to "
                "learn text that has no prompt, set text_field."
            )
        if len(loaded.examples) == before + 1 and last:
            _refuse_columns(last, fields, path)
    loaded.source_digest = source.hexdigest()
    return loaded


def _is_blank(record: Record, fields: Fields) -> bool:
    filled = [name for name, value in record.items() if value not in (None, "", UNLOADED)]
    return all(
        isinstance(record[name], dict) and name not in (fields.used_columns(list(record)) or record) for name in filled
    )


def _has_prompt(example: Example) -> bool:
    said = [message["content"] for message in example["messages"] if message["role"] == "user"]
    return not said or any(map(str.strip, said))  # A list of messages may have only a system prompt.


def _refuse_columns(only_row: Record, fields: Fields, path: Path) -> None:
    """Lists under `src` and `tgt` are PaddleNLP's turns. Under other names, they may as well be whole columns."""
    column = fields.roles(list(only_row)).get("src", "src")
    prompts = only_row.get(column)
    if column.strip().lower() != "src" and isinstance(prompts, list) and prompts[1:] and isinstance(prompts[0], str):
        raise InputError(
            f"{path} is ambiguous: its one object may be {len(prompts)} rows stored by column, or one conversation. "
            "Write an object for each row, as pandas does with orient='records', or call the turns src and tgt."
        )
