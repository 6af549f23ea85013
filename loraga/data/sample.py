"""The rows that the estimate uses."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loraga import seeding
from loraga.data.encoder import Row


def draw_order(row_count: int, seed: int) -> np.ndarray:
    """The order in which rows are drawn. A larger sample extends a smaller one."""
    return seeding.generator(seed, "sample").permutation(row_count)


@dataclass(frozen=True)
class Sample:
    indices: list[int]  # positions in the data set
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
