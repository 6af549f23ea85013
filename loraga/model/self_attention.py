"""The mixers that attend: they make queries, keys and values, and leave the attention itself to the context."""

from dataclasses import replace

import paddle
import paddle.nn.functional as F
from paddle import nn

from loraga.compat.layers import full_precision
from loraga.model.attention import Heads
from loraga.model.builder import Builder
from loraga.model.carried import Carried, kv_names
from loraga.model.context import Context
from loraga.model.kernels import rms_norm
from loraga.model.linear import Split
from loraga.model.norms import RMSNorm
from loraga.spec.architecture import Norm
from loraga.spec.mixers import Attention, LatentAttention
from loraga.spec.names import PARTS, QKV

Triple = tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]


class SelfAttention(nn.Layer):
    """Where the shards can't divide the KV heads, each computes all of them and picks those that its queries use."""

    def __init__(self, builder: Builder, name: str, index: int) -> None:
        super().__init__()
        spec, layout, options = builder.architecture.layers[index].mixer, builder.layout, builder.options
        assert isinstance(spec, Attention)
        for part in (QKV, *PARTS[QKV], "o_proj"):
            if f"{name}.{part}.weight" in builder.table:
                self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=options.sequence_parallel))
        for part in ("q_norm", "k_norm"):
            if f"{name}.{part}.weight" in builder.table:
                self.add_sublayer(part, RMSNorm(builder, f"{name}.{part}"))
        self.sinks = builder.parameter(f"{name}.sinks") if spec.sinks else None

        self._whole, self._options, self._eps = spec, options, builder.architecture.norm.eps
        self._kv_layer = index if spec.kv_source is None else spec.kv_source
        self._shares_kv = index in builder.architecture.kv_sources
        query_heads, kv_heads = spec.shard_heads(layout.tp_degree, layout.tp_rank)
        self._heads = {"queries": paddle.to_tensor(query_heads), "keys": paddle.to_tensor(kv_heads)}
        self._spec = replace(spec.attention, heads=len(query_heads), kv_heads=len(kv_heads))
        self._replicates = spec.kv_heads % layout.tp_degree != 0
        self._columns = Split(1, layout.tp_group, options.sequence_parallel)

    def forward(
        self, x: paddle.Tensor, context: Context, carried: Carried, only: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        """The output for all tokens, or for `only` these."""
        spec = self._whole
        if spec.kv_source is None:
            q, k, v = self._project_fused(x) if self._options.fusion.qkv else self._project(x)
            k, v = self._normalize(k, v)
        else:
            q, (k, v) = self.q_proj(x), (carried[name] for name in kv_names(spec.kv_source))
        if self._shares_kv:
            carried.update(zip(kv_names(self._kv_layer), (k, v), strict=True))
        if spec.output_gate:
            q, gate = _split_heads(q, [spec.head_dim, spec.head_dim])
        if spec.head_norm or spec.joint_norm:
            q = self.q_norm.by_head(q)

        sinks = None if self.sinks is None else self.sinks.detach().astype("float32")
        mixed = context.mix(Heads(self._kv_layer, self._spec, q, k, v, sinks))
        if spec.output_gate:
            mixed = mixed * F.sigmoid(gate).astype(mixed.dtype)
        return self.o_proj(mixed if only is None else paddle.gather(mixed, only))

    def _project(self, x: paddle.Tensor) -> Triple:
        q, k = self.q_proj(x), self.k_proj(x)
        v = k if self._whole.keys_as_values else self.v_proj(x)
        if self._whole.joint_norm:  # It needs all heads, so it comes before they are picked.
            k = self.k_norm(k)
        return q, self._pick(k, "keys"), self._pick(v, "keys")

    def _project_fused(self, x: paddle.Tensor) -> Triple:
        """Each KV head's queries are followed by its key and its value."""
        size, group = self._whole.head_dim, self._whole.heads // self._whole.kv_heads
        q, k, v = _split_heads(self.qkv_proj(x), [group * size, size, size])
        return self._pick(q, "queries"), self._pick(k, "keys"), self._pick(v, "keys")

    def _pick(self, x: paddle.Tensor, kind: str) -> paddle.Tensor:
        """This shard's heads of a projection. If that is not split, the backward pass sums the shards' gradients."""
        if not self._replicates:
            return x
        by_head = self._columns.before(x).reshape([0, -1, self._whole.head_dim])
        return paddle.index_select(by_head, self._heads[kind], 1).reshape([0, -1])

    def _normalize(self, k: paddle.Tensor, v: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        spec = self._whole
        if spec.head_norm:
            k = self.k_norm.by_head(k)
        if spec.value_norm:
            ones = paddle.ones([spec.head_dim], self._options.dtype)
            v = rms_norm(v.reshape([-1, spec.head_dim]), ones, Norm(self._eps), self._options.kernels).reshape(v.shape)
        return k, v


class LatentSelfAttention(nn.Layer):
    """Every tensor shard computes the latent vectors, and makes its share of the heads from them."""

    def __init__(self, builder: Builder, name: str, index: int) -> None:
        super().__init__()
        spec, options = builder.architecture.layers[index].mixer, builder.options
        assert isinstance(spec, LatentAttention)
        query_parts = ("q_a_proj", "q_b_proj") if spec.query_rank else ("q_proj",)
        for part in (*query_parts, "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"):
            self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=options.sequence_parallel))
        if spec.query_rank:
            self.q_a_layernorm = RMSNorm(builder, f"{name}.q_a_layernorm", Norm(spec.latent_eps))
        self.kv_a_layernorm = RMSNorm(builder, f"{name}.kv_a_layernorm", Norm(spec.latent_eps))
        self._index = index
        self._spec = replace(spec, heads=spec.heads // builder.layout.tp_degree)

    def forward(
        self, x: paddle.Tensor, context: Context, carried: Carried, only: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        """The output for all tokens, or for `only` these."""
        spec = self._spec
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if spec.query_rank else self.q_proj(x)
        latent, rotary_key = paddle.split(self.kv_a_proj_with_mqa(x), [spec.kv_rank, spec.rotary_dim], axis=-1)
        attend = self._attend_by_head if context.constants is None else self._attend_to_latent
        mixed = attend(q, self.kv_a_layernorm(latent), rotary_key, context)
        return self.o_proj(mixed if only is None else paddle.gather(mixed, only))

    def _attend_by_head(
        self, q: paddle.Tensor, latent: paddle.Tensor, rotary_key: paddle.Tensor, context: Context
    ) -> paddle.Tensor:
        spec = self._spec
        plain_keys, v = _split_heads(self.kv_b_proj(latent), [spec.plain_dim, spec.value_dim])
        rotary_keys = self.kv_b_proj.split.before(rotary_key).astype(v.dtype).unsqueeze(1).tile([1, spec.heads, 1])
        k = paddle.concat([plain_keys.reshape([0, spec.heads, -1]), rotary_keys], axis=-1).reshape([0, -1])
        return context.mix(Heads(self._index, spec.attention, q, k, v, None))

    def _attend_to_latent(
        self, q: paddle.Tensor, latent: paddle.Tensor, rotary_key: paddle.Tensor, context: Context
    ) -> paddle.Tensor:
        """The same function for generation, whose cache then holds only the latent vectors c.

        With a head's key c·K and its value c·V, its score q·(c·K) is (K·q)·c, and its output is (Σ weight·c)·V.
        """
        spec, constants = self._spec, context.constants
        assert constants is not None
        with full_precision():
            if self._index not in constants:
                by_head = self.kv_b_proj.matrix().reshape([spec.kv_rank, spec.heads, -1]).transpose([1, 0, 2])
                constants[self._index] = paddle.split(by_head, [spec.plain_dim, spec.value_dim], axis=-1)
            to_keys, to_values = constants[self._index]  # These are K and V, as [heads, kv_rank, features].
            by_head = q.astype("float32").reshape([0, spec.heads, -1]).transpose([1, 0, 2])
            plain, rotary = paddle.split(by_head, [spec.plain_dim, spec.rotary_dim], axis=-1)
            queries = paddle.concat([paddle.matmul(plain, to_keys, transpose_y=True), rotary], axis=-1)
            queries = queries.transpose([1, 0, 2]).reshape([0, -1]).astype(latent.dtype)
            keys = paddle.concat([latent, rotary_key.astype(latent.dtype)], axis=-1)
            mixed = context.mix(Heads(self._index, spec.latent_attention, queries, keys, latent, None))
            outputs = mixed.astype("float32").reshape([0, spec.heads, -1]).transpose([1, 0, 2]) @ to_values
            return outputs.transpose([1, 0, 2]).reshape([0, -1]).astype(q.dtype)


def _split_heads(x: paddle.Tensor, sizes: list[int]) -> list[paddle.Tensor]:
    """Takes x of [tokens, heads * sum(sizes)] apart, into one [tokens, heads * size] for each size."""
    return [part.reshape([0, -1]) for part in paddle.split(x.reshape([0, -1, sum(sizes)]), sizes, axis=-1)]
