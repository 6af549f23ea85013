"""A and B for each method. A layer computes `x·W + s·x·A·B` with W[in, out], A[in, r] and B[r, out].

A narrow module has only n = min(in, out) directions, fewer than the method takes. It takes them all, and trains at rank
min(r, n), which is the most that its update can have. Zeros fill its factors up to r, so all modules have one
`lora_rank`. Where a column of A and its row of B are both zero, neither gets a gradient, and they stay zero.
"""

import math

import numpy as np

from loraga import seeding
from loraga.config.method import LoRAGAConfig
from loraga.factors.svd import Directions
from loraga.tensor_file import Shape

Factors = tuple[np.ndarray, np.ndarray]

_FIRST_STEP = 1.5  # A step from the whole sample may be this many times as long as one from a batch.


def factors(top: Directions, lora_rank: int, scaling: float, config: LoRAGAConfig) -> Factors:
    """A and B for the method in `config`, which is `lora_ga` or `lora_one`."""
    gamma = config.stable_gamma
    assert gamma is not None
    if config.method == "lora_one":
        # LoRA-One (arXiv 2502.01235): A·B is a descent step along the best rank-r approximation of G. A direction that
        # G lacks would start at zero in both factors and never train, so A keeps it.
        values = top.values[:lora_rank]
        weights = np.sqrt(values / (values[0] or 1) / gamma).astype(np.float32)
        a_weights = np.where(values > 0, weights, np.float32(gamma**-0.5))
        a, b = top.left[:, :lora_rank] * a_weights, -top.right[:, :lora_rank] * weights
        return _filled(a, lora_rank), _filled(b, lora_rank).T

    # LoRA-GA (Wang, Yu and Li 2024, arXiv 2407.05000): A and B take disjoint halves of the top 2r directions.
    first, second = slice(0, lora_rank), slice(lora_rank, 2 * lora_rank)
    odd, even = slice(1, 2 * lora_rank, 2), slice(0, 2 * lora_rank, 2)
    for_a, for_b = {"ArB2r": (first, second), "A2rBr": (second, first), "ArBr": (odd, even)}[config.direction]
    stable = len(top.right) ** 0.25 / math.sqrt(gamma)
    scale = np.float32({"stable": stable, "unit": 1.0, "gd": 1 / scaling}[config.scale])
    a, b = scale * top.left[:, for_a], scale * top.right[:, for_b]
    # In a narrow module, B's zeros come first and A's last. So each of the first min(r, n) pairs holds a direction.
    fitting_rank = min(lora_rank, len(top.values))
    b = np.pad(b, ((0, 0), (fitting_rank - b.shape[1], 0)))
    return _filled(a, lora_rank), _filled(b, lora_rank).T


def whitened(top: Directions, lora_rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, B and the whitened optimizer's first step of B, from what `WhitenedGradient.unwhitened` gives.

    A's columns are about as long as those of the standard init. Directions that G lacks get no first step.
    """
    lengths = (top.values[:lora_rank] > 0).astype(np.float32) * (_FIRST_STEP * math.sqrt(len(top.right)))
    first_step = _filled(top.right[:, :lora_rank] * lengths, lora_rank).T
    a = _filled(top.left[:, :lora_rank] / np.float32(math.sqrt(3)), lora_rank)
    return a, np.zeros_like(first_step), first_step


def _filled(vectors: np.ndarray, lora_rank: int) -> np.ndarray:
    """`vectors` [n, k] with columns of zeros after them, as [n, r]."""
    return np.pad(vectors, ((0, 0), (0, lora_rank - vectors.shape[1])))


def standard_factors(modules: dict[str, Shape], lora_rank: int, seed: int) -> dict[str, np.ndarray]:
    """PaddleNLP's init, Kaiming-uniform A and zero B, drawn so that every layout gets the same A."""
    factors = {}
    for name, (rows, columns) in modules.items():
        a = seeding.generator(seed, name, "standard").uniform(-(rows**-0.5), rows**-0.5, (rows, lora_rank))
        factors[f"{name}.lora_A"] = a.astype(np.float32)
        factors[f"{name}.lora_B"] = np.zeros((lora_rank, columns), np.float32)
    return factors
