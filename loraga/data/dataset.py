"""A data set, checked from end to end and tokenized on demand. A large one uses all cores, and the cache."""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from loraga import console, seeding
from loraga.data.batches.rows import Row, Sample, draw_order
from loraga.data.examples.columns import Fields
from loraga.data.examples.loading import EXAMPLE_COLUMNS, load_examples
from loraga.data.examples.records import Example, conversation_of, has_empty_turn
from loraga.data.files import row_cache
from loraga.data.files.readers import Source
from loraga.data.files.row_file import temporary_rows
from loraga.data.tokens.encoder import Encoder
from loraga.data.tokens.stored import TOKEN_COLUMNS, Prompt, Prompts, Stored, StoredRows, store_tokens, stored_form
from loraga.errors import InputError, errors_at
from loraga.workers import map_on_cores

# This is what an example becomes, the notes on it, and whether it is of use.
_Outcome = tuple[Sequence[Row | Prompt], list[str], bool]


class NoRowsError(InputError):
    """None of a data set's examples gives a row."""


class _Tally:
    """What happened to the examples as they were tokenized. Each note completes the sentence "3 of 10 rows ..."."""

    def __init__(self) -> None:
        self.seen = self.usable = 0
        self.counts: Counter[str] = Counter()
        self.places: dict[str, str] = {}  # This has the first example to which each note applies.
        self.indices: list[int] = []  # Only a sample lists the example that each of its rows came from.

    def add(self, place: str, notes: list[str], *, is_usable: bool) -> None:
        self.seen += 1
        self.usable += is_usable
        for note in notes:
            self.counts[note] += 1
            self.places.setdefault(note, place)


