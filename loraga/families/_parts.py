"""Reads the parts that all families share. A family passes in the fields in which it differs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from loraga.families._config import FULL, SLIDING, Config
from loraga.spec.architecture import MLP, Architecture, Attention, Experts, Layer, Norm, Rotary
from loraga.spec.names import Fusion

_ACTIVATION_NAMES = {"silu": ("silu", "swish"), "gelu_tanh": ("gelu_pytorch_tanh",)}

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_CONTEXT = "original_max_position_embeddings"
_DUAL_CHUNKS = "dual_chunk_attention_config"
# Other engines scale the attention by these, but Transformers doesn't, and the exports are made to match it.
_OF_OTHER_ENGINES = ("attn_factor", "extrapolation_factor", "llama_4_scaling_beta", "long_mscale", "short_mscale")


def read_windows(
    config: Config, slides: Callable[[int], bool] = lambda index: False, *, in_transformers: bool = True
) -> list[int | None]:
    """Each layer's window, or None for full attention.

    `layer_types` decides which layers slide. Without it, the family's own rule `slides` does.
    `in_transformers` is False for a family whose class in Transformers pays no heed to `layer_types`.
    """
    count, types = config.size("num_hidden_layers"), config.typed("layer_types", list)
    by_rule = [slides(index) and bool(config.get("sliding_window")) for index in range(count)]
    sliding = [kind == SLIDING for kind in types] or by_rule
    if unknown := config.unknown_layer_types():
        config.refuse("layer_types", unknown, f"a layer can be {FULL} or {SLIDING}")
    if len(sliding) < count:
        config.complain(f"layer_types lists {len(types)} layers, but num_hidden_layers is {count}")
    if sliding[:count] != by_rule and not in_transformers:
        config.notes.append(
            f"this run follows the layer_types in config.json, but Transformers ignores them for {config.model_type}"
        )
    return [config.size("sliding_window") if slid else None for slid in sliding[:count]]


def read_attention(config: Config, window: int | None, *, rotary_share: float = 1.0, **fields: Any) -> Attention:
    """The attention of a layer with this `window`. `fields` replace those that Llama would have."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", kv_heads, f"it must divide the {heads} heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads or 2)
    rope = fields.pop("rope", None) or rope_settings(config, SLIDING if window else FULL)
    rotary, bias = _read_rotary(config, rope, head_dim, rotary_share), config.flag("attention_bias")
    return replace(Attention(heads, kv_heads, head_dim, rotary, head_dim**-0.5, window, bias, bias), **fields)


def read_mlp(
    config: Config,
    size_key: str = "intermediate_size",
    gate: Literal["silu", "gelu_tanh"] = "silu",
    alias: str | None = None,
    **fields: Any,
) -> MLP:
    """An MLP whose width is under `size_key`. The config may name no other activation than `gate` or its `alias`."""
    for key in ("hidden_act", "hidden_activation"):
        if config.get(key) not in (None, alias, *_ACTIVATION_NAMES[gate]):
            config.refuse(key, config.get(key))
    return replace(MLP(config.size(size_key), size_key, gate), **fields)


def read_experts(config: Config, count_key: str, top_k_key: str, expert: MLP, **fields: Any) -> Experts:
    # Transformers 5 saves the count of some families under another key than Transformers 4 does.
    count = config.size(count_key, config.get("num_local_experts", config.get("num_experts")))
    top_k = config.size(top_k_key, config.get("num_experts_per_tok"))
    if top_k > count:
        config.refuse(top_k_key, top_k, f"there are {count} experts")
    if config.flag("output_router_logits") and config.get("router_aux_loss_coef") != 0:
        config.notes.append(
            "output_router_logits in config.json asks for a load-balancing loss. This run has none, since its routers "
            "are frozen."
        )
    return Experts(count, top_k, expert, **fields)


def read_paddlenlp_fusion(config: Config) -> Fusion:
    """The fusion that a checkpoint of PaddleNLP asks for."""
    return Fusion(config.flag("fuse_attention_qkv"), config.flag("fuse_attention_ffn"))


def read_model(config: Config, layers: Iterable[Layer], *, norm_offset: float = 0.0, **fields: Any) -> Architecture:
    """The decoder around `layers`. `fields` replace those that Llama would have."""
    longest = config.get("max_position_embeddings")
    architecture = Architecture(
        prefix=config.model_type,
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        layers=tuple(layers),
        norm=Norm(config.number("rms_norm_eps", 1e-6), norm_offset),
        tied=config.flag("tie_word_embeddings"),
        context_length=longest if isinstance(longest, int) else None,
        config=config.stored,
        notes=tuple(dict.fromkeys(config.notes)),
    )
    return replace(architecture, **fields)


