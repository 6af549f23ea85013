"""An adapter for Hugging Face's PEFT, whose modules are those of Transformers' model."""

from pathlib import Path
from typing import Any

import numpy as np

from loraga import console
from loraga.adapter.files import Adapter, Tensors, module_shapes
from loraga.base.checkpoint import Checkpoint
from loraga.export.prompting import add_prompting_to_adapter
from loraga.export.serving import VLLM_RANKS, vllm_gaps, vllm_rank
from loraga.export.update import Pair, joined_pair, unfused
from loraga.families import Family, families
from loraga.spec.architecture import Architecture
from loraga.spec.names import HEAD, has_routed_expert
from loraga.spec.storage import Place
from loraga.spec.tensors import linear_modules
from loraga.storage import write_json
from loraga.tensor_file import write_tensors

# Where experts are stacked, PEFT wraps their module once for each tensor, so the first wrapper lies inside the second.
_STACKED = {"gate_up_proj": ".base_layer", "down_proj": ""}
PEFT_CONFIG, PEFT_TENSORS = "adapter_config.json", "adapter_model.safetensors"
PEFT_ROWS = "token_adapter.trainable_tokens_delta"  # Despite this name, the tensor holds whole rows.


def write_peft(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> None:
    config = write_peft_factors(adapter, base, folder, dtype)
    if "target_parameters" in config:
        console.say(
            "PEFT loads these stacked experts only with Transformers 5, and llama.cpp can't convert them. "
            "For Transformers 4 or llama.cpp, use merged."
        )
    if families()[base.architecture.model_type].section:
        console.say("For PEFT, load the base as the whole multimodal model, with AutoModelForImageTextToText.")
    if adapter.rows:
        console.warn(
            "vLLM and llama.cpp can't load this adapter's rows of the embedding and head. For them, use merged."
        )
        vocab_size = adapter.rows.vocab_size(base.architecture)
        if vocab_size > base.architecture.vocab_size:
            console.say(f"Before PEFT loads it, call resize_token_embeddings({vocab_size}) on the base.")
    elif allowed := vllm_rank(config["r"]):
        console.say(f"The adapter has rank {config['r']}. To serve it with vLLM, give --max-lora-rank {allowed}.")
    else:
        console.say(f"The adapter has rank {config['r']}, and vLLM takes {VLLM_RANKS[-1]} at most. For it, use merged.")
    for gap in vllm_gaps(base.architecture, module_shapes(adapter.factors)):
        console.warn(f"{gap}. {'For those versions' if gap.is_mended else 'For it'}, use merged.")
    add_prompting_to_adapter(adapter, base, folder)


def write_peft_factors(adapter: Adapter, base: Checkpoint, folder: Path, dtype: np.dtype | None) -> dict[str, Any]:
    """Write the factors and their config, and return that config."""
    architecture, family = base.architecture, families()[base.architecture.model_type]
    factors, lora_rank, _ = unfused(adapter, base).plain(as_difference=True)
    # PEFT needs all three modules of every expert in order to stack them. Only in a multimodal model, whose targets
    # have their whole names, does it tell the experts from the other MLPs.
    adapts_experts = has_routed_expert(factors)
    if adapts_experts or (architecture.experts and not family.section):
        factors = _zeros_for_the_rest(factors, architecture, lora_rank)
    places = family.storages[0].places(architecture)
    pairs = _pairs_by_module(factors, places)
    rank = max(left.shape[1] for experts in pairs.values() for left, _ in experts)
    # The scale is always alpha / rank. llama.cpp's converter ignores use_rslora, and PEFT doubles both rank and alpha
    # where it joins the gate and up of experts.
    lora_alpha = round(adapter.spec.scaling * rank, 10)

    tensors, modules, parameters = {}, [], []
    for name, experts in pairs.items():
        lefts = [np.pad(left, [(0, 0), (0, rank - left.shape[1])]) for left, _ in experts]
        rights = [np.pad(right, [(0, rank - len(right)), (0, 0)]) for _, right in experts]
        module, _, kind = name.rpartition(".")
        if kind == "weight":
            modules.append(module)
        else:
            parameters.append(name)
            module += _STACKED[kind]
        # A is [experts * rank, in] and B is [out, rank * experts]. An ordinary module counts as one expert.
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.hstack(lefts).T
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.stack(rights, 1).reshape(-1, rights[0].shape[1]).T
    token_indices = {}
    if adapter.rows:  # PEFT gives a tied head the embedding's rows by itself.
        for name, rows in zip((architecture.embedding, HEAD), adapter.rows.tensors().values(), strict=False):
            module = places[name].name.removesuffix(".weight")
            token_indices[module] = list(adapter.rows.ids)
            tensors[f"base_model.model.{module}.{PEFT_ROWS}"] = rows
    stored = {name: tensor.astype(dtype or np.float32) for name, tensor in tensors.items()}
    write_tensors(folder / PEFT_TENSORS, stored, "pt")

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.spec.base_name,
        "r": rank,
        "lora_alpha": int(lora_alpha) if float(lora_alpha).is_integer() else lora_alpha,
        "use_rslora": False,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    } | _targets(modules, parameters, family, places)
    if token_indices:
        config["trainable_token_indices"] = token_indices
    if adapter.spec.base_revision:
        config["revision"] = adapter.spec.base_revision
    write_json(folder / PEFT_CONFIG, config)
    return config


