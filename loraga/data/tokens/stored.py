"""Tokenized rows and prompts, kept on disk."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loraga.data.batches.rows import IGNORE, Pair, Row
from loraga.data.files.row_file import RowFile

# "chosen_size" is where a pair's second row begins, and 0 for any other row.
TOKEN_COLUMNS = {"tokens": "binary", "size": "int32", "prompt": "binary", "chosen_size": "int32"}
Stored = tuple[bytes, int, bytes, int, bytes]  # These are the values of those columns, and what scores a prompt.


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    text: str  # This is the user's last turn.
    answer: str | None
    place: str  # This is the file and line, for messages.
    for_reward: dict[str, Any] | None = None  # These are the row's further values that a reward takes.
    calls: str | None = None  # This is the part of the answer that calls tools.
    turn: int | None = None  # If it asks for an earlier call of the row that follows, this is that message's index.
    row: int = 0  # This is the index of its example in the data set.

    def as_row(self) -> Row:
        return Row(np.array(self.tokens, np.int32), np.full(len(self.tokens), IGNORE, np.int32))


def stored_form(item: Row | Prompt) -> Stored:
    if isinstance(item, Prompt):
        row, texts = item.as_row(), json.dumps(item[1:]).encode()
        scored = json.dumps([item.answer, item.for_reward] if item.for_reward else item.answer).encode()
    else:
        row, texts, scored = item, b"", b""
    tokens = np.concatenate(row, dtype="<i4").tobytes()
    return tokens, row.size, texts, row.parts[0].size if isinstance(row, Pair) else 0, scored


def store_tokens(items: Iterable[Stored], append: Callable[..., None]) -> str:
    """Append each as the values of `TOKEN_COLUMNS`. Returns a digest of the tokens and of what scores each prompt."""
    digest = hashlib.sha256()
    for tokens, size, texts, chosen_size, scored in items:
        digest.update(len(tokens).to_bytes(8, "little") + tokens + scored)
        append(tokens, size, texts, chosen_size)
    return digest.hexdigest()


class StoredRows:
    def __init__(self, file: RowFile) -> None:
        self.file = file
        self.digest: str = file.summary["digest"]

    @cached_property
    def sizes(self) -> array:
        return array("i", self.file.numbers("size").tobytes())

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, index: int) -> Row:
        row = Row(*np.frombuffer(self.file.value("tokens", index), "<i4").reshape(2, -1))
        chosen_size = self.file.value("chosen_size", index)
        return Pair.cut(row, chosen_size) if chosen_size else row


class Prompts:
    def __init__(self, rows: StoredRows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(tuple(self.rows[index].input_ids.tolist()), *json.loads(self.rows.file.value("prompt", index)))
