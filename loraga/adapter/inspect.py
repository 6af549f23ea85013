"""Describes a live `LoRAModel` in the terms that stored inits use."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from loraga.adapter.layers import applied_init
from loraga.adapter.model import AdaptedModel
from loraga.adapter.records import Spec
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import portable_name
from loraga.base.identity import (
    checkpoint_digests,
    checkpoint_fingerprint,
    digest_of_sums,
    fingerprint_of_samples,
    keyed_sum,
    sample_bits,
    sample_positions,
)
from loraga.compat.layers import to_array
from loraga.errors import InputError, raise_problems
from loraga.families import families
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement, base_tensors, find_targets, is_expert_local, lora_model_of, unwrap
from loraga.spec.names import HEAD, fused_parts, layer_index
from loraga.tensor_file import Shape

_CONFLICTS = ("pissa", "use_mora", "lora_use_mixer", "loraga", "do_qat")
_COPIED_ENTRIES = 2**22  # This many entries of a tensor are copied from the device at a time.


def describe_model(model: nn.Layer, method: str, layout: Layout) -> tuple[Spec, dict[str, Shape]]:
    """The spec, and the whole shape of every target on any stage. Call it on every rank."""
    if isinstance(model, AdaptedModel):
        return replace(model.spec, method=method), model.targets
    with layout.all_or_raise():
        _check_supported(model, layout)
        local = {target.name: target.weight.shape for target in find_targets(model)}
    modules = {name: shape for part in layout.gather(local) for name, shape in part.items()}
    lora = lora_model_of(model).lora_config
    if not modules:
        raise InputError(
            f"target_modules {lora.target_modules} matches nothing. In a pipeline, LoRAConfig matches names "
            "that are local to a stage, so use patterns such as '.*q_proj'."
        )
    applied = applied_init(model)  # An applied init may have offset the live weights.
    if applied:
        fingerprint, digest = applied.spec.base_fingerprint, applied.spec.base_digest
    else:
        fingerprint, digest = _identify_base(model, layout)
    spec = Spec(base_name(model), fingerprint, method, lora.r, float(lora.lora_alpha), lora.rslora, base_digest=digest)
    return spec, dict(sorted(modules.items(), key=lambda item: layer_index(item[0]) or 0))


def base_name(model: nn.Layer) -> str | None:
    """Where the base is, if the model's config or its `LoRAConfig` says so."""
    name = getattr(unwrap(model).config, "name_or_path", None)
    name = name or lora_model_of(model).lora_config.base_model_name_or_path
    return portable_name(name) if name else None


def _check_supported(model: nn.Layer, layout: Layout) -> None:
    lora_model = lora_model_of(model)
    if "lora_config" not in vars(lora_model):
        raise InputError(f"expected a paddlenlp.peft.LoRAModel, not a {type(lora_model).__name__}")
    problems = [
        f"LoRAConfig.{key} can't be combined with this init. Turn it off."
        for key in _CONFLICTS
        if getattr(lora_model.lora_config, key, False)
    ]
    if lora_model.quantized:
        problems.append("PaddleNLP's quantized layers are not supported. Use load_model's weight_quantize_algo.")
    if any(vars(layer).get("merged") for layer in lora_model.sublayers()):
        problems.append("the adapter is merged into the base weights. Call unmerge() first.")
    if any(hasattr(parameter, "fw_storage") for parameter in lora_model.parameters()):
        problems.append("sharding stage 3 has already split the weights. Initialize before the model is wrapped.")
    if any(map(is_expert_local, lora_model.parameters())):
        problems.append("experts that are spread over data replicas need the commands, with use_expert_parallel")
    has_experts = any("experts" in layer._sub_layers for layer in lora_model.sublayers())
    if getattr(lora_model.config, "sequence_parallel", False) and has_experts:
        problems.append("sequence_parallel is not supported for a mixture of experts")
    kv_heads = getattr(lora_model.config, "num_key_value_heads", None)
    if kv_heads and kv_heads % layout.tp_degree:
        problems.append(f"tensor_parallel_degree {layout.tp_degree} doesn't divide num_key_value_heads {kv_heads}")
    raise_problems(problems)


def _identify_base(model: nn.Layer, layout: Layout) -> tuple[str, str]:
    """The fingerprint and the digest of the checkpoint that the live model came from."""
    config, tensors = unwrap(model).config, base_tensors(model)
    source = getattr(config, "name_or_path", None)
    classes = " ".join(kind.__name__ for kind in type(unwrap(model)).__mro__)
    is_language_model = config.model_type in families() and "ForCausalLM" in classes
    if is_language_model and source and Path(source).is_dir() and any(t.dtype == paddle.float16 for _, t in tensors):
        checkpoint = Checkpoint(Path(source))  # Float16 has lost some of what these files hold.
        fingerprint = checkpoint_fingerprint(checkpoint)
        return fingerprint, checkpoint_digests(checkpoint, fingerprint).rounded

    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    local_samples, local_sums = {}, {}
    with layout.all_or_raise():
        for placement, tensor in tensors if layout.replica == 0 else []:
            if not placement.shape or (placement.name == HEAD and getattr(config, "tie_word_embeddings", False)):
                continue
            width = placement.shape[-1]
            parts = fused_parts(placement.name, width, heads, kv_heads) or {placement.name: np.arange(width)}
            for name, columns in parts.items():
                local_samples[name] = _sample(placement, tensor, columns)
                if placement.axis is not None or layout.tp_rank == 0:
                    local_sums[name] = _sum(placement, tensor, columns)

    samples: dict[str, np.ndarray] = {}
    shard_sums: dict[str, dict[int, int]] = {}  # Two stages may hold a tied tensor, and each shard counts once.
    for tp_rank, their_samples, their_sums in layout.gather((layout.tp_rank, local_samples, local_sums)):
        for name, bits in their_samples.items():
            samples[name] = np.maximum(bits, samples.get(name, -1))
        for name, total in their_sums.items():
            shard_sums.setdefault(name, {})[tp_rank] = total
    sums = {name: sum(shards.values()) for name, shards in shard_sums.items()}
    return fingerprint_of_samples(samples), digest_of_sums(sums)


def _sample(placement: Placement, tensor: paddle.Tensor, columns: np.ndarray) -> np.ndarray:
    """The fingerprint's sample of the unfused tensor in these `columns`, with −1 for what other processes hold."""
    wanted = sample_positions((*placement.shape[:-1], len(columns)))
    wanted[-1] = columns[wanted[-1]]
    values, held = tensor.detach(), []
    for axis, positions in enumerate(wanted):
        matches = placement.held(axis)[None, :] == positions[:, None]
        values = paddle.index_select(values, paddle.to_tensor(matches.argmax(1)), axis)
        held.append(matches.any(1))
    bits = sample_bits(values.astype("float32").numpy()).astype(np.int32)
    return np.where(np.all(np.meshgrid(*held, indexing="ij"), axis=0), bits, -1)


def _sum(placement: Placement, tensor: paddle.Tensor, columns: np.ndarray) -> int:
    """This process's share of the digest's sum for the unfused tensor in these `columns`."""
    *leading, held_columns = (placement.held(axis) for axis in range(len(placement.shape)))
    _, here, positions = np.intersect1d(held_columns, columns, return_indices=True)
    step = max(1, _COPIED_ENTRIES // max(1, math.prod(map(len, leading))))
    total = 0
    for start in range(0, len(here), step):
        chosen = slice(start, start + step)
        values = paddle.index_select(tensor.detach(), paddle.to_tensor(here[chosen]), len(leading))
        total += keyed_sum(to_array(values), [*leading, positions[chosen]])
    return total
