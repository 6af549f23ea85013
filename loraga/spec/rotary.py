"""Rotary position embeddings, and the ways in which models stretch them to a longer context."""

import math
from dataclasses import dataclass, field

import numpy as np

from loraga.errors import InputError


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


def base_frequencies(theta: float, width: int) -> np.ndarray:
    """`theta^(−2i / width)` for each of the `width / 2` pairs, in float32 as the models were trained."""
    return 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))


def llama3_frequencies(frequencies: np.ndarray, factor: float, context: float, low: float, high: float) -> np.ndarray:
    """Pairs that turn fewer than `low` times in the original context are slowed down by `factor`.

    Those that turn more than `high` times are kept, and those between are blended.
    """
    kept = np.clip((context * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def yarn_frequencies(
    theta: float, width: int, factor: float, context: float, low: float, high: float, *, whole_pairs: bool
) -> np.ndarray:
    """YaRN (Peng et al., 2023). As for Llama 3, but the blend is linear in the pair's index."""

    def pair_that_turns(times: float) -> float:
        return width * math.log(context / (2 * math.pi * times)) / (2 * math.log(theta))

    first, last = pair_that_turns(high), pair_that_turns(low)
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    slowed = np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)
    return base_frequencies(theta, width) * (1 - slowed + slowed / factor)