class Dataset:
    """The examples of one source, or of several in turn. The methods that tokenize also return notes for the user."""

    def __init__(
        self,
        sources: Source | Sequence[Source],
        fields: Fields,
        encoder: Encoder,
        vocab_size: int,
        *,
        context_length: int | None = None,
        may_cache: bool = False,
        limit: int | None = None,
    ) -> None:
        """With a `limit`, only the first so many examples are read, and the cache is not used."""
        self._sources = sources = list(sources) if isinstance(sources, Sequence) else [sources]
        self.name = f"{sources[0]} and {len(sources) - 1} more" if len(sources) > 1 else str(sources[0])
        self._encoder, self._vocab_size, self._context_length = encoder, vocab_size, context_length
        self.needs_answers = fields.needs_answer
        contents = row_cache.digests_if_large(sources) if may_cache and not limit else None
        self._key = contents and repr([sources, contents, fields, vocab_size])

        def fill(append: Callable[..., None]) -> dict[str, Any]:
            summary = load_examples(sources, fields, vocab_size, limit, append)
            if contents and contents != row_cache.digests_if_large(sources):
                raise InputError(f"{self.name} changed while it was being read. Start again once it is complete.")
            return summary

        if self._key:
            self._examples = row_cache.cached_rows(self._key, EXAMPLE_COLUMNS, fill)
        else:
            self._examples = temporary_rows(EXAMPLE_COLUMNS, fill)
        summary = self._examples.summary
        self.column_notes: list[str] = summary["warnings"]
        self.column_hints: list[str] = summary["hints"]
        self.source_digest: str = summary["digest"]  # It covers the records as they came, whatever is made of them.
        self.has_text: bool = summary["has_text"]  # Otherwise all rows came tokenized.
        self.columns: list[str] = summary["columns"]  # These are the ones that were read.
        self.is_partial: bool = summary["is_partial"]  # The files have rows beyond the `limit`.
        self._indices: range | np.ndarray = range(len(self._examples))

    def __len__(self) -> int:
        return len(self._indices)

    def example(self, index: int) -> tuple[str, Example]:
        """The row's place, such as its file and line, and its example."""
        return self._parsed(self._examples.value("example", int(self._indices[index])))

    def lines(self) -> Iterator[str]:
        """The examples as JSON Lines, which read back as the same rows."""
        return (json.dumps(self.example(index)[1], ensure_ascii=False) for index in range(len(self)))

    def hold_out(self, amount: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """The rows to train on and the held-out rows, each in order. `amount` is a share below 1, or a count.

        All copies of a row stay on one side.
        """
        count = int(amount) if amount >= 1 else max(1, round(amount * len(self)))
        if count >= len(self):
            raise InputError(f"eval_split {amount:g} leaves none of the {len(self)} rows of {self.name} to train on")
        _, groups, sizes = np.unique(self.hashes("hash"), return_inverse=True, return_counts=True)
        if len(sizes) == 1:
            raise InputError(f"eval_split can hold nothing out of {self.name}, as all its rows are copies of one")
        order = seeding.generator(seed, "eval_split").permutation(len(self))
        drawn_groups = list(dict.fromkeys(groups[order].tolist()))
        chosen = []
        for group in drawn_groups:
            if sizes[group] <= count:
                chosen.append(group)
                count -= sizes[group]
        return self.split(np.isin(groups, chosen or [min(drawn_groups, key=sizes.__getitem__)]))

    def split(self, is_held: np.ndarray) -> tuple["Dataset", "Dataset"]:
        """The rows to train on and the held-out rows, given a flag for each row of the files."""
        rest, held = copy.copy(self), copy.copy(self)
        rest._indices, held._indices = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        held.name, held.column_notes = f"{self.name} (held out)", []
        return rest, held

    def hashes(self, column: str) -> np.ndarray:
        """Each example's "hash" or "prompt_hash"."""
        return self._examples.numbers(column)[self._indices]

    def overlap_with(self, training: "Dataset") -> list[str]:
        """What to say if the model trains on some of these held-out rows, or on their prompts."""

        def is_trained_on(column: str) -> np.ndarray:
            return np.isin(self.hashes(column), training.hashes(column))

        has_copy = is_trained_on("hash")
        has_prompt = is_trained_on("prompt_hash") & ~has_copy
        kinds = {"are also in the training data": has_copy, "have a prompt that is also trained on": has_prompt}
        return [
            f"{found.sum()} of the {len(self)} held-out rows {what} (such as {self.example(int(found.argmax()))[0]}), "
            "so the held-out scores may flatter the adapter"
            for what, found in kinds.items()
            if found.any()
        ]

    def rows_of(self, index: int) -> tuple[list[Row], list[str]]:
        """The rows that an example becomes. The notes complete the sentence "3 of 10 rows ..."."""
        return self._encode(*self.example(index))

    def sample(self, size: int, seed: int) -> tuple[Sample, list[str]]:
        """`size` rows with labels, drawn from all of the data."""

        def drawn_rows(tally: _Tally) -> Generator[Stored, None, None]:
            for index in draw_order(len(self), seed):
                place, example = self.example(index)
                rows, notes = self._encode(place, example)
                tally.add(place, notes, is_usable=bool(rows))
                for row in rows[: size - len(tally.indices)]:
                    tally.indices.append(int(self._indices[index]))
                    yield stored_form(row)
                if len(tally.indices) == size:
                    break

        rows, notes = self._stored(f"sample {size} {seed}", drawn_rows, "sampled rows")
        indices, seen = rows.file.summary["indices"], rows.file.summary["seen"]
        return Sample(indices, [rows[index] for index in range(len(rows))], rows_per_example=len(rows) / seen), notes

    def tokenize(self, *, hide_progress: bool = False) -> tuple[StoredRows, list[str]]:
        """Every row that has a label."""

        def rows_of(index: int, place: str, example: Example) -> _Outcome:
            rows, notes = self._encode(place, example)
            return rows, notes, bool(rows)

        return self._stored("rows", partial(self._from_all, rows_of, hide_progress))

    def prompts(self, limit: int, *, keep_all: bool = False, hide_progress: bool = False) -> tuple[Prompts, list[str]]:
        """Each row's prompt. One that is empty or over `limit` is dropped or, with `keep_all`, gets no tokens.

        With `keep_all`, each of a conversation's earlier tool calls gets a prompt too, before the row's own.
        """
        fate = "got no answer" if keep_all else "were dropped"
        rule = "a prompt may have only" if keep_all else "src_length and max_length leave a prompt"

        def prompts_of(index: int, place: str, example: Example) -> _Outcome:
            notes: list[str] = []
            with errors_at(place):
                tokens, text, answer = self._encoder.split(example, notes)
                self._check_vocabulary(tokens)
            if len(tokens) > limit:  # It is never cut, since the answer would then belong to another question.
                tokens, notes = [], [f"{fate}, as {rule} {limit} tokens"]
            elif not tokens or not text.strip():
                tokens, notes = [], [f"{fate}, as the prompt is empty"]
            elif self._context_length and len(tokens) >= self._context_length:
                notes.append(f"are longer than the model's context of {self._context_length} tokens")
            prompts = list(self._earlier_calls(place, example, limit)) if keep_all else []
            if tokens or keep_all:
                calls = self._encoder.calls_in(example, answer)
                prompts.append(Prompt(tuple(tokens), text, answer, place, example.get("for_reward"), calls, row=index))
            return prompts, notes, bool(tokens)

        rows, notes = self._stored(f"prompts {limit} {keep_all}", partial(self._from_all, prompts_of, hide_progress))
        return Prompts(rows), notes

    def _stored(
        self, name: str, produce: Callable[[_Tally], Generator[Stored, None, None]], noun: str = "rows"
    ) -> tuple[StoredRows, list[str]]:
        """The rows or prompts that `produce` gives, and the notes on them. `name` covers what `produce` takes."""

        def fill(append: Callable[..., None]) -> dict[str, Any]:
            tally, notes = _Tally(), []
            with closing(produce(tally)) as items:  # If the disk is full, this ends the workers at once.
                digest = store_tokens(items, append)
            for note, count in tally.counts.items():
                fact, stop, advice = note.partition(". ")
                place = tally.places[note].removeprefix(f"{self._sources[0]}, " if len(self._sources) == 1 else "")
                notes.append(f"{self.name}: {count} of {tally.seen} {noun} {fact} (such as {place}){stop}{advice}")
            if not tally.usable:
                raise NoRowsError("; ".join(notes) + ". No row is left.")
            return {"digest": digest, "notes": notes, "indices": tally.indices, "seen": tally.seen}

        if self._key:
            which = hashlib.sha256(self._is_own().tobytes()).hexdigest()
            described = [name, self._key, self.name, which, self._encoder.describe(), self._context_length]
            file = row_cache.cached_rows(repr(described), TOKEN_COLUMNS, fill)
        else:
            file = temporary_rows(TOKEN_COLUMNS, fill)
        return StoredRows(file), file.summary["notes"] + self.column_notes

    def _from_all(
        self, convert: Callable[[int, str, Example], _Outcome], hide_progress: bool, tally: _Tally
    ) -> Generator[Stored, None, None]:
        """What `convert` makes of each example, given its index and its place too."""

        def work(numbered: tuple[int, bytes]) -> tuple[str, list[Stored], list[str], bool]:
            index, stored = numbered
            place, example = self._parsed(stored)
            items, notes, is_usable = convert(index, place, example)
            return place, list(map(stored_form, items)), notes, is_usable

        own = compress(self._examples.values("example"), self._is_own())
        sized = (((index, stored), len(stored)) for index, stored in enumerate(own))
        title = f"Tokenizing {Path(str(self._sources[0])).name}"
        with console.progress(title, len(self), "row", hidden=hide_progress) as bar:
            for place, items, notes, is_usable in map_on_cores(work, sized):
                tally.add(place, notes, is_usable=is_usable)
                yield from items
                bar.update()

    def _is_own(self) -> np.ndarray:
        """For each row of the files, whether it is on this side of a split."""
        is_own = np.zeros(len(self._examples), bool)
        is_own[self._indices] = True
        return is_own

    def _parsed(self, stored: bytes) -> tuple[str, Example]:
        place, example, source = json.loads(stored)
        return f"{self._sources[source]}, {place}", example

    def _encode(self, place: str, example: Example) -> tuple[list[Row], list[str]]:
        if has_empty_turn(example, "assistant"):
            return [], ["were dropped, as an answer is empty"]
        if "text" in example and not example["text"].strip():
            return [], ["were dropped, as the text is empty"]
        with errors_at(place):
            rows, notes = self._encoder.encode(example)
            for row in rows:
                self._check_vocabulary(np.concatenate(row))
        if has_empty_turn(example, "user"):
            notes.append("have an empty prompt")
        if self._context_length and any(part.size > self._context_length for row in rows for part in row.parts):
            notes.append(f"are longer than the model's context of {self._context_length} tokens")
        return rows, notes

    def _earlier_calls(self, place: str, example: Example, limit: int) -> Iterator[Prompt]:
        messages = example.get("messages", [])
        for index in conversation_of(example).learned if messages else []:
            if "tool_calls" in messages[index] and index < len(messages) - 1:
                until_call = example | {"messages": messages[: index + 1]}
                with errors_at(place):
                    tokens, text, answer = self._encoder.split(until_call)
                calls = self._encoder.calls_in(until_call, answer)
                yield Prompt(tuple(tokens if len(tokens) <= limit else ()), text, answer, place, None, calls, index)

    def _check_vocabulary(self, ids: npt.ArrayLike) -> None:
        largest = int(np.asarray(ids).max(initial=0))
        if largest >= self._vocab_size:
            raise InputError(f"the tokenizer gives id {largest}, but the model has {self._vocab_size} tokens")
