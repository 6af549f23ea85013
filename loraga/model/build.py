"""Builds this process's part of the decoder, adds its adapter and streams its weights in."""

import re
from collections.abc import Collection
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.utils.sequence_parallel_utils import mark_as_sequence_parallel_parameter
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.peft.lora import LoRALinear
from paddlenlp.transformers.model_utils import dtype_guard

from loraga import console
from loraga.base.checkpoint import Checkpoint
from loraga.compat.layers import set_parameter
from loraga.model.adapted import AdaptedLinear
from loraga.model.builder import Builder, Options
from loraga.model.decoder import Decoder, StageDecoder, WholeDecoder
from loraga.model.quantized import QuantizedLinear
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement, base_tensors, find_targets, quantized_layers
from loraga.spec.architecture import Architecture


def build_decoder(architecture: Architecture, layout: Layout, options: Options) -> Decoder:
    """The layers have shapes but no values yet."""
    container = StageDecoder if layout.stages > 1 else WholeDecoder
    with paddle.LazyGuard(), dtype_guard(options.dtype):
        return container(Builder(architecture, layout, options))


def add_lora(decoder: Decoder, targets: Collection[str], **options: Any) -> LoRAModel:
    """Wrap `decoder` with float32 factors, still without values, on the modules with these single-model names."""
    names = {id(tensor): placement.name.removesuffix(".weight") for placement, tensor in base_tensors(decoder)}
    # LoRAModel matches against names that are local to the stage.
    local = [
        name for name, layer in decoder.named_sublayers() if names.get(id(layer._parameters.get("weight"))) in targets
    ]
    degree = decoder.config.tensor_parallel_degree
    pattern = _any_of(local) if local else None
    config = LoRAConfig(target_modules=pattern, dtype="float32", tensor_parallel_degree=degree, **options)
    with paddle.LazyGuard():
        lora_model = LoRAModel(decoder, config)
        for placement, layer in quantized_layers(decoder):
            if placement.name.removesuffix(".weight") in targets:
                layer.add_factors(config)
    for target in find_targets(lora_model):
        if type(target.layer) is LoRALinear:
            target.layer.__class__ = AdaptedLinear
        for factor in (target.layer.lora_A, target.layer.lora_B):
            factor.no_sync = target.weight.expert_local
            if decoder.builder.options.sequence_parallel and target.weight.axis is None:
                # Each shard's copy of this layer sees other tokens, so fleet has to sum their gradients.
                mark_as_sequence_parallel_parameter(factor)
    return lora_model


def _any_of(names: Collection[str]) -> str:
    """A pattern for exactly these dotted names. It branches at each dot, so thousands of experts match quickly."""
    branches: dict[str, list[str]] = {}
    for name in names:
        head, dot, rest = name.partition(".")
        branches.setdefault(re.escape(head + dot), []).extend([rest] if dot else [])
    return "(?:" + "|".join(head + (_any_of(rests) if rests else "") for head, rests in branches.items()) + ")"


def load_weights(model: nn.Layer, checkpoint: Checkpoint, *, hide_progress: bool = False) -> None:
    """Fill each base tensor that has no values yet."""
    tensors, layers = base_tensors(model), quantized_layers(model)
    with console.progress("Loading weights", len(tensors) + len(layers), "tensor", hidden=hide_progress) as bar:
        for placement, tensor in tensors:
            if not tensor._is_initialized():  # A tied head has been filled as the embedding.
                checkpoint.verify(placement.name)
                set_parameter(tensor, placement.take(checkpoint.read(placement.name)))
            bar.update()
        for placement, layer in layers:
            if not layer.quantized_weight.tiles:
                _load_quantized(layer, placement, checkpoint)
            bar.update()


def _load_quantized(layer: QuantizedLinear, placement: Placement, checkpoint: Checkpoint) -> None:
    """The weight is quantized as a whole and then cut, so its values are the same in every layout."""
    checkpoint.verify(placement.name)
    packed = checkpoint.read_packed(placement.name)
    if placement.axis == 0:
        inputs = placement.held(0)
        packed = packed.take_inputs(int(inputs[0]), len(inputs))
    elif placement.axis == 1:
        packed = packed.take_outputs(placement.held(1))
    layer.quantized_weight.fill(packed)


def share_weights(model: nn.Layer, twin: nn.Layer, except_in: Collection[str] = ()) -> None:
    """Give `model` each base weight that `twin` holds in the same shape, in the same memory.

    The weights of the modules `except_in` are left out.
    """
    sources = {placement.name: tensor for placement, tensor in base_tensors(twin)}
    for placement, tensor in base_tensors(model):
        source = sources.get(placement.name)
        if (
            source is not None
            and source.shape == tensor.shape
            and placement.name.removesuffix(".weight") not in except_in
        ):
            source._share_underline_tensor_to(tensor)
    packed = {placement.name: layer.quantized_weight for placement, layer in quantized_layers(twin)}
    for placement, layer in quantized_layers(model):
        if (weight := packed.get(placement.name)) and weight.shape == layer.quantized_weight.shape:
            layer.quantized_weight = weight
