"""Builds PaddleNLP's model for this process and streams its weights in."""

import re
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import paddle
import paddlenlp.transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers.model_utils import dtype_guard

from loraga import console
from loraga.compat.layers import set_parameter, stage_boundaries, with_every_expert, without_weights
from loraga.model.architecture import Architecture
from loraga.model.checkpoint import Checkpoint
from loraga.model.experts import keep_own_experts
from loraga.model.kernels import use_fast_layers
from loraga.parallel.layout import Layout
from loraga.parallel.placement import base_tensors, find_targets


def build_model(
    architecture: Architecture, layout: Layout, *, dtype: str = "float32", spread_experts: bool = False, **settings: Any
) -> Any:
    """This process's part of the model, without values. `settings` go into its config.

    Each of PaddleNLP's layers keeps its own rotary tables, of up to 134 MB. They get one row here,
    as only its own forward pass needs them.
    """
    prefix = architecture.family.class_prefix
    model_class = getattr(paddlenlp.transformers, f"{prefix}ForCausalLM{'Pipe' if layout.stages > 1 else ''}")
    config = model_class.config_class(**architecture.paddlenlp_config())
    longest = config.max_position_embeddings
    settings |= {
        "dtype": dtype,
        "max_position_embeddings": 1,
        "pipeline_parallel_degree": layout.stages,
        "tensor_parallel_degree": layout.tp_degree,
        "tensor_parallel_rank": layout.tp_rank,
    }
    for key, value in settings.items():
        setattr(config, key, value)
    split = (
        nullcontext() if config.virtual_pp_degree > 1 else stage_boundaries(architecture.stage_layers(layout.stages))
    )
    with without_weights(model_class), dtype_guard(dtype), split, with_every_expert():
        model = model_class(config)
    if spread_experts:
        keep_own_experts(model, layout)
    model.config.max_position_embeddings = longest
    use_fast_layers(model, architecture)
    return model


def add_lora(model: Any, targets: Collection[str], **options: Any) -> LoRAModel:
    """Wrap `model` with float32 factors, still without values, on the modules with these single-model names."""
    names = {id(tensor): placement.name.removesuffix(".weight") for placement, tensor in base_tensors(model)}
    # LoRAModel matches against names that are local to the stage.
    local = [
        re.escape(name)
        for name, layer in model.named_sublayers()
        if names.get(id(layer._parameters.get("weight"))) in targets
    ]
    degree = model.config.tensor_parallel_degree
    config = LoRAConfig(
        target_modules="|".join(local) or None, dtype="float32", tensor_parallel_degree=degree, **options
    )
    with paddle.LazyGuard():
        lora_model = LoRAModel(model, config)
    for target in find_targets(lora_model):
        target.layer.lora_A.no_sync = target.layer.lora_B.no_sync = target.weight.expert_local
    return lora_model


def load_weights(model: Any, checkpoint: Checkpoint, *, hide_progress: bool = False) -> None:
    tensors = base_tensors(model)
    with console.progress("Loading weights", len(tensors), "tensor", hidden=hide_progress) as bar:
        for placement, tensor in tensors:
            if not tensor._is_initialized():  # a tied head is filled already
                set_parameter(tensor, placement.take(checkpoint.read(placement.name)))
            bar.update()


def share_weights(model: Any, twin: Any) -> None:
    """Give `model` the base weights of `twin`, in the same memory."""
    for (_, tensor), (_, source) in zip(base_tensors(model), base_tensors(twin), strict=True):
        source._share_underline_tensor_to(tensor)
