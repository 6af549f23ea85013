"""The decoder's layers. An activation is [tokens, features], with a micro-batch's rows end to end."""

from collections.abc import Callable

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp

from loraga.model.builder import Builder
from loraga.model.carried import EMBEDDED, TOKENS, Carried, read_by, written_by
from loraga.model.context import Context
from loraga.model.delta_net import GatedDeltaNet
from loraga.model.feed_forward import GatedMLP, RoutedExperts, Router, SparseMLP
from loraga.model.kernels import gated
from loraga.model.norms import RMSNorm
from loraga.model.self_attention import LatentSelfAttention, SelfAttention
from loraga.model.token_rows import TokenTable
from loraga.spec.feed_forward import Experts
from loraga.spec.mixers import Attention, DeltaNet, LatentAttention

# Each is made as `cls(builder, name, layer_index)`, and called with a layer's input, the context and what is carried.
MIXERS: dict[type, Callable[[Builder, str, int], nn.Layer]] = {
    Attention: SelfAttention,
    LatentAttention: LatentSelfAttention,
    DeltaNet: GatedDeltaNet,
}


class Embedding(TokenTable):
    def __init__(self, builder: Builder, name: str, scale: float | None = None) -> None:
        """Without a `scale`, it has that of the model's first embedding."""
        super().__init__()
        self.weight = builder.parameter(f"{name}.weight")
        self._shards = builder.layout.tp_group if builder.is_split(f"{name}.weight") else None
        self._vocab_size, self._split_tokens = builder.architecture.vocab_size, builder.options.sequence_parallel
        self._scale = scale or builder.architecture.embedding_scale

    def forward(self, input_ids: paddle.Tensor) -> paddle.Tensor:
        own = self.own_rows
        if own:
            slots = paddle.gather(own.slots, input_ids)
            input_ids = paddle.where(slots < 0, input_ids, paddle.zeros_like(input_ids))  # The base may lack them.
        if self._shards is None:
            x = F.embedding(input_ids, self.weight)
        else:  # Each shard gives zeros for the tokens outside its part of the vocabulary.
            start = self._shards.rank * len(self.weight)
            x = mp_ops._c_lookup_table(self.weight, input_ids, start_index=start, vocab_size=self._vocab_size)
            x = mp_ops._mp_allreduce(x, group=self._shards)
        if own:
            x = paddle.where(slots[:, None] < 0, x, paddle.gather(own.values, slots.clip(0)).astype(x.dtype))
        if self._scale != 1:
            x = x * self._scale
        return ScatterOp.apply(x) if self._split_tokens else x


class PerLayerEmbedding(nn.Layer):
    """The input that `spec.PerLayerInput` describes. Each layer holds its own, so the stages share their weight."""

    def __init__(self, builder: Builder, name: str, size: int) -> None:
        super().__init__()
        self.embed_tokens = Embedding(builder, f"{name}.embed_tokens", scale=size**0.5)
        self.projection = builder.linear(f"{name}.projection", split_tokens=False)
        self.norm = RMSNorm(builder, f"{name}.norm")

    def forward(self, carried: Carried) -> paddle.Tensor:
        embedded = carried[EMBEDDED]
        projected = self.norm(self.projection(embedded) * embedded.shape[1] ** -0.5)
        return (projected + self.embed_tokens(carried[TOKENS])) * 0.5**0.5


