"""The decoder's layers. An activation is [tokens, features], with a micro-batch's rows end to end."""

import math
from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, GatherOp, ScatterOp

from loraga.model.attention import AttentionContext, Heads
from loraga.model.builder import Builder
from loraga.model.feed_forward import GatedMLP, SparseMLP
from loraga.model.kernels import rms_norm
from loraga.spec.architecture import Experts
from loraga.spec.names import PARTS, QKV


class Embedding(nn.Layer):
    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        self.weight = builder.parameter(f"{name}.weight")
        self._shards = builder.layout.tp_group if builder.is_split(f"{name}.weight") else None
        self._architecture, self._split_tokens = builder.architecture, builder.options.sequence_parallel

    def forward(self, input_ids: paddle.Tensor) -> paddle.Tensor:
        if self._shards is None:
            x = F.embedding(input_ids, self.weight)
        else:  # Each shard gives zeros for the tokens outside its part of the vocabulary.
            start, vocab_size = self._shards.rank * len(self.weight), self._architecture.vocab_size
            x = mp_ops._c_lookup_table(self.weight, input_ids, start_index=start, vocab_size=vocab_size)
            x = mp_ops._mp_allreduce(x, group=self._shards)
        if self._architecture.embedding_scale != 1:
            x = x * self._architecture.embedding_scale
        return ScatterOp.apply(x) if self._split_tokens else x


class RMSNorm(nn.Layer):
    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        self.weight = builder.parameter(f"{name}.weight")
        self._spec, self._kernels = builder.architecture.norm, builder.options.kernels

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return rms_norm(x, self.weight, self._spec, self._kernels)


class FinalNorm(RMSNorm):
    """The norm after the last block. From here on, every tensor shard has all the tokens."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__(builder, name)
        self._split_tokens = builder.options.sequence_parallel

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        x = super().forward(x)
        return GatherOp.apply(x) if self._split_tokens else x


class SelfAttention(nn.Layer):
    """Each tensor shard attends with a consecutive share of the query heads.

    Where the shards can't divide the KV heads, each computes all of them and picks those that its queries use.
    """

    def __init__(self, builder: Builder, name: str, index: int) -> None:
        super().__init__()
        spec, layout = builder.architecture.layers[index].attention, builder.layout
        self._index, self._whole, self._shards = index, spec, layout.tp_group
        self._is_fused, self._split_tokens = builder.options.fusion.qkv, builder.options.sequence_parallel
        self._compute_dtype = builder.options.product_dtype
        for part in (*([QKV] if self._is_fused else PARTS[QKV]), "o_proj"):
            self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=self._split_tokens))
        if spec.head_norm:
            self.q_norm, self.k_norm = RMSNorm(builder, f"{name}.q_norm"), RMSNorm(builder, f"{name}.k_norm")
        self.sinks = builder.parameter(f"{name}.sinks") if spec.sinks else None

        share, group = spec.heads // layout.tp_degree, spec.heads // spec.kv_heads
        query_heads = np.arange(share) + layout.tp_rank * share
        # A KV head is picked more than once if that is needed for all picks to serve equally many queries.
        kv_heads = query_heads[:: math.gcd(share, group)] // group
        self._heads = {"queries": paddle.to_tensor(query_heads), "keys": paddle.to_tensor(kv_heads)}
        self._replicates = spec.kv_heads % layout.tp_degree != 0
        self._spec = replace(spec, heads=share, kv_heads=len(kv_heads))

    def forward(self, x: paddle.Tensor, context: AttentionContext, only: paddle.Tensor | None = None) -> paddle.Tensor:
        """The output for all tokens, or for `only` these."""
        q, k, v = self._project(x)
        if self._spec.head_norm:
            size = self._spec.head_dim
            q, k = (n(y.reshape([-1, size])).reshape(y.shape) for n, y in ((self.q_norm, q), (self.k_norm, k)))
        sinks = None if self.sinks is None else self.sinks.detach().astype("float32")
        mixed = context.attend(Heads(self._index, self._spec, q, k, v, sinks, self._compute_dtype))
        return self.o_proj(mixed if only is None else paddle.gather(mixed, only))

    def _project(self, x: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        if self._is_fused:  # Each KV head's queries are followed by its key and its value.
            size = self._whole.head_dim
            group = self._whole.heads // self._whole.kv_heads * size
            fused = self.qkv_proj(x).reshape([0, -1, group + 2 * size])
            q, k, v = (part.reshape([0, -1]) for part in paddle.split(fused, [group, size, size], axis=-1))
        else:
            q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if not self._replicates:
            return q, k, v
        q = self._pick(q, self._heads["queries"]) if self._is_fused else q
        return q, self._pick(k, self._heads["keys"]), self._pick(v, self._heads["keys"])

    def _pick(self, whole: paddle.Tensor, heads: paddle.Tensor) -> paddle.Tensor:
        """These heads of an unsplit projection. The backward pass sums the shards' gradients for it."""
        whole = AllGatherOp.apply(whole) if self._split_tokens else mp_ops._c_identity(whole, group=self._shards)
        by_head = whole.reshape([0, -1, self._whole.head_dim])
        return paddle.index_select(by_head, heads, 1).reshape([0, -1])


