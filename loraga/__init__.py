"""LoRA-GA initialization for PaddleNLP models split across many devices.

The names in `__all__` and the module `rewards` are the public API. They load on first use, so importing this
package is quick and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# ruff: noqa: F401  (These imports are for editors and type checkers.)
if TYPE_CHECKING:
    from loraga.adapter.files import Init
    from loraga.adapter.live import apply_init, save_adapter
    from loraga.adapter.merged import adapter_disabled, merged_weights
    from loraga.adapter.optimizer import WhitenedOptimizer
    from loraga.api import ask, load_data, load_model
    from loraga.compat.distributed import setup_distributed
    from loraga.config.method import LoRAGAConfig
    from loraga.errors import InputError, LoRAGAError
    from loraga.estimate.trainer import LoRAGATrainer

# Each release raises it, and gets a section in CHANGELOG.md. The hosts of a job compare it.
__version__ = "0.2.0"

_HOMES = {
    "Init": "adapter.files",
    "InputError": "errors",
    "LoRAGAConfig": "config.method",
    "LoRAGAError": "errors",
    "LoRAGATrainer": "estimate.trainer",
    "WhitenedOptimizer": "adapter.optimizer",
    "adapter_disabled": "adapter.merged",
    "apply_init": "adapter.live",
    "ask": "api",
    "load_data": "api",
    "load_model": "api",
    "merged_weights": "adapter.merged",
    "save_adapter": "adapter.live",
    "setup_distributed": "compat.distributed",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("loraga.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module 'loraga' has no attribute {name!r}")
    return getattr(import_module(f"loraga.{_HOMES[name]}"), name)
