"""Finds the tokens that rows have in common at their start, so that a micro-batch computes them once.

Rows are laid out in sorted order, and each leaves out what it shares with the row before it. The positions alone
then describe the resulting tree: a token follows the latest token before it whose position is one less.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from loraga.data.batches.rows import Pair, Row, Sample

# Of instructions that are cut out, the first token stays and so do the last three, which in ChatML open the next turn.
_KEPT_FIRST, _KEPT_LAST = 1, 3


@dataclass(frozen=True)
class Sharing:
    """Which rows may share a prefix."""

    longest: float = math.inf  # A row with more tokens shares nothing.
    # A row that is longer than one of these is rotated differently from its start, so it shares only with its like.
    rotary_changes: frozenset[int] = frozenset()

    def arrange(self, rows: Sequence[Row]) -> list[tuple[Row, int]]:
        """The rows' parts in the order in which to lay them out, each with the number of tokens that it leaves out."""
        return self.arrange_whole([part for row in rows for part in row.parts])

    def arrange_whole(self, rows: Sequence[Row]) -> list[tuple[Row, int]]:
        """The same for whole rows. A pair stands where its chosen row would, and leaves out what that one would."""
        if not self.longest:
            return [(row, 0) for row in rows]
        ordered = sorted(rows, key=lambda row: (self._kind(row.parts[0]), row.input_ids.astype(">u4").tobytes()))
        shared = [self._shared(before.parts[0], row.parts[0]) for before, row in pairwise(ordered)]
        return list(zip(ordered, [0, *shared], strict=False))

    def size_alone(self, row: Row) -> int:
        """The tokens of a micro-batch that holds only this row, or this pair."""
        return self.size([row]) if len(row.parts) > 1 else row.size

    def size(self, rows: Sequence[Row]) -> int:
        """The tokens of a micro-batch that holds `rows`."""
        return sum(row.size - shared for row, shared in self.arrange(rows))

    def _kind(self, row: Row) -> tuple[bool, int]:
        return row.size > self.longest, sum(row.size > length for length in self.rotary_changes)

    def _shared(self, before: Row, row: Row) -> int:
        if row.size > self.longest or self._kind(before) != self._kind(row):
            return 0
        # A position has room for one label, so a row keeps its own tokens from its first label on.
        most = min(before.size, row.first_label)
        differences = np.flatnonzero(before.input_ids[:most] != row.input_ids[:most])
        return int(differences[0]) if len(differences) else most


NO_SHARING = Sharing(longest=0)


def without_instructions(sample: Sample) -> Sample | None:
    """The same rows without the start that most of their distinct prompts share, or None if there is none to cut."""

    def prompt(row: Row) -> list[int]:
        return row.input_ids[: row.first_label].tolist()

    # In sorted order, what two prompts share is also shared by all that lie between them.
    prompts = sorted(map(list, {tuple(prompt(row)) for row in sample.rows}))
    ends = zip(prompts, prompts[max(1, len(prompts) // 2) :], strict=False)
    shared: Sequence[int] = max((os.path.commonprefix(pair) for pair in ends), key=len, default=[])
    if len(shared) <= _KEPT_FIRST + _KEPT_LAST:
        return None

    def cut(row: Row) -> Row:
        if isinstance(row, Pair):
            return Pair.of(*map(cut, row.parts))
        if prompt(row)[: len(shared)] != shared:
            return row
        return Row(*np.delete(np.stack(row), slice(_KEPT_FIRST, len(shared) - _KEPT_LAST), axis=1))

    return replace(sample, rows=[cut(row) for row in sample.rows])


def branch_starts(positions: np.ndarray) -> list[int]:
    """The tokens that don't follow the one directly before them."""
    return [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist()]


def subtree_ends(positions: np.ndarray) -> np.ndarray:
    """For each token, the first token after it that belongs to none of its rows."""
    ends, path = np.full(len(positions), len(positions)), np.zeros(0, np.int64)
    for start, end in pairwise([*branch_starts(positions), len(positions)]):
        kept, left = np.split(path, [positions[start]])
        ends[left], path = start, np.concatenate([kept, np.arange(start, end)])
    return ends


def longest_rows(positions: np.ndarray) -> np.ndarray:
    """For each token, the length of the longest row that starts at the same token as its own."""
    roots = np.flatnonzero(positions == 0)
    return np.repeat(np.maximum.reduceat(positions, roots) + 1, np.diff(roots, append=len(positions)))


def token_paths(positions: np.ndarray, lasts: np.ndarray) -> list[np.ndarray]:
    """For each of the tokens `lasts`, the tokens of its row up to it."""
    ends = subtree_ends(positions)
    return [np.flatnonzero(ends[: last + 1] > last) for last in lasts]
