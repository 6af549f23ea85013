"""Chooses the tiles of the experts' grouped products. It needs no Paddle, so the dry run counts the same tiles."""

from typing import NamedTuple

import numpy as np

_SIZES = np.array(sorted({round(2 ** (power / 2)) for power in range(21)}))
_MOST_PADDING = 0.5  # This is a share of the real rows.


class Costs(NamedTuple):
    large: int  # A matrix of so many entries takes longer to copy than an operation takes to launch.
    copied: int  # At most so many entries are copied at a time.
    rows_per_copy: int  # Copying a matrix takes as long as multiplying so many rows by it.


ON_CPU, ON_ACCELERATOR = Costs(2**17, 2**21, 8), Costs(2**23, 2**28, 128)


def costs_on(device: str) -> Costs:
    return ON_CPU if device == "cpu" else ON_ACCELERATOR


def tile_size(counts: np.ndarray, entries: float, device: str) -> int:
    """The quickest size for experts with these counts of rows, whose matrices have so many `entries`."""
    costs = costs_on(device)
    tiles = (-(-counts // _SIZES[:, None])).sum(1)
    time = tiles * (_SIZES + (costs.rows_per_copy if entries < costs.large else 1))
    is_tight = tiles * _SIZES <= (1 + _MOST_PADDING) * counts.sum()
    return int(_SIZES[np.where(is_tight, time, np.inf).argmin()])
