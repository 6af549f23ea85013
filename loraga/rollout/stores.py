"""What each kind of mixer keeps of the sequences that are decoded, and how it goes on from that by one token."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import paddle

from loraga.compat.layers import full_precision
from loraga.model import delta_rule
from loraga.model.attention import AttentionPlan, Heads, rotations
from loraga.model.builder import Builder
from loraga.model.context import Mix
from loraga.model.delta_rule import DeltaInputs, DeltaPlan
from loraga.model.fused import Kernel
from loraga.model.tiled_attention import additive_mask, softmax_with_sinks
from loraga.model.upload import upload
from loraga.spec.mixers import Attention, DeltaNet


class Store(Protocol):
    """One serves all layers of its kind. A layer's tensors are made at its first write, then changed in place."""

    def move(self, sources: np.ndarray, room: int) -> None:
        """From now on, there is a slot for each of the present slots `sources`, with room for so many tokens."""

    def prefill(self, spec: Any, slots: np.ndarray, positions: np.ndarray, paths: Sequence[np.ndarray]) -> Mix:
        """The plan of a pass that reads whole sequences into `slots`. `paths` has the tokens of each one."""

    def step(self, spec: Any, slots: np.ndarray, positions: np.ndarray) -> Mix:
        """The plan of a pass over one more token of the sequence in each of `slots`."""


