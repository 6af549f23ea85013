"""Causal attention with rotary positions over rows that lie end to end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision, release, wanted
from loraga.model.architecture import Architecture

# Short rows share a masked block up to this size. Beyond it, the masked-out scores cost more than
# the extra calls would.
_BLOCK_TOKENS = 96
_MASKED = -1e30

Attend = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]  # as `PackedRows.attend`


@dataclass(frozen=True)
class _Heads:
    """Moves [tokens * heads, head_dim] between token-major order and (block, head, token) order."""

    count: int
    to_blocks: paddle.Tensor
    to_tokens: paddle.Tensor
    cos: paddle.Tensor  # in block order
    sin: paddle.Tensor


class PackedRows:
    """What every layer's attention needs to know about one micro-batch."""

    def __init__(self, positions: np.ndarray, architecture: Architecture, tp_degree: int, flash: bool) -> None:
        self._positions = np.maximum(positions, 0)  # each padding token is a row of its own
        self._architecture = architecture
        self._heads = architecture.heads // tp_degree
        self._kv_heads = architecture.kv_heads // tp_degree
        self._flash = flash
        self.blocks: list[tuple[int, int]] = []
        starts = np.flatnonzero(self._positions == 0).tolist()
        for start, end in zip(starts, [*starts[1:], len(positions)], strict=True):
            if self.blocks and end - self.blocks[-1][0] <= _BLOCK_TOKENS:
                start = self.blocks.pop()[0]
            self.blocks.append((start, end))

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
        window = self._architecture.sliding_window or np.inf
        outputs = []
        for start, end in self.blocks:
            one_row = self._positions[end - 1] == end - start - 1 and end - start <= window
            mask = None if one_row else paddle.to_tensor(self._allowed(start, end)[None, None])
            parts = (x[:, start:end] for x in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*parts, attn_mask=mask, is_causal=bool(one_row)))
        return paddle.concat(outputs, axis=1).reshape([len(self._positions), -1])

    def _allowed(self, start: int, end: int) -> np.ndarray:
        distance = np.subtract.outer(np.arange(start, end), np.arange(start, end))
        reach = np.minimum(self._positions[start:end], (self._architecture.sliding_window or end) - 1)
        return (distance >= 0) & (distance <= reach[:, None])

    @cached_property
    def masks(self) -> list[paddle.Tensor]:
        return [additive_mask(self._allowed(*block)) for block in self.blocks]

    @cached_property
    def _rotation(self) -> tuple[paddle.Tensor, paddle.Tensor]:
        return rotation(self._positions, self._architecture)

    def _order(self, count: int, scale: float) -> _Heads:
        grid = np.arange(len(self._positions) * count).reshape(-1, count)
        order = np.concatenate([grid[start:end].T.ravel() for start, end in self.blocks])
        cos, sin = (paddle.gather(table * scale, paddle.to_tensor(order // count)) for table in self._rotation)
        return _Heads(count, paddle.to_tensor(order), paddle.to_tensor(np.argsort(order)), cos, sin)

    @cached_property
    def queries(self) -> _Heads:
        return self._order(self._heads, self._architecture.head_dim**-0.5)

    @cached_property
    def keys(self) -> _Heads:
        return self._order(self._kv_heads, 1.0)

    def split(self, x: paddle.Tensor, heads: _Heads, *, rotary: bool) -> list[paddle.Tensor]:
        """From [tokens, heads * head_dim] to [kv_heads, heads per kv head * tokens, head_dim] for each block."""
        size = self._architecture.head_dim
        x = paddle.gather(x.reshape([-1, size]), heads.to_blocks)  # far quicker on CPU than a transpose
        if rotary:
            x = rotate(x, heads.cos, heads.sin)
        return [
            x[start * heads.count : end * heads.count].reshape([self._kv_heads, -1, size]) for start, end in self.blocks
        ]

    def join(self, blocks: list[paddle.Tensor], heads: _Heads, *, rotary: bool) -> paddle.Tensor:
        """The transpose of `split`."""
        x = paddle.concat([block.reshape([-1, self._architecture.head_dim]) for block in blocks])
        if rotary:
            x = rotate(x, heads.cos, heads.sin, back=True)
        return paddle.gather(x, heads.to_tokens).reshape([len(self._positions), -1])


def additive_mask(allowed: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(np.where(allowed, np.float32(0), np.float32(_MASKED)))


def rotation(positions: np.ndarray, architecture: Architecture) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The `cos` and `sin` that `rotate` takes, each [positions, head_dim]."""
    angles = np.outer(positions.astype(np.float32), architecture.rotary_frequencies())
    cos, sin = np.cos(angles), np.sin(angles)
    return paddle.to_tensor(np.hstack([cos, cos])), paddle.to_tensor(np.hstack([-sin, sin]))


def rotate(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor, *, back: bool = False) -> paddle.Tensor:
    """The rotary embedding. The first half of `sin` is negated."""
    turned = paddle.roll(x, x.shape[-1] // 2, axis=-1) * sin
    return x * cos - turned if back else x * cos + turned


def _weights(q: paddle.Tensor, k: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    scores = paddle.matmul(q, k, transpose_y=True)
    return F.softmax(scores.reshape([-1, *mask.shape]) + mask).reshape(scores.shape)


class _Attention(paddle.autograd.PyLayer):
    """The backward pass computes the weights again, so that what a layer keeps is linear in a row's length."""

    @staticmethod
    def forward(ctx: Any, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, rows: PackedRows) -> paddle.Tensor:
        ctx.frozen = (q.stop_gradient, k.stop_gradient, v.stop_gradient)
        qs = rows.split(q, rows.queries, rotary=True)
        ks = rows.split(k, rows.keys, rotary=True)
        vs = rows.split(v, rows.keys, rotary=False)
        blocks = list(zip(qs, ks, vs, rows.masks, strict=True))
        ctx.kept = (rows, blocks)
        return rows.join([_weights(q, k, mask) @ v for q, k, v, mask in blocks], rows.queries, rotary=False)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        rows, blocks = release(ctx)
        dq, dk, dv = [], [], []
        with full_precision():
            for (q, k, v, mask), dy in zip(blocks, rows.split(gradient, rows.queries, rotary=False), strict=True):
                weights = _weights(q, k, mask)
                d_scores = paddle._C_ops.softmax_grad(weights, paddle.matmul(dy, v, transpose_y=True), -1)
                dq.append(d_scores @ k)
                dk.append(paddle.matmul(d_scores, q, transpose_x=True))
                dv.append(paddle.matmul(weights, dy, transpose_x=True))
        return wanted(
            ctx,
            rows.join(dq, rows.queries, rotary=True),
            rows.join(dk, rows.keys, rotary=True),
            rows.join(dv, rows.keys, rotary=False),
        )
