"""A data file, checked from end to end and tokenized on demand."""

import hashlib
import json
from array import array
from collections import Counter
from pathlib import Path

import numpy as np

from loraga import console
from loraga.data.columns import Fields
from loraga.data.encoder import Encoder, Row
from loraga.data.examples import has_empty_turn, parse_record
from loraga.data.readers import read_records
from loraga.data.sample import Sample, draw_order
from loraga.data.spool import Spool
from loraga.errors import InputError, some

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
            raise InputError(f"dataset_name_or_path: {name} holds {some([file.name for file in files])}. Name one.")
    return found["train"][0], next(iter(found["dev"]), None)


class Rows:
    """Tokenized rows on disk."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._hash = hashlib.sha256()
        self.sizes = array("i")

    def append(self, row: Row) -> None:
        packed = np.stack(row).astype("<i4").tobytes()
        self._spool.append(packed)
        self.sizes.append(row.size)
        self._hash.update(len(packed).to_bytes(8, "little") + packed)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Row:
        return Row(*np.frombuffer(self._spool[index], "<i4").reshape(2, -1))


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
            if (largest := int(np.max(row, initial=0))) >= self._vocab_size:
                raise InputError(f"the tokenizer gives id {largest}, but the model has {self._vocab_size} tokens")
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
            raise InputError("; ".join(lines) + ". No row with a label is left.")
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
