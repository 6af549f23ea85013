"""What a trainer needs from a rollout engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from loraga.adapter.token_rows import TokenRows
from loraga.base.checkpoint import Checkpoint
from loraga.spec.names import UNFUSED, Fusion

# For each adapted module, two matrices of [in, rank] and [rank, out], whose product is added to the base's weight.
Updates = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class EngineModel:
    """The base model that an engine holds."""

    base: Checkpoint
    dtype: str = "float32"
    fusion: Fusion = UNFUSED
    flash_attention: bool = True  # In 16 bits, prompts may be read by the fused attention kernel.


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: frozenset[int]
    batch_size: int = 64  # sequences that are decoded together
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    """Each request has its own seed, so that batching and layout don't change what it draws."""

    prompt: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the token that stopped it, if one did
    log_probs: list[float]  # at the sampling temperature


class Engine(Protocol):
    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """One completion for each request."""

    def close(self) -> None:
        """Free what the engine holds."""


class RefittedEngine(Engine, Protocol):
    def refit(self, updates: Updates, rows: TokenRows | None = None) -> None:
        """Replace all earlier updates and rows of tokens with these. After an error, the earlier ones stand."""
