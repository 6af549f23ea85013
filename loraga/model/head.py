"""The output head and the cross-entropy in one step, so that a batch's logits never exist at once.

The logits are computed in tiles of tokens and vocabulary. Tiles of one process and the shards of tensor
parallelism are combined in the same way, by their log-sum-exp. So are an adapter's own rows, which come last.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.layers.mpu import mp_ops

from loraga.compat.layers import full_precision
from loraga.model.builder import Builder
from loraga.model.token_rows import OwnRows, TokenTable

Pair = tuple[paddle.Tensor, paddle.Tensor]


class _Tiling(NamedTuple):
    most_tiles: int  # The vocabulary is cut into at most this many.
    widest: int  # No more tiles are made than bring them down to this width.
    multiple: int  # A tile's width is a multiple of this, if the vocabulary is.
    logits: int  # One tile holds about this many.


_ON_CPU = _Tiling(32, 256, 1, 2**20)  # A tile should stay in the cache.
_ON_ACCELERATOR = _Tiling(32, 2**14, 8, 2**26)  # Tensor cores need widths that are multiples of 8.
_REPLACED = -1e9  # This is added to the logit of a base's row that an adapter replaces.


class Head(TokenTable):
    """Its weight gets no gradient. It is [vocab, hidden] if it is tied, and otherwise [hidden, vocab]."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        architecture = builder.architecture
        source = architecture.embedding if architecture.tied else f"{name}.weight"
        self.weight = builder.parameter(source)
        self._vocab_axis, self._cap = 0 if architecture.tied else 1, architecture.logit_cap
        self._shards = builder.layout.tp_group if builder.is_split(source) else None
        self._product_dtype = builder.options.product_dtype

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """The logits of the whole vocabulary, all at once and in float32."""
        x = mp_ops._c_identity(hidden, group=self._shards) if self._shards else hidden
        if self._vocab_axis == 0:  # For the few rows of a decoding step, this order is a quarter quicker on CPU.
            logits = paddle.matmul(self.weight, x, transpose_y=True).T.contiguous().astype("float32")
        else:
            logits = paddle.matmul(x, self.weight).astype("float32")
        if self._shards:
            logits = mp_ops._c_concat(logits, group=self._shards)
        own = self.own_rows
        if own:
            grown = len(own.slots) - logits.shape[1]
            if grown:
                logits = paddle.concat([logits, paddle.zeros([len(logits), grown], "float32")], axis=1)
            columns = paddle.to_tensor(np.tile(own.ids, (len(logits), 1)))
            logits = paddle.put_along_axis(logits, columns, _own_logits(hidden, own), 1, broadcast=False)
        return paddle.tanh(logits / self._cap) * self._cap if self._cap else logits

    def forward(self, hidden: paddle.Tensor, labels: paddle.Tensor, temperature: float = 1.0) -> Pair:
        """Each label's log-probability, and whether it is the likeliest token, for `hidden` of [tokens, hidden]."""
        # Dividing a capped logit by the temperature is the same as dividing both the input and the cap by it.
        hidden, cap = hidden if temperature == 1 else hidden / temperature, self._cap and self._cap / temperature
        with_grad = paddle.is_grad_enabled() and not hidden.stop_gradient
        own = self.own_rows
        own_logits = _own_logits(hidden, own) if own else None
        with paddle.no_grad(), full_precision():
            tiles = _Tiles(self.weight.detach(), self._vocab_axis, self._shards, cap, with_grad, self._product_dtype)
            inputs = [hidden, labels, *(tiles.replace(own, own_logits, labels) if own else ())]
            starts = range(0, len(labels), tiles.rows)
            blocks = [tiles.score(*(x[start : start + tiles.rows] for x in inputs)) for start in starts]
            log_probs, correct, *grads = (paddle.concat(parts) for parts in zip(*blocks, strict=True))
        scores = _Attach.apply(hidden, lambda: (log_probs, grads[0])) if with_grad else log_probs
        if own_logits is not None and not own_logits.stop_gradient:
            with full_precision():  # This adds zero, and gives those logits their gradient.
                scores = scores + ((own_logits - own_logits.detach()) * grads[-1]).sum(1)
        return scores, correct


def _own_logits(hidden: paddle.Tensor, own: OwnRows) -> paddle.Tensor:
    """[tokens, len(own.ids)], before any cap. Every tensor shard computes the same."""
    with full_precision():
        return paddle.matmul(hidden.astype("float32"), own.values, transpose_y=True)


