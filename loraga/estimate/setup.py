"""What the steps of the init take from the Trainer that runs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from paddlenlp.peft import LoRAModel

from loraga.estimate.measure import Phases
from loraga.parallel.layout import Layout


@dataclass(frozen=True)
class Setup:
    model: LoRAModel
    layout: Layout
    autocast: Callable[[], AbstractContextManager[object]]
    loss_scale: float  # Float16 gradients underflow without one. It is lowered if they overflow.
    phases: Phases
    hide_progress: bool
