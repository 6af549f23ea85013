"""Qwen3: Llama with a norm on each head's q and k, and Qwen2's optional window."""

from loraga.families._config import Config, Family
from loraga.families._parts import read_attention, read_mlp, read_model
from loraga.families.qwen2 import WINDOW_DEFAULTS, read_later_windows
from loraga.spec.architecture import Architecture, Layer


def read(config: Config) -> Architecture:
    windows = read_later_windows(config)
    layers = [Layer(read_attention(config, window, head_norm=True), read_mlp(config)) for window in windows]
    return read_model(config, layers)


FAMILIES = [Family("qwen3", read, WINDOW_DEFAULTS | {"head_dim": 128})]