class Block(nn.Layer):
    """One decoder layer, as `spec.Layer` describes it."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        index = int(name.rpartition(".")[2])
        spec = self._spec = builder.architecture.layers[index]
        self._is_last = index == len(builder.architecture.layers) - 1
        self._token_shards = builder.layout.tp_degree if builder.options.sequence_parallel else 1
        self.self_attn = SelfAttention(builder, f"{name}.self_attn", index)
        inner = f"{name}.{spec.feed_forward_name}"
        if isinstance(spec.feed_forward, Experts):
            feed_forward = SparseMLP(builder, inner, spec.feed_forward)
        else:
            feed_forward = GatedMLP(builder, inner, spec.feed_forward, split_tokens=builder.options.sequence_parallel)
        self.add_sublayer(spec.feed_forward_name, feed_forward)
        for norm in filter(None, spec.norm_names):
            self.add_sublayer(norm, RMSNorm(builder, f"{name}.{norm}"))

    def forward(self, x: paddle.Tensor, context: AttentionContext) -> paddle.Tensor:
        before_attention, after_attention, *_ = self._spec.norm_names
        normed = self._norm(before_attention, x)
        if not self._is_last or context.wanted is None:
            return self._feed_forward(x + self._norm(after_attention, self.self_attn(normed, context)), context.real)

        # No later layer attends to this one's output, so it goes on with the wanted tokens alone. Padding makes
        # their number a multiple of the shards'. In the result, each other token gets a copy of the first.
        count, sources = len(context.wanted), np.zeros(len(x) * self._token_shards, np.int64)
        sources[context.wanted] = np.arange(count)
        padding = -count % self._token_shards if count else self._token_shards
        only = paddle.to_tensor(np.pad(context.wanted, (0, padding)))
        x = self._take(x, only) + self._norm(after_attention, self.self_attn(normed, context, only))
        return self._take(self._feed_forward(x, count), paddle.to_tensor(sources))

    def _feed_forward(self, x: paddle.Tensor, real: int) -> paddle.Tensor:
        *_, before, after = self._spec.norm_names
        mlp, normed = getattr(self, self._spec.feed_forward_name), self._norm(before, x)
        return x + self._norm(after, mlp(normed, real) if isinstance(mlp, SparseMLP) else mlp(normed))

    def _take(self, x: paddle.Tensor, tokens: paddle.Tensor) -> paddle.Tensor:
        """These tokens of `x`. If the shards each hold a share of the tokens, they do so afterwards too."""
        if self._token_shards == 1:
            return paddle.gather(x, tokens)
        return ScatterOp.apply(paddle.gather(GatherOp.apply(x), tokens))

    def _norm(self, name: str | None, x: paddle.Tensor) -> paddle.Tensor:
        return getattr(self, name)(x) if name else x
