"""An estimate of the memory that a process's forward and backward passes take. It needs no Paddle.

It counts the tensors that each part of `loraga.model` keeps for its backward pass, and those that live only while that
part runs. Every row has `max_length` tokens, each with a label, and the routers spread the tokens about evenly.
`python -m tools.benchmark_memory` compares the result with measured peaks.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from loraga.job.model_plan import ModelPlan
from loraga.model import bands as banding
from loraga.model.tile_sizes import costs_on, tile_size
from loraga.spec.architecture import Layer
from loraga.spec.feed_forward import MLP, ClampedSwiGLU, Experts
from loraga.spec.mixers import Attention, DeltaNet, LatentAttention

_WIDEST_FUSED_HEAD = 256  # The fused attention kernel takes no wider one.
_LONGEST_COUNTED = 2**15  # The tiles of a longer row cost each token about the same as those of this one.


class Footprint(NamedTuple):
    """The bytes that some part of a forward pass needs."""

    kept: float  # It holds these until its backward pass.
    passing: float = 0.0  # While it runs in either direction, it holds up to so many more.


def in_turn(parts: Iterable[Footprint]) -> Footprint:
    """Parts that run one after the other. While one runs, only those before it hold what they keep."""
    kept = peak = 0.0
    for part in parts:
        kept += part.kept
        peak = max(peak, kept + part.passing)
    return Footprint(kept, peak - kept)


class _Tiles(NamedTuple):
    """What plain attention makes of one row."""

    keeps_weights: bool
    masked_keys: float  # The mean query has a mask for so many keys.
    key_copies: float  # The mean key is in so many tiles.
    running_share: float  # This share of the queries has several tiles, and keeps its output.
    largest: int  # For each head, a tile has up to so many scores.


@cache
def _count_tiles(length: int, window: int | None, size: banding.TileSize) -> _Tiles:
    bands = banding.cut_into_bands(np.arange(length), window, size)
    every = [(len(band.queries), len(tile.keys), tile.is_masked) for band in bands for tile in band.tiles]
    return _Tiles(
        banding.keeps_weights(bands),
        masked_keys=sum(queries * keys for queries, keys, is_masked in every if is_masked) / length,
        key_copies=sum(keys for _, keys, _ in every) / length,
        running_share=sum(len(band.queries) for band in bands if len(band.tiles) > 1) / length,
        largest=max(queries * keys for queries, keys, _ in every),
    )


class Activations:
    """The passes of one process over micro-batches of `rows` rows."""

    def __init__(self, plan: ModelPlan, rows: float) -> None:
        self._plan, self._model, self._length = plan, plan.architecture, plan.config.max_length
        self._tokens, self._shards = round(rows * self._length), plan.degrees.tp
        # These are the bytes of one feature of all tokens: in float32, in a product's dtype and in the stream's.
        self._float = 4 * self._tokens
        self._product = (2 if plan.amp_dtype else 4) * self._tokens
        self._stream = self._float if plan.weight_dtype == "float32" else self._product
        # Outside the mixer and the MLP, this process holds so many features of the mean token.
        self._hidden = self._model.hidden_size / (self._shards if plan.config.sequence_parallel else 1)

    def peak(self, layers: Sequence[int], in_flight: float, recomputed: int, extra: Mapping[int, Footprint]) -> int:
        """The most bytes at once on the stage with these `layers`, of which the first `recomputed` are recomputed.

        The stage holds `in_flight` micro-batches at a time. `extra` is what each layer needs besides its activations.
        """
        model, last = self._model, len(self._model.layers) - 1
        attentions = {model.layers[index].mixer.attention for index in layers}
        parts = [self._tables(spec) for spec in attentions if spec]
        if layers[0] > 0:
            parts.append(self._message())
        for place, index in enumerate(layers):
            kept, passing = self._layer(model.layers[index])
            kept, passing = kept + extra[index].kept, passing + extra[index].passing
            if place < recomputed and index > 0:  # The first layer's input has no gradient, so it is never recomputed.
                shared = self._shared_keys(index) if index in model.kv_sources else 0
                kept, passing = self._stream * self._hidden + shared, kept + passing
            parts.append(Footprint(kept, passing))
        parts.append(self._head() if layers[-1] == last else self._message())
        whole = in_turn(parts)
        return round(in_flight * whole.kept + whole.passing)

    def _layer(self, layer: Layer) -> Footprint:
        before_mixer, after_mixer, before_mlp, after_mlp = (
            self._norm(self._hidden * bool(n)) for n in layer.norm_names
        )
        parts = [before_mixer, self._input(), self._mixer(layer), after_mixer, before_mlp, self._input()]
        block = layer.feed_forward
        parts.append(self._experts(block) if isinstance(block, Experts) else self._mlp(block))
        if layer.side_experts:
            parts += [self._norm(3 * self._hidden), self._experts(layer.side_experts)]
        parts.append(after_mlp)
        if layer.per_layer_input:
            size = layer.per_layer_input.size
            parts += [self._input(), Footprint(5 * self._product * size), self._norm(self._hidden)]
        if layer.scaled:
            parts.append(Footprint(self._stream * self._hidden))
        kept, passing = in_turn(parts)
        return Footprint(kept, passing + 2 * self._stream * self._hidden)  # The stream has a value and a gradient.

    def _input(self) -> Footprint:
        """The normalized stream, which the projections that read it keep between them."""
        return Footprint(self._product * self._model.hidden_size)

    def _norm(self, features: float) -> Footprint:
        """The plain form keeps float32 values, and so does the fused one where the weight has an offset."""
        is_float32 = self._model.norm.offset or not self._plan.amp_dtype
        return Footprint((self._float if is_float32 else self._stream) * features, 2 * self._float * features)

    # The mixers

    def _mixer(self, layer: Layer) -> Footprint:
        spec = layer.mixer
        if isinstance(spec, DeltaNet):
            return self._delta_net(spec)
        if isinstance(spec, LatentAttention):
            latent = (spec.query_rank or 0) + spec.kv_rank
            return in_turn([self._norm(latent), Footprint(self._product * latent), self._attend(spec.attention)])
        queries, keys = self._features(spec)
        own_keys = keys if spec.kv_source is None else 0
        normed = (spec.head_norm or spec.joint_norm) * (queries + own_keys) + spec.value_norm * own_keys
        gate = Footprint(2 * self._product * queries * spec.output_gate)
        return in_turn([self._norm(normed), self._attend(spec), gate])

    def _features(self, spec: Attention) -> tuple[int, int]:
        """The features of this process's queries, and of its keys."""
        heads, kv_heads = spec.shard_heads(self._shards, 0)
        return len(heads) * spec.head_dim, len(kv_heads) * spec.head_dim

    def _is_fused(self, spec: Attention) -> bool:
        """Whether the fused kernel serves this attention, on a device that has it."""
        is_wanted = bool(self._plan.amp_dtype) and self._plan.config.use_flash_attention is not False
        return is_wanted and not spec.score_cap and spec.head_dim <= _WIDEST_FUSED_HEAD

    def _tiles(self, spec: Attention) -> _Tiles:
        size = banding.ON_CPU if self._plan.device == "cpu" else banding.ON_ACCELERATOR
        return _count_tiles(min(self._length, _LONGEST_COUNTED), spec.window, size)

    def _tables(self, spec: Attention) -> Footprint:
        """The rotations and masks, which all layers of one kind share."""
        if self._is_fused(spec) and 2 * len(spec.rotary.frequencies) == spec.head_dim:
            return Footprint(0)
        masks = 0 if self._is_fused(spec) else self._tiles(spec).masked_keys
        return Footprint(self._float * (2 * sum(self._features(spec)) + masks))

    def _attend(self, spec: Attention) -> Footprint:
        """From the queries, keys and values to the input of the output projection."""
        queries, keys = self._features(spec)
        output = self._product * queries
        if self._is_fused(spec):
            has_plain_rotation = 2 * len(spec.rotary.frequencies) < spec.head_dim
            kept = self._product * (queries + 2 * keys) + has_plain_rotation * 2 * self._float * (queries + keys)
            return Footprint(kept + output, 3 * self._float * queries)

        counted, heads = self._tiles(spec), queries // spec.head_dim
        copies = 2 if spec.score_cap else 1  # Capped scores come with their tanh.
        passing = self._float * (5 * queries + 3 * keys) + 4 * heads * counted.largest * (2 + 2 * copies)
        if counted.keeps_weights:  # Each tile then keeps its own keys and values too.
            features = queries + 2 * keys * counted.key_copies + heads * counted.masked_keys * copies
        else:
            features = queries * (1 + counted.running_share) + 2 * keys
        return Footprint(self._float * features + output, passing)

    def _delta_net(self, spec: DeltaNet) -> Footprint:
        """The rule works in float32 on chunks of 64 tokens, each with a state and four square matrices per head."""
        heads, chunk = spec.value_heads // self._shards, 64
        keys, values = spec.key_heads // self._shards * spec.key_dim, heads * spec.value_dim
        convolved = (2 * keys + values) + 2 * keys  # These are the activation's slope, and q's and k's norms.
        solved = 2 * heads * spec.key_dim + values + heads * (4 * chunk + spec.key_dim * spec.value_dim / chunk)
        # The backward pass has a gradient for each of the solved tensors, and about as much again on the way there.
        rule = Footprint(self._float * (convolved + solved), 2 * self._float * solved)
        return in_turn([rule, Footprint(self._float * values), Footprint(3 * self._product * values)])

    # The feed-forward blocks

    def _mlp(self, spec: MLP, share: float = 1.0) -> Footprint:
        """`share` is how often the mean token passes through it."""
        size = self._product * spec.size / self._shards * share
        # SwiGLU keeps two slopes and its result. The others keep each step of their formula.
        copies = 7 if isinstance(spec.activation, ClampedSwiGLU) else {"silu": 3, "gelu_tanh": 4}[spec.activation]
        return Footprint(copies * size, 2 * size)

    def _experts(self, spec: Experts) -> Footprint:
        hidden = self._model.hidden_size
        float_input = hidden if self._plan.amp_dtype or spec.routing.learned_scales else 0
        router = Footprint(self._float * (float_input * (1 + spec.routing.learned_scales) + spec.count))
        share, copies = self._expert_tiles(spec)
        routed = self._product * hidden * share  # These are the experts' inputs, and as many again their outputs.
        parts = [router, Footprint(2 * routed + self._mlp(spec.expert, share).kept, 3 * routed + copies)]
        if spec.shared:
            parts += [self._mlp(spec.shared), Footprint(self._product * hidden * spec.shared_gate)]
        return in_turn(parts)

    def _expert_tiles(self, spec: Experts) -> tuple[float, float]:
        """The rows of the tiles for each token, and the bytes of the matrices that are copied for them at a time."""
        plan, entries = self._plan, self._model.hidden_size * spec.expert.size // self._shards
        held = spec.count // (plan.degrees.dp if plan.degrees.spread_experts else 1)
        mean = self._tokens * spec.routing.top_k / held
        counts = np.ceil(mean * np.linspace(0.5, 1.5, held))  # Equal counts would need no padding.
        size, costs = tile_size(counts, entries, plan.device), costs_on(plan.device)
        tiles = np.ceil(counts / size).sum()
        copied = min(tiles * entries, costs.copied) if entries < costs.large else 0
        width = 3 * 4 if plan.quantized else self._product / self._tokens  # Unpacking takes three float32 copies.
        return tiles * size / self._tokens, copied * width

    # The ends of a stage

    def _shared_keys(self, source: int) -> float:
        """The keys and values that later layers take from this one."""
        spec = self._model.layers[source].mixer
        assert isinstance(spec, Attention)
        return 2 * self._stream * self._features(spec)[1]

    def _message(self) -> Footprint:
        """What one stage sends to the next, and then its gradient. `model.carried.Message` says what it holds."""
        has_embedding = any(layer.per_layer_input for layer in self._model.layers)
        size = self._stream * self._hidden * (1 + has_embedding) + sum(map(self._shared_keys, self._model.kv_sources))
        return Footprint(size, size)

    def _head(self) -> Footprint:
        """The logits exist only a tile at a time."""
        model = self._model
        vocab = model.vocab_size if model.vocab_size % self._shards else model.vocab_size // self._shards
        on_cpu = self._plan.device == "cpu"
        tiles = math.gcd(vocab, 32 if on_cpu else min(32, 2 ** math.ceil(math.log2(max(vocab / 2**14, 1)))))
        width = vocab // tiles
        rows = min(self._tokens, max(256, (2**20 if on_cpu else 2**26) // width))
        logits = 4 * rows * width * (6 if model.logit_cap else 4)
        weight = 2 * model.hidden_size * width * self._product / self._tokens
        states = model.hidden_size * (2 * self._stream + 2 * self._float)
        return in_turn([self._norm(self._hidden), Footprint(0, logits + weight + states)])
