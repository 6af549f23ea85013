"""Data files, checked from end to end and tokenized on demand."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from loraga import console, seeding
from loraga.data.batches.rows import Row, Sample, draw_order
from loraga.data.examples.columns import Fields
from loraga.data.examples.loading import Reading, load_examples
from loraga.data.examples.records import Example, conversation_of, has_empty_turn
from loraga.data.tokens.encoder import Encoder
from loraga.data.tokens.stored import Prompt, Prompts, StoredRows
from loraga.errors import InputError, errors_at

Result = TypeVar("Result")
_USUAL = Reading()


class Once(Protocol):
    def __call__(self, name: str, make: Callable[[], Result]) -> Result:
        """The result of `make`. If another process has already made one under this name, that one is returned."""


def every_time(name: str, make: Callable[[], Result]) -> Result:
    return make()


class _Notes:
    """How many rows were cut or dropped for each reason, and one place for each."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, str] = {}

    def add(self, note: str, place: str) -> None:
        self.counts[note] += 1
        self.places.setdefault(note, place)


class Dataset:
    """The rows of one file, or of several in turn. Each method also returns what to tell the user."""

    def __init__(
        self,
        paths: Path | Sequence[Path],
        fields: Fields,
        encoder: Encoder,
        vocab_size: int,
        *,
        reading: Reading = _USUAL,
        context_length: int | None = None,
        once: Once = every_time,
    ) -> None:
        self.paths = [paths] if isinstance(paths, Path) else list(paths)
        self.name = str(self.paths[0]) + (f" and {len(self.paths) - 1} more" if self.paths[1:] else "")
        self._encoder, self._vocab_size, self._context_length = encoder, vocab_size, context_length
        self._once, self._key = once, repr((self.paths, fields, reading))
        loaded = once(f"read {self._key}", lambda: load_examples(self.paths, fields, vocab_size, reading))
        self._examples = loaded.examples
        self.column_notes, self.column_hints = loaded.warnings, loaded.hints
        self.source_digest, self.has_text = loaded.source_digest, loaded.has_text
        self._copies, self._prompts = np.array(loaded.copies), np.array(loaded.prompts)
        self._indices: range | np.ndarray = range(len(self._examples))

    def __len__(self) -> int:
        return len(self._indices)

    def hold_out(self, amount: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """The rows to train on and the held-out rows, each in order. `amount` is a share below 1, or a count.

        All copies of a row stay on one side.
        """
        count = int(amount) if amount >= 1 else max(1, round(amount * len(self)))
        if count >= len(self):
            raise InputError(f"eval_split {amount:g} leaves none of the {len(self)} rows of {self.name} to train on")
        _, groups, sizes = np.unique(self._copies, return_inverse=True, return_counts=True)
        if len(sizes) == 1:
            raise InputError(f"eval_split can hold nothing out of {self.name}, as all its rows are copies of one")
        drawn = list(dict.fromkeys(groups[seeding.generator(seed, "eval_split").permutation(len(self))].tolist()))
        chosen = []
        for group in drawn:
            if sizes[group] <= count:
                chosen.append(group)
                count -= sizes[group]
        is_held = np.isin(groups, chosen or [min(drawn, key=sizes.__getitem__)])
        rest, held = copy.copy(self), copy.copy(self)
        rest._indices, held._indices = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        held._key, held.name, held.column_notes = f"held out of {self._key}", f"{self.name} (held out)", []
        return rest, held

    def overlap_with(self, training: "Dataset") -> list[str]:
        """What to say if the model trains on some of these held-out rows, or on their prompts."""
        has_copy = np.isin(self._copies[self._indices], training._copies[training._indices])
        has_prompt = np.isin(self._prompts[self._indices], training._prompts[training._indices]) & ~has_copy
        kinds = {"are also in the training data": has_copy, "have a prompt that is also trained on": has_prompt}
        return [
            f"{found.sum()} of the {len(self)} held-out rows {what} (such as {self.example(int(found.argmax()))[0]}), "
            "so the held-out scores may flatter the adapter"
            for what, found in kinds.items()
            if found.any()
        ]

    def example(self, index: int) -> tuple[str, Example]:
        """The row's file and line, and its example."""
        place, example, number = json.loads(self._examples[int(self._indices[index])])
        return f"{self.paths[number]}, {place}", example

    def lines(self) -> Iterator[str]:
        """The examples as JSON Lines, which read back as the same rows."""
        return (json.dumps(self.example(index)[1], ensure_ascii=False) for index in range(len(self)))

    def rows_of(self, index: int) -> tuple[list[Row], list[str]]:
        """The rows that an example becomes. The notes complete the sentence "3 of 10 rows ..."."""
        return self._encode(*self.example(index))

    def _encode(self, place: str, example: Example) -> tuple[list[Row], list[str]]:
        if has_empty_turn(example, "assistant") or not example.get("text", "x").strip():
            return [], [f"were dropped, as {'the text' if 'text' in example else 'an answer'} is empty"]
        with errors_at(place):
            rows, notes = self._encoder.encode(example)
            for row in rows:
                self._check_vocabulary(row)
        if has_empty_turn(example, "user"):
            notes.append("have an empty prompt")
        if self._context_length and any(row.size > self._context_length for row in rows):
            notes.append(f"are longer than the model's context of {self._context_length} tokens")
        return rows, notes

    def _rows(self, index: int, notes: _Notes) -> list[Row]:
        place, example = self.example(index)
        rows, remarks = self._encode(place, example)
        for remark in remarks:
            notes.add(remark, place)
        return rows

    def _summary(self, kept: int, seen: int, notes: _Notes, what: str) -> list[str]:
        lines = []
        for note, count in notes.counts.items():
            fact, stop, advice = note.partition(". ")
            place = notes.places[note].removeprefix("" if self.paths[1:] else f"{self.paths[0]}, ")
            lines.append(f"{self.name}: {count} of {seen} {what} {fact} (such as {place}){stop}{advice}")
        if not kept:
            raise InputError("; ".join(lines) + ". No row is left.")
        return lines + self.column_notes

    def sample(self, size: int, seed: int) -> tuple[Sample, list[str]]:
        """`size` rows with labels, drawn from all of the data."""

        def draw() -> tuple[Sample, list[str]]:
            notes, sample, seen = _Notes(), Sample([], []), 0
            for index in map(int, draw_order(len(self), seed)):
                seen += 1
                rows = self._rows(index, notes)[: size - len(sample.rows)]
                sample.indices.extend([int(self._indices[index])] * len(rows))
                sample.rows.extend(rows)
                if len(sample.rows) == size:
                    break
            sample = replace(sample, rows_per_example=len(sample.rows) / max(seen, 1))
            return sample, self._summary(len(sample.rows), seen, notes, "sampled rows")

        return self._once(f"sample {size} of {self._key}", draw)

    def tokenize(self, *, hide_progress: bool = False) -> tuple[StoredRows, list[str]]:
        """Every row that has a label."""

        def tokenize() -> tuple[StoredRows, list[str]]:
            notes, rows = _Notes(), StoredRows()
            for index in self._with_progress(hide_progress):
                for row in self._rows(index, notes):
                    rows.append(row)
            return rows, self._summary(len(rows), len(self), notes, "rows")

        return self._once(f"rows of {self._key}", tokenize)

    def prompts(self, limit: int, *, keep_all: bool = False, hide_progress: bool = False) -> tuple[Prompts, list[str]]:
        """Each row's prompt. One that is empty or over `limit` is dropped or, with `keep_all`, gets no tokens.

        With `keep_all`, each of a conversation's earlier tool calls gets a prompt too, before the row's own.
        """

        def tokenize() -> tuple[Prompts, list[str]]:
            notes, prompts, usable = _Notes(), Prompts(), 0
            for index in self._with_progress(hide_progress):
                place, example = self.example(index)
                remarks: list[str] = []
                with errors_at(place):
                    tokens, text, answer = self._encoder.split(example, remarks)
                    self._check_vocabulary(tokens)
                # A long prompt is never cut, since the row's answer would then belong to another question.
                if len(tokens) > limit or not tokens or not text.strip():
                    rule = "a prompt may have only" if keep_all else "src_length and max_length leave a prompt"
                    cause = f"{rule} {limit} tokens" if len(tokens) > limit else "the prompt is empty"
                    tokens, remarks = [], [f"{'got no answer' if keep_all else 'were dropped'}, as {cause}"]
                elif self._context_length and len(tokens) >= self._context_length:
                    remarks.append(f"are longer than the model's context of {self._context_length} tokens")
                for remark in remarks:
                    notes.add(remark, place)
                for earlier in self._earlier_calls(place, example, limit) if keep_all else []:
                    prompts.append(earlier)
                if tokens or keep_all:
                    calls = self._encoder.calls_in(example, answer)
                    prompts.append(Prompt(tuple(tokens), text, answer, place, example.get("for_reward"), calls))
                usable += bool(tokens)
            return prompts, self._summary(usable, len(self), notes, "rows")

        return self._once(f"prompts {limit} {keep_all} of {self._key}", tokenize)

    def _earlier_calls(self, place: str, example: Example, limit: int) -> Iterator[Prompt]:
        messages = example.get("messages", [])
        for index in conversation_of(example).learned if messages else []:
            if "tool_calls" in messages[index] and index < len(messages) - 1:
                until = example | {"messages": messages[: index + 1]}
                with errors_at(place):
                    tokens, text, answer = self._encoder.split(until)
                calls = self._encoder.calls_in(until, answer)
                yield Prompt(tuple(tokens if len(tokens) <= limit else ()), text, answer, place, None, calls, index)

    def _with_progress(self, hidden: bool) -> Iterable[int]:
        with console.progress(f"Tokenizing {self.paths[0].name}", len(self), "row", hidden=hidden) as bar:
            for index in range(len(self)):
                yield index
                bar.update()

    def _check_vocabulary(self, ids: npt.ArrayLike) -> None:
        if (largest := int(np.max(ids, initial=0))) >= self._vocab_size:
            raise InputError(f"the tokenizer gives id {largest}, but the model has {self._vocab_size} tokens")
