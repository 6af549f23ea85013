"""A row of tokens, and a sample of rows, such as those of the init or of one step."""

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
        return Sample(self.indices[which], self.rows[which])

    def record(self) -> dict[str, Any]:
        """What the manifest keeps. The digest doesn't depend on padding, batching or order."""
        digests = sorted(hashlib.sha256(np.stack(row).astype("<i4").tobytes()).digest() for row in self.rows)
        return {
            "rows": self.indices,
            "tokens": sum(row.size for row in self.rows),
            "label_tokens": self.label_count,
            "digest": hashlib.sha256(b"".join(digests)).hexdigest(),
        }
