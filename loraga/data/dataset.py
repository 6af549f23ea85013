"""A data file, checked from end to end and tokenized on demand."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import numpy.typing as npt

from loraga import console
from loraga.data.columns import Fields
from loraga.data.encoder import Encoder, Row
from loraga.data.examples import has_empty_turn, parse_record
from loraga.data.prompts import Prompt, Prompts
from loraga.data.readers import read_records
from loraga.data.rows import Rows
from loraga.data.sample import Sample, draw_order
from loraga.data.spool import Spool
from loraga.errors import InputError, abbreviate

_NO_LABEL = "were dropped, as they have no token to learn from"


def find_files(name: str) -> tuple[Path, Path | None]:
    """The training file that `dataset_name_or_path` means, and the evaluation file beside it."""
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"dataset_name_or_path: {name} does not exist")
    if not path.is_dir():
        return path, None
    found = {stem: sorted(path.glob(f"{stem}.*")) for stem in ("train", "dev")}
    if not found["train"]:
        raise InputError(f"dataset_name_or_path: {name} has no train.* file")
    for files in found.values():
        if len(files) > 1:
            raise InputError(
                f"dataset_name_or_path: {name} holds {abbreviate([file.name for file in files])}. Name one."
            )
    return found["train"][0], next(iter(found["dev"]), None)


class _Notes:
    """How many rows were cut or dropped for each reason, and one place for each."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, str] = {}

    def add(self, note: str, place: str) -> None:
        self.counts[note] += 1
        self.places.setdefault(note, place)


class DataFile:
    def __init__(self, path: Path, fields: Fields, encoder: Encoder, vocab_size: int) -> None:
        self.path = path
        self._encoder = encoder
        self._vocab_size = vocab_size
        self._examples = Spool()
        self._unread: set[str] = set()
        self._unread_answers: set[str] = set()
        for place, record in read_records(path, fields.used_columns):
            if all(value in (None, "") for value in record.values()):  # an empty row
                continue
            try:
                example = parse_record(record, fields, vocab_size)
            except InputError as error:
                raise InputError(f"{path}, {place}: {error}") from error
            for name in fields.unread_prompt_parts(list(record)):
                if record[name]:
                    self._unread.add(name)
            self._unread_answers.update(() if fields.needs_answer else fields.unread_answers(list(record)))
            self._examples.append(json.dumps([place, example]).encode())
        if not len(self):
            raise InputError(f"{path} is empty: it has no rows")

    def __len__(self) -> int:
        return len(self._examples)

    def _row(self, index: int, notes: "_Notes") -> Row | None:
        place, example = json.loads(self._examples[index])
        if has_empty_turn(example, "assistant"):
            notes.add("were dropped, as an answer is empty", place)
            return None
        if has_empty_turn(example, "user"):
            notes.add("have an empty prompt", place)
        try:
            row, cuts = self._encoder.encode(example)
            self._check_vocabulary(row)
        except InputError as error:
            raise InputError(f"{self.path}, {place}: {error}") from error
        too_long = f"were dropped, as the prompt alone fills max_length {self._encoder.max_length}"
        for note in cuts if row.size else [too_long if cuts else _NO_LABEL]:
            notes.add(note, place)
        return row if row.size else None

    def _summary(self, kept: int, seen: int, notes: "_Notes", what: str) -> list[str]:
        lines = [
            f"{self.path}: {count} of {seen} {what} {note} (such as {notes.places[note]})"
            for note, count in notes.counts.items()
        ]
        if not kept:
            raise InputError("; ".join(lines) + ". No row is left.")
        if others := sorted(self._unread_answers):
            lines.append(f"{self.path}: rows have no answer. If one of {abbreviate(others)} is it, set tgt_field.")
        advice = "Join it to the prompt's column, or set src_field and tgt_field to confirm."
        return lines + [
            f"{self.path}: the column {name!r} is not part of the prompt. {advice}" for name in self._unread
        ]

    def sample(self, size: int, seed: int) -> tuple[Sample, list[str]]:
        """`size` rows with labels, drawn from the whole file, and what to tell the user about them."""
        notes = _Notes()
        sample = Sample([], [])
        seen = 0
        for index in map(int, draw_order(len(self), seed)):
            seen += 1
            if row := self._row(index, notes):
                sample.indices.append(index)
                sample.rows.append(row)
            if len(sample.rows) == size:
                break
        return sample, self._summary(len(sample.rows), seen, notes, "sampled rows")

    def tokenize(self, *, hide_progress: bool = False) -> tuple[Rows, list[str]]:
        """Every row that has a label, and what to tell the user about them."""
        notes = _Notes()
        rows = Rows()
        with console.progress(f"Tokenizing {self.path.name}", len(self), "row", hidden=hide_progress) as bar:
            for index in range(len(self)):
                if row := self._row(index, notes):
                    rows.append(row)
                bar.update()
        return rows, self._summary(len(rows), len(self), notes, "rows")

    def prompts(self, limit: int, *, hide_progress: bool = False) -> tuple[Prompts, list[str]]:
        """Every row's prompt of up to `limit` tokens, and what to tell the user about them."""
        notes = _Notes()
        prompts = Prompts()
        with console.progress(f"Tokenizing {self.path.name}", len(self), "row", hidden=hide_progress) as bar:
            for index in range(len(self)):
                place, example = json.loads(self._examples[index])
                try:
                    tokens, text, answer = self._encoder.split(example)
                    self._check_vocabulary(tokens)
                except InputError as error:
                    raise InputError(f"{self.path}, {place}: {error}") from error
                # A prompt without its start would be rewarded for answering a question that it no longer asks.
                if len(tokens) > limit:
                    notes.add(f"were dropped, as src_length and max_length leave a prompt {limit} tokens", place)
                elif not tokens or not text.strip():
                    notes.add("were dropped, as the prompt is empty", place)
                else:
                    prompts.append(Prompt(tuple(tokens), text, answer, f"{self.path}, {place}"))
                bar.update()
        return prompts, self._summary(len(prompts), len(self), notes, "rows")

    def _check_vocabulary(self, ids: npt.ArrayLike) -> None:
        if (largest := int(np.max(ids, initial=0))) >= self._vocab_size:
            raise InputError(f"the tokenizer gives id {largest}, but the model has {self._vocab_size} tokens")