class _Tiles:
    """The head's weight, cut along the vocabulary into tiles of equal `width`, which take `rows` tokens at once."""

    def __init__(
        self,
        weight: paddle.Tensor,
        vocab_axis: int,
        shards: Group | None,
        cap: float | None,
        with_grad: bool,
        dtype: str,
    ) -> None:
        """The products are in `dtype`, and all sums of them in float32."""
        self._weight, self._axis, self._shards = weight, vocab_axis, shards
        self._cap, self._with_grad, self._dtype = cap, with_grad, dtype
        tiling, vocab = _ON_CPU if weight.place.is_cpu_place() else _ON_ACCELERATOR, weight.shape[vocab_axis]
        wanted = min(tiling.most_tiles, 1 << ((vocab - 1) // tiling.widest).bit_length())  # This is a power of 2.
        self._count = math.gcd(vocab // math.gcd(vocab, tiling.multiple), wanted)
        self.width = vocab // self._count
        self.rows = max(256, tiling.logits // self.width)
        self._first = shards.rank * self._count if shards else 0  # So many tiles lie on the shards before this one.
        self._masks: dict[int, paddle.Tensor] = {}  # Only a tile with a replaced row has one.

    def replace(self, own: OwnRows, own_logits: paddle.Tensor, labels: paddle.Tensor) -> Pair:
        """Leave the base's rows of these tokens out from now on. Returns the last two arguments of `score`."""
        for home in np.unique(own.ids // self.width).tolist():
            if 0 <= home - self._first < self._count:
                slots = own.slots[home * self.width : (home + 1) * self.width]
                self._masks[home - self._first] = (slots >= 0).astype("float32") * _REPLACED
        is_label = (paddle.gather(own.slots, labels)[:, None] == paddle.arange(len(own.ids))).astype("float32")
        return paddle.tanh(own_logits / self._cap) * self._cap if self._cap else own_logits, is_label

    def _tile(self, index: int) -> paddle.Tensor:
        if self._axis == 0:
            return self._weight[index * self.width : (index + 1) * self.width]
        rows = paddle.arange(len(self._weight)) * self._count + index  # This is far quicker on CPU than a slice.
        return paddle.gather(self._weight.reshape([-1, self.width]), rows)

    def _through_cap(self, gradient: paddle.Tensor, logits: paddle.Tensor) -> paddle.Tensor:
        """Takes a gradient at the capped `logits` back to the uncapped ones."""
        return gradient * (1 - (logits / self._cap).square()) if self._cap else gradient

    def score(self, hidden: paddle.Tensor, labels: paddle.Tensor, *adapters: paddle.Tensor) -> list[paddle.Tensor]:
        """Log-probabilities, hits and, if it is wanted, d log p / d hidden = w[label] − Σ p[i]·w[i].

        That gradient covers the base's rows. `adapters` are the capped logits of an adapter's rows, and a one where
        such a row is the label's. The gradient at those logits, [label is i] − p[i], then comes last in the result.
        """
        hidden = hidden.astype(self._dtype)
        column, home = labels % self.width, labels // self.width - self._first
        if adapters:
            added_logits, is_label = adapters
            home = paddle.where(is_label.sum(1) > 0, paddle.full_like(home, -1), home)  # No tile has these labels.
        row_starts = paddle.arange(len(labels)) * self.width
        flat = row_starts + column
        log_total = top = paddle.full([len(labels)], -math.inf, "float32")
        chosen = paddle.zeros([len(labels)], "float32")
        expected = paddle.zeros(hidden.shape, "float32")  # This is Σ p[i]·w[i] under the softmax of the tiles so far.
        for index in range(self._count):
            tile = self._tile(index).astype(self._dtype)
            logits = paddle.matmul(hidden, tile, transpose_y=self._axis == 0).astype("float32")
            if self._cap:
                logits = paddle.tanh(logits / self._cap) * self._cap
            chosen = paddle.where(home == index, paddle.gather(logits.reshape([-1]), flat), chosen)
            kept = logits + self._masks[index] if index in self._masks else logits
            probs, likeliest = F.softmax(kept), row_starts + kept.argmax(-1)
            tile_top, top_prob = (paddle.gather(x.reshape([-1]), likeliest) for x in (kept, probs))
            tile_total = tile_top - top_prob.log()
            log_total, top = paddle.logaddexp(log_total, tile_total), paddle.maximum(top, tile_top)
            if self._with_grad:
                shares = self._through_cap(probs, logits).astype(tile.dtype)
                mean = paddle.matmul(shares, tile, transpose_y=self._axis == 1).astype("float32")
                expected = mean.subtract_(expected).multiply_((tile_total - log_total).exp()[:, None]).add_(expected)

        own_total = log_total
        if self._shards:
            parts: list[paddle.Tensor] = []
            dist.all_gather(parts, paddle.stack([log_total, top, chosen]), self._shards)
            log_totals, tops, chosens = paddle.stack(parts, axis=1)
            log_total, top, chosen = paddle.logsumexp(log_totals, 0), tops.max(0), chosens.sum(0)
        if adapters:
            log_total = paddle.logaddexp(log_total, paddle.logsumexp(added_logits, 1))
            top, chosen = paddle.maximum(top, added_logits.max(1)), chosen + (added_logits * is_label).sum(1)
        results = [chosen - log_total, (chosen >= top).astype("float32")]
        if self._with_grad:
            local, weight = home.clip(0, self._count - 1) * self.width + column, self._weight
            own = paddle.gather(weight, local) if self._axis == 0 else paddle.index_select(weight, local, 1).T
            held = self._through_cap(((home >= 0) & (home < self._count)).astype("float32"), chosen)
            grad = own.astype("float32") * held[:, None] - expected * (own_total - log_total).exp()[:, None]
            results.append(grad.contiguous())
            if self._shards:
                dist.all_reduce(results[-1], group=self._shards)
        if adapters:
            results.append(self._through_cap(is_label - (added_logits - log_total[:, None]).exp(), added_logits))
        return results


class _Attach(PyLayer):
    """Joins values to the graph, given each one's gradient with respect to its row of `hidden`."""

    @staticmethod
    def forward(
        ctx: PyLayerContext, hidden: paddle.Tensor, computed: Callable[[], tuple[paddle.Tensor, ...]]
    ) -> paddle.Tensor:
        values, ctx.grad = computed()  # As tensor arguments, they would count as inputs.
        ctx.dtype = hidden.dtype
        return values.clone()

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> paddle.Tensor:
        return (ctx.grad * gradient[:, None]).astype(ctx.dtype)
