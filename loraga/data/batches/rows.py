"""A row of tokens, a pair of rows, and a sample of rows, such as those of the init or of one step."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from loraga import seeding

IGNORE = -100  # A position with this label is not learned.


class Row(NamedTuple):
    """`labels[i]` is the token that follows `input_ids[i]`, or `IGNORE`. The last label is never ignored."""

    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_shifted(cls, input_ids: np.ndarray, labels: np.ndarray) -> "Row":
        """Leaves out the tokens after the last label, which affect no loss. Without labels, the row is empty."""
        end = int(np.max(np.flatnonzero(labels != IGNORE), initial=-1)) + 1
        return cls(input_ids[:end].astype(np.int32), labels[:end].astype(np.int32))

    @classmethod
    def from_aligned(cls, ids: list[int], labels: list[int]) -> "Row":
        return cls.from_shifted(np.array(ids[:-1]), np.array(labels[1:]))

    @property
    def size(self) -> int:
        return len(self.input_ids)

    @property
    def label_count(self) -> int:
        return int((self.labels != IGNORE).sum())

    @property
    def first_label(self) -> int:
        """The position of the first label, which is that of the prompt's last token."""
        return int(np.argmax(self.labels != IGNORE))

    @property
    def parts(self) -> tuple["Row", ...]:
        """The sequences that the model reads. Only a `Pair` has more than one."""
        return (self,)

    def twin(self) -> "Row":
        """Another object with the same tokens."""
        return Row(*self)


class Pair(Row):
    """The row of a chosen answer and that of a rejected one, end to end.

    It counts as one row wherever rows are stored, drawn or dealt, so nothing can separate the two.
    """

    _parts: tuple[Row, Row]

    @classmethod
    def of(cls, chosen: Row, rejected: Row) -> "Pair":
        return cls.cut(Row(*np.hstack([chosen, rejected])), chosen.size)

    @classmethod
    def cut(cls, both: Row, chosen_size: int) -> "Pair":
        pair = cls(*both)
        chosen, rejected = (Row(*half) for half in np.hsplit(np.stack(both), [chosen_size]))
        pair._parts = chosen, rejected
        return pair

    @property
    def parts(self) -> tuple[Row, Row]:
        return self._parts

    def twin(self) -> "Pair":
        return Pair.cut(self, self._parts[0].size)


def draw_order(row_count: int, seed: int) -> np.ndarray:
    """The order in which rows are drawn. A larger sample extends a smaller one."""
    return seeding.generator(seed, "sample").permutation(row_count)


@dataclass(frozen=True)
class Sample:
    indices: list[int]  # These are the rows' positions in the data set.
    rows: list[Row]
    # A chat may give several rows, and an example without a label gives none.
    rows_per_example: float = field(default=1.0, kw_only=True)

    @property
    def label_count(self) -> int:
        return sum(row.label_count for row in self.rows)

    def part(self, which: slice) -> "Sample":
        return Sample(self.indices[which], self.rows[which], rows_per_example=self.rows_per_example)

    def rows_holding(self, *, tokens: int = 0, labels: int = 0) -> int:
        """How many of the first rows it takes to hold so many tokens and labels. It is all of them at most."""
        sums = np.cumsum([(row.size, row.label_count) for row in self.rows], axis=0)
        return min(int((sums < (tokens, labels)).any(1).sum()) + 1, len(self.rows))

    def record(self) -> dict[str, Any]:
        """What the manifest keeps. The digest doesn't depend on padding, batching or order."""
        digests = sorted(hashlib.sha256(np.stack(row).astype("<i4").tobytes()).digest() for row in self.rows)
        return {
            "rows": self.indices,
            "tokens": sum(row.size for row in self.rows),
            "label_tokens": self.label_count,
            "digest": hashlib.sha256(b"".join(digests)).hexdigest(),
        }
