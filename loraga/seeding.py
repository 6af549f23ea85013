"""Random numbers that depend on the seed and a purpose, never on the layout or on global state."""

import hashlib

import numpy as np


def generator(seed: int, *purpose: object) -> np.random.Generator:
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16], "little"))


def gaussian(shape: tuple[int, int], seed: int, *purpose: object) -> np.ndarray:
    return generator(seed, *purpose).standard_normal(shape, dtype=np.float32)
