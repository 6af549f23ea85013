"""The decoder's one linear layer: a frozen weight, its split over the tensor shards, and named adapters."""

from dataclasses import dataclass
from typing import NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, ReduceScatterOp

from loraga.compat.layers import full_precision, is_mixed_precision, mask_frozen_grads, pop_saved
from loraga.model.quantized import QuantizedWeight

MAIN = "main"  # This names the adapter that the init sets, and that a save holds.


class Start(NamedTuple):
    """LoRA-GA's A₀ and B₀. Unless the base is kept, the layer's weight holds `W − s·A₀·B₀`."""

    a: paddle.Tensor
    b: paddle.Tensor
    keep_base: bool


@dataclass(frozen=True)
class LoRA:
    """One adapter on one layer. It adds `s·A·B` to the original weight, or `s·(A·B − A₀·B₀)` if it has a start."""

    a: paddle.Tensor  # [in, rank], or [experts, in, rank]
    b: paddle.Tensor  # [rank, out], or [experts, rank, out]
    scaling: float = 1.0
    dropout: float = 0.0
    start: Start | None = None
    slots: tuple[int, ...] = ()  # On a stack of experts, the factors belong to those at these places.

    def factors(self, dtype: paddle.dtype | str, *, to_original: bool = False) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Two matrices whose product, times `s`, is what it adds to the stored weight, or to the original one.

        Where the start has to be cancelled, they are [A − A₀, A₀] and [B; B − B₀]. Each half has a zero factor at
        step 0, so the sum is exactly zero in any dtype, which A·B − A₀·B₀ would not be.
        """
        a, b = self.a.astype(dtype), self.b.astype(dtype)
        if self.start is None or not (self.start.keep_base or to_original):
            return a, b
        a0, b0 = self.start.a.astype(dtype), self.start.b.astype(dtype)
        with full_precision():
            return paddle.concat([a - a0, a0], axis=-1), paddle.concat([b, b - b0], axis=-2)

    def of_slot(self, slot: int) -> "LoRA":
        """The adapter of the expert at this place in the layer's stack."""
        own = self.slots.index(slot)
        start = self.start and Start(self.start.a[own], self.start.b[own], self.start.keep_base)
        return LoRA(self.a[own], self.b[own], self.scaling, self.dropout, start)


class Split(NamedTuple):
    """How a layer is split over the tensor shards, which decides what it exchanges before and after a product."""

    axis: int | None = None  # The weight is split by columns with 1, by rows with 0, and not at all with None.
    shards: Group | None = None
    split_tokens: bool = False  # A column layer then gathers the shards' tokens, and a row layer scatters them again.

    def before(self, x: paddle.Tensor) -> paddle.Tensor:
        if self.axis != 1:
            return x
        return AllGatherOp.apply(x) if self.split_tokens else mp_ops._c_identity(x, group=self.shards)

    def after(self, y: paddle.Tensor) -> paddle.Tensor:
        if self.axis != 0:
            return y
        return ReduceScatterOp.apply(y) if self.split_tokens else mp_ops._mp_allreduce(y, group=self.shards)


