"""What the steps of the init take from the Trainer that runs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from paddlenlp.peft import LoRAModel

from loraga.estimate.measure import Phases
from loraga.estimate.objective import Objective
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from loraga.parallel.placement import unwrap


@dataclass(frozen=True)
class Setup:
    model: LoRAModel
    layout: Layout
    autocast: Callable[[], AbstractContextManager[object]]
    product_dtype: str  # It is that of mixed precision, or else float32.
    loss_scale: float  # Float16 gradients underflow without one. It is lowered if they overflow.
    phases: Phases
    hide_progress: bool
    _passes: dict[Objective, Passes] = field(default_factory=dict)

    def passes(self, objective: Objective) -> Passes:
        """They are made once, since fleet broadcasts a pipeline's weights each time that it wraps it."""
        if objective not in self._passes:
            self._passes[objective] = Passes(unwrap(self.model), self.autocast, forward=objective.forward)
        return self._passes[objective]
