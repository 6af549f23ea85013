"""Cancels a LoRA-GA start on a layer, and reads its adapter, whether the layer is ours or one of PaddleNLP's.

With the offset, the weight holds `W − s·A₀·B₀`. With the base kept, the weight is never written and the layer
subtracts `s·x·A₀·B₀` itself. Our `Linear` knows both modes. A stock layer is lent other factors for each call, so that
its communication and dropout stay as they are.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle import nn

from loraga.adapter.files import Init
from loraga.compat.layers import full_precision
from loraga.compat.patching import overridden
from loraga.model.decoder import Decoder
from loraga.model.linear import MAIN, Linear, LoRA, Start
from loraga.parallel.placement import find_targets, unwrap


def applied_init(model: nn.Layer) -> Init | None:
    return vars(unwrap(model)).get("_loraga_init")


def mark_applied(model: nn.Layer, init: Init) -> None:
    vars(unwrap(model))["_loraga_init"] = init


def adapted_layers(model: nn.Layer) -> list[nn.Layer]:
    """This process's layers that the main adapter may change. Each has the switch `disable_lora`."""
    inner = unwrap(model)
    return [
        *(target.layer for target in find_targets(model)),
        *(inner.token_tables if isinstance(inner, Decoder) else ()),
    ]


def main_lora(layer: nn.Layer) -> LoRA:
    if isinstance(layer, Linear):
        return layer.adapters[MAIN]
    return LoRA(layer.lora_A, layer.lora_B, layer.scaling, start=vars(layer).get("_loraga_start"))


@paddle.no_grad()
def cancel_start(layer: nn.Layer, *, keep_base: bool) -> None:
    """Take the layer's present factors as A₀ and B₀, so that its output stays the base's."""
    lora = main_lora(layer)
    start = Start(lora.a.detach().clone(), lora.b.detach().clone(), keep_base)
    if not keep_base:
        with full_precision():
            offset = start.a.astype("float32") @ start.b.astype("float32") * lora.scaling
            if lora.slots:
                offset = paddle.scatter(paddle.zeros(layer.weight.shape), paddle.to_tensor(lora.slots), offset)
            layer.weight.set_value((layer.weight.astype("float32") - offset).astype(layer.weight.dtype))
    if isinstance(layer, Linear):
        layer.adapters[MAIN] = replace(lora, start=start)
        return
    layer._loraga_start = start
    if keep_base:
        for method in ("forward", "merge", "unmerge"):
            setattr(layer, method, partial(_with_difference, layer, getattr(type(layer), method)))
    else:
        layer.forward = partial(_forward_with_offset, layer)


def cancelled_start(layer: nn.Layer) -> tuple[paddle.Tensor, paddle.Tensor] | None:
    """The A₀ and B₀ that a save has to subtract for this layer, in its factors' dtype, if it has any.

    A weight that is trained too is saved with its offset, so B₀ is zero there.
    """
    start = main_lora(layer).start
    if start is None:
        return None
    is_offset_saved = not start.keep_base and not layer.weight.stop_gradient
    b = paddle.zeros_like(start.b) if is_offset_saved else start.b
    return start.a.astype(layer.lora_A.dtype), b.astype(layer.lora_B.dtype)


def update_added(layer: Linear, left: paddle.Tensor, right: paddle.Tensor) -> AbstractContextManager[None]:
    """In this block the layer computes as if `left·right` were added to its A·B."""
    lora = main_lora(layer)
    a, b = lora.factors(left.dtype)
    wider = LoRA(paddle.concat([a, left], axis=-1), paddle.concat([b, right], axis=-2), lora.scaling, slots=lora.slots)
    return overridden(layer, adapters={MAIN: wider})


def _with_difference(layer: nn.Layer, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    a, b = main_lora(layer).factors(layer.lora_A.dtype)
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
