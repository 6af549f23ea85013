"""Grouped products: each row is multiplied by the matrix of its own expert, in a few operations for all experts.

The rows are sorted by expert and cut into tiles of one size, and padding fills each expert's last tile. One batched
product then takes every tile with a copy of its expert's matrix. So a busy expert has many tiles and an idle one has
none, and the memory follows the number of rows however unevenly they are routed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import paddle

from loraga.compat.layers import is_mixed_precision
from loraga.model.tile_sizes import costs_on

Which: TypeAlias = int | paddle.Tensor  # This is the number of one matrix in a stack, or a number for each tile.
Product = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]


def pick(stack: paddle.Tensor, which: Which) -> paddle.Tensor:
    return stack[which] if isinstance(which, int) else paddle.gather(stack, which)


@dataclass(frozen=True)
class Tiles:
    """Says which expert each row of a matrix [tiles * size, features] belongs to."""

    size: int
    counts: np.ndarray  # These are each expert's rows, without the padding.
    experts: np.ndarray  # This has each tile's expert.
    index: paddle.Tensor | None = None  # It is `experts` on the device. A single expert needs none.
    kept: paddle.Tensor | None = None  # After `among`, it is 0 for each row that belongs to none, as [rows, 1].

    @classmethod
    def whole(cls, rows: int) -> "Tiles":
        """A dense layer is one expert that takes all rows."""
        return cls(rows, np.array([rows]), np.zeros(1, np.int64))

    def among(self, chosen: tuple[int, ...]) -> "Tiles":
        """These tiles for a stack that has only the `chosen` experts. Apply `masked` to what is multiplied."""
        if len(chosen) == len(self.counts):
            return self
        slots = np.full(len(self.counts), -1)
        slots[list(chosen)] = np.arange(len(chosen))
        experts, kept = slots[self.experts].clip(min=0), np.repeat(slots[self.experts] >= 0, self.size)
        on_device = paddle.to_tensor(experts), paddle.to_tensor(kept[:, None].astype(np.float32))
        return Tiles(self.size, self.counts[list(chosen)], experts, *on_device)

    def masked(self, x: paddle.Tensor) -> paddle.Tensor:
        return x if self.kept is None else x * self.kept.astype(x.dtype)

    def runs(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, with those rows."""
        starts = np.flatnonzero(np.diff(self.experts, prepend=-1)).tolist()
        for start, end in pairwise([*starts, len(self.experts)]):
            yield int(self.experts[start]), slice(start * self.size, end * self.size)

    def times(self, x: paddle.Tensor, stack: paddle.Tensor, *, transposed: bool = False) -> paddle.Tensor:
        """Each row of `x` times its expert's matrix in `stack` [experts, in, out], or times its transpose."""

        def read(which: Which) -> paddle.Tensor:
            matrices = pick(stack, which)
            return matrices if is_mixed_precision() else matrices.astype(x.dtype)

        return self.times_read(x, read, stack.shape[1] * stack.shape[2], transposed=transposed)

    def times_read(
        self, x: paddle.Tensor, read: Callable[[Which], paddle.Tensor], entries: int, *, transposed: bool
    ) -> paddle.Tensor:
        """`times` for matrices of so many `entries`, which `read` makes as they are needed."""
        parts = [
            paddle.matmul(rows, read(which), transpose_y=transposed).flatten(0, -2)
            for which, (rows,) in self._batches(entries, x)
        ]
        return paddle.concat(parts) if len(parts) > 1 else parts[0]

    def add_products(
        self, sums: paddle.Tensor, left: paddle.Tensor, right: paddle.Tensor, product: Product | None = None
    ) -> None:
        """Add leftᵀ·right over each expert's rows to its matrix in `sums`. A `product` must transpose `left` itself."""
        product = product or partial(paddle.matmul, transpose_x=True)
        for which, pair in self._batches(sums.shape[1] * sums.shape[2], left, right):
            term = product(*pair).astype(sums.dtype)
            if isinstance(which, int):
                which, term = paddle.full([1], which, "int64"), term.unsqueeze(0)
            paddle.index_add_(sums, which, 0, term)

    def plus(self, y: paddle.Tensor, vectors: paddle.Tensor) -> paddle.Tensor:
        """Each row of `y` plus its expert's row of `vectors`."""
        own = paddle.gather(vectors, self.index).astype(y.dtype).unsqueeze(1)
        return (y.reshape([len(own), self.size, -1]) + own).flatten(0, 1)

    def _batches(self, entries: int, *matrices: paddle.Tensor) -> Iterator[tuple[Which, list[paddle.Tensor]]]:
        """The rows of `matrices` for each product: those of one large expert, or many tiles as [tiles, size, n]."""
        costs = costs_on(paddle.get_device())
        if entries >= costs.large or self.index is None:
            for expert, rows in self.runs():
                yield expert, [_part(matrix, rows) for matrix in matrices]
            return
        step = costs.copied // entries
        tiled = [matrix.reshape([len(self.experts), self.size, -1]) for matrix in matrices]
        for start in range(0, len(self.experts), step):
            tiles = slice(start, start + step)
            yield _part(self.index, tiles), [_part(matrix, tiles) for matrix in tiled]


def _part(tensor: paddle.Tensor, rows: slice) -> paddle.Tensor:
    return tensor if rows.start == 0 and rows.stop >= len(tensor) else tensor[rows]
