"""From a trial step's effect on the model to a run's learning rate. docs/method.md explains the rule."""

import math
from dataclasses import dataclass
from typing import Any

from loraga.config.method import Optim

# At the best rate for the reference run, the trial step changes the final hidden states by this share of their
# size, when its effect is extrapolated from a small step. A whitened step spreads evenly over all directions, while
# AdamW's first one lies almost wholly along the few that matter most. So AdamW can take far more of it.
_BEST_CHANGE = {"adamw": 1.0, "whitened": 0.16}
# The whitened init's own first step is longer than a batch's, and is measured on rows that it was taken from.
_BEST_FIRST_CHANGE = 0.36
_REFERENCE_ROWS, _REFERENCE_STEPS = 16, 40
_NOISY_ROWS = 8  # A batch of this many rows is taken to hold as much noise as signal.
_SHORTEST = 20  # A run of fewer steps gets no higher a rate.
# Rewards and preferences only rank answers, so nothing brings back a policy that has lost them. It has to change
# slowly under either optimizer.
_POLICY_CHANGE = 0.05
# Where the factors start small, the first step shows little of what later whitened steps do, once both have grown.
# Its product term does, so that term alone may give no more than this change.
_MOST_PRODUCT_CHANGE = 0.022


@dataclass(frozen=True)
class Effect:
    """A step at rate η changes the final hidden states by `linear`·η + `product`·η² of their size.

    The first term comes from ΔA·B + A·ΔB, and the second from ΔA·ΔB.
    """

    linear: float
    product: float
    is_from_whole_sample: bool = False
    bare_linear: float | None = None  # This is `linear` without the instructions that most rows start with.

    def rate_for(self, change: float) -> float:
        return 2 * change / (self.linear + math.sqrt(self.linear**2 + 4 * self.product * change))


@dataclass(frozen=True)
class RunSize:
    rows: float  # in one step, over all replicas
    steps: float
    adjusts_policy: bool = False  # The run learns from rollouts or preferences, and not from given answers.


@dataclass(frozen=True)
class AutoRate:
    optim: Optim
    effect: Effect
    size: RunSize

    @property
    def factors(self) -> dict[str, float]:
        """What the trial's rate is multiplied by."""
        rows, steps = self.size.rows, max(self.size.steps, _SHORTEST)
        return {
            "batch_factor": math.sqrt((1 + _NOISY_ROWS / _REFERENCE_ROWS) / (1 + _NOISY_ROWS / rows)),
            "length_factor": (_REFERENCE_STEPS / steps) ** 0.25,
            "policy_factor": _POLICY_CHANGE / _BEST_CHANGE[self.optim] if self.size.adjusts_policy else 1.0,
            "init_factor": self._init_factor if self.optim == "whitened" else 1.0,
            "prompt_factor": self._prompt_factor,
        }

    @property
    def _prompt_factor(self) -> float:
        """A step from the whitened init acts partly on a shared system prompt, which can triple its effect.

        Heeding all of that gives too low a rate, and ignoring it too high a one. The geometric mean lies between.
        """
        return math.sqrt(self.effect.linear / self.effect.bare_linear) if self.effect.bare_linear else 1.0

    @property
    def _init_factor(self) -> float:
        change = self.effect.product * self.trial_rate**2
        return math.sqrt(_MOST_PRODUCT_CHANGE / max(change, _MOST_PRODUCT_CHANGE))

    @property
    def change(self) -> float:
        return _BEST_FIRST_CHANGE if self.effect.is_from_whole_sample else _BEST_CHANGE[self.optim]

    @property
    def trial_rate(self) -> float:
        return self.effect.rate_for(self.change)

    @property
    def value(self) -> float:
        """It has two digits, which hides the layouts' different rounding."""
        return float(f"{self.trial_rate * math.prod(self.factors.values()):.2g}")

    def record(self) -> dict[str, Any]:
        """What the manifest and the checkpoints keep."""
        effect = {"linear": self.effect.linear, "product": self.effect.product}
        reasons = {"change": self.change, "trial_rate": self.trial_rate, **effect}
        rounded = {key: float(f"{value:.3g}") for key, value in (reasons | self.factors).items()}
        rows, steps = round(self.size.rows), round(self.size.steps)
        return {"value": self.value, "optim": self.optim, "rows": rows, "steps": steps, **rounded}
