"""Workarounds for how PaddleNLP builds, runs and saves its models."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from loraga.compat.patching import do_nothing, overridden
from loraga.model.fusion import GATE_UP
from loraga.tensor_file import BFLOAT16


@contextmanager
def without_weights(model_class: type) -> Iterator[None]:
    """Build layers with shapes but no values. PaddleNLP would fill them with random numbers twice."""
    from paddlenlp.transformers.model_utils import no_init_weights

    unfilled = overridden(model_class, _init_weights=do_nothing, _synchronize_shared_weights=do_nothing)
    with paddle.LazyGuard(), no_init_weights(), unfilled:
        yield


def stage_boundaries(stage_layers: list[list[int]]) -> AbstractContextManager[None]:
    """Build a Pipe model with these decoder layers on each stage. Its class fixes a split of its own."""
    from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import SegmentLayers

    starts = [1 + layers[0] for layers in stage_layers[1:]]  # the embedding is item 0
    return overridden(SegmentLayers, do_segment=lambda segments: [0, *starts, segments.num_items])


def with_every_expert() -> AbstractContextManager[None]:
    """Under fleet, Qwen2-MoE spreads its experts over the data replicas without being asked to."""
    from paddlenlp.transformers import moe_layer

    return overridden(moe_layer, dist=SimpleNamespace(fleet=moe_layer.dist.fleet, get_world_size=lambda: 1))


def full_precision() -> AbstractContextManager[Any]:
    """`auto_cast(False)`, which takes 0.1 ms to enter even when there is nothing to turn off."""
    is_on = paddle.base.framework._dygraph_tracer()._amp_level != paddle.core.AmpLevel.O0
    return paddle.amp.auto_cast(False) if is_on else nullcontext()


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def to_tensor(array: np.ndarray, dtype: Any) -> paddle.Tensor:
    """A copy of `array` on the current device. Paddle doesn't know NumPy's bfloat16."""
    if array.dtype == BFLOAT16 and dtype == paddle.bfloat16:
        return paddle.to_tensor(np.ascontiguousarray(array).view(np.uint16))
    return paddle.to_tensor(np.ascontiguousarray(array, np.float32)).astype(dtype)


def set_parameter(parameter: paddle.Tensor, array: np.ndarray) -> None:
    """Like `set_value`, which can't fill a parameter that was built `without_weights`."""
    value = to_tensor(array, parameter.dtype)
    if list(value.shape) != list(parameter.shape):
        raise ValueError(f"{parameter.name} has shape {parameter.shape}, not {value.shape}")
    if parameter._is_initialized():
        parameter.set_value(value)
    else:
        value._share_underline_tensor_to(parameter)


def fix_fused_split(lora_model: Any) -> None:
    """Make `LoRAModel` split and merge a fused gate_up's lora_B as it does the base weight.

    It cuts B into consecutive blocks, while each rank holds a block of gate and a block of up.
    """
    stock = type(lora_model)._get_tensor_parallel_mappings

    def mappings(config: Any, is_split: bool = True) -> dict[str, Any]:
        return {
            name: partial(action, is_naive_2fuse=True) if f"{GATE_UP}.lora_B" in name else action
            for name, action in stock(lora_model, config, is_split).items()
        }

    lora_model._get_tensor_parallel_mappings = mappings


def needing_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """`tensor` as the start of a graph. It is no leaf, because models reshape their activations in place."""
    if not tensor.stop_gradient or not paddle.is_grad_enabled():
        return tensor
    zero = paddle.zeros([], tensor.dtype)
    zero.stop_gradient = False
    return tensor + zero


def frozen_pipeline_overrides(pipe: Any) -> dict[str, Any]:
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


class KeepsFactorsInFloat32:
    """For a `Trainer`: O2 would cast the factors to 16 bits with the rest of the model."""

    def _decorate_exclude_layers(self, model: Any) -> list[Any]:
        return [layer for layer in model.sublayers() if "lora_A" in layer._parameters]


def pop_saved(ctx: Any) -> Any:
    """What the forward pass kept. Paddle would hold a `PyLayer`'s saved tensors as long as the loss lives."""
    saved, ctx.saved = ctx.saved, None
    return saved


def mask_frozen_grads(ctx: Any, *gradients: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
    """A `PyLayer` must return None for each input that `ctx.frozen` marks."""
    return tuple(None if frozen else gradient for frozen, gradient in zip(ctx.frozen, gradients, strict=True))
