"""Workarounds for how PaddleNLP builds, runs and saves its models."""

import math
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayerContext
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from loraga.compat.patching import do_nothing
from loraga.tensor_file import BFLOAT16, in_row_order


def is_mixed_precision() -> bool:
    """Whether `auto_cast` is on."""
    return paddle.base.framework._dygraph_tracer()._amp_level != paddle.core.AmpLevel.O0


def full_precision() -> AbstractContextManager[Any]:
    """`auto_cast(False)`, which takes 0.1 ms to enter even when there is nothing to turn off."""
    return paddle.amp.auto_cast(False) if is_mixed_precision() else nullcontext()


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def to_tensor(array: np.ndarray, dtype: paddle.dtype) -> paddle.Tensor:
    """A copy of `array` on the current device. Paddle doesn't know NumPy's bfloat16."""
    if array.dtype == BFLOAT16 and dtype == paddle.bfloat16:
        return paddle.to_tensor(in_row_order(array).view(np.uint16))
    return paddle.to_tensor(in_row_order(array).astype(np.float32, copy=False)).astype(dtype)


def to_array(tensor: paddle.Tensor) -> np.ndarray:
    """The inverse of `to_tensor`. Paddle gives bfloat16 as the integers that hold its bits."""
    # Paddle's array of a view keeps a copy of the whole tensor that it is a part of, such as a bank of factors.
    if tensor._holder_size() >= 2 * tensor.size * tensor.element_size():
        tensor = tensor.detach().clone()
    return tensor.numpy().view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else tensor.numpy()


def set_parameter(parameter: paddle.Tensor, array: np.ndarray) -> None:
    """Like `set_value`, which can't fill a parameter that was built under `LazyGuard`."""
    value = to_tensor(array, parameter.dtype)
    if list(value.shape) != list(parameter.shape):
        raise ValueError(f"{parameter.name} has shape {parameter.shape}, not {value.shape}")
    if parameter._is_initialized():
        parameter.set_value(value)
    else:
        value._share_underline_tensor_to(parameter)


def end_to_end(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    """One stack of `tensors`, each of which is a matrix or a stack itself."""
    stacks = [tensor.reshape([-1, *tensor.shape[-2:]]) for tensor in tensors]
    return paddle.concat(stacks) if len(stacks) > 1 else stacks[0]


def parts_of(stack: paddle.Tensor, tensors: list[paddle.Tensor]) -> list[paddle.Tensor]:
    """A view of `stack` for each of the `tensors` that lie end to end in it. A matrix gets a stack of one."""
    bounds = pairwise(accumulate((math.prod(tensor.shape[:-2]) for tensor in tensors), initial=0))
    return [stack._slice(*own) for own in bounds]


def needing_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """`tensor` as the start of a graph. It is no leaf, because models reshape their activations in place."""
    if not tensor.stop_gradient or not paddle.is_grad_enabled():
        return tensor
    zero = paddle.zeros([], tensor.dtype)
    zero.stop_gradient = False
    return tensor + zero


def frozen_pipeline_overrides(pipe: PipelineLayer) -> dict[str, Any]:
    """Attributes that let fleet's schedule run a `PipelineLayer` whose base weights are frozen."""
    forward = pipe.forward

    def forward_with_graph(inputs: Any, chunk_id: int | None = None) -> Any:
        # The schedule calls backward on every stage, also on one that has nothing to train.
        outputs = forward(inputs, chunk_id=chunk_id)
        if isinstance(outputs, tuple):
            return (needing_gradient(outputs[0]), *outputs[1:])
        return needing_gradient(outputs)

    # For tied embeddings, each step would allocate a gradient of zeros and all-reduce it.
    return {"forward": forward_with_graph, "allreduce_shared_weight_gradients": do_nothing}


def pop_saved(ctx: PyLayerContext) -> Any:
    """What the forward pass kept. Paddle would hold a `PyLayer`'s saved tensors as long as the loss lives."""
    saved, ctx.saved = ctx.saved, None
    return saved


def mask_frozen_grads(ctx: PyLayerContext, *gradients: paddle.Tensor | None) -> tuple[paddle.Tensor | None, ...]:
    """A `PyLayer` must return None for each input that `ctx.frozen` marks."""
    return tuple(None if frozen else gradient for frozen, gradient in zip(ctx.frozen, gradients, strict=True))
