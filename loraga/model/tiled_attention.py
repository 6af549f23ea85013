"""The plain form of attention, in float32. It holds the scores of one tile at a time, however long a row is.

With the scores S = q·kᵀ, the output is O = softmax(S)·v. A band's queries are [kv_heads, rows, head_dim], where the
rows are each query of each head that the KV head serves. A tile's keys are [kv_heads, keys, head_dim], and its scores
are [kv_heads, rows, keys].
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext

from loraga.compat.layers import full_precision, mask_frozen_grads, pop_saved
from loraga.data.batches.prefixes import subtree_ends
from loraga.model import bands as banding
from loraga.model.kernels import times
from loraga.model.rotation import Rotations
from loraga.model.upload import upload
from loraga.spec.mixers import Attention

_MASKED = -1e30
_LEAST_EXPONENT = -64.0  # Paddle's softmax clips here too. On CPU, an exponential that underflows is far slower.


def additive_mask(allowed: paddle.Tensor) -> paddle.Tensor:
    return allowed.astype("float32").scale(-_MASKED, -1.0, bias_after_scale=False)


def softmax_with_sinks(scores: paddle.Tensor, sinks: paddle.Tensor | None) -> paddle.Tensor:
    """The weights for scores of [..., kv_heads, rows, keys]. A sink takes part of the sum."""
    if sinks is None:
        return F.softmax(scores)
    column = _by_row(sinks, *scores.shape[-3:-1]).expand([*scores.shape[:-1], 1])
    return F.softmax(paddle.concat([scores, column], axis=-1))[..., :-1].contiguous()


def _by_row(sinks: paddle.Tensor, kv_heads: int, rows: int) -> paddle.Tensor:
    return sinks[:, None].tile([1, kv_heads * rows // len(sinks)]).reshape([kv_heads, rows, 1])


class _Tile(NamedTuple):
    index: paddle.Tensor  # It picks the tile's keys from [tokens * kv_heads, features], one head after the other.
    mask: paddle.Tensor | None  # [queries, keys]


class Tiling:
    """The bands and tiles of one micro-batch, on the device."""

    def __init__(self, positions: np.ndarray, spec: Attention) -> None:
        size = banding.ON_CPU if paddle.get_device() == "cpu" else banding.ON_ACCELERATOR
        bands = banding.cut_into_bands(positions, spec.window, size)
        self.spec, self.keeps_weights = spec, banding.keeps_weights(bands)
        self._bounds = list(pairwise(accumulate((len(band.queries) for band in bands), initial=0)))

        # On CPU, a gather is far quicker than a transpose.
        order = np.concatenate([_head_by_head(band.queries, spec.heads) for band in bands])
        distinct = {id(tile.keys): _head_by_head(tile.keys, spec.kv_heads) for band in bands for tile in band.tiles}
        by_token = np.stack([np.arange(len(positions)), positions, subtree_ends(positions)], axis=1)
        self._order, self._inverse, table, *indices = upload(order, np.argsort(order), by_token, *distinct.values())
        index_of = dict(zip(distinct, indices, strict=True))

        self.bands: list[list[_Tile]] = []
        for (start, end), band in zip(self._bounds, bands, strict=True):
            self.bands.append([])
            for keys, is_masked in band.tiles:
                index, mask = index_of[id(keys)], None
                if is_masked:
                    mask = self._mask(table[start:end], paddle.gather(table, index[: len(keys)] // spec.kv_heads))
                self.bands[-1].append(_Tile(index, mask))

    def _mask(self, queries: paddle.Tensor, keys: paddle.Tensor) -> paddle.Tensor:
        """For each token, both give its number, its position and the end of the tokens that follow it."""
        query, query_position, _ = paddle.split(queries, 3, axis=1)
        key, key_position, key_end = paddle.unbind(keys, axis=1)
        allowed = (query >= key) & (query < key_end)
        if self.spec.window:
            allowed &= query_position < key_position + self.spec.window
        return additive_mask(allowed)

    def split(self, x: paddle.Tensor) -> list[paddle.Tensor]:
        """Moves [tokens, heads * features] to [kv_heads, rows, features] for each band."""
        heads, size = self.spec.heads, x.shape[-1] // self.spec.heads
        x = paddle.gather(x.reshape([-1, size]), self._order)
        return [x[start * heads : end * heads].reshape([self.spec.kv_heads, -1, size]) for start, end in self._bounds]

    def join(self, parts: Sequence[paddle.Tensor]) -> paddle.Tensor:
        """The inverse of `split`."""
        size = parts[0].shape[-1]
        x = paddle.concat([part.reshape([-1, size]) for part in parts])
        return paddle.gather(x, self._inverse).reshape([-1, self.spec.heads * size])


def _head_by_head(tokens: np.ndarray, heads: int) -> np.ndarray:
    return (tokens * heads + np.arange(heads)[:, None]).ravel()


@dataclass(frozen=True)
class Constants:
    """What attention needs besides its inputs. In here, a `PyLayer` doesn't take the sinks for an input."""

    tiling: Tiling
    rotate: Rotations
    sinks: paddle.Tensor | None


