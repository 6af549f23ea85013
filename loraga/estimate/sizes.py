"""The sizes of what the estimators keep. It needs no Paddle, so that a dry run is quick."""

from collections.abc import Iterable
from typing import NamedTuple

PROBES = 16  # random vectors that measure G for the report


class Block(NamedTuple):
    """A module's whole shape, and the shape of the part that one process holds."""

    rows: int
    columns: int
    held_rows: int
    held_columns: int


def corange_width(sketch_width: int) -> int:
    return 2 * sketch_width + 1


def state_bytes(blocks: Iterable[Block], sketch_width: int | None) -> int:
    """What one process keeps during the estimate: exact blocks, or sketches of this width."""
    count = 0
    shared = set()  # the test matrices
    for block in blocks:
        count += block.rows * PROBES  # the first half's probes
        if sketch_width is None:
            count += block.held_rows * block.held_columns
            shared.add((block.columns, block.held_columns, PROBES))
        else:
            omega, psi = sketch_width + PROBES, corange_width(sketch_width)
            count += block.held_rows * omega + block.held_columns * psi
            shared |= {(block.columns, block.held_columns, omega), (block.rows, block.held_rows, psi)}
    return 4 * (count + sum(held * width for _, held, width in shared))
