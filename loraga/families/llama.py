"""Llama 1 to 3, and the many models that use its format, such as SmolLM2."""

from loraga.families._config import Config, Family
from loraga.families._parts import read_attention, read_mlp, read_model, read_paddlenlp_fusion, read_windows
from loraga.spec.architecture import Architecture, Layer


def read(config: Config) -> Architecture:
    mlp = read_mlp(config, bias=config.flag("mlp_bias"))
    layers = [Layer(read_attention(config, window), mlp) for window in read_windows(config, in_transformers=False)]
    return read_model(config, layers, fusion=read_paddlenlp_fusion(config))


FAMILIES = [Family("llama", read)]
