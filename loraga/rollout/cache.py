"""Attention that keeps each layer's keys and values, for decoding a batch one token at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F

from loraga.model.architecture import Architecture
from loraga.model.attention import Attend, PackedRows, additive_mask, rotate, rotation


class KVCache:
    """Keys and values are [sequences, kv_heads, slots, head_dim], with short prompts padded on the left."""

    def __init__(self, architecture: Architecture, lengths: Sequence[int], owners: Sequence[int]) -> None:
        """Sequence i continues the prompt `owners[i]`. The prompts, of these `lengths`, are read end to end."""
        self._architecture = architecture
        self._prompt_positions = np.concatenate([np.arange(length) for length in lengths])
        own_lengths, own_ends = np.array(lengths)[owners], np.cumsum(lengths)[owners]
        slots = np.arange(-max(lengths), 0)
        self._positions = own_lengths[:, None] + slots  # negative in the padding
        self._sources = np.maximum(own_ends[:, None] + slots, 0)
        self._layers: dict[int, list[paddle.Tensor]] = {}

    def prefill(self) -> list[Attend]:
        """Each layer's attention over the prompts."""
        model = self._architecture
        rows = PackedRows(self._prompt_positions, model, tp_degree=1, flash=False)
        cos, sin = (table.unsqueeze(1) for table in rotation(self._prompt_positions, model))
        heads = np.arange(model.kv_heads)[:, None]
        index = paddle.to_tensor((self._sources[:, None, :] * model.kv_heads + heads).ravel())
        shape = [len(self._sources), model.kv_heads, -1, model.head_dim]

        def attend(layer: int, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> paddle.Tensor:
            keys = rotate(k.astype("float32").reshape([len(k), -1, model.head_dim]), cos, sin).astype(k.dtype)
            self._layers[layer] = [
                paddle.gather(x.reshape([-1, model.head_dim]), index).reshape(shape) for x in (keys, v)
            ]
            return rows.attend(q, k, v)

        return [partial(attend, layer) for layer in range(model.layers)]

    def advance(self, kept: np.ndarray) -> list[Attend]:
        """Each layer's attention for one more token of the sequences `kept`. The others are dropped."""
        model = self._architecture
        index = paddle.to_tensor(kept) if len(kept) < len(self._positions) else None
        newest = self._positions[kept, -1:] + 1
        self._positions = np.hstack([self._positions[kept], newest])
        in_window = newest - self._positions < (model.sliding_window or np.inf)
        mask = additive_mask(((self._positions >= 0) & in_window)[:, None, None])
        cos, sin = (table[:, None, None] for table in rotation(newest.ravel(), model))

        def attend(layer: int, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> paddle.Tensor:
            q, k, v = (x.reshape([len(kept), model.kv_heads, -1, model.head_dim]) for x in (q, k, v))
            q, k = (rotate(x.astype("float32"), cos, sin).astype(v.dtype) for x in (q * model.head_dim**-0.5, k))
            keys, values = self._layers[layer] = [
                paddle.concat([old if index is None else paddle.gather(old, index), new], axis=2)
                for old, new in zip(self._layers[layer], (k, v), strict=True)
            ]
            weights = F.softmax(paddle.matmul(q, keys, transpose_y=True).astype("float32") + mask)
            return (weights.astype(v.dtype) @ values).reshape([len(kept), -1])

        return [partial(attend, layer) for layer in range(model.layers)]
