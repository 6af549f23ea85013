"""A layer's feed-forward block: a gated MLP, or a router with its experts and perhaps a shared one."""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp

from loraga.compat.layers import full_precision
from loraga.model.builder import Builder
from loraga.model.kernels import gated
from loraga.model.routing import mix, route
from loraga.spec.architecture import MLP, Experts
from loraga.spec.names import GATE_UP


class GatedMLP(nn.Layer):
    def __init__(self, builder: Builder, name: str, spec: MLP, *, split_tokens: bool = False) -> None:
        super().__init__()
        self._activation, self._kernels = spec.activation, builder.options.kernels
        for part in (GATE_UP, spec.names[2]) if builder.options.fusion.ffn else spec.names:
            self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=split_tokens))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        *first, down = self.children()
        gate, up = (layer(x) for layer in first) if len(first) == 2 else paddle.split(first[0](x), 2, axis=-1)
        return down(gated(gate, up, self._activation, self._kernels))


class Router(nn.Layer):
    """A linear map in float32, since a rounded score can change which expert is chosen."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        self.weight = builder.parameter(f"{name}.weight")
        self.bias, self.choice_bias = (
            builder.parameter(f"{name}.{part}") if f"{name}.{part}" in builder.table else None
            for part in ("bias", "choice_bias")
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        with full_precision():
            return F.linear(x.astype("float32"), self.weight, self.bias)


class SparseMLP(nn.Layer):
    def __init__(self, builder: Builder, name: str, spec: Experts) -> None:
        super().__init__()
        layout, own = builder.layout, range(spec.count)
        self._spec, self._split_tokens = spec, builder.options.sequence_parallel
        self._owners = layout.dp_group if builder.options.spread_experts else None
        if self._owners is not None:
            share = spec.count // layout.dp_degree
            own = own[layout.dp_rank * share :][:share]

        self.gate = Router(builder, f"{name}.gate")
        self.experts = nn.LayerDict({str(i): GatedMLP(builder, f"{name}.experts.{i}", spec.expert) for i in own})
        for parameter in self.experts.parameters():
            parameter.no_sync = self._owners is not None  # This is fleet's mark for what the replicas don't share.
        if spec.shared:
            self.add_sublayer(spec.shared_name, GatedMLP(builder, f"{name}.{spec.shared_name}", spec.shared))
        if spec.shared_gate:
            self.shared_expert_gate = Router(builder, f"{name}.shared_expert_gate")

    def forward(self, x: paddle.Tensor, real: int) -> paddle.Tensor:
        """The tokens from `real` on are padding."""
        spec = self._spec
        if self._split_tokens:  # An expert's tokens can't be dealt evenly to the shards, so each shard takes all.
            x = GatherOp.apply(x)
        with full_precision():
            logits, bias = self.gate(x), self.gate.choice_bias
            routes = route(logits, spec.top_k, normalize=spec.normalize, least_sum=spec.least_sum, choice_bias=bias)
        y = mix(x, real, routes, lambda index, tokens: self.experts[str(index)](tokens), self._owners)
        if spec.shared:
            shared = getattr(self, spec.shared_name)(x)
            if spec.shared_gate:
                shared = F.sigmoid(self.shared_expert_gate(x)).astype(shared.dtype) * shared
            y = y + shared
        return ScatterOp.apply(y) if self._split_tokens else y
