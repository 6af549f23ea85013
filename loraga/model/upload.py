"""Copies arrays to the device together, because an accelerator waits for the host at each copy."""

import numpy as np
import paddle

from loraga.compat.layers import full_precision


def upload(*arrays: np.ndarray) -> list[paddle.Tensor]:
    """The arrays as tensors, from one copy. They all take the dtype that they have in common."""
    joined = paddle.to_tensor(np.concatenate([array.ravel() for array in arrays]))
    with full_precision():
        parts = paddle.split(joined, [array.size for array in arrays])
        return [part if x.ndim == 1 else part.reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]
