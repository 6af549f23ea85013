"""The output head and the cross-entropy in one step, so that a batch's logits never exist at once.

The logits are computed in tiles of tokens and vocabulary. Tiles of one process and the shards of tensor
parallelism are combined in the same way, by their log-sum-exp.
"""

import math
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F

from loraga.compat.layers import full_precision

_VOCAB_TILES = 32
_TILE_LOGITS = {"cpu": 2**20, "gpu": 2**26}  # on CPU, a tile should stay in the cache


def score_labels(
    hidden: paddle.Tensor, labels: paddle.Tensor, weight: paddle.Tensor, vocab_axis: int, shards: Any
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Each label's log-probability, and whether it is the likeliest token.

    `hidden` is [tokens, hidden_size] and `weight` is frozen. `shards` is the group that the vocabulary
    is split over, or None.
    """
    tiles = math.gcd(weight.shape[vocab_axis], _VOCAB_TILES)
    budget = _TILE_LOGITS["cpu" if hidden.place.is_cpu_place() else "gpu"]
    rows = max(256, budget * tiles // weight.shape[vocab_axis])
    with_slope = paddle.is_grad_enabled() and not hidden.stop_gradient
    with paddle.no_grad(), full_precision():
        head = _Head(weight, vocab_axis, tiles, shards, with_slope)
        blocks = [head.score(hidden[i : i + rows], labels[i : i + rows]) for i in range(0, len(labels), rows)]
        log_probs, correct, *slope = (paddle.concat(parts) for parts in zip(*blocks, strict=True))
    return _Attach.apply(hidden, lambda: (log_probs, *slope)) if with_slope else log_probs, correct


class _Head:
    def __init__(self, weight: paddle.Tensor, vocab_axis: int, tiles: int, shards: Any, with_slope: bool) -> None:
        self._weight, self._axis, self._tiles = weight.detach(), vocab_axis, tiles
        self._shards, self._with_slope = shards, with_slope
        self._width = weight.shape[vocab_axis] // tiles

    def _tile(self, index: int) -> paddle.Tensor:
        if self._axis == 0:
            return self._weight[index * self._width : (index + 1) * self._width]
        rows = paddle.arange(len(self._weight)) * self._tiles + index  # far quicker on CPU than a slice
        return paddle.gather(self._weight.reshape([-1, self._width]), rows)

    def score(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> list[paddle.Tensor]:
        """Log-probabilities, hits and, if wanted, d log p / d hidden."""
        hidden = hidden.astype(self._weight.dtype)
        first = self._shards.rank * self._tiles if self._shards else 0
        column, home = labels % self._width, labels // self._width - first
        flat = paddle.arange(len(labels)) * self._width + column
        log_total = top = paddle.full([len(labels)], -math.inf, "float32")
        chosen = paddle.zeros([len(labels)], "float32")
        expected = paddle.zeros(hidden.shape, "float32")  # the mean output vector under the softmax so far
        for index in range(self._tiles):
            tile = self._tile(index)
            logits = paddle.matmul(hidden, tile, transpose_y=self._axis == 0).astype("float32")
            chosen = paddle.where(home == index, paddle.gather(logits.reshape([-1]), flat), chosen)
            probs, tile_top = F.softmax(logits), logits.max(-1)
            tile_total = tile_top - probs.max(-1).log()
            log_total, top = paddle.logaddexp(log_total, tile_total), paddle.maximum(top, tile_top)
            if self._with_slope:
                mean = paddle.matmul(probs.astype(tile.dtype), tile, transpose_y=self._axis == 1).astype("float32")
                expected = expected + (mean - expected) * (tile_total - log_total).exp()[:, None]

        own_total = log_total
        if self._shards:
            parts: list[paddle.Tensor] = []
            dist.all_gather(parts, paddle.stack([log_total, top, chosen]), self._shards)
            log_totals, tops, chosens = paddle.stack(parts, axis=1)
            log_total, top, chosen = paddle.logsumexp(log_totals, 0), tops.max(0), chosens.sum(0)
        results = [chosen - log_total, (chosen >= top).astype("float32")]
        if self._with_slope:  # the label's output vector minus the expected one
            local = home.clip(0, self._tiles - 1) * self._width + column
            own = (
                paddle.gather(self._weight, local) if self._axis == 0 else paddle.index_select(self._weight, local, 1).T
            )
            held = ((home >= 0) & (home < self._tiles)).astype("float32")
            slope = (
                own.astype("float32") * held[:, None] - expected * (own_total - log_total).exp()[:, None]
            ).contiguous()
            if self._shards:
                dist.all_reduce(slope, group=self._shards)
            results.append(slope)
        return results


class _Attach(paddle.autograd.PyLayer):
    """Joins values to the graph, given each one's gradient with respect to its row of `hidden`."""

    @staticmethod
    def forward(ctx: Any, hidden: paddle.Tensor, computed: Callable[[], Any]) -> paddle.Tensor:
        values, ctx.slope = computed()  # as tensor arguments, they would count as inputs
        ctx.dtype = hidden.dtype
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return (ctx.slope * gradient[:, None]).astype(ctx.dtype)
