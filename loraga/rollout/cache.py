"""Attention that keeps each layer's keys and values, for decoding a batch one token at a time."""

from collections.abc import Sequence

import numpy as np
import paddle

from loraga.model.attention import Heads, PackedRows, Rows, additive_mask, softmax_with_sinks
from loraga.model.rotation import Rotations
from loraga.spec.architecture import Attention

# Each layer's keys and values, both [sequences, kv_heads, slots, head_dim]. Short prompts are padded on the left.
_Layers = dict[int, list[paddle.Tensor]]


class KVCache:
    def __init__(self, lengths: Sequence[int], owners: Sequence[int]) -> None:
        """Sequence i continues the prompt `owners[i]`. The prompts, of these `lengths`, are read end to end."""
        self._prompt_positions = np.concatenate([np.arange(length) for length in lengths])
        own_lengths, own_ends = np.array(lengths)[owners], np.cumsum(lengths)[owners]
        slots = np.arange(-max(lengths), 0)
        self._positions = own_lengths[:, None] + slots  # They are negative in the padding.
        self._sources = np.maximum(own_ends[:, None] + slots, 0)
        self._layers: _Layers = {}

    def prefill(self) -> Rows:
        """The attention of the pass that reads the prompts."""
        return _Prefill(self._prompt_positions, self._sources, self._layers)

    def advance(self, kept: np.ndarray) -> Rows:
        """The attention of a pass over one more token of the sequences `kept`. The others are dropped."""
        index = paddle.to_tensor(kept) if len(kept) < len(self._positions) else None
        self._positions = np.hstack([self._positions[kept], self._positions[kept, -1:] + 1])
        return _Step(self._positions, index, self._layers)


class _Prefill(PackedRows):
    def __init__(self, positions: np.ndarray, sources: np.ndarray, layers: _Layers) -> None:
        """`sources` is [sequences, slots], and says which token of the pass fills each slot."""
        super().__init__(positions)
        self._sources, self._layers = sources, layers

    def attend(self, heads: Heads) -> paddle.Tensor:
        count, size = heads.spec.kv_heads, heads.spec.head_dim
        index = paddle.to_tensor((self._sources[:, None, :] * count + np.arange(count)[:, None]).ravel())
        self._layers[heads.layer] = [
            paddle.gather(x.reshape([-1, size]), index).reshape([len(self._sources), count, -1, size])
            for x in (self.plan(heads.spec).rotate.keys(heads.k), heads.v)
        ]
        return super().attend(heads)


class _Step:
    def __init__(self, positions: np.ndarray, kept: paddle.Tensor | None, layers: _Layers) -> None:
        """`positions` is [sequences, slots], and its last slot is that of the new token."""
        self.real, self.wanted = len(positions), None
        self._positions, self._kept, self._layers = positions, kept, layers
        self._plans: dict[Attention, tuple[Rotations, paddle.Tensor]] = {}

    def _plan(self, spec: Attention) -> tuple[Rotations, paddle.Tensor]:
        if spec not in self._plans:
            newest = self._positions[:, -1]
            allowed = (self._positions >= 0) & (newest[:, None] - self._positions < (spec.window or np.inf))
            self._plans[spec] = Rotations(spec, newest, newest + 1), additive_mask(allowed[:, None, None])
        return self._plans[spec]

    def attend(self, heads: Heads) -> paddle.Tensor:
        spec, (rotate, mask) = heads.spec, self._plan(heads.spec)
        shape = [self.real, spec.kv_heads, -1, spec.head_dim]
        q, k, v = (x.reshape(shape) for x in (rotate.queries(heads.q), rotate.keys(heads.k), heads.v))
        keys, values = self._layers[heads.layer] = [
            paddle.concat([old if self._kept is None else paddle.gather(old, self._kept), new], axis=2)
            for old, new in zip(self._layers[heads.layer], (k, v), strict=True)
        ]
        scores = paddle.matmul(q, keys, transpose_y=True).astype("float32")
        if spec.score_cap:
            scores = paddle.tanh(scores / spec.score_cap) * spec.score_cap
        return (softmax_with_sinks(scores + mask, heads.sinks).astype(v.dtype) @ values).reshape([self.real, -1])
