"""Turns an example into rows: the tokens that the model reads and the labels that it is scored on."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import groupby
from os.path import commonprefix
from typing import Any

import numpy as np

from loraga.data.batches.rows import IGNORE, Pair, Row
from loraga.data.examples.messages import Conversation, prefill_of
from loraga.data.examples.records import Example, conversation_of
from loraga.data.tokens.chat import ChatTemplate, prints_date
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.data.tokens.writers import ChatWriter, PlainWriter, Written
from loraga.errors import InputError
from loraga.rewards import final_part

MAX_TOKENS = 32768  # A row that comes tokenized may have this many, or max_length if that is more.


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    prompt_template: str | None
    src_length: int | None
    max_length: int
    split_special_tokens: bool | None = None

    @cached_property
    def _plain(self) -> PlainWriter:
        return PlainWriter(self.tokenizer, self.prompt_template, self.split_special_tokens)

    @cached_property
    def _writer(self) -> ChatWriter | PlainWriter:
        template = self.chat_template
        return ChatWriter(self.tokenizer, template, self.split_special_tokens) if template else self._plain

    @property
    def turn_end_ids(self) -> list[int]:
        """The tokens with which the chat template ends the assistant's turn."""
        return self._writer.end_ids if isinstance(self._writer, ChatWriter) else []

    def stop_ids(self, model_config: dict[str, Any] | None = None) -> frozenset[int]:
        return self.tokenizer.stop_ids(model_config).union(self.turn_end_ids)

    def record(self) -> dict[str, Any]:
        """How prompts were written, for whoever prompts the adapter later or resumes its run."""
        template = self.chat_template
        record: dict[str, Any] = {
            "chat_template": template and template.source,
            "prompt_template": self.prompt_template,
            "split_special_tokens": self.split_special_tokens,
            "date": template.date if template and prints_date(template.source) else None,
        }
        if self.tokenizer.new_special_tokens:
            record["new_special_tokens"] = self.tokenizer.new_special_tokens
        return record

    def describe(self) -> str:
        """All that decides the tokens of an example. A field that is added to this class is covered too."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return repr(values | {"tokenizer": self.tokenizer.digest} | self.record())

    def encode(self, example: Example) -> tuple[list[Row], list[str]]:
        """The rows that have a label, and what happened to the example on the way."""
        if "rejected" in example or "rejected_messages" in example:
            return self._pair(example)
        if "input_ids" in example:
            size, limit = len(example["input_ids"]), max(MAX_TOKENS, self.max_length)
            if size > limit:
                advice = "Shorten it, or raise max_length."
                raise InputError(f"the row has {size} tokens, and the limit is {limit}. {advice}")
            sequences = [Written(example["input_ids"], example["labels"])]
        elif "text" in example:
            sequences = self._pieces(self._plain.document(example["text"]))
        else:
            sequences = self._conversation(conversation_of(example))
        rows = [written.as_row() for written in sequences]
        notes = [note for written in sequences for note in written.notes]
        if not any(row.size for row in rows):
            is_cut = any(len(written.ids) >= self.max_length and written.notes for written in sequences)
            cause = f"the prompt alone fills max_length {self.max_length}" if is_cut else None
            notes = [f"were dropped, as {cause or 'they have no token to learn from'}"]
        return [row for row in rows if row.size], list(dict.fromkeys(notes))

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens after which the model answers the conversation's last message."""
        return self._writer.prompt(self._writer.prepared(conversation)[0], "")[0]

    def split(self, example: Example, notes: list[str] | None = None) -> tuple[list[int], str, str | None]:
        """The tokens before the row's last answer, the user's last turn, and that answer if it has one.

        What happened to the example on its way to those tokens is appended to `notes`.
        """
        if "input_ids" in example:
            ids, labels = example["input_ids"], example["labels"]
            # The answer is the last run of labels.
            learned = np.array([IGNORE, *labels, IGNORE]) != IGNORE
            start, end = np.flatnonzero(np.diff(learned))[-2:] if learned.any() else (len(ids), len(ids))
            decode = partial(self.tokenizer.decode_answer, stop_ids=self.stop_ids())
            return ids[:start], decode(ids[:start]), decode(ids[start:end]) or None
        if "rejected" in example:
            chosen, _ = self._text_answers(example)
            return self.split({"input_ids": chosen.ids, "labels": chosen.labels})
        if "text" in example:
            return self._plain.document(example["text"])[:-1], example["text"], None
        conversation, messages, answer, prefill = conversation_of(example), example["messages"], "", ""
        if messages and messages[-1]["role"] == "assistant":
            answer, prefill = self._reference(conversation), prefill_of(messages[-1])
            conversation = conversation.with_messages(messages[:-1])
        question = next((m["content"] for m in reversed(conversation.messages) if m["role"] == "user"), "")
        tokens: list[int] = []
        if question:
            conversation, early_notes = self._writer.prepared(conversation)
            tokens, late_notes = self._writer.prompt(conversation, prefill)
            if notes is not None:
                notes += early_notes + late_notes
        return tokens, question, answer if answer.strip() else None

    def _reference(self, conversation: Conversation) -> str:
        """The last message as the model should write it, without the end token."""
        last = conversation.messages[-1]
        if "tool_calls" in last and isinstance(self._writer, ChatWriter):
            return self._writer.answer_text(self._writer.prepared(conversation)[0])
        is_token = not self.chat_template and not self.split_special_tokens
        text = last["content"].removeprefix(prefill_of(last))
        return text.removesuffix(self.tokenizer.spelling(self.tokenizer.eos_id) if is_token else "")

    def calls_in(self, example: Example, answer: str | None) -> str | None:
        """The part of the example's last `answer`, as `split` gives it, that calls tools."""
        last = example["messages"][-1] if example.get("messages") else {}
        if not answer or "tool_calls" not in last:
            return None
        return final_part(answer).removeprefix(final_part(last["content"].removeprefix(prefill_of(last)))).strip()

    def _pieces(self, whole: list[int]) -> list[Written]:
        """A long text becomes several rows. Each begins with the last token of the one before, so all are learned."""
        starts = range(0, len(whole) - 1, self.max_length - 1)
        notes = [f"were split into several, to fit max_length {self.max_length}"] if len(starts) > 1 else []
        pieces = (whole[start : start + self.max_length] for start in starts)
        return [Written(ids, ids, notes) for ids in pieces]

    def _conversation(self, conversation: Conversation) -> list[Written]:
        conversation, notes = self._writer.prepared(conversation)
        learned = conversation.learned
        if not learned:
            return []
        if any(message["role"] != "assistant" for message in conversation.messages[learned[-1] :]):
            notes.append("have messages after their last learned turn, which change nothing")
        rounds = _Rounds(conversation)
        whole, _ = self._fitted(rounds, learned, 0)
        if whole is not None:
            sequences = [whole]
        else:
            notes.append("became a row for each learned turn, as later turns see earlier ones in another form")
            sequences, first = [], 0
            for index in learned:
                written, first = self._fitted(rounds, [index], first)
                sequences += [written] if written else []
        sequences[0].notes += notes
        return sequences

    def _pair(self, example: Example) -> tuple[list[Row], list[str]]:
        """One `Pair`, or none if it would teach nothing."""
        answers = self._text_answers(example) if "chosen" in example else self._chat_answers(example)
        if isinstance(answers, str):
            return [], [f"were dropped, as {answers}"]
        limit = self.max_length
        chosen, rejected = (Row.from_aligned(answer.ids[:limit], answer.labels[:limit]) for answer in answers)
        notes = [note for answer in answers for note in answer.notes]
        is_cut = any(len(answer.ids) > limit for answer in answers)
        if answers[0].ids == answers[1].ids:
            return [], ["were dropped, as both answers are the same"]
        if not _prompt_size(answers[0]) or not _prompt_size(answers[1]):
            return [], ["were dropped, as the answers have no prompt in common. Name its column in src_field"]
        if answers[0].ids[:limit] == answers[1].ids[:limit] or not chosen.size or not rejected.size:
            return [], [f"were dropped, as both answers are the same up to max_length {limit}"]
        if is_cut:
            notes.append(f"lost the end of the answer to max_length {limit}")
        return [Pair.of(chosen, rejected)], list(dict.fromkeys(notes))

    def _text_answers(self, example: Example) -> list[Written]:
        """The tokens that two texts begin with are their prompt. No template applies."""
        texts = [self._plain.document(example[key]) for key in ("chosen", "rejected")]
        size = len(commonprefix([ids[:-1] for ids in texts]))
        return [Written(ids, [IGNORE] * size + ids[size:]) for ids in texts]

    def _chat_answers(self, example: Example) -> list[Written] | str:
        """A sequence for each answer, whose end may lie beyond `max_length`, or else the reason why there is none.

        The prompt is cut as the longer answer needs it, and both get that same prompt.
        """
        answers, turns = [], []
        for key in ("messages", "rejected_messages"):
            conversation, notes = self._writer.prepared(conversation_of(example | {"messages": example[key]}))
            rounds, learned = _Rounds(conversation), conversation.learned
            if not learned:
                return "an answer has no turn to learn from"
            written = self._writer.sequence(*rounds.since(0, learned))
            if written is None:
                return "the chat template can't write an answer's turns as one sequence"
            written.notes += notes
            answers.append(written)
            turns.append((rounds, learned))

        cut_prompts: dict[tuple[int, ...], Written] = {}
        for index in sorted((0, 1), key=lambda index: -len(answers[index].ids)):
            whole, (rounds, learned) = answers[index], turns[index]
            size = _prompt_size(whole)
            prompt = tuple(whole.ids[:size])
            if prompt not in cut_prompts and (self.src_length or len(whole.ids) > self.max_length):
                fitted, first = self._fitted(rounds, learned, 0)
                if fitted is None or first > rounds.number_of(learned[0]):
                    return f"an answer's turns don't fit max_length {self.max_length}"
                if not _prompt_size(fitted):
                    return f"the prompt alone fills max_length {self.max_length}"
                cut_prompts[prompt] = fitted
            if prompt in cut_prompts:
                fitted = cut_prompts[prompt]
                kept = fitted.ids[: _prompt_size(fitted)]
                labels = [IGNORE] * len(kept) + whole.labels[size:]
                answers[index] = Written(kept + whole.ids[size:], labels, whole.notes + fitted.notes)
        return answers

    def _fitted(self, rounds: "_Rounds", learned: list[int], first: int) -> tuple[Written | None, int]:
        """One sequence for the `learned` turns, and the number of the round at which it begins.

        That is round `first`, unless earlier rounds have to go for `max_length`. The sequence is None if these turns
        can't form a single one.
        """

        def write(number: int, turns: list[int]) -> Written | None:
            return self._writer.sequence(*rounds.since(number, turns))

        def fits(number: int) -> bool:
            alone = write(number, learned[-1:])
            return alone is not None and len(alone.ids) <= self.max_length

        written, last = write(first, learned), rounds.number_of(learned[-1])
        if written and len(written.ids) > self.max_length and first < last:
            first = _first_that_fits(fits, first + 1, last)
            written = write(first, learned)
        if written is None:
            return None, first
        written = self._with_prompt_cut(written, *rounds.since(first, learned))
        if first:
            written.notes.append(f"lost early turns to max_length {self.max_length}")
        if len(written.ids) > self.max_length:
            written.notes.append(f"lost the end of the answer to max_length {self.max_length}")
        return Written(written.ids[: self.max_length], written.labels[: self.max_length], written.notes), first

    def _with_prompt_cut(self, written: Written, conversation: Conversation, turns: list[int]) -> Written:
        """Shorten the texts before the first of the learned `turns`, and write it again. The template's frame stays."""
        is_long = len(written.ids) > self.max_length
        if self.src_length is None and not is_long:
            return written
        size = _prompt_size(written)
        if self.src_length is None:  # The answer may take up to half of the row from the prompt.
            limit = max(self.max_length - (len(written.ids) - size), self.max_length // 2)
            cause = f"max_length {self.max_length}"
        else:  # It limits what comes before a conversation's first learned turn, also where each turn is a row.
            limit = self.src_length if is_long or conversation.learned[0] == turns[0] else size
            cause = f"src_length {self.src_length}"
        uncut = written
        while (excess := _prompt_size(written) - limit) > 0:
            before = conversation.messages[: turns[0]]
            texts = _shortened([message["content"] or "" for message in before], excess, self.tokenizer)
            cut = [m | {"content": text} if text else m for m, text in zip(before, texts, strict=True)]
            conversation = conversation.with_messages(cut + conversation.messages[turns[0] :])
            shorter = self._writer.sequence(conversation, turns)
            if shorter is None or len(shorter.ids) >= len(written.ids):
                uncut.notes.append(f"kept a prompt that is too long for {cause}, as no cut of its text makes it fit")
                return uncut
            written = shorter
        if written is not uncut:
            written.notes.append(f"lost the start of the prompt to {cause}")
        return written


def _prompt_size(written: Written) -> int:
    return next((index for index, label in enumerate(written.labels) if label != IGNORE), 0)


def _shortened(texts: list[str], excess: int, tokenizer: Tokenizer) -> list[str]:
    """The longest of `texts` lose their starts, `excess` tokens in all. So a short system prompt stays whole."""
    sizes = [len(tokenizer.encode(text)) for text in texts]
    room = sum(sizes) - excess
    limits = range(max(sizes, default=0) + 1)
    longest = bisect_left(limits, True, key=lambda limit: sum(min(size, limit) for size in sizes) > room) - 1
    return [tokenizer.last_tokens(text, max(longest, 1)) for text in texts]


class _Rounds:
    """A round begins where the user speaks after an answer."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._starts = conversation, [0]
        self._system = [index for index, message in enumerate(conversation.messages) if message["role"] == "system"]
        is_answered = False
        for index, message in enumerate(conversation.messages):
            if message["role"] == "user" and is_answered:
                self._starts.append(index)
            is_answered = message["role"] == "assistant" or (is_answered and message["role"] != "user")

    def number_of(self, index: int) -> int:
        return bisect_left(self._starts, index + 1) - 1

    def since(self, number: int, learned: list[int]) -> tuple[Conversation, list[int]]:
        """The system prompt and the rounds from `number` up to the last learned turn, and where those turns now are."""
        start, messages = self._starts[number], self._conversation.messages
        system = [messages[index] for index in self._system if index < start]
        kept = self._conversation.with_messages(system + messages[start : learned[-1] + 1])
        return kept, [index - start + len(system) for index in learned if index >= start]


def _first_that_fits(fits: Callable[[int], bool], low: int, high: int) -> int:
    """The first round from `low` to `high` at which the conversation can begin and still fit, or else `high`.

    The search goes backwards from `high` in doubling steps, because a long conversation is slow to render.
    """
    if low == high or fits(low):
        return low
    step = 1
    while high - step > low and fits(high - step):
        high, step = high - step, 2 * step
    return bisect_left(range(high), True, max(low, high - step) + 1, key=fits)


def pieces_of(row: Row, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Each run of a row's tokens as text, and whether it is learned. Without a tokenizer, the text lists the ids."""
    if isinstance(row, Pair):
        chosen, rejected = (pieces_of(part, tokenizer) for part in row.parts)
        return [("Chosen:\n", False), *chosen, ("\n\nRejected:\n", False), *rejected]
    ids, learned = row.input_ids.tolist(), [False, *(row.labels != IGNORE).tolist()]
    if learned[-1]:
        ids.append(int(row.labels[-1]))
    pieces, start = [], 0
    for is_learned, run in groupby(learned[: len(ids)]):
        end = start + len(list(run))
        earlier, own = ids[max(start - 8, 0) : start], ids[start:end]
        try:  # Decoded alone, the tokens could lose a leading space.
            before, joined = tokenizer.decode(earlier), tokenizer.decode(earlier + own)
            text = joined[len(before) :] if joined.startswith(before) else tokenizer.decode(own)
        except InputError:
            text = "".join(f"{token} " for token in own)
        pieces.append((text, is_learned))
        start = end
    return pieces
