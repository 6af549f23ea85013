"""A hash of a fixed sample of each tensor, which identifies the base of a record that has no digest.

Values are rounded to bfloat16 and tensors are taken unfused under PaddleNLP's names, so the path, the
file format, the layout and the fusion make no difference. Stored inits and adapters hold fingerprints:
any change here is a change of their format.
"""

import hashlib
from collections.abc import Mapping

import numpy as np

from loraga.base.checkpoint import Checkpoint
from loraga.tensor_file import BFLOAT16, Shape


def sample_positions(shape: Shape) -> list[np.ndarray]:
    """The sampled indices along each axis: 256 of a vector, a 16 x 16 grid of a matrix."""
    count = 256 if len(shape) == 1 else 16
    return [np.arange(count) * (size - 1) // (count - 1) for size in shape]


def sample_bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(BFLOAT16).view(np.uint16)


def fingerprint_of_samples(samples: Mapping[str, np.ndarray]) -> str:
    state = hashlib.sha256()
    for name in sorted(samples):
        state.update(name.encode() + samples[name].astype("<u2").tobytes())
    return state.hexdigest()


def checkpoint_fingerprint(checkpoint: Checkpoint) -> str:
    positions = {name: sample_positions(entry.shape) for name, entry in checkpoint.table.items()}
    return fingerprint_of_samples({name: sample_bits(checkpoint.sample(name, at)) for name, at in positions.items()})
