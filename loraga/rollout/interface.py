"""What a trainer needs from a rollout engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from loraga.base.checkpoint import Checkpoint
from loraga.spec.architecture import Architecture
from loraga.spec.fusion import UNFUSED, Fusion

if TYPE_CHECKING:
    import paddle

WeightStream = Iterable[tuple[str, "paddle.Tensor"]]


@dataclass(frozen=True)
class EngineModel:
    """The model that an engine holds."""

    architecture: Architecture
    dtype: str = "float32"
    fusion: Fusion = UNFUSED
    # The engine reads any quantized weights from here. They never change, so no refit brings them.
    base: Checkpoint | None = None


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
    def refit(self, weights: WeightStream) -> None:
        """Take every float tensor of the model, under PaddleNLP's names. After an error, the earlier weights stand.

        A quantized module may get `lora_A` and `lora_B`, whose product is then added to its weight.
        The engine may keep the tensors themselves, so nobody else may write to them.
        """

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """One completion for each request."""

    def close(self) -> None:
        """Free what the engine holds."""