class _Scored(NamedTuple):
    k: paddle.Tensor
    v: paddle.Tensor
    scores: paddle.Tensor  # After the softmax, these are the weights.
    tanh: paddle.Tensor | None  # Where scores are capped, this is tanh(score / cap).


class _Keys:
    """One layer's rotated keys, its values and its sinks, to which each band attends in turn."""

    def __init__(self, spec: Attention, k: paddle.Tensor, v: paddle.Tensor, sinks: paddle.Tensor | None) -> None:
        self._spec, self._sinks = spec, sinks
        self._k, self._v = (x.reshape([len(x) * spec.kv_heads, -1]) for x in (k, v))

    def _score(self, q: paddle.Tensor, tile: _Tile) -> _Scored:
        spec = self._spec
        k, v = (paddle.gather(x, tile.index).reshape([spec.kv_heads, -1, x.shape[1]]) for x in (self._k, self._v))
        scores, tanh = paddle.matmul(q, k, transpose_y=True), None
        if spec.score_cap:
            tanh = paddle.tanh(scores / spec.score_cap)
            scores = tanh * spec.score_cap
        if tile.mask is not None:  # On CPU, a sum that broadcasts takes several times as long as the copies do.
            scores.add_(paddle.tile(tile.mask, [spec.heads, 1]).reshape(scores.shape))
        return _Scored(k, v, scores, tanh)

    def weigh(self, q: paddle.Tensor, tile: _Tile, log_sum: paddle.Tensor | None = None) -> _Scored:
        """The weights exp(S − log_sum). A band's only tile needs no `log_sum`."""
        scored = self._score(q, tile)
        if log_sum is None:
            return scored._replace(scores=softmax_with_sinks(scored.scores, self._sinks))
        exponents = scored.scores.subtract_(log_sum.tile([scored.scores.shape[-1]]))
        return scored._replace(scores=exponents.clip(min=_LEAST_EXPONENT).exp_())

    def run_through(self, q: paddle.Tensor, band: Iterable[_Tile]) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The output O and L = log Σ exp(S) of [kv_heads, rows, 1], by a running softmax over the band's tiles.

        A tile with its own O' and L' makes them L″ = log(e^L + e^L') and O·e^(L − L″) + O'·e^(L' − L″).
        """
        kv_heads, rows, _ = q.shape
        sinks = paddle.full([kv_heads], _MASKED, "float32") if self._sinks is None else self._sinks
        output, log_sum = paddle.zeros([kv_heads, rows, self._v.shape[1]], "float32"), _by_row(sinks, kv_heads, rows)
        row_numbers = paddle.arange(kv_heads * rows)
        for tile in band:
            _, v, scores, _ = self._score(q, tile)
            # L' is any score minus the log of its weight. On CPU, that takes a tenth of the time of `logsumexp`.
            weights, largest = F.softmax(scores), row_numbers * scores.shape[-1] + scores.argmax(-1).flatten()
            score, weight = (paddle.gather(x.flatten(), largest) for x in (scores, weights))
            own = (score - weight.log()).reshape(log_sum.shape)
            before, log_sum = log_sum, paddle.logaddexp(log_sum, own)
            output = times(output, (before - log_sum).exp()).add_(times(weights @ v, (own - log_sum).exp()))
        return output, log_sum


class _Kept(NamedTuple):
    """What the forward pass leaves of a band. It has weights for short rows, and O and L for several tiles."""

    q: paddle.Tensor
    weighed: _Scored | None = None
    output: paddle.Tensor | None = None
    log_sum: paddle.Tensor | None = None


class TiledAttention(PyLayer):
    """Except for short rows, the backward pass computes each tile's weights again."""

    @staticmethod
    def forward(
        ctx: PyLayerContext, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, constants: Constants
    ) -> paddle.Tensor:
        """The inputs are [tokens, heads or kv_heads * features], and not yet rotated."""
        tiling, rotate = constants.tiling, constants.rotate
        keys = _Keys(tiling.spec, rotate.keys(k), v.detach(), constants.sinks)
        outputs, kept = [], []
        for queries, band in zip(tiling.split(rotate.queries(q)), tiling.bands, strict=True):
            if len(band) > 1:
                output, log_sum = keys.run_through(queries, band)
                kept.append(_Kept(queries, output=output, log_sum=log_sum))
            else:
                weighed = keys.weigh(queries, band[0])
                output = weighed.scores @ weighed.v
                kept.append(_Kept(queries, weighed if tiling.keeps_weights else None))
            outputs.append(output)
        is_needed = any(band.weighed is None for band in kept)
        ctx.frozen, ctx.shapes = (q.stop_gradient, k.stop_gradient, v.stop_gradient), (k.shape, v.shape)
        ctx.saved = (constants, keys if is_needed else None, kept)
        return tiling.join(outputs)

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        """With the weights W, dS = W ∘ (dO·vᵀ − Σ dO ∘ O). Then dq = dS·k, dk = dSᵀ·q and dv = Wᵀ·dO."""
        constants, keys, kept = pop_saved(ctx)
        tiling, rotate, kv_heads = constants.tiling, constants.rotate, constants.tiling.spec.kv_heads
        dk, dv = (paddle.zeros([tokens * kv_heads, width // kv_heads], "float32") for tokens, width in ctx.shapes)
        dq = []
        with full_precision():
            for band, dy, (q, weighed, output, log_sum) in zip(tiling.bands, tiling.split(gradient), kept, strict=True):
                mean = None if output is None else (dy * output).sum(-1, keepdim=True)
                total = None
                for tile in band:
                    k, v, weights, tanh = weighed or keys.weigh(q, tile, log_sum)
                    d_scores = paddle.matmul(dy, v, transpose_y=True)
                    if mean is None:  # A sink has no value, so it adds no term to the softmax's gradient.
                        d_scores = paddle._C_ops.softmax_grad(weights, d_scores, -1)
                    else:
                        d_scores.subtract_(mean.tile([d_scores.shape[-1]])).multiply_(weights)
                    if tanh is not None:
                        d_scores = d_scores * (1 - tanh * tanh)
                    total = d_scores @ k if total is None else total.add_(d_scores @ k)
                    _add_rows(dk, tile.index, paddle.matmul(d_scores, q, transpose_x=True))
                    _add_rows(dv, tile.index, paddle.matmul(weights, dy, transpose_x=True))
                dq.append(total)
            dk, dv = (x.reshape(shape) for x, shape in zip((dk, dv), ctx.shapes, strict=True))
            return mask_frozen_grads(ctx, rotate.queries(tiling.join(dq), back=True), rotate.keys(dk, back=True), dv)


def _add_rows(total: paddle.Tensor, index: paddle.Tensor, rows: paddle.Tensor) -> None:
    """`total[index] += rows`, in place."""
    paddle.scatter_(total, index, paddle.gather(total, index).add_(rows.reshape([-1, total.shape[1]])))
