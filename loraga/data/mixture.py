"""Several data sets that act as one, for `dataset_weights`. Each is read, tokenized and scored on its own."""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from loraga.data.batches.rows import Row, Sample, draw_order
from loraga.data.dataset import Dataset, NoRowsError
from loraga.data.examples.records import Example
from loraga.data.files.row_file import JoinedFile
from loraga.data.mixing import MixedOrder, draw_counts, shares_of, turns
from loraga.data.tokens.stored import Prompt, Prompts, StoredRows
from loraga.errors import InputError, abbreviate


class MixedSource(NamedTuple):
    name: str  # Its metrics carry this name.
    share: float
    data: Dataset


class MixedRows(StoredRows):
    """The rows of several sources, end to end."""

    def __init__(self, sources: Sequence[MixedSource], parts: Sequence[StoredRows]) -> None:
        super().__init__(
            JoinedFile([part.file for part in parts], {"digest": _digest([part.digest for part in parts])})
        )
        self.names, self.shares = [source.name for source in sources], [source.share for source in sources]
        self.ranges = [range(start, end) for start, end in pairwise([0, *accumulate(map(len, parts))])]

    def order(self, seed: int, purpose: str) -> MixedOrder:
        return MixedOrder(self.shares, [len(part) for part in self.ranges], seed, purpose)


class _MixedPrompts(Prompts):
    """Each prompt's `row` counts through the examples of all sources."""

    rows: MixedRows

    def __init__(self, rows: MixedRows, first_examples: Sequence[int]) -> None:
        super().__init__(rows)
        self._first_examples = first_examples

    def __getitem__(self, index: int) -> Prompt:
        prompt = super().__getitem__(index)
        source = next(number for number, part in enumerate(self.rows.ranges) if index in part)
        return prompt._replace(row=self._first_examples[source] + prompt.row)


