"""Causal attention over rows that lie end to end, and that may share their first tokens."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle

from loraga.compat.layers import full_precision
from loraga.data.batches.prefixes import Sharing, longest_rows, subtree_ends
from loraga.model import fused
from loraga.model.rotation import Rotations
from loraga.model.tiled_attention import Constants, TiledAttention, Tiling
from loraga.spec.architecture import Architecture
from loraga.spec.mixers import Attention


class Heads(NamedTuple):
    """What one layer attends with. `spec` counts only the heads of this process."""

    layer: int
    spec: Attention
    q: paddle.Tensor  # [tokens, heads * head_dim], not yet rotated
    k: paddle.Tensor  # [tokens, kv_heads * head_dim], not yet rotated
    v: paddle.Tensor  # [tokens, kv_heads * value_dim], where value_dim may differ from head_dim
    sinks: paddle.Tensor | None  # [heads], in float32


def exact_sharing(architecture: Architecture, kernels: frozenset[fused.Kernel]) -> Sharing:
    """The rows that can share a prefix without any change in their results."""
    specs = architecture.attentions
    windows = [spec.window for spec in specs if spec.window and "attention" in kernels]  # See `_key_ends`.
    return Sharing(min(windows, default=math.inf), frozenset(filter(None, (spec.rotary.long_after for spec in specs))))


def rotations(
    spec: Attention, positions: np.ndarray, row_lengths: np.ndarray, kernels: frozenset[fused.Kernel], dtype: str
) -> Rotations | fused.Rotations:
    """The fused rotation, in `dtype`, serves only where the fused attention does."""
    if "rotary" in kernels and _is_fused(spec, kernels):
        return fused.Rotations(spec, positions, row_lengths, dtype)
    return Rotations(spec, positions, row_lengths)


def _is_fused(spec: Attention, kernels: frozenset[fused.Kernel]) -> bool:
    return "attention" in kernels and fused.fits_attention(spec)


class AttentionPlan:
    """The rotations, masks and tiles of one micro-batch, which all layers with the same `spec` share."""

    def __init__(
        self,
        positions: np.ndarray,
        spec: Attention,
        kernels: frozenset[fused.Kernel] = frozenset(),
        dtype: str = "float32",
    ) -> None:
        """The fused kernels compute in `dtype`."""
        self.spec, self._kernels, self._dtype = spec, kernels, dtype
        self._positions = np.maximum(positions, 0)  # Each padding token is a row of its own.
        self._row_lengths = longest_rows(self._positions)
        self.rotate = rotations(spec, self._positions, self._row_lengths, kernels, dtype)

    def mix(self, heads: Heads) -> paddle.Tensor:
        """The heads' outputs, [tokens, heads * value_dim]."""
        with full_precision():
            if _is_fused(self.spec, self._kernels):
                return self._attend_fused(heads)
            assert isinstance(self.rotate, Rotations)
            inputs = (x.astype("float32") for x in (heads.q, heads.k, heads.v))
            return TiledAttention.apply(*inputs, Constants(self.tiling, self.rotate, heads.sinks)).astype(heads.q.dtype)

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(self._positions, self.spec)

    @cached_property
    def _key_ends(self) -> paddle.Tensor:
        """The fused kernel's mask: for each key, the first query after it that no longer sees it.

        All queries in between must see it. So a row that is longer than the window can't share a prefix.
        """
        ends, window = subtree_ends(self._positions), self.spec.window
        if window:
            ends = np.where(self._row_lengths > window, np.minimum(ends, np.arange(len(ends)) + window), ends)
        return paddle.to_tensor(ends.astype(np.int32).reshape(1, 1, -1, 1))

    def _attend_fused(self, heads: Heads) -> paddle.Tensor:
        # Under O1, a bias or a norm leaves its projection in float32, which the kernel doesn't take.
        q, k, v = (x.astype(self._dtype) for x in (heads.q, heads.k, heads.v))
        spec, tokens = self.spec, len(q)
        q, k = (x.reshape([1, tokens, -1, spec.head_dim]) for x in (self.rotate.queries(q), self.rotate.keys(k)))
        v = v.reshape([1, tokens, spec.kv_heads, -1])
        return fused.attend(q, k, v, self._key_ends, self.rotate.scale_left, heads.sinks).reshape([tokens, -1])
