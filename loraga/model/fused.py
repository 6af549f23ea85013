"""Paddle's fused kernels for accelerators. Each computes what a plain form elsewhere in this package does.

`fused_check` decides which of them a run uses. The dtypes and shapes here are those that the CUDA kernels take.
"""

import math
from typing import Literal, get_args

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext
from paddle.incubate.nn.functional import fused_rotary_position_embedding

from loraga.compat.layers import full_precision, needing_gradient, pop_saved
from loraga.model.upload import upload
from loraga.spec.architecture import Norm
from loraga.spec.mixers import Attention

Kernel = Literal["attention", "rotary", "norm", "swiglu"]
KERNELS: frozenset[Kernel] = frozenset(get_args(Kernel))
_BLOCK = 128


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, spec: Norm) -> paddle.Tensor:
    """The kernel takes one dtype for both, and sums in float32. An offset would be rounded away in 16 bits."""
    with full_precision():
        factor = weight.detach().astype("float32") + spec.offset if spec.offset else weight.detach()
        return F.rms_norm(x.astype(factor.dtype), [x.shape[-1]], factor, spec.eps)[0].astype(weight.dtype)


def swiglu(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    with full_precision():
        return F.swiglu(gate, up.astype(gate.dtype))


def fits_attention(spec: Attention) -> bool:
    """No device has a kernel for wider heads. Such a layer is plain, and the model's other layers are not."""
    return spec.head_dim <= 256


def fits_rotary(spec: Attention) -> bool:
    """The kernel pairs neighbours, or the two halves of a whole head."""
    rotary = spec.rotary
    return rotary.start % 2 == 0 if rotary.interleaved else 2 * len(rotary.frequencies) == spec.head_dim


class Rotations:
    """Turns queries and keys of [tokens, heads * head_dim] in `dtype`, which the kernel's tables must have too."""

    def __init__(self, spec: Attention, positions: np.ndarray, row_lengths: np.ndarray, dtype: str) -> None:
        cos, sin = spec.rotary.tables(spec.head_dim, positions, row_lengths)
        sin[:, spec.rotary.pairs()[0]] *= -1  # The kernel brings this sign itself.
        tables = upload(cos[None, :, None], sin[None, :, None], spec.rotary.query_scales(positions))
        self._cos, self._sin, self._query_scales = (table.astype(dtype) for table in tables)
        self._spec = spec
        self.scale_left = spec.scale  # The scores still have to be multiplied by this.

    def queries(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.keys(x) * self._query_scales if self._spec.rotary.query_growth else self.keys(x)

    def keys(self, x: paddle.Tensor) -> paddle.Tensor:
        with full_precision():  # Paddle's "neox style" is the one that pairs neighbours.
            heads = x.astype(self._cos.dtype).reshape([1, len(x), -1, self._spec.head_dim])
            return fused_rotary_position_embedding(
                heads, sin=self._sin, cos=self._cos, use_neox_rotary_style=self._spec.rotary.interleaved
            )[0].reshape(x.shape)


def attend(
    q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, ends: paddle.Tensor, scale: float, sinks: paddle.Tensor | None
) -> paddle.Tensor:
    """One call for all rows of a micro-batch. q, k and v are [1, tokens, heads or kv_heads, head_dim], in 16 bits."""
    with full_precision():
        if v.shape[-1] != q.shape[-1]:  # The kernel takes one size for all three, and zeros change no score.
            widest = max(q.shape[-1], v.shape[-1])
            wide_q, wide_k, wide_v = (_widened(x, widest) for x in (q, k, v))
            return attend(wide_q, wide_k, wide_v, ends, scale, sinks)[..., : v.shape[-1]]
        extra_scale = scale * q.shape[-1] ** 0.5  # The kernel divides by that root.
        if not math.isclose(extra_scale, 1):
            q = q.scale(extra_scale)
        if not all(x.stop_gradient for x in (q, k, v)):  # Its backward pass gives all three gradients or none.
            q, k, v = map(needing_gradient, (q, k, v))
        if sinks is None:
            return F.flashmask_attention(q, k, v, ends, causal=True)
        # The log-sums have room for a multiple of 128 tokens. Only if it is full is each head's place in them certain.
        tokens, length = q.shape[1], q.shape[1] // _BLOCK * _BLOCK + _BLOCK
        q, k, v = (paddle.concat([x, paddle.zeros([1, length - tokens, *x.shape[2:]], x.dtype)], 1) for x in (q, k, v))
        own_rows = paddle.arange(tokens + 1, length + 1, dtype="int32").reshape([1, 1, -1, 1])
        constants = {"ends": paddle.concat([ends, own_rows], 2), "sinks": sinks}  # In a dict, they count as no inputs.
        return _AttentionWithSinks.apply(q, k, v, constants)[:, :tokens]


def _widened(x: paddle.Tensor, size: int) -> paddle.Tensor:
    missing = size - x.shape[-1]
    return paddle.concat([x, paddle.zeros([*x.shape[:-1], missing], x.dtype)], -1) if missing else x


class _AttentionWithSinks(PyLayer):
    """A sink only enlarges a softmax's sum. Given the enlarged sum and output, the kernel's own gradient is exact."""

    @staticmethod
    def forward(
        ctx: PyLayerContext, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, constants: dict[str, paddle.Tensor]
    ) -> paddle.Tensor:
        ends, sinks = constants["ends"], constants["sinks"]
        output, log_sums, seed = F.flashmask_attention(
            q, k, v, ends, causal=True, return_softmax_lse=True, return_seed_offset=True
        )
        # The log-sums are float32 of [1, heads, tokens].
        enlarged = paddle.logaddexp(log_sums, sinks[None, :, None].expand(log_sums.shape))
        share = (log_sums - enlarged).exp().transpose([0, 2, 1]).unsqueeze(-1)
        output = (output.astype("float32") * share).astype(q.dtype).contiguous()
        ctx.saved = (q.detach(), k.detach(), v.detach(), ends, output.detach(), enlarged, seed)
        return output

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        with full_precision():
            return tuple(paddle._C_ops.flashmask_attention_grad(*pop_saved(ctx), gradient, 0.0, True))
