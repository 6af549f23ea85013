"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and an optional window on the later layers."""

from loraga.families._config import Config, Family
from loraga.families._parts import read_attention, read_mlp, read_model, read_paddlenlp_fusion, read_windows
from loraga.spec.architecture import Architecture, Layer

WINDOW_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}


def read_later_windows(config: Config) -> list[int | None]:
    is_on, first = config.flag("use_sliding_window"), config.size("max_window_layers", 0, least=0)
    return read_windows(config, lambda index: is_on and index >= first)


def read(config: Config) -> Architecture:
    biases = {"qkv_bias": config.flag("qkv_bias", True), "output_bias": False}
    windows = read_later_windows(config)
    layers = [Layer(read_attention(config, window, **biases), read_mlp(config)) for window in windows]
    return read_model(config, layers, fusion=read_paddlenlp_fusion(config))


FAMILIES = [Family("qwen2", read, WINDOW_DEFAULTS)]
