"""The config with which PaddleNLP's own classes build a model, for the families that it has."""

from typing import Any

from loraga.families._config import Config, Family
from loraga.families._rotary import rope_settings
from loraga.spec.architecture import Architecture

STOCK_CLASSES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "gemma": "Gemma",
    "mistral": "Mistral",
    "qwen2_moe": "Qwen2Moe",
    "mixtral": "Mixtral",
}
_COPIED = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_experts_per_tok
    moe_intermediate_size shared_expert_intermediate_size norm_topk_prob max_position_embeddings bos_token_id
    eos_token_id pad_token_id
""".split()  # noqa: SIM905
_LLAMA3 = ("rope_type", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def honoured_settings(architecture: Architecture, family: Family) -> dict[str, Any]:
    """A config.json with just the settings that PaddleNLP's class follows. It may describe another function."""
    kind, stored, attention = family.model_type, architecture.config, architecture.layers[0].attention
    rope = rope_settings(Config(stored, family.defaults))
    config = {key: stored[key] for key in _COPIED if stored.get(key) is not None} | {
        "architectures": [f"{STOCK_CLASSES[kind]}ForCausalLM"],
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim if kind == "gemma" else architecture.hidden_size // attention.heads,
        "rms_norm_eps": architecture.norm.eps,
        "tie_word_embeddings": architecture.tied and kind in ("llama", "qwen2", "gemma"),
        "rope_theta": float(rope["rope_theta"]),
    }
    if kind == "llama" and rope["rope_type"] == "llama3":
        config["rope_scaling"] = {key: rope[key] for key in _LLAMA3 if key in rope}
    if kind in ("mistral", "mixtral"):
        config["sliding_window"] = attention.window
    if experts := architecture.experts:
        config["num_local_experts" if kind == "mixtral" else "num_experts"] = experts.count
    return config