class Mixture(Dataset):
    """The sources' examples, end to end. It has no files of its own, so each public method asks the sources."""

    def __init__(self, sources: Sequence[MixedSource]) -> None:
        self.sources = sources
        self._parts = parts = [source.data for source in sources]
        self._starts = [0, *accumulate(map(len, parts))]
        self.name = abbreviate([part.name for part in parts])
        self.column_notes = [note for part in parts for note in part.column_notes]
        self.column_hints = [hint for part in parts for hint in part.column_hints]
        self.source_digest = _digest([part.source_digest for part in parts])
        self.has_text = any(part.has_text for part in parts)
        self.is_partial = any(part.is_partial for part in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def example(self, index: int) -> tuple[str, Example]:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number].example(index - self._starts[number])

    def rows_of(self, index: int) -> tuple[list[Row], list[str]]:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number].rows_of(index - self._starts[number])

    def hashes(self, column: str) -> np.ndarray:
        return np.concatenate([part.hashes(column) for part in self._parts])

    def hold_out(self, amount: float, seed: int) -> tuple[Dataset, Dataset]:
        """Each source gives the same share of its rows, whatever its weight. Copies stay together across sources."""
        if amount >= len(self):
            raise InputError(f"eval_split {amount:g} leaves none of the {len(self)} rows of {self.name} to train on")
        amounts: Sequence[float] = [amount] * len(self._parts)
        if amount >= 1:  # Each source first gets one row of the count.
            further = draw_counts(shares_of([len(part) for part in self._parts]), max(int(amount) - len(amounts), 0))
            amounts = [1 + count for count in further]
        held_hashes = []
        for part, own_amount in zip(self._parts, amounts, strict=True):
            with suppress(InputError):  # It is too small to split. The run says that its scores leave this source out.
                held_hashes.append(part.hold_out(own_amount, seed)[1].hashes("hash"))
        if not held_hashes:
            raise InputError(f"eval_split {amount:g} can hold nothing out, as each of {self.name} has too few rows")
        rest, held = [], []
        for source in self.sources:
            own_rest, own_held = source.data.split(np.isin(source.data.hashes("hash"), np.concatenate(held_hashes)))
            if not len(own_rest):
                raise InputError(
                    f"eval_split leaves no row of {source.data.name} to train on, as another source has held out "
                    "copies of them. Remove those copies from it."
                )
            rest.append(source._replace(data=own_rest))
            held.append(source._replace(data=own_held))
        return Mixture(rest), Mixture([source for source in held if len(source.data)])

    def sample(self, size: int, seed: int) -> tuple[Sample, list[str]]:
        """The rows follow the shares, as does any stretch of them. A source with too few rows repeats them."""
        sources, numbers = turns([source.share for source in self.sources], 0, size)
        counts, samples, notes = Counter(sources.tolist()), {}, []
        for number, source in enumerate(self.sources):
            if source.share:
                samples[number], own_notes = source.data.sample(max(counts[number], 1), seed)
                notes += own_notes
        indices, rows = [], []
        for number, drawn in zip(sources.tolist(), numbers.tolist(), strict=True):
            place = drawn % len(samples[number].rows)
            indices.append(self._starts[number] + samples[number].indices[place])
            rows.append(samples[number].rows[place])
        epoch_rows = sum(len(self._parts[number]) * sample.rows_per_example for number, sample in samples.items())
        return Sample(indices, rows, rows_per_example=epoch_rows / len(self)), notes

    def tokenize(self, *, hide_progress: bool = False) -> tuple[StoredRows, list[str]]:
        """Where rows need no answers, as in RL, a source that has none is left out."""
        sources: list[MixedSource] = []
        parts, notes = [], []
        for source in self.sources:
            try:
                rows, own_notes = source.data.tokenize(hide_progress=hide_progress)
            except NoRowsError:
                if source.data.needs_answers or (not sources and source is self.sources[-1]):
                    raise
                continue
            sources.append(source)
            parts.append(rows)
            notes += own_notes
        return MixedRows(sources, parts), notes

    def prompts(self, limit: int, *, keep_all: bool = False, hide_progress: bool = False) -> tuple[Prompts, list[str]]:
        results = [part.prompts(limit, keep_all=keep_all, hide_progress=hide_progress) for part in self._parts]
        rows = MixedRows(self.sources, [prompts.rows for prompts, _ in results])
        return _MixedPrompts(rows, self._starts), [note for _, notes in results for note in notes]


def names_in(data: Dataset) -> list[str]:
    """The names of a mix's sources. Other data has none."""
    return [source.name for source in data.sources] if isinstance(data, Mixture) else []


def source_metric(name: str, metric: str) -> str:
    return f"eval_{name}_{metric}"


def draw_indices(rows: StoredRows, count: int, seed: int) -> list[int]:
    """Up to `count` rows for a sample. Those of a mix follow its shares."""
    if isinstance(rows, MixedRows):
        return rows.order(seed, "sample").indices(0, count)
    return draw_order(len(rows), seed)[:count].tolist()


def measure_by_source(
    rows: Sized,
    sums_of: Callable[[range], np.ndarray],
    metrics_of: Callable[[np.ndarray], dict[str, float]],
    headline: str,
) -> dict[str, float]:
    """The metrics of held-out `rows`. For a mix, each source's own `eval_<headline>` is added.

    `sums_of` adds up figures over some of the rows, and `metrics_of` makes means by dividing one such sum by another.
    A row counts share / (its source's rows), as if the rows had been drawn by the weights. If no source has a
    share, all rows count alike.
    """
    if not isinstance(rows, MixedRows):
        return metrics_of(sums_of(range(len(rows))))
    sums = [sums_of(part) for part in rows.ranges]
    weights = [share / len(part) for share, part in zip(rows.shares, rows.ranges, strict=True)]
    metrics = metrics_of(np.average(sums, axis=0, weights=weights if any(weights) else None))
    for name, own in zip(rows.names, sums, strict=True):
        metrics[source_metric(name, headline)] = metrics_of(own)[f"eval_{headline}"]
    return metrics


def _digest(digests: list[str]) -> str:
    return hashlib.sha256(" ".join(["mixed", *digests]).encode()).hexdigest()
