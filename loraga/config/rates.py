"""The learning rates at which LoRA-GA trained well in the study of docs/comparison.md."""

import math
from collections.abc import Mapping
from typing import Any

from loraga.config.schema import RunConfig

_USEFUL = (5e-4, 2e-3)  # at gamma 64, with the best rate in the middle
_GAMMA, _LARGEST_GAMMA = 64, 1024  # between them, the range rose with the square root of gamma
_SCALING = 16 / math.sqrt(8)


def rate_warning(config: RunConfig, init_settings: Mapping[str, Any]) -> str | None:
    """A message if the learning rate is at least twice the top of the useful range.

    `init_settings` are those in the manifest of the init that is applied, which may come from another config.
    """
    gamma = init_settings.get("loraga_stable_gamma", config.loraga_config().stable_gamma)
    is_stable = init_settings.get("loraga_scale", config.loraga_scale) == "stable"
    factor = math.sqrt(min(gamma, _LARGEST_GAMMA) / _GAMMA) if is_stable else 1.0
    # A step changes the weights in proportion to s, and to B's rate under LoRA+.
    factor /= max(1.0, config.scaling / _SCALING) * max(1.0, config.lora_plus_scale)
    low, high = (rate * factor for rate in _USEFUL)
    if config.learning_rate < 2 * high:
        return None
    return (
        f"learning_rate {config.learning_rate:g} is far too high for LoRA-GA. Its useful range, measured on a small "
        f"model and scaled to these settings, is {low:.2g} to {high:.2g}."
    )