class KeysAndValues:
    """Attention keeps each token's rotated key and its value."""

    def __init__(self, builder: Builder) -> None:
        self._options, self._checked = builder.options, builder.architecture.attentions
        self._slots = self._room = 0
        self._layers: dict[int, list[paddle.Tensor]] = {}  # Both tensors are [slots, kv_heads, room, features].

    def move(self, sources: np.ndarray, room: int) -> None:
        positions = np.minimum(np.arange(room), self._room - 1)
        for layer, pair in self._layers.items():
            heads = pair[0].shape[1]
            rows = (sources[:, None, None] * heads + np.arange(heads)[:, None]) * self._room + positions
            index = paddle.to_tensor(rows.ravel())
            moved = (paddle.gather(x.reshape([-1, x.shape[-1]]), index) for x in pair)
            self._layers[layer] = [x.reshape([len(sources), heads, room, -1]) for x in moved]
        self._slots, self._room = len(sources), room

    def prefill(self, spec: Attention, slots: np.ndarray, positions: np.ndarray, paths: Sequence[np.ndarray]) -> Mix:
        plan = AttentionPlan(positions, spec, self._kernels(spec), self._options.product_dtype)
        tokens, token_slots = np.concatenate(paths), np.repeat(slots, [len(path) for path in paths])
        rows, sources = upload(self._rows(spec, token_slots, positions[tokens]), tokens)

        def mix(heads: Heads) -> paddle.Tensor:
            self.write(heads, rows, paddle.gather(plan.rotate.keys(heads.k), sources), paddle.gather(heads.v, sources))
            return plan.mix(heads)

        return mix

    def step(self, spec: Attention, slots: np.ndarray, positions: np.ndarray) -> Mix:
        # Attention runs over every slot. One that has no token in this pass borrows the first token's query.
        askers = np.zeros(self._slots, np.int64)
        askers[slots] = np.arange(len(slots))
        rows = self._rows(spec, slots, positions)
        to_slots, from_slots, rows, newest = upload(askers, slots, rows, positions[askers, None])
        mask = self._mask(spec, newest)
        rotate = rotations(spec, positions, positions + 1, self._kernels(spec), self._options.product_dtype)

        def mix(heads: Heads) -> paddle.Tensor:
            keys, values = self.write(heads, rows, rotate.keys(heads.k), heads.v)
            q = paddle.gather(rotate.queries(heads.q), to_slots).reshape([len(keys), spec.kv_heads, -1, spec.head_dim])
            scores = paddle.matmul(q, keys, transpose_y=True).astype("float32")
            if rotate.scale_left != 1:
                scores = scores * rotate.scale_left
            if spec.score_cap:
                scores = paddle.tanh(scores / spec.score_cap) * spec.score_cap
            mixed = softmax_with_sinks(scores + mask, heads.sinks).astype(values.dtype) @ values
            return paddle.gather(mixed.reshape([len(keys), -1]), from_slots)

        return mix

    def _kernels(self, spec: Attention) -> frozenset[Kernel]:
        """Latent attention has other heads in generation than those on which the kernels were checked."""
        return self._options.kernels if spec in self._checked else frozenset()

    def _mask(self, spec: Attention, newest: paddle.Tensor) -> paddle.Tensor:
        """[slots, kv_heads, heads per KV head, room], from the position of each slot's query as [slots, 1]."""
        with full_precision():
            held = paddle.arange(self._room)
            allowed = held <= newest
            if spec.window:
                allowed &= held > newest - spec.window
            # Each head gets its own copy, once for all layers, because a sum that broadcasts is slow on CPU.
            return additive_mask(allowed).tile([1, spec.heads]).reshape([self._slots, spec.kv_heads, -1, self._room])

    def _rows(self, spec: Attention, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Where `write` puts each head of the tokens at these places."""
        heads = slots[:, None] * spec.kv_heads + np.arange(spec.kv_heads)
        return (heads * self._room + positions[:, None]).ravel()

    def write(self, heads: Heads, rows: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> list[paddle.Tensor]:
        """Store keys and values of [tokens, kv_heads * features], and return all that the layer has."""
        kv_heads = heads.spec.kv_heads
        shapes = [[self._slots, kv_heads, self._room, x.shape[-1] // kv_heads] for x in (k, v)]
        if heads.layer not in self._layers:
            self._layers[heads.layer] = [paddle.zeros(shape, x.dtype) for shape, x in zip(shapes, (k, v), strict=True)]
        for held, new, shape in zip(self._layers[heads.layer], (k, v), shapes, strict=True):
            paddle.scatter_(held.reshape_([-1, shape[-1]]), rows, new.reshape([-1, shape[-1]])).reshape_(shape)
        return self._layers[heads.layer]


class DeltaStates:
    """Gated DeltaNet keeps its state and the convolution's last inputs, in float32. Neither grows with a sequence."""

    def __init__(self) -> None:
        self._slots = 0
        # The state is [slots, value_heads, key_dim, value_dim]. `conv_width - 1` inputs of [slots, channels] follow.
        self._layers: dict[int, list[paddle.Tensor]] = {}

    def move(self, sources: np.ndarray, room: int) -> None:
        for layer, held in self._layers.items():
            index = paddle.to_tensor(sources)
            self._layers[layer] = [paddle.gather(x, index) for x in held]
        self._slots = len(sources)

    def prefill(self, spec: DeltaNet, slots: np.ndarray, positions: np.ndarray, paths: Sequence[np.ndarray]) -> Mix:
        lasts = [int(path[-1]) for path in paths]
        plan, rows = DeltaPlan(positions, spec, lasts=lasts), paddle.to_tensor(slots)

        def mix(inputs: DeltaInputs) -> paddle.Tensor:
            outputs, states, window = plan.read(inputs)
            self._write(inputs.layer, rows, [states, *window[1:]])
            return outputs

        return mix

    def step(self, spec: DeltaNet, slots: np.ndarray, positions: np.ndarray) -> Mix:
        rows = paddle.to_tensor(slots)

        def mix(inputs: DeltaInputs) -> paddle.Tensor:
            states, *earlier = (paddle.gather(x, rows) for x in self._layers[inputs.layer])
            window = [*earlier, inputs.qkv]
            outputs, states = delta_rule.step(inputs, window, states)
            self._write(inputs.layer, rows, [states, *window[1:]])
            return outputs

        return mix

    def _write(self, layer: int, rows: paddle.Tensor, tensors: list[paddle.Tensor]) -> None:
        if layer not in self._layers:
            self._layers[layer] = [paddle.zeros([self._slots, *x.shape[1:]], "float32") for x in tensors]
        for held, new in zip(self._layers[layer], tensors, strict=True):
            paddle.scatter_(held, rows, new)
