"""RMSNorm and the gated activations, in the operations that Paddle runs quickly.

On CPU, the usual forms (`pow`, `swiglu`, broadcasts and sums along an axis) take longer than the matrix
products around them. `kernels` names the fused forms that replace these on an accelerator.
"""

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext

from loraga.compat.layers import full_precision, mask_frozen_grads, pop_saved
from loraga.model import fused
from loraga.spec.architecture import Norm
from loraga.spec.feed_forward import Activation, ClampedSwiGLU


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, spec: Norm, kernels: frozenset[fused.Kernel]) -> paddle.Tensor:
    """Normalizes the last axis in float32. The result has the dtype of `weight`, which gets no gradient."""
    if "norm" in kernels:
        return fused.rms_norm(x, weight, spec)
    with full_precision():
        factor = weight.detach().astype("float32")
        normed = _RMSNorm.apply(x.astype("float32"), factor + spec.offset if spec.offset else factor, spec.eps)
        return normed.astype(weight.dtype)


def gated(
    gate: paddle.Tensor, up: paddle.Tensor, activation: Activation, kernels: frozenset[fused.Kernel]
) -> paddle.Tensor:
    """`gate` and `up` may be overwritten."""
    if isinstance(activation, ClampedSwiGLU):
        gate, up = gate.clip(max=activation.limit), up.clip(-activation.limit, activation.limit)
        return gate * F.sigmoid(gate * activation.alpha) * (up + 1)
    if activation == "gelu_tanh":
        return F.gelu(gate, approximate=True) * up
    if "swiglu" in kernels:
        return fused.swiglu(gate, up)
    return _SwiGLU.apply(gate, up) if paddle.is_grad_enabled() else F.silu(gate) * up


def sigmoid(x: paddle.Tensor) -> paddle.Tensor:
    """On CPU, Paddle's own takes twice as long as its tanh."""
    return (x * 0.5).tanh_().scale_(0.5, 0.5)


def times(x: paddle.Tensor, factor: paddle.Tensor) -> paddle.Tensor:
    """`factor` is a row or a column. The product overwrites its copies while they are still in the cache."""
    repeats = [*x.shape[:-1], 1] if factor.ndim == 1 else [x.shape[-1]]
    return factor.tile(repeats).multiply_(x)


def _row_means(x: paddle.Tensor) -> paddle.Tensor:
    width = x.shape[-1]
    return paddle.mv(x.reshape([-1, width]), paddle.full([width], 1 / width, x.dtype)).reshape([*x.shape[:-1], 1])


class _RMSNorm(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: paddle.Tensor, weight: paddle.Tensor, eps: float) -> paddle.Tensor:
        scale = paddle.rsqrt(_row_means(x * x) + eps)
        unit = times(x, scale)
        ctx.saved = (unit, scale, weight.detach())
        return times(unit, weight)

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        unit, scale, weight = pop_saved(ctx)
        gradient = times(gradient, weight)
        return times(gradient.subtract_(times(unit, _row_means(gradient * unit))), scale), None


class _SwiGLU(PyLayer):
    """It overwrites `gate` and `up` with what the backward pass needs."""

    @staticmethod
    def forward(ctx: PyLayerContext, gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
        ctx.frozen = (gate.stop_gradient, up.stop_gradient)
        with full_precision():  # The terms of the slope cancel for a large gate, so 16 bits would lose it.
            x, factor = gate.detach().astype("float32"), up.detach().astype("float32")
            opening = sigmoid(x)
            silu = x.multiply_(opening)
            result = silu * factor
            by_gate = factor.subtract_(result).multiply_(opening).add_(result)
            # These are the result's derivatives by gate and by up.
            ctx.saved = (by_gate.astype(gate.dtype), silu.astype(up.dtype))
            return result.astype(gate.dtype)

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        with full_precision():
            return mask_frozen_grads(ctx, *(slope.multiply_(gradient.astype(slope.dtype)) for slope in pop_saved(ctx)))
