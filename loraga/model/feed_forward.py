"""A layer's feed-forward block: a gated MLP, or a router with its experts and perhaps a shared one."""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp

from loraga.compat.layers import full_precision
from loraga.model.builder import Builder
from loraga.model.kernels import gated, rms_norm
from loraga.model.routing import Routes, Runner, mix, route
from loraga.model.tiles import Tiles
from loraga.spec.architecture import Norm
from loraga.spec.feed_forward import MLP, Experts, Routing
from loraga.spec.names import GATE_UP


class GatedMLP(nn.Layer):
    def __init__(
        self, builder: Builder, name: str, spec: MLP, *, split_tokens: bool = False, experts: range | None = None
    ) -> None:
        """With `experts`, each of its layers is a stack with a matrix for each of them."""
        super().__init__()
        self._activation, self._kernels = spec.activation, builder.options.kernels
        for part in (GATE_UP, spec.names[2]) if builder.options.fusion.ffn else spec.names:
            self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=split_tokens, experts=experts))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.run(x)

    def run(self, x: paddle.Tensor, *tiles: Tiles) -> paddle.Tensor:
        """Stacked layers also take the tiles that say whose each row is."""
        *first, down = self.children()
        parts = [layer(x, *tiles) for layer in first]
        gate, up = parts if len(parts) == 2 else paddle.split(parts[0], 2, axis=-1)
        return down(gated(gate, up, self._activation, self._kernels), *tiles)


class Scores(nn.Layer):
    """A linear map in float32, since a rounded score can change which expert is chosen."""

    def __init__(self, builder: Builder, name: str) -> None:
        super().__init__()
        self.weight = builder.parameter(f"{name}.weight")
        self.bias = builder.parameter(f"{name}.bias") if f"{name}.bias" in builder.table else None

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        with full_precision():
            return F.linear(x.astype("float32"), self.weight, self.bias)


class Router(Scores):
    def __init__(self, builder: Builder, name: str, spec: Routing) -> None:
        super().__init__(builder, name)
        self._spec, self._eps = spec, builder.architecture.norm.eps
        self.choice_bias = builder.parameter(f"{name}.choice_bias") if spec.choice_bias else None
        if spec.learned_scales:
            self.scale = builder.parameter(f"{name}.scale")
            self.per_expert_scale = builder.parameter(f"{name}.per_expert_scale")

    def forward(self, x: paddle.Tensor) -> Routes:
        with full_precision():
            if not self._spec.learned_scales:
                return route(super().forward(x), self._spec, self.choice_bias)
            normed = rms_norm(x, self.scale * len(self.scale) ** -0.5, Norm(self._eps), frozenset())
            routes = route(super().forward(normed), self._spec, self.choice_bias)
            scales = paddle.gather(self.per_expert_scale.detach(), routes.choices.flatten())
            return routes._replace(weights=routes.weights * scales.reshape(routes.weights.shape))


class RoutedExperts(GatedMLP):
    """The experts that this process holds."""

    def __init__(self, builder: Builder, name: str, spec: Experts) -> None:
        layout, own = builder.layout, range(spec.count)
        owners = layout.dp_group if builder.options.spread_experts else None
        if owners is not None:
            share = spec.count // layout.dp_degree
            own = own[layout.dp_rank * share :][:share]
        super().__init__(builder, name, spec.expert, experts=own)
        self._owners = owners
        self._entries = builder.architecture.hidden_size * spec.expert.size // layout.tp_degree

    def forward(self, x: paddle.Tensor, real: int, routes: Routes) -> paddle.Tensor:  # type: ignore[override]
        """The tokens from `real` on are padding."""
        return mix(x, real, routes, Runner(self.run, self._entries), self._owners)


class SparseMLP(nn.Layer):
    def __init__(self, builder: Builder, name: str, spec: Experts) -> None:
        super().__init__()
        self._spec, self._split_tokens = spec, builder.options.sequence_parallel
        self.add_sublayer(spec.router_name, Router(builder, f"{name}.{spec.router_name}", spec.routing))
        self.experts = RoutedExperts(builder, f"{name}.experts", spec)
        if spec.shared:
            self.add_sublayer(spec.shared_name, GatedMLP(builder, f"{name}.{spec.shared_name}", spec.shared))
        if spec.shared_gate:
            self.shared_expert_gate = Scores(builder, f"{name}.shared_expert_gate")

    def forward(self, x: paddle.Tensor, real: int) -> paddle.Tensor:
        """The tokens from `real` on are padding."""
        spec = self._spec
        if self._split_tokens:  # An expert's tokens can't be dealt evenly to the shards, so each shard takes all.
            x = GatherOp.apply(x)
        y = self.experts(x, real, getattr(self, spec.router_name)(x))
        if spec.shared:
            shared = getattr(self, spec.shared_name)(x)
            if spec.shared_gate:
                shared = F.sigmoid(self.shared_expert_gate(x)).astype(shared.dtype) * shared
            y = y + shared
        return ScatterOp.apply(y) if self._split_tokens else y
