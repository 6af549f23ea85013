"""Reads and checks every row of the data, and stores the examples."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from loraga.data.examples.columns import Fields
from loraga.data.examples.pairs import parse_pair
from loraga.data.examples.records import Example, parse_record, prompt_of
from loraga.data.examples.values import folded, map_texts
from loraga.data.files.readers import UNLOADED, Record, Source, read_records
from loraga.errors import InputError
from loraga.workers import map_on_cores

# "example" is the JSON of a place, an example and its source's number. Examples that are alike have the same "hash".
EXAMPLE_COLUMNS = {"example": "binary", "hash": "uint64", "prompt_hash": "uint64"}

_MOST_REMARKS = 20  # Further remarks about the same data set are dropped.
_LEAST_BYTES = 100  # A record takes about this much beside its values.
_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class _Read(NamedTuple):
    source: int
    place: str | None  # None marks the end of the source, and `record` is then its last one that is not blank.
    record: Record
    is_blank: bool
    remarks: list[str]  # The reader has made these since the record before.


class _Checked(NamedTuple):
    """What became of one record, and what the checks of a whole source need to know of it."""

    values: tuple[bytes, int, int] | None  # These are for `EXAMPLE_COLUMNS`. A blank record is stored only on request.
    remarks: list[tuple[str, bool]]  # Each has its text, and whether it is a warning.
    roles: dict[str, str]  # A blank record has none.
    keys: tuple[str, ...] = ()  # These are the example's.
    has_prompt: bool = False


def load_examples(
    sources: Sequence[Source], fields: Fields, vocab_size: int, limit: int | None, append: Callable[..., None]
) -> dict[str, Any]:
    """Append each example, or the first `limit`, as the values of `EXAMPLE_COLUMNS`, and return a summary of them."""
    digest, has_text, is_partial = hashlib.sha256(), False, False
    columns: set[str] = set()  # These are the ones that were read.
    remarks: dict[tuple[str, bool], Source] = {}  # Each has the first source to which it applies.
    # A column called text is plain text in a row without an answer, and otherwise the prompt. Rows must not mix both.
    text_is_plain: set[bool] = set()
    unchecked: deque[_Read] = deque()  # Reading runs ahead of the checks.

    def sized_records() -> Iterator[tuple[_Read, int]]:
        nonlocal is_partial
        total = 0
        for read in _read_all(sources, fields):
            spelt = b""
            if not read.is_blank:
                if total == limit:
                    is_partial = True
                    return
                total += 1
                spelt = ascii([value for value in read.record.values() if value is not UNLOADED]).encode()
                digest.update(spelt)
            unchecked.append(read)
            yield read, len(spelt) + _LEAST_BYTES

    count, has_prompts = 0, False  # These and the roles are of the present source.
    roles: dict[str, str] = {}
    for checked in map_on_cores(partial(_check, sources, fields, vocab_size), sized_records()):
        read = unchecked.popleft()
        source = sources[read.source]
        for remark in checked.remarks:
            if len(remarks) < _MOST_REMARKS:
                remarks.setdefault(remark, source)
        if checked.roles:
            roles, has_prompts = checked.roles, has_prompts or checked.has_prompt
            columns.update(roles.values())
            if "text" in checked.keys or roles.get("src", "").strip().lower() == "text":
                text_is_plain.add("text" in checked.keys)
            if len(text_is_plain) > 1:
                problem = "some rows have an answer beside their text, and others have none"
                raise InputError(f"{source}, {read.place}: {problem}")
        if checked.values:
            count, has_text = count + 1, has_text or "input_ids" not in checked.keys
            append(*checked.values)
        if read.place is None:
            _check_whole(source, count, read.record, roles.get("src", "src"), has_prompts=has_prompts)
            count, has_prompts = 0, False
    return {
        "warnings": [f"{source}: {text}" for (text, is_warning), source in remarks.items() if is_warning],
        "hints": [f"{source}: {text}" for (text, is_warning), source in remarks.items() if not is_warning],
        "digest": digest.hexdigest(),
        "has_text": has_text,
        "columns": sorted(columns),
        "is_partial": is_partial,
    }


def _read_all(sources: Sequence[Source], fields: Fields) -> Iterator[_Read]:
    for number, source in enumerate(sources):
        remarks: list[str] = []
        last_record: Record = {}
        for place, record in read_records(source, fields.used_columns, fields.encoding, remarks.append):
            is_blank = _is_blank(record, fields)
            last_record = last_record if is_blank else record
            yield _Read(number, place, record, is_blank, remarks.copy())
            remarks.clear()
        yield _Read(number, None, last_record, True, remarks)


def _check(sources: Sequence[Source], fields: Fields, vocab_size: int, read: _Read) -> _Checked:
    remarks = [(text, True) for text in read.remarks]
    if read.is_blank:
        is_kept = fields.keeps_blank_rows and read.place and read.record
        return _Checked(_values_of({"messages": []}, read) if is_kept else None, remarks, {})

    def say(text: str, is_warning: bool = True) -> None:
        remarks.append((text, is_warning))

    try:
        example, roles = (parse_pair if fields.pairs else parse_record)(read.record, fields, vocab_size, say)
    except InputError as error:
        raise InputError(f"{sources[read.source]}, {read.place}: {error}") from error
    has_prompt = "src" not in roles or _has_prompt(example)
    return _Checked(_values_of(example, read), remarks, roles, tuple(example), has_prompt)


def _values_of(example: Example, read: _Read) -> tuple[bytes, int, int]:
    # Case, the amount of white space and a reward's values don't keep two examples from being alike.
    alike = {key: value for key, value in example.items() if key != "for_reward"}
    if "input_ids" not in example:
        alike = map_texts(alike, partial(folded, gap=" "))
    stored = json.dumps([read.place, example, read.source]).encode()
    return stored, _hashed(_sorted_json(alike)), _hashed(ascii(prompt_of(alike)))


def _check_whole(source: Source, count: int, last_record: Record, prompt_column: str, *, has_prompts: bool) -> None:
    if not count:
        raise InputError(f"{source} is empty: it has no rows")
    if last_record and not has_prompts:
        raise InputError(
            f"{source}: the prompt's column {prompt_column!r} is empty in every row. Name the right one in "
            "src_field or, to learn text that has no prompt, set text_field."
        )
    if last_record and count == 1:
        _refuse_columns(last_record, prompt_column, source)


def begins_with_pair(source: Source, fields: Fields) -> bool:
    """Whether the first row has a chosen and a rejected answer."""
    fields = replace(fields, pairs=True)
    records = (record for _, record in read_records(source, fields.used_columns, fields.encoding, lambda note: None))
    return fields.is_pair(next((record for record in records if not _is_blank(record, fields)), {}))


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _is_blank(record: Record, fields: Fields) -> bool:
    """A mapping in a column that isn't read doesn't count, since Parquet loads those for every row."""
    for name, value in record.items():
        if value in (None, "", UNLOADED):
            continue
        if not isinstance(value, dict) or name in (fields.used_columns(list(record)) or record):
            return False
    return True


def _has_prompt(example: Example) -> bool:
    said = [message["content"] for message in example.get("messages", []) if message["role"] == "user"]
    return not said or any(map(str.strip, said))  # A list of messages may have only a system prompt.


def _refuse_columns(only_row: Record, column: str, source: Source) -> None:
    """Lists under `src` and `tgt` are PaddleNLP's turns. Under other names, they may as well be whole columns."""
    prompts = only_row.get(column)
    if column.strip().lower() != "src" and isinstance(prompts, list) and prompts[1:] and isinstance(prompts[0], str):
        raise InputError(
            f"{source} is ambiguous: its one object may be {len(prompts)} rows stored by column, or one conversation. "
            "Write an object for each row, as pandas does with orient='records', or call the turns src and tgt."
        )
