"""A tiny config for each family and each feature. Transformers 4 and 5 both accept them.

A line in FAMILIES is all that a new family needs in order to be compared with Transformers and across layouts.
"""

import json

import numpy as np
from safetensors.numpy import save_file

from loraga.families import families, open_architecture
from tests.support import tiny

SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_theta": 5000.0,
    "rms_norm_eps": 1e-4,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
WINDOW = {"sliding_window": 7}  # The rows have 9 to 401 tokens.
LATER_WINDOWS = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
MIXED_LAYERS = WINDOW | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2, 4, 6, 9, 12]}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_QWEN2_EXPERTS = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 72}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}
_ERNIE_EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 40}
_GEMMA = WINDOW | {"head_dim": 24, "query_pre_attn_scalar": 12}
_GEMMA3 = _GEMMA | LINEAR | {"rope_local_base_freq": 300.0, "sliding_window_pattern": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# Each entry is a model_type and its settings. The caps and limits are low enough to take effect.
FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", LATER_WINDOWS),
    "qwen3": ("qwen3", TIED | LATER_WINDOWS | {"head_dim": 24}),
    "mistral": ("mistral", WINDOW),
    "gemma": ("gemma", {"head_dim": 24}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-multimodal": ("gemma3", _GEMMA3),
    "phi3": ("phi3", WINDOW),
    "ernie": ("ernie4_5", {"head_dim": 24, "use_bias": True}),
    "mixtral": ("mixtral", _LOCAL_EXPERTS | WINDOW),
    "qwen2-moe": ("qwen2_moe", _QWEN2_EXPERTS),
    "qwen3-moe": ("qwen3_moe", _QWEN_EXPERTS | TIED | {"head_dim": 24, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "ernie-moe": ("ernie4_5_moe", _ERNIE_EXPERTS),
    "gpt-oss": ("gpt_oss", _LOCAL_EXPERTS | WINDOW | YARN | {"head_dim": 24, "intermediate_size": 64}),
}
VARIANTS = {
    "llama3": ("llama", TIED | {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
    "llama-biases": ("llama", YARN | {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama-one-kv-head": ("llama", LINEAR | {"num_key_value_heads": 1}),
    "qwen2-tied": ("qwen2", TIED | YARN | MIXED_LAYERS | {"use_sliding_window": True}),
    "qwen3-biases": ("qwen3", YARN | {"attention_bias": True, "head_dim": 16}),
    "mistral-full": ("mistral", TIED | LINEAR | {"sliding_window": None, "head_dim": 24}),
    "ministral": ("ministral", MIXED_LAYERS | {"head_dim": 16}),
    "gemma-untied": ("gemma", UNTIED | {"head_dim": 16, "attention_bias": True}),
    "gemma2-mixed": ("gemma2", _GEMMA | MIXED_LAYERS | YARN),
    "phi4-mini": (
        "phi3",
        TIED | {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "original_max_position_embeddings": 20},
    ),
    "ernie-untied": ("ernie4_5", UNTIED | LINEAR | {"head_dim": 16}),
    "qwen2-moe-dense": ("qwen2_moe", _QWEN2_EXPERTS | TIED | {"decoder_sparse_step": 2, "norm_topk_prob": True}),
    "qwen3-moe-windows": ("qwen3_moe", _QWEN_EXPERTS | LATER_WINDOWS | YARN | {"decoder_sparse_step": 2}),
    "ernie-moe-unshared": ("ernie4_5_moe", _ERNIE_EXPERTS | {"moe_num_shared_experts": 0, "moe_layer_start_index": 0}),
}
MODELS = FAMILIES | VARIANTS
MIXTURES = [name for name, (_, keys) in FAMILIES.items() if {"num_experts_per_tok", "moe_k"} & set(keys)]


def config(name, **overrides):
    """The model_type, and the settings of its config class."""
    model_type, settings = MODELS[name]
    settings = SIZES | settings | overrides
    if model_type == "gemma3":
        vision = _VISION | {"image_size": 8, "patch_size": 4}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    return model_type, settings


def write(folder, name, **overrides):
    """A random checkpoint without Transformers. It uses the package's own names, so it can't check those."""
    model_type, settings = config(name, **overrides)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    architecture, rng = open_architecture(folder), np.random.default_rng(0)
    tensors = {}
    for place in families()[model_type].storages[0].places(architecture).values():
        mean = 1 - architecture.norm.offset if "norm" in place.name else 0
        tensors[place.name] = rng.normal(mean, 0.1, place.shape).astype("float32")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.write_tokenizer(folder)
    return folder