def _targets(modules: list[str], parameters: list[str], family: Family, places: dict[str, Place]) -> dict[str, Any]:
    """The keys by which PEFT finds what to adapt. It matches each entry with the ends of the model's names.

    A multimodal model gets whole names. Shorter ones would match modules of its towers. They would also match those
    of its text-only class, on which PEFT would then find no factors and run the base. With whole names, it raises.
    """
    if not family.section:
        parameters = [name.split(".", 3)[3] for name in parameters]
        kinds = {module.rpartition(".")[2] for module in modules}
        matched = {at.name for at in places.values() if at.name.split(".")[-2] in kinds and len(at.shape) == 2}
        if len(modules) == len(matched):  # Otherwise they would match modules without factors.
            modules = list(kinds)
    targets = {"target_modules": sorted(modules)}
    if parameters:
        targets["target_parameters"] = sorted(set(parameters))
    return targets


def _pairs_by_module(factors: Tensors, places: dict[str, Place]) -> dict[str, list[Pair]]:
    """For each weight of Transformers' model, its factors: one pair, or one for each of its stacked experts."""
    parts: dict[str, dict[int, list[tuple[Place, Pair]]]] = {}
    for module in module_shapes(factors):
        place, pair = places[f"{module}.weight"], (factors[f"{module}.lora_A"], factors[f"{module}.lora_B"])
        parts.setdefault(place.name, {}).setdefault(place.expert or 0, []).append((place, pair))
    return {name: [joined_pair(experts[index]) for index in sorted(experts)] for name, experts in parts.items()}


def _zeros_for_the_rest(factors: Tensors, architecture: Architecture, lora_rank: int) -> dict[str, np.ndarray]:
    """`factors`, with zeros for the other modules of the same kinds. Those of the MLP count as one kind."""
    kinds = {name.split(".")[-2] for name in factors}
    mlp_kinds = {kind for layer in architecture.layers for mlp in layer.mlps for kind in mlp.names}
    kinds |= mlp_kinds if kinds & mlp_kinds else set()
    zeros = {}
    for name, (rows, columns) in linear_modules(architecture).items():
        if name.rpartition(".")[2] in kinds:
            zeros[f"{name}.lora_A"] = np.zeros((rows, lora_rank), np.float32)
            zeros[f"{name}.lora_B"] = np.zeros((lora_rank, columns), np.float32)
    return zeros | dict(factors)
