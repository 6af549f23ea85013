"""Makes PaddleNLP's LoRA layers cancel a LoRA-GA start, in either of the two base modes.

With the offset, the weight holds `W − s·A₀·B₀`. With the base kept, the weight is never written and the
layer subtracts `s·x·A₀·B₀` itself. Both work by lending the stock layer other factors for one call, so
its communication and dropout stay as they are.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import nn

from loraga.adapter.files import Init
from loraga.compat.layers import full_precision
from loraga.compat.patching import overridden
from loraga.parallel.placement import unwrap


@dataclass(frozen=True)
class _Start:
    a: paddle.Tensor
    b: paddle.Tensor
    keep_base: bool


def applied_init(model: nn.Layer) -> Init | None:
    return vars(unwrap(model)).get("_loraga_init")


def mark_applied(model: nn.Layer, init: Init) -> None:
    vars(unwrap(model))["_loraga_init"] = init


@paddle.no_grad()
def cancel_start(layer: nn.Layer, *, keep_base: bool) -> None:
    """Take the layer's present factors as A₀ and B₀, so that its output stays the base's."""
    start = layer._loraga_start = _Start(layer.lora_A.detach().clone(), layer.lora_B.detach().clone(), keep_base)
    if keep_base:
        for method in ("forward", "merge", "unmerge"):
            if hasattr(layer, method):  # Nothing can be merged into a quantized weight.
                setattr(layer, method, partial(_with_difference, layer, getattr(type(layer), method)))
    else:
        with full_precision():
            offset = start.a.astype("float32") @ start.b.astype("float32") * layer.scaling
            layer.weight.set_value((layer.weight.astype("float32") - offset).astype(layer.weight.dtype))
        layer.forward = partial(_forward_with_offset, layer)


def cancelled_start(layer: nn.Layer) -> tuple[paddle.Tensor, paddle.Tensor] | None:
    """The A₀ and B₀ that a save has to subtract for this layer, in its factors' dtype, if it has any.

    A weight that is trained too is saved with its offset, so B₀ is zero there.
    """
    start = vars(layer).get("_loraga_start")
    if start is None:
        return None
    is_offset_saved = not start.keep_base and not layer.weight.stop_gradient
    b = paddle.zeros_like(start.b) if is_offset_saved else start.b
    return start.a.astype(layer.lora_A.dtype), b.astype(layer.lora_B.dtype)


def update_factors(
    layer: nn.Layer, dtype: paddle.dtype | str, *, to_original: bool = False
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Two matrices whose product, times `s`, is what the adapter adds to the stored weight, or to the original one.

    With the base kept they are [A − A₀, A₀] and [B; B − B₀]. Each half has a zero factor at step 0, so
    the sum is exactly zero in any dtype, which A·B − A₀·B₀ would not be.
    """
    a, b = layer.lora_A.astype(dtype), layer.lora_B.astype(dtype)
    start = vars(layer).get("_loraga_start")
    if start is None or not (start.keep_base or to_original):
        return a, b
    a0, b0 = start.a.astype(a.dtype), start.b.astype(b.dtype)
    with full_precision():
        return paddle.concat([a - a0, a0], axis=1), paddle.concat([b, b - b0], axis=0)


def update_added(layer: nn.Layer, left: paddle.Tensor, right: paddle.Tensor) -> AbstractContextManager[None]:
    """In this block the layer computes as if `left·right` were added to its A·B."""
    a, b = update_factors(layer, left.dtype)
    lent = {"lora_A": paddle.concat([a, left], axis=1), "lora_B": paddle.concat([b, right], axis=0)}
    return overridden(layer, **lent, _use_quick_lora=False, forward=partial(type(layer).forward, layer))


def _with_difference(layer: nn.Layer, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    a, b = update_factors(layer, layer.lora_A.dtype)
    with overridden(layer, lora_A=a, lora_B=b, _use_quick_lora=False):
        return method(layer, *args, **kwargs)


def _forward_with_offset(layer: nn.Layer, *args: Any, **kwargs: Any) -> paddle.Tensor:
    if not layer.disable_lora:
        return type(layer).forward(layer, *args, **kwargs)
    # Switching the adapter off must give the original model, so the offset is added back.
    start, dtype = layer._loraga_start, layer.lora_A.dtype
    lent = {"lora_A": start.a.astype(dtype), "lora_B": start.b.astype(dtype)}
    with overridden(layer, **lent, disable_lora=False, _use_quick_lora=False):
        return type(layer).forward(layer, *args, **kwargs)
