"""One projection of all the experts of a layer, as a stack of weights with stacks of factors."""

import math

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext

from loraga.compat.layers import full_precision, mask_frozen_grads, pop_saved
from loraga.model.linear import MAIN, Linear
from loraga.model.quantized import QuantizedWeight
from loraga.model.tiles import Tiles


class ExpertsLinear(Linear):
    """Each row of x takes the weight, the bias and the factors of its own expert."""

    @property
    def slots(self) -> tuple[int, ...]:
        """The places in the stack of the experts that the main adapter has factors for."""
        return self.adapters[MAIN].slots

    def forward(self, x: paddle.Tensor, tiles: Tiles) -> paddle.Tensor:  # type: ignore[override]
        split = self.split
        if self.quantized_weight:
            y = split.after(_QuantizedProduct.apply(split.before(x), self.quantized_weight, tiles))
        else:
            y = split.after(_Product.apply(split.before(x), self.weight, tiles))
        for lora in self._active_loras():
            (a, b), own = lora.factors(lora.a.dtype), tiles.among(lora.slots)
            dropped = F.dropout(x, lora.dropout, training=self.training) if lora.dropout else x
            thin = own.masked(_Product.apply(dropped, a, own)) * lora.scaling
            y = y + _Product.apply(split.after(split.before(thin)), b, own)  # Only [rows, rank] is exchanged.
        return y if self.bias is None else tiles.plus(y, self.bias)


class _Product(PyLayer):
    """`tiles.times`. Autograd would keep every tile's copy of its matrix for the backward pass."""

    @staticmethod
    def forward(ctx: PyLayerContext, x: paddle.Tensor, stack: paddle.Tensor, tiles: Tiles) -> paddle.Tensor:
        ctx.frozen = (x.stop_gradient, stack.stop_gradient)
        y = tiles.times(x.detach(), stack.detach())
        ctx.saved = (None if stack.stop_gradient else x.detach(), stack.detach(), tiles, y.dtype, x.dtype)
        return y

    @staticmethod
    def backward(ctx: PyLayerContext, dy: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, stack, tiles, dtype, input_dtype = pop_saved(ctx)
        dy, dx, d_stack = dy.astype(dtype), None, None
        with full_precision():
            if not ctx.frozen[0]:
                dx = tiles.times(dy, stack, transposed=True).astype(input_dtype)
            if not ctx.frozen[1]:
                d_stack = paddle.zeros_like(stack)
                tiles.add_products(d_stack, x.astype(dtype), dy)
        return mask_frozen_grads(ctx, dx, d_stack)


class _QuantizedProduct(PyLayer):
    """Only the experts that have rows are turned into floats, in the forward pass and again in the backward pass."""

    @staticmethod
    def forward(ctx: PyLayerContext, x: paddle.Tensor, weight: QuantizedWeight, tiles: Tiles) -> paddle.Tensor:
        ctx.saved = (weight, tiles, x.dtype)
        return tiles.times_read(x.astype(weight.dtype), weight.of_experts, math.prod(weight.shape), transposed=True)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: paddle.Tensor) -> paddle.Tensor:
        weight, tiles, input_dtype = pop_saved(ctx)
        dx = tiles.times_read(dy.astype(weight.dtype), weight.of_experts, math.prod(weight.shape), transposed=False)
        return dx.astype(input_dtype)
