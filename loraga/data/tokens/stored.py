"""Tokenized rows and prompts, kept on disk."""

import hashlib
import json
from array import array
from typing import Any, NamedTuple

import numpy as np

from loraga.data.batches.rows import IGNORE, Row
from loraga.data.files.spool import Spool


class StoredRows:
    def __init__(self) -> None:
        self._spool = Spool()
        self._hash = hashlib.sha256()
        self._digest = ""  # Only this is left of the hash once the rows have been handed to another process.
        self.sizes = array("i")

    def append(self, row: Row, *, also_hashed: bytes = b"") -> None:
        packed = np.stack(row).astype("<i4").tobytes()
        self._spool.append(packed)
        self.sizes.append(row.size)
        self._hash.update(len(packed).to_bytes(8, "little") + packed + also_hashed)

    @property
    def digest(self) -> str:
        return self._digest or self._hash.hexdigest()

    def __getstate__(self) -> dict[str, object]:
        return {"_spool": self._spool, "sizes": self.sizes, "_digest": self.digest}

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Row:
        return Row(*np.frombuffer(self._spool[index], "<i4").reshape(2, -1))


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    text: str  # the user's last turn
    answer: str | None
    place: str  # the file and line, for messages
    for_reward: dict[str, Any] | None = None  # These are the row's further values that a reward takes.
    calls: str | None = None  # This is the part of the answer that calls tools.
    turn: int | None = None  # If it asks for an earlier call of the row that follows, this is that message's index.

    def as_row(self) -> Row:
        return Row(np.array(self.tokens, np.int32), np.full(len(self.tokens), IGNORE, np.int32))


class Prompts:
    """Prompts on disk."""

    def __init__(self) -> None:
        self.rows = StoredRows()
        self._texts = Spool()

    def append(self, prompt: Prompt) -> None:
        scored_by = [prompt.answer, prompt.for_reward] if prompt.for_reward else prompt.answer
        self.rows.append(prompt.as_row(), also_hashed=json.dumps(scored_by).encode())
        self._texts.append(json.dumps(prompt[1:]).encode())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(tuple(self.rows[index].input_ids.tolist()), *json.loads(self._texts[index]))
