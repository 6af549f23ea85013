"""RMSNorm and the gated MLP in the operations that Paddle runs quickly, for frozen base weights.

On CPU, PaddleNLP's own forms (`pow`, `swiglu`, broadcasts and sums along an axis) take longer than the
matrix products around them.
"""

from functools import partial
from typing import Any

import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision, mask_frozen_grads, pop_saved
from loraga.model.architecture import Architecture
from loraga.model.families import Family
from loraga.model.fusion import GATE_UP


def use_fast_layers(model: Any, architecture: Architecture) -> None:
    gemma = architecture.family.gemma
    for layer in model.sublayers():
        if hasattr(layer, "variance_epsilon"):
            layer.forward = partial(_norm, layer, architecture.norm_eps, gemma)
        elif architecture.family.mlp[2] in layer._sub_layers:
            layer.forward = partial(_mlp, layer, architecture.family)


def _norm(layer: Any, eps: float, gemma: bool, x: paddle.Tensor) -> paddle.Tensor:
    with full_precision():
        weight = layer.weight.detach().astype("float32")
        normed = _RMSNorm.apply(x.astype("float32"), weight + 1 if gemma else weight, eps)
        return normed.astype(layer.weight.dtype)


def _mlp(layer: Any, family: Family, x: paddle.Tensor) -> paddle.Tensor:
    gate_proj, up_proj, down_proj = map(layer._sub_layers.get, family.mlp)
    if GATE_UP in layer._sub_layers:
        gate, up = paddle.split(getattr(layer, GATE_UP)(x), 2, axis=-1)
    else:
        gate, up = gate_proj(x), up_proj(x)
    # Gemma was trained with the tanh form of GELU. PaddleNLP's layer has the exact one.
    return down_proj(F.gelu(gate, approximate=True) * up if family.gemma else _SwiGLU.apply(gate, up))


def _times(x: paddle.Tensor, factor: paddle.Tensor) -> paddle.Tensor:
    return x * factor.expand(x.shape)


def _row_means(x: paddle.Tensor) -> paddle.Tensor:
    width = x.shape[-1]
    return paddle.mv(x.reshape([-1, width]), paddle.full([width], 1 / width, x.dtype)).reshape([*x.shape[:-1], 1])


class _RMSNorm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, weight: paddle.Tensor, eps: float) -> paddle.Tensor:
        scale = paddle.rsqrt(_row_means(x * x) + eps)
        unit = _times(x, scale)
        ctx.saved = (unit, scale, weight.detach())
        return _times(unit, weight)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        unit, scale, weight = pop_saved(ctx)
        gradient = _times(gradient, weight)
        return _times(gradient - _times(unit, _row_means(gradient * unit)), scale), None


class _SwiGLU(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
        ctx.frozen = (gate.stop_gradient, up.stop_gradient)
        ctx.saved = (gate.detach(), up.detach())
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        gate, up = pop_saved(ctx)
        sigmoid = F.sigmoid(gate)
        silu = gate * sigmoid
        return mask_frozen_grads(ctx, gradient * up * (sigmoid + silu - silu * sigmoid), gradient * silu)
