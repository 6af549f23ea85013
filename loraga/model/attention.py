"""Causal attention with rotary positions over rows that lie end to end."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision, mask_frozen_grads, pop_saved
from loraga.model.architecture import Architecture

# Short rows share a masked block up to this size. Beyond it, the masked-out scores cost more than
# the extra calls would.
_BLOCK_TOKENS = 96
# A longer row is cut into tiles of queries. Each takes its own copy of the keys and values that it sees.
_TILE_TOKENS, _MOST_TILES = 160, 8
_MASKED = -1e30

Attend = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]  # as `PackedRows.attend`


class _Heads:
    """Moves [tokens, heads * head_dim] to [kv_heads, heads per kv head * tokens, head_dim] for each span, and back."""

    def __init__(
        self, spans: Sequence[range], count: int, kv_heads: int, cos: paddle.Tensor, sin: paddle.Tensor
    ) -> None:
        self._tokens, self._size = cos.shape
        self._kv_heads = kv_heads
        grid = np.arange(self._tokens * count).reshape(-1, count)
        self._order = paddle.to_tensor(np.concatenate([grid[span].T.ravel() for span in spans]))
        self._bounds = list(pairwise(accumulate((len(span) * count for span in spans), initial=0)))
        self._rotation = [paddle.gather(table, paddle.to_tensor(grid.ravel() // count)) for table in (cos, sin)]

    def rotate(self, x: paddle.Tensor, *, back: bool = False) -> paddle.Tensor:
        return rotate(x.reshape([-1, self._size]), *self._rotation, back=back).reshape(x.shape)

    def split(self, x: paddle.Tensor) -> list[paddle.Tensor]:
        x = paddle.gather(x.reshape([-1, self._size]), self._order)  # far quicker on CPU than a transpose
        return [x[start:end].reshape([self._kv_heads, -1, self._size]) for start, end in self._bounds]

    def join(self, parts: Sequence[paddle.Tensor]) -> paddle.Tensor:
        """The transpose of `split`: where spans overlap, their parts are summed."""
        x = paddle.concat([part.reshape([-1, self._size]) for part in parts])
        whole = paddle.scatter(paddle.zeros_like(self._rotation[0]), self._order, x, overwrite=False)
        return whole.reshape([self._tokens, -1])


class PackedRows:
    """What every layer's attention needs to know about one micro-batch."""

    def __init__(self, positions: np.ndarray, architecture: Architecture, tp_degree: int, flash: bool) -> None:
        self._positions = np.maximum(positions, 0)  # each padding token is a row of its own
        # How many tokens before it each token sees.
        self._reach = np.minimum(self._positions, (architecture.sliding_window or len(positions)) - 1)
        self._architecture = architecture
        self._heads = architecture.heads // tp_degree
        self._kv_heads = architecture.kv_heads // tp_degree
        self._flash = flash
        self._blocks: list[range] = []
        starts = np.flatnonzero(self._positions == 0).tolist()
        for start, end in zip(starts, [*starts[1:], len(positions)], strict=True):
            if self._blocks and end - self._blocks[-1].start <= _BLOCK_TOKENS:
                start = self._blocks.pop().start
            self._blocks.append(range(start, end))

    def attend(self, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> paddle.Tensor:
        """q is [tokens, heads * head_dim], and k and v are [tokens, kv_heads * head_dim]."""
        if self._flash:
            return self._attend_fused(q, k, v)
        with full_precision():
            return _Attention.apply(*(x.astype("float32") for x in (q, k, v)), self).astype(q.dtype)

    def _attend_fused(self, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> paddle.Tensor:
        q, k, v = (x.reshape([1, len(x), -1, self._architecture.head_dim]) for x in (q, k, v))
        cos, sin = (table.unsqueeze(1) for table in self._rotation)
        q, k = (rotate(x.astype("float32"), cos, sin).astype(v.dtype) for x in (q, k))
        outputs = []
        for block in self._blocks:
            one_row = self._reach[block[-1]] == len(block) - 1
            mask = None if one_row else paddle.to_tensor(self._allowed(block, block)[None, None])
            parts = (x[:, block.start : block.stop] for x in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*parts, attn_mask=mask, is_causal=bool(one_row)))
        return paddle.concat(outputs, axis=1).reshape([len(self._positions), -1])

    def _allowed(self, queries: range, keys: range) -> np.ndarray:
        distance = np.subtract.outer(queries, keys)
        return (distance >= 0) & (distance <= self._reach[queries, None])

    @cached_property
    def _tiles(self) -> list[tuple[range, range]]:
        """Queries, and the keys that any of them sees. A long row is cut up, to skip most of its masked scores."""
        tiles = []
        for block in self._blocks:
            count = min(-(-len(block) // _TILE_TOKENS), _MOST_TILES)
            for start, end in pairwise(block.start + len(block) * index // count for index in range(count + 1)):
                tiles.append((range(start, end), range(start - self._reach[start], end)))
        return tiles

    @cached_property
    def masks(self) -> list[paddle.Tensor]:
        return [additive_mask(self._allowed(*tile)) for tile in self._tiles]

    @cached_property
    def _rotation(self) -> tuple[paddle.Tensor, paddle.Tensor]:
        return rotation(self._positions, self._architecture)

    @cached_property
    def queries(self) -> _Heads:
        cos, sin = (table * self._architecture.head_dim**-0.5 for table in self._rotation)
        return _Heads([queries for queries, _ in self._tiles], self._heads, self._kv_heads, cos, sin)

    @cached_property
    def keys(self) -> _Heads:
        return _Heads([keys for _, keys in self._tiles], self._kv_heads, self._kv_heads, *self._rotation)

    def tiled(self, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> Iterator[tuple[paddle.Tensor, ...]]:
        """Each tile's queries, keys, values and attention weights."""
        parts = zip(self.queries.split(q), self.keys.split(k), self.keys.split(v), self.masks, strict=True)
        for queries, keys, values, mask in parts:
            scores = paddle.matmul(queries, keys, transpose_y=True)
            # On CPU, a sum that broadcasts takes several times as long as the copies do.
            scores.add_(paddle.tile(mask, [self._heads, 1]).reshape(scores.shape))
            yield queries, keys, values, F.softmax(scores)


def additive_mask(allowed: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(np.where(allowed, np.float32(0), np.float32(_MASKED)))


def rotation(positions: np.ndarray, architecture: Architecture) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The `cos` and `sin` that `rotate` takes, each [positions, head_dim]."""
    angles = np.outer(positions.astype(np.float32), architecture.rotary_frequencies())
    cos, sin = np.cos(angles), np.sin(angles)
    return paddle.to_tensor(np.hstack([cos, cos])), paddle.to_tensor(np.hstack([-sin, sin]))


def rotate(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor, *, back: bool = False) -> paddle.Tensor:
    """The rotary embedding. The first half of `sin` is negated."""
    halves = x.reshape([-1, x.shape[-1] // 2])  # swapping them is far quicker on CPU than a roll
    turned = paddle.gather(halves, _swapped_pairs(len(halves), paddle.get_device())).reshape(x.shape) * sin
    return x * cos - turned if back else x * cos + turned


@lru_cache(maxsize=8)
def _swapped_pairs(count: int, device: str) -> paddle.Tensor:
    return paddle.to_tensor(np.arange(count) ^ 1, place=device)


class _Attention(paddle.autograd.PyLayer):
    """The backward pass computes the weights again, so that what a layer keeps is linear in a row's length."""

    @staticmethod
    def forward(ctx: Any, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, rows: PackedRows) -> paddle.Tensor:
        ctx.frozen = (q.stop_gradient, k.stop_gradient, v.stop_gradient)
        inputs = (rows.queries.rotate(q), rows.keys.rotate(k), v.detach())
        ctx.saved = (rows, inputs)
        return rows.queries.join([weights @ values for _, _, values, weights in rows.tiled(*inputs)])

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        rows, inputs = pop_saved(ctx)
        queries, keys = rows.queries, rows.keys
        dq, dk, dv = [], [], []
        with full_precision():
            for (q, k, v, weights), dy in zip(rows.tiled(*inputs), queries.split(gradient), strict=True):
                d_scores = paddle._C_ops.softmax_grad(weights, paddle.matmul(dy, v, transpose_y=True), -1)
                dq.append(d_scores @ k)
                dk.append(paddle.matmul(d_scores, q, transpose_x=True))
                dv.append(paddle.matmul(weights, dy, transpose_x=True))
        return mask_frozen_grads(
            ctx, queries.rotate(queries.join(dq), back=True), keys.rotate(keys.join(dk), back=True), keys.join(dv)
        )
