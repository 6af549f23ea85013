"""A data file as prompts to sample from, each with the answer that a reward may compare against."""

import json
from typing import Any, NamedTuple

import numpy as np

from loraga.data.encoder import Row
from loraga.data.examples import IGNORE
from loraga.data.rows import Rows
from loraga.data.spool import Spool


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
        self.rows = Rows()
        self._texts = Spool()

    def append(self, prompt: Prompt) -> None:
        scored_by = [prompt.answer, prompt.for_reward] if prompt.for_reward else prompt.answer
        self.rows.append(prompt.as_row(), also_hashed=json.dumps(scored_by).encode())
        self._texts.append(json.dumps(prompt[1:]).encode())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(tuple(self.rows[index].input_ids.tolist()), *json.loads(self._texts[index]))