class Linear(nn.Layer):
    """`x·W + bias + s·x·A·B` for x of [tokens, in], with the factors of the adapter that is `active`.

    The main adapter's factors are also the parameters `lora_A` and `lora_B`. Those, `r`, `merged` and `disable_lora`
    have the names that they have in PaddleNLP's LoRA layers, so that a `Trainer` and the init treat both alike.
    """

    merged = False

    def __init__(self, weight: paddle.Tensor | QuantizedWeight, bias: paddle.Tensor | None, split: Split) -> None:
        super().__init__()
        self.quantized_weight = weight if isinstance(weight, QuantizedWeight) else None
        self.weight: paddle.Tensor = None if self.quantized_weight else weight
        self.bias, self.split = bias, split
        self.adapters: dict[str, LoRA] = {}
        self.active, self.disable_lora = MAIN, False
        self._is_plain = split.axis is None and getattr(weight, "dtype", None) == paddle.float32

    @property
    def r(self) -> int:
        return self.adapters[MAIN].b.shape[-2]

    def add_adapter(
        self, name: str, lora_rank: int, scaling: float, dropout: float = 0.0, slots: tuple[int, ...] = ()
    ) -> LoRA:
        """Give the layer float32 factors to train. They start as zeros."""
        weight, zeros = self.quantized_weight or self.weight, nn.initializer.Constant(0)
        (inputs, outputs), stack = weight.shape[-2:], [len(slots)] if slots else []
        a = paddle.create_parameter([*stack, inputs, lora_rank], "float32", default_initializer=zeros)
        b = paddle.create_parameter([*stack, lora_rank, outputs], "float32", default_initializer=zeros)
        for axis, factor in enumerate((a, b)):  # These are fleet's marks.
            factor.is_distributed = axis == self.split.axis
            factor.no_sync = getattr(weight, "no_sync", False)
            # Each shard's copy of such a factor sees other tokens, so their gradients have to be summed.
            factor.sequence_parallel = self.split.split_tokens and not factor.is_distributed
        if name == MAIN:
            self.lora_A, self.lora_B = a, b
        self.adapters[name] = LoRA(a, b, scaling, dropout, slots=slots)
        return self.adapters[name]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        split, loras = self.split, self._active_loras()
        is_plain = self._is_plain and x.dtype == paddle.float32 and not is_mixed_precision()
        if is_plain and len(loras) == 1 and not loras[0].dropout:
            (a, b), scaling = loras[0].factors(paddle.float32), loras[0].scaling
            if paddle.is_grad_enabled():
                return _AddedInPlace.apply(x, a, b, scaling, self)
            # In a decoding step, entering a `PyLayer` would take as long as the adapter's products.
            return paddle.addmm_(F.linear(x, self.weight, self.bias), paddle.matmul(x, a).scale_(scaling), b)

        if self.quantized_weight:
            y = split.after(self.quantized_weight.times(split.before(x)))
        else:  # Each shard of a row layer has a part of the sum, so its bias comes after their exchange.
            y = split.after(F.linear(split.before(x), self.weight, None if split.axis == 0 else self.bias))
        for lora in loras:
            a, b = lora.factors(lora.a.dtype)
            dropped = F.dropout(x, lora.dropout, training=self.training) if lora.dropout else x
            update = split.after(split.before(dropped @ a)) @ b  # Only [tokens, rank] is exchanged.
            y = y + (update if lora.scaling == 1 else update * lora.scaling)
        if self.bias is not None and self.quantized_weight:
            return y + self.bias.astype(y.dtype)
        return y + self.bias if self.bias is not None and split.axis == 0 else y

    def matrix(self) -> paddle.Tensor:
        """This process's part of the weight with the active adapter merged in, in float32."""
        matrix = self.quantized_weight.values() if self.quantized_weight else self.weight.astype("float32")
        for lora in self._active_loras():
            a, b = lora.factors("float32")
            matrix = matrix + a @ b * lora.scaling
        return matrix

    def _active_loras(self) -> list[LoRA]:
        """Only the main adapter makes up for an offset in the weight. Without it, the offset is added back."""
        main, active = self.adapters.get(MAIN), None if self.disable_lora else self.adapters.get(self.active)
        loras = [active] if active else []
        if main and main is not active and main.start and not main.start.keep_base:
            loras.append(LoRA(main.start.a, main.start.b, main.scaling, slots=main.slots))
        return loras


class _AddedInPlace(PyLayer):
    """`x·W + bias + s·x·A·B` for an unsplit float32 layer, with the adapter's products added in place.

    Autograd would make three more tensors of the output's size in each direction. On CPU, those take longer than the
    adapter's own products.
    """

    @staticmethod
    def forward(
        ctx: PyLayerContext, x: paddle.Tensor, a: paddle.Tensor, b: paddle.Tensor, scaling: float, layer: Linear
    ) -> paddle.Tensor:
        ctx.frozen = (x.stop_gradient, a.stop_gradient, b.stop_gradient)
        thin = paddle.matmul(x, a).scale_(scaling)
        ctx.saved = (x.detach(), a.detach(), b.detach(), thin, scaling, layer)
        return paddle.addmm_(F.linear(x, layer.weight, layer.bias), thin, b)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, a, b, thin, scaling, layer = pop_saved(ctx)
        d_thin, dx = paddle.matmul(dy, b, transpose_y=True).scale_(scaling), None
        if not ctx.frozen[0]:
            dx = paddle.addmm_(paddle.matmul(dy, layer.weight, transpose_y=True), d_thin, a.T.contiguous())
        da, db = paddle.matmul(x, d_thin, transpose_x=True), paddle.matmul(thin, dy, transpose_x=True)
        return mask_frozen_grads(ctx, dx, da, db)