def rope_settings(config: Config, layer_type: str = FULL) -> dict[str, Any]:
    """The rotary settings for one type of layer, in the form of Transformers 5, wherever config.json keeps them."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    for key in ("rope_parameters", "rope_scaling"):
        values = config.typed(key, dict)
        rope |= (values.get(layer_type) or {}) if FULL in values or SLIDING in values else values
    return {"rope_type": rope.get("type") or "default"} | {key: v for key, v in rope.items() if v is not None}


def _read_rotary(config: Config, rope: dict[str, Any], head_dim: int, share: float) -> Rotary:
    """`share` is the part of each head that turns."""
    if unused := [name for name in _OF_OTHER_ENGINES if name in rope]:
        config.notes.append(f"like Transformers, this run doesn't use the {' or '.join(unused)} in config.json")
    return replace(_scaled_rotary(config, rope, head_dim, share), longest_row=_first_chunk(config))


def _first_chunk(config: Config) -> int | None:
    """Dual chunk attention (An et al., 2024) is plain attention within its first chunk. This is that chunk's length."""
    chunks = config.typed(_DUAL_CHUNKS, dict)
    if not chunks:
        return None
    size, local = chunks.get("chunk_size"), chunks.get("local_size", 0)
    unscaled = chunks.get(_CONTEXT) or size  # The scores of a longer row are scaled.
    if not all(type(value) is int for value in (size, local, unscaled)) or not 0 <= local < size:
        config.complain(f"{_DUAL_CHUNKS} needs whole numbers, and a chunk_size above its local_size")
        return None
    length = min(size - local, unscaled)
    config.notes.append(f"{_DUAL_CHUNKS} in config.json changes nothing up to {length} tokens. No row may be longer.")
    return length


def _scaled_rotary(config: Config, rope: dict[str, Any], head_dim: int, share: float) -> Rotary:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"

    def number(name: str, default: float | None = None) -> float:
        return config.positive(f"{name} in {key}", rope.get(name, default))

    if rope.get("partial_rotary_factor", share) != share:
        config.refuse("partial_rotary_factor", rope["partial_rotary_factor"])
    width, kind = int(head_dim * share), rope["rope_type"]
    if width % 2 or not 0 < width <= head_dim:
        config.complain(f"rotary embeddings need an even number of a head's {head_dim} features, not {width}")
        return Rotary(())
    theta = config.positive("rope_theta", rope["rope_theta"])
    # Pair i has the frequency theta^(−2i / width), in float32 as the models were trained.
    plain = 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))
    if kind == "default":
        return _rotary(plain)
    if kind == "linear":
        return _rotary(plain / number("factor"))
    if kind not in _ROPE_TYPES:
        config.refuse(key, rope, f"the rope types are {', '.join(_ROPE_TYPES)}")
        return _rotary(plain)

    longest = config.get("max_position_embeddings")
    context = config.positive(_CONTEXT, config.get(_CONTEXT, rope.get(_CONTEXT, longest)))
    factor = number("factor", longest / context if isinstance(longest, int) and kind != "llama3" else None)
    if kind == "llama3":
        # Pairs that turn fewer than `low` times in the original context are slowed down by `factor`. Those that turn
        # more than `high` times are kept, and those between are blended.
        low, high = number("low_freq_factor"), number("high_freq_factor")
        kept = np.clip((context * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        return _rotary(plain * (kept + (1 - kept) / factor))
    if kind == "yarn":
        # YaRN (Peng et al., 2023) does the same, but its blend is linear in the pair's index.
        low, high = number("beta_slow", 1), number("beta_fast", 32)
        first, last = (width * math.log(context / (2 * math.pi * n)) / (2 * math.log(theta)) for n in (high, low))
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        slowed = np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)
        growth = 0.1 * math.log(max(factor, 1))
        amplitude = 1 + growth
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            amplitude = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
        return _rotary(plain * (1 - slowed + slowed / factor), number("attention_factor", amplitude))

    # LongRoPE (Ding et al., 2024) slows each pair by its own factor, with one set for short rows and one for long.
    divisors = [rope.get(name) for name in ("short_factor", "long_factor")]
    if not all(isinstance(values, list) and len(values) == len(plain) for values in divisors):
        config.complain(f"short_factor and long_factor in {key} must be lists of {len(plain)} numbers")
        return _rotary(plain)
    short, long = (plain / np.array([config.positive(f"each factor in {key}", v) for v in d or ()]) for d in divisors)
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))
    rotary = _rotary(short, number("attention_factor", amplitude))
    return replace(rotary, long_frequencies=_rotary(long).frequencies, long_after=int(context))


def _rotary(frequencies: np.ndarray, amplitude: float = 1.0) -> Rotary:
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), amplitude)
