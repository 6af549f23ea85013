"""Turns an example into the tokens that the model reads and the labels that it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loraga.data.chat import ChatTemplate
from loraga.data.examples import IGNORE, Example, Message
from loraga.data.tokenizer import Tokenizer
from loraga.errors import InputError

Messages = Sequence[Message]


class Row(NamedTuple):
    """`labels[i]` is the token that follows `input_ids[i]`, or `IGNORE`. The last label is never ignored."""

    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_shifted(cls, input_ids: np.ndarray, labels: np.ndarray) -> "Row":
        """Leaves out the tokens after the last label, which affect no loss. Without labels, the row is empty."""
        end = int(np.max(np.flatnonzero(labels != IGNORE), initial=-1)) + 1
        return cls(input_ids[:end].astype(np.int32), labels[:end].astype(np.int32))

    @property
    def size(self) -> int:
        return len(self.input_ids)

    @property
    def label_count(self) -> int:
        return int((self.labels != IGNORE).sum())


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    prompt_template: str | None
    src_length: int
    max_length: int

    def encode(self, example: Example) -> tuple[Row, list[str]]:
        """The row, and the ways in which it was cut."""
        if "messages" in example:
            ids, labels, cuts = self._fit(example["messages"])
        else:
            ids, labels, cuts = example["input_ids"], example["labels"], []
        return Row.from_shifted(np.array(ids[:-1]), np.array(labels[1:])), cuts

    def record(self) -> dict[str, Any]:
        """How prompts were written, for whoever prompts the adapter later."""
        source = self.chat_template.source if self.chat_template else None
        return {"chat_template": source, "prompt_template": self.prompt_template}

    def prompt(self, messages: Messages) -> list[int]:
        """The tokens after which the model answers the last of `messages`."""
        if self.chat_template:
            return self.tokenizer.encode(self.chat_template.render(messages, open_answer=True))
        return self._plain(messages)[0]

    def split(self, example: Example) -> tuple[list[int], str, str | None]:
        """The tokens before the row's last answer, the user's last turn, and that answer if it has one."""
        if "messages" not in example:
            ids, labels = example["input_ids"], example["labels"]
            # The answer is the last run of labels.
            learned = np.array([IGNORE, *labels, IGNORE]) != IGNORE
            start, end = np.flatnonzero(np.diff(learned))[-2:] if learned.any() else (len(ids), len(ids))
            return ids[:start], self.tokenizer.decode(ids[:start]), self.tokenizer.decode(ids[start:end]) or None
        messages, answer = example["messages"], None
        if messages and messages[-1]["role"] == "assistant":
            messages, answer = messages[:-1], messages[-1]["content"]
        question = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
        return self.prompt(messages) if question else [], question, answer if answer and answer.strip() else None

    def _fit(self, messages: Messages) -> tuple[list[int], list[int], list[str]]:
        tokenize = self._chat if self.chat_template else self._plain
        cuts = []
        ids, labels = tokenize(messages)
        while len(ids) > self.max_length and (shorter := _without_first_round(messages)):
            messages, cuts = shorter, [f"lost early turns to max_length {self.max_length}"]
            ids, labels = tokenize(messages)
        excess = next((index for index, label in enumerate(labels) if label != IGNORE), 0) - self.src_length
        if excess > 0:
            start = int(ids[0] == self.tokenizer.special_id("bos_token"))
            del ids[start : start + excess], labels[start : start + excess]
            cuts.append(f"lost the start of the prompt to src_length {self.src_length}")
        if len(ids) > self.max_length:
            cuts.append(f"lost the end of the answer to max_length {self.max_length}")
        return ids[: self.max_length], labels[: self.max_length], cuts

    def _plain(self, messages: Messages) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        labels: list[int] = []
        for index, message in enumerate(messages):
            text = message["content"]
            if message["role"] == "user" and self.prompt_template:
                text = self.prompt_template.replace("{src}", text)
            elif message["role"] == "system":
                text += "\n\n"
            tokens = self.tokenizer.encode(text, special_tokens=index == 0)
            if message["role"] == "assistant":
                tokens.append(self.tokenizer.eos_id)
            ids += tokens
            labels += tokens if _is_learned(message) else [IGNORE] * len(tokens)
        return ids, labels

    def _chat(self, messages: Messages) -> tuple[list[int], list[int]]:
        """An assistant's turn is what it adds to the conversation, after the template's opening for it."""
        assert self.chat_template is not None
        text = self.chat_template.render(messages)
        ids = self.tokenizer.encode(text)

        def token_count(prefix: str) -> int:
            if not text.startswith(prefix):
                raise InputError("the chat template rewrites earlier turns, so the assistant's can't be found")
            if prefix == text:
                return len(ids)
            own = self.tokenizer.encode(prefix)  # its last token may merge with what follows
            return next((i for i, (a, b) in enumerate(zip(own, ids, strict=False)) if a != b), len(own))

        labels = [IGNORE] * len(ids)
        for index, message in enumerate(messages):
            if _is_learned(message):
                start = token_count(self.chat_template.render(messages[:index], open_answer=True))
                end = token_count(self.chat_template.render(messages[: index + 1]))
                labels[start:end] = ids[start:end]
        return ids, labels


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _without_first_round(messages: Messages) -> Messages | None:
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(answers) < 2:
        return None
    return [message for index, message in enumerate(messages) if index > answers[0] or message["role"] == "system"]
