"""PaddleNLP's unsplit LoRA layer, with the adapter's products added in place.

The stock layer makes three more tensors of the output's size in each direction. On CPU, those take longer than the
adapter's own products.
"""

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext
from paddlenlp.peft.lora import LoRALinear

from loraga.compat.layers import is_mixed_precision, mask_frozen_grads, pop_saved


class AdaptedLinear(LoRALinear):
    """It takes [tokens, features]. Mixed precision and dropout are left to the stock layer."""

    def forward(self, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
        is_plain = x.dtype == self.weight.dtype == self.lora_A.dtype and not is_mixed_precision()
        if self.disable_lora or self.merged or isinstance(self.lora_dropout, paddle.nn.Dropout) or not is_plain:
            return super().forward(x, *args, **kwargs)
        return _Adapted.apply(x, self.lora_A, self.lora_B, self)


class _Adapted(PyLayer):
    """`x·W + s·x·A·B`. The layer's weight and bias are frozen."""

    @staticmethod
    def forward(
        ctx: PyLayerContext, x: paddle.Tensor, a: paddle.Tensor, b: paddle.Tensor, layer: AdaptedLinear
    ) -> paddle.Tensor:
        ctx.frozen = (x.stop_gradient, a.stop_gradient, b.stop_gradient)
        thin = paddle.matmul(x, a).scale_(layer.scaling)
        ctx.saved = (x.detach(), a.detach(), b.detach(), thin, layer)
        return paddle.addmm_(F.linear(x, layer.weight, layer.bias), thin, b)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, a, b, thin, layer = pop_saved(ctx)
        d_thin, dx = paddle.matmul(dy, b, transpose_y=True).scale_(layer.scaling), None
        if not ctx.frozen[0]:
            dx = paddle.addmm_(paddle.matmul(dy, layer.weight, transpose_y=True), d_thin, a.T.contiguous())
        return mask_frozen_grads(
            ctx, dx, paddle.matmul(x, d_thin, transpose_x=True), paddle.matmul(thin, dy, transpose_x=True)
        )
