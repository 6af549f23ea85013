"""The function that a decoder computes, described layer by layer."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from loraga.errors import InputError
from loraga.spec.names import UNFUSED, Fusion


@dataclass(frozen=True)
class Norm:
    """RMSNorm: `x / sqrt(mean(x²) + eps) · (offset + weight)`."""

    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head's features is turned by the angle `position · frequencies[i]`.

    Features beyond the last pair are left as they are.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # The turned features are multiplied by this.
    interleaved: bool = False  # Pair i is features 2i and 2i + 1. Otherwise it is i and i + the number of pairs.
    long_frequencies: tuple[float, ...] = ()  # These apply to the whole of a row that is longer than `long_after`.
    long_after: int | None = None
    longest_row: int | None = field(default=None, compare=False)  # Beyond this, the model uses dual chunk attention.

    def check_length(self, tokens: int) -> None:
        if self.longest_row is not None and tokens > self.longest_row:
            raise InputError(
                f"rows of {tokens} tokens need the model's dual_chunk_attention_config, which is not supported. "
                f"Keep max_length, and each prompt with its answer, within {self.longest_row} tokens."
            )

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the second feature of each pair."""
        index = np.arange(len(self.frequencies))
        return (2 * index, 2 * index + 1) if self.interleaved else (index, index + len(index))

    def tables(self, head_dim: int, positions: np.ndarray, row_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`cos` and `sin`, each [tokens, head_dim], such that x turns into `x·cos + partner(x)·sin`.

        `partner` swaps the features of each pair. `row_lengths` gives the length of each token's row.
        """
        self.check_length(int(positions.max(initial=0)) + 1)
        frequencies = np.array(self.frequencies, np.float32)
        if self.long_after is not None:
            is_long = row_lengths[:, None] > self.long_after
            frequencies = np.where(is_long, np.array(self.long_frequencies, np.float32), frequencies)
        angles = positions.astype(np.float32)[:, None] * frequencies
        shape, (first, second) = (len(positions), head_dim), self.pairs()
        cos, sin = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        cos[:, first] = cos[:, second] = self.amplitude * np.cos(angles)
        sin[:, second] = self.amplitude * np.sin(angles)
        sin[:, first] = -sin[:, second]
        return cos, sin


@dataclass(frozen=True)
class Attention:
    """Causal attention, in which each KV head serves `heads / kv_heads` consecutive query heads."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    scale: float  # A score is q·k times this.
    window: int | None = None  # How many tokens a query sees, counting its own.
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: bool = False  # Each head's q and k pass through a norm before they are rotated.
    sinks: bool = False  # Each head has one more score in its softmax, which belongs to no token.
    score_cap: float | None = None  # A score becomes cap·tanh(score / cap).


@dataclass(frozen=True)
class ClampedSwiGLU:
    """`g · sigmoid(alpha·g) · (u + 1)`, where g is the gate cut off at `limit` and u is up cut off at ±`limit`."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu_tanh"] | ClampedSwiGLU


@dataclass(frozen=True)
class MLP:
    """`down(activation(gate(x)) · up(x))`."""

    size: int
    size_key: str = field(compare=False)  # The key of config.json that sets the size, for messages.
    activation: Activation = "silu"
    bias: bool = False
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Experts:
    """A router's softmax picks `top_k` of `count` experts for each token, and weights their outputs."""

    count: int
    top_k: int
    expert: MLP
    name: str = "mlp"
    normalize: bool = True  # The chosen experts' weights are divided by their sum,
    least_sum: float = 0.0  # or by this where the sum is smaller.
    router_bias: bool = False
    choice_bias: bool = False  # A bias on the probabilities changes which experts are chosen, but not their weights.
    shared: MLP | None = None  # Every token passes through this MLP as well.
    shared_name: str = "shared_expert"
    shared_gate: bool = False  # The shared MLP's output is weighted by a sigmoid of the token.


@dataclass(frozen=True)
class Layer:
    """Attention and then a feed-forward block. Each reads a normalized input and adds to the residual stream."""

    attention: Attention
    feed_forward: MLP | Experts
    output_norms: bool = False  # What each adds is normalized too.

    @property
    def feed_forward_name(self) -> str:
        return self.feed_forward.name if isinstance(self.feed_forward, Experts) else "mlp"

    @property
    def norm_names(self) -> tuple[str, str | None, str, str | None]:
        """The norms before attention, after it, before the feed-forward block and after it."""
        before, after = "input_layernorm", "post_attention_layernorm"
        if self.output_norms:
            return before, after, "pre_feedforward_layernorm", "post_feedforward_layernorm"
        return before, None, after, None

    @property
    def mlps(self) -> list[MLP]:
        block = self.feed_forward
        return [block] if isinstance(block, MLP) else [mlp for mlp in (block.expert, block.shared) if mlp]


@dataclass(frozen=True)
class Architecture:
    """A whole decoder. Two architectures are equal if they compute the same function of the same tensors."""

    prefix: str  # The first part of every tensor's name, other than the head's.
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm: Norm
    tied: bool = False  # The head is the embedding matrix.
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # A logit becomes cap·tanh(logit / cap).
    context_length: int | None = field(default=None, compare=False)  # The longest row that it was trained for.
    fusion: Fusion = field(default=UNFUSED, compare=False)  # It applies unless a run asks for another.
    config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # config.json as it stands.
    notes: tuple[str, ...] = field(default=(), compare=False)  # What a run should tell the user about that file.

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def embedding(self) -> str:
        return f"{self.prefix}.embed_tokens.weight"

    @property
    def heads(self) -> int:
        """The number of query heads, which is the same in every layer."""
        return self.layers[0].attention.heads

    @property
    def kv_heads(self) -> int:
        return self.layers[0].attention.kv_heads

    @property
    def experts(self) -> Experts | None:
        """The block of the sparse layers, if there are any. They are all alike."""
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Experts)), None)
