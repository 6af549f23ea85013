"""Applies the rotary embedding to queries or keys."""

import math
from functools import lru_cache

import numpy as np
import paddle

from loraga.compat.layers import full_precision
from loraga.model.upload import upload
from loraga.spec.mixers import Attention
from loraga.spec.rotary import Rotary

_SHORTEST_RUN = 16  # A product moves shorter runs of features more quickly than a gather does.


class Rotations:
    """The rotations of the queries and of the keys of some tokens. That of the queries also applies the scale."""

    scale_left = 1.0  # The scores need no further factor.

    def __init__(self, spec: Attention, positions: np.ndarray, row_lengths: np.ndarray) -> None:
        tables = np.stack(spec.rotary.tables(spec.head_dim, positions, row_lengths))
        scaled = tables * (np.float32(spec.scale) * spec.rotary.query_scales(positions))
        query_cos, query_sin, cos, sin = upload(*scaled, *tables)
        self.queries = Rotation(spec.rotary, query_cos, query_sin, spec.heads)
        self.keys = Rotation(spec.rotary, cos, sin, spec.kv_heads)


class Rotation:
    """Turns x of [tokens, heads * head_dim] into `x·cos + partner(x)·sin`, working in float32."""

    def __init__(self, rotary: Rotary, cos: paddle.Tensor, sin: paddle.Tensor, heads: int) -> None:
        # Each head gets its own copy of the tables, because a product that broadcasts is slow on CPU.
        with full_precision():
            self._cos, self._sin = (table.tile([1, heads]).reshape([-1, table.shape[1]]) for table in (cos, sin))
        self._rotary = rotary

    def __call__(self, x: paddle.Tensor, *, back: bool = False) -> paddle.Tensor:
        """With `back`, it is the transpose, which takes a gradient back through the rotation."""
        with full_precision():
            heads = x.astype("float32").reshape(self._cos.shape)
            kept, turned = heads * self._cos, self._partner(heads).multiply_(self._sin)
            return (kept.subtract_(turned) if back else kept.add_(turned)).reshape(x.shape).astype(x.dtype)

    def _partner(self, heads: paddle.Tensor) -> paddle.Tensor:
        """Swaps the two features of each pair. Both forms are far quicker on CPU than slices or a roll."""
        rotary, (count, size), device = self._rotary, heads.shape, paddle.get_device()
        run = math.gcd(size, rotary.start, len(rotary.frequencies))  # So many neighbours move together.
        if rotary.interleaved or (run < _SHORTEST_RUN and 2 * run < size):
            return heads @ _swap_matrix(rotary, size, device)
        partners = _swapped_runs(rotary, count, size, run, device)
        return paddle.gather(heads.reshape([-1, run]), partners).reshape(heads.shape)


@lru_cache(maxsize=8)
def _swapped_runs(rotary: Rotary, count: int, size: int, run: int, device: str) -> paddle.Tensor:
    """Each run's partner among the runs of `count` heads."""
    starts = paddle.arange(0, count * size // run, size // run)
    return (starts[:, None] + _partner_runs(rotary, size, run, device)).flatten()


@lru_cache(maxsize=8)
def _partner_runs(rotary: Rotary, size: int, run: int, device: str) -> paddle.Tensor:
    """The same within one head. A feature that has no partner stays in its place, where the sine is zero."""
    partners, (first, second) = np.arange(size), rotary.pairs()
    partners[first], partners[second] = second, first
    return paddle.to_tensor(partners[::run] // run, place=device)


@lru_cache(maxsize=8)
def _swap_matrix(rotary: Rotary, size: int, device: str) -> paddle.Tensor:
    matrix, (first, second) = np.zeros((size, size), np.float32), rotary.pairs()
    matrix[first, second] = matrix[second, first] = 1
    return paddle.to_tensor(matrix, place=device)
