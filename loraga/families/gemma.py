"""Gemma and Gemma 2: a GELU gate, scaled embeddings, and norm weights that are stored less one."""

from typing import Any

from loraga.families._config import Config, Family
from loraga.families._parts import read_attention, read_mlp, read_model, read_windows
from loraga.spec.architecture import Architecture, Layer

GEMMA_DEFAULTS = {"head_dim": 256, "tie_word_embeddings": True}
GEMMA2_DEFAULTS = GEMMA_DEFAULTS | {"query_pre_attn_scalar": 256, "sliding_window": 4096}


def read_gemma_model(config: Config, layers: list[Layer], **fields: Any) -> Architecture:
    return read_model(config, layers, norm_offset=1.0, embedding_scale=config.size("hidden_size") ** 0.5, **fields)


def read_gemma(config: Config) -> Architecture:
    # Gemma's first configs say "gelu" and mean the tanh form, which is how Transformers reads them.
    mlp, windows = read_mlp(config, gate="gelu_tanh", alias="gelu"), read_windows(config, in_transformers=False)
    return read_gemma_model(config, [Layer(read_attention(config, window), mlp) for window in windows])


def read_gemma2(config: Config) -> Architecture:
    mlp, scale = read_mlp(config, gate="gelu_tanh"), config.number("query_pre_attn_scalar") ** -0.5
    cap = config.optional_number("attn_logit_softcapping")
    layers = [
        Layer(read_attention(config, window, scale=scale, score_cap=cap), mlp, output_norms=True)
        for window in read_windows(config, lambda index: index % 2 == 0)
    ]
    return read_gemma_model(config, layers, logit_cap=config.optional_number("final_logit_softcapping"))


FAMILIES = [
    Family("gemma", read_gemma, GEMMA_DEFAULTS),
    Family("gemma2", read_gemma2, GEMMA2_DEFAULTS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
]