class Block(nn.Layer):
    """One decoder layer, as `spec.Layer` describes it."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        architecture, split_tokens = builder.architecture, builder.options.sequence_parallel
        index = int(name.rpartition(".")[2])
        spec = self._spec = architecture.layers[index]
        self.reads, self.writes = read_by(architecture, index), written_by(architecture, index)
        self.is_last, self._kernels = index == len(architecture.layers) - 1, builder.options.kernels
        self._token_shards = builder.token_shards

        self.add_sublayer(spec.mixer.name, MIXERS[type(spec.mixer)](builder, f"{name}.{spec.mixer.name}", index))
        inner = f"{name}.{spec.feed_forward.name}"
        if isinstance(spec.feed_forward, Experts):
            feed_forward = SparseMLP(builder, inner, spec.feed_forward)
        else:
            feed_forward = GatedMLP(builder, inner, spec.feed_forward, split_tokens=split_tokens)
        self.add_sublayer(spec.feed_forward.name, feed_forward)
        norms = [norm for norm in spec.norm_names if norm]
        if spec.side_experts:
            self.router = Router(builder, f"{name}.router", spec.side_experts.routing)
            self.experts = RoutedExperts(builder, f"{name}.experts", spec.side_experts)
            norms += spec.SIDE_NORMS
        if spec.per_layer_input:
            self.per_layer_input = PerLayerEmbedding(builder, f"{name}.per_layer_input", spec.per_layer_input.size)
            for part in ("per_layer_input_gate", "per_layer_projection"):
                self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=split_tokens))
            norms.append("post_per_layer_input_norm")
        for norm in norms:
            self.add_sublayer(norm, RMSNorm(builder, f"{name}.{norm}"))
        self.layer_scalar = builder.parameter(f"{name}.layer_scalar") if spec.scaled else None

    def forward(self, x: paddle.Tensor, context: Context, carried: Carried) -> paddle.Tensor:
        """It takes what it `reads` from `carried`, and puts there what it `writes`."""
        before, after, *_ = self._spec.norm_names
        mixer, normed = getattr(self, self._spec.mixer.name), self._norm(before, x)
        own_input = self.per_layer_input(carried) if self._spec.per_layer_input else None
        if not self.is_last or context.picked is None:
            return self._after_mixer(x + self._norm(after, mixer(normed, context, carried)), own_input, context.real)

        # No later layer attends to this one's output, so it goes on with the wanted tokens alone. In the result,
        # each other token gets a copy of the first.
        count, only, sources = context.picked
        x = self._take(x, only) + self._norm(after, mixer(normed, context, carried, only))
        own_input = None if own_input is None else self._take(own_input, only)
        return self._take(self._after_mixer(x, own_input, count), sources)

    def _after_mixer(self, x: paddle.Tensor, own_input: paddle.Tensor | None, real: int) -> paddle.Tensor:
        """From here on, each token stands alone. Those from `real` on are padding."""
        spec = self._spec
        *_, before, after = spec.norm_names
        mlp, normed = getattr(self, spec.feed_forward.name), self._norm(before, x)
        added = mlp(normed, real) if isinstance(mlp, SparseMLP) else mlp(normed)
        if spec.side_experts:
            after_mlp, before_experts, after_experts = spec.SIDE_NORMS
            whole = GatherOp.apply(x) if self._token_shards > 1 else x  # `SparseMLP` says why.
            routed = self.experts(self._norm(before_experts, whole), real, self.router(whole))
            routed = ScatterOp.apply(routed) if self._token_shards > 1 else routed
            added = self._norm(after_mlp, added) + self._norm(after_experts, routed)
        x = x + self._norm(after, added)
        if spec.per_layer_input and own_input is not None:
            gate = self.per_layer_input_gate(x)
            added = gated(gate, own_input.astype(gate.dtype), spec.per_layer_input.activation, self._kernels)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(added))
        return x if self.layer_scalar is None else x * self.layer_scalar

    def _take(self, x: paddle.Tensor, tokens: paddle.Tensor) -> paddle.Tensor:
        """These tokens of `x`. If the shards each hold a share of the tokens, they do so afterwards too."""
        if self._token_shards == 1:
            return paddle.gather(x, tokens)
        return ScatterOp.apply(paddle.gather(GatherOp.apply(x), tokens))

    def _norm(self, name: str | None, x: paddle.Tensor) -> paddle.Tensor:
        return getattr(self, name)(x) if name else x
