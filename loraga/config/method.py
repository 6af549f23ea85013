"""The settings of the init itself."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from loraga.errors import raise_problems

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Method = Literal["lora_ga", "lora_one", "standard", "whitened"]
Optim = Literal["adamw", "whitened"]
Direction = Literal["ArB2r", "A2rBr", "ArBr"]
Scale = Literal["stable", "unit", "gd"]
Estimator = Literal["exact", "sketch"]

DEFAULT_GAMMA = {"lora_ga": 64, "lora_one": 128, "standard": 64, "whitened": 64}
# The paper's γ makes the factors so large that they hardly turn, and an update along the raw gradient's top directions
# changes the model on all text. A larger γ needs a larger rate, so it is the default only where the rate is measured.
AUTO_RATE_GAMMA = {"lora_ga": 4096, "lora_one": 8192}
# The whitened optimizer never moves A out of the directions that all text shares, so SFT forgets more, the more of them
# A starts with. At this γ, the init only aims the first steps. Runs that adjust a policy step too slowly to outgrow it.
IMITATION_GAMMA = 1_000_000
WHITENED_BETAS = (0.5, 0.9)
STEP_ENTRIES = 2**22  # The whitened optimizer steps about so many entries of the factors at a time.


def default_gammas(method: str) -> set[int]:
    """Each γ that a run with this method may get if it asks for none."""
    gammas = {table[method] for table in (DEFAULT_GAMMA, AUTO_RATE_GAMMA) if method in table}
    return gammas | {IMITATION_GAMMA} if method == "lora_ga" else gammas


@dataclass(frozen=True, kw_only=True)
class LoRAGAConfig:
    """The `loraga_*` config keys without their prefix, and `method` for `lora_init`.

    docs/configuration.md describes each of them.
    """

    method: Method = "lora_ga"
    init_samples: Count = 64
    init_iters: Count | None = None
    init_path: str | Path | None = None
    stable_gamma: Positive | None = None
    direction: Direction = "ArB2r"
    scale: Scale = "stable"
    estimator: Estimator = "exact"
    sketch_width: Count | None = None
    gradient_offload: bool = False
    keep_base: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        problems = []
        for name, annotation in LoRAGAConfig.__annotations__.items():
            value = getattr(self, name)
            try:
                TypeAdapter(annotation).validate_python(value, strict=True)
            except ValidationError as error:
                problems.append(describe_value(name, value, error.errors()))
        raise_problems(problems, "LoRAGAConfig")
        object.__setattr__(self, "stable_gamma", float(self.stable_gamma or DEFAULT_GAMMA[self.method]))

    def sample_size(self, batch_size: int, replicas: int) -> int:
        return self.init_iters * batch_size * replicas if self.init_iters else self.init_samples

    def directions_needed(self, lora_rank: int) -> int:
        """How many singular vectors the method takes from each gradient. A narrow module gives all that it has."""
        return {"lora_ga": 2, "lora_one": 1, "standard": 0, "whitened": 1}[self.method] * lora_rank

    def sketch_columns(self, lora_rank: int) -> int:
        return self.sketch_width or max(160, 20 * lora_rank)

    def recorded(self, lora_rank: int) -> dict[str, Any]:
        """The settings that decide the factors, under their config keys."""
        settings: dict[str, Any] = {} if self.method == "whitened" else {"loraga_stable_gamma": self.stable_gamma}
        settings["loraga_estimator"] = self.estimator
        if self.method == "lora_ga":
            settings |= {"loraga_direction": self.direction, "loraga_scale": self.scale}
        if self.estimator == "sketch":
            settings["loraga_sketch_width"] = self.sketch_columns(lora_rank)
        return settings

    def rank_problems(self, lora_rank: int) -> list[str]:
        """Why these settings can't give an init at `lora_rank`."""
        needed = self.directions_needed(lora_rank)
        if self.estimator == "sketch" and self.sketch_columns(lora_rank) < needed:
            return [f"loraga_sketch_width must be at least {needed} at lora_rank {lora_rank}"]
        return []


def describe_value(key: str, value: Any, errors: Sequence[Mapping[str, Any]]) -> str:
    """Why pydantic refused this value. It gives one error for each of the types that the key may have."""
    reasons = dict.fromkeys(error["msg"].removeprefix("Value error, ") for error in errors)
    joined = ", or ".join(reasons).replace(", or Input should be", ", or").replace("Input should", "it should")
    return f"{key} is {textwrap.shorten(repr(value), 80) or '...'}: {joined}"


def lora_scaling(lora_alpha: float, lora_rank: int, rslora: bool) -> float:
    """The `s` in `x·W + s·x·A·B`."""
    return lora_alpha / (math.sqrt(lora_rank) if rslora else lora_rank)
