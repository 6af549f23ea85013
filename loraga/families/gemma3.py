"""Gemma 3, alone or as the language model of a multimodal checkpoint."""

from loraga.families._config import SLIDING, Config, Family
from loraga.families._parts import read_attention, read_mlp, read_windows
from loraga.families._rotary import rope_settings
from loraga.families.gemma import GEMMA2_DEFAULTS, read_gemma_model
from loraga.spec.architecture import Architecture, Layer
from loraga.spec.storage import Storage


def read(config: Config) -> Architecture:
    mlp, scale = read_mlp(config, gate="gelu_tanh"), config.number("query_pre_attn_scalar") ** -0.5
    # Transformers 4 keeps the sliding layers' rotary base under its own key, and scales only the other layers.
    local = {"rope_type": "default", "rope_theta": config.get("rope_local_base_freq")}
    if SLIDING in config.typed("rope_parameters", dict):
        local |= config.get("rope_parameters")[SLIDING]
    period, layers = config.size("sliding_window_pattern"), []
    for window in read_windows(config, lambda index: (index + 1) % period > 0):
        rope = local if window else rope_settings(config)
        attention = read_attention(config, window, rope=rope, scale=scale, head_norm=True)
        layers.append(Layer(attention, mlp, output_norms=True))
    # Transformers caps the logits of the text-only class alone. It caps no scores, so that key is refused.
    cap = config.optional_number("final_logit_softcapping") if config.model_type == "gemma3_text" else None
    return read_gemma_model(config, layers, prefix="gemma3", logit_cap=cap)


# The published multimodal configs leave out every setting that has its default value.
_DEFAULTS = GEMMA2_DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}
_VISION = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
_MULTIMODAL = (
    Storage("model.language_model", unused=_VISION),
    Storage("language_model.model", "language_model.lm_head.weight", unused=_VISION),
)
FAMILIES = [Family("gemma3_text", read, _DEFAULTS), Family("gemma3", read, _DEFAULTS, _MULTIMODAL, "text_config")]
