"""The sizes of what the estimators keep. It needs no Paddle, so that a dry run is quick."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PROBES = 16  # random vectors that measure G for the report
# On CPU, larger micro-batches are a few percent quicker, but their peak memory grows more with the rows.
CPU_BATCH_TOKENS = 256
OTHER_ROWS, OTHER_LENGTH = 32, 12  # The model writes this much other text for the whitening.
BATCH_MODULES = 32  # The SVDs of up to this many modules share their messages.
BATCH_ENTRIES = 2**28  # An offloaded gradient returns to the device with its batch, which this keeps to 1 GB.


def batch_tokens(device: str, max_length: int) -> int:
    """The tokens that the init packs into a micro-batch. An accelerator must have room for `max_length` anyway."""
    return CPU_BATCH_TOKENS if device == "cpu" else max_length


class Block(NamedTuple):
    """A module's whole shape, and the shape of the part that one process holds."""

    rows: int
    columns: int
    held_rows: int
    held_columns: int

    @property
    def sides(self) -> list[tuple[int, int]]:
        """The whole size and the held size of each side."""
        return [(self.rows, self.held_rows), (self.columns, self.held_columns)]


def side_widths(rows: int, columns: int, sketch_width: int) -> tuple[int, int]:
    """The columns of G's sketch and of Gᵀ's. The wide one lies along the shorter side, where it is smaller."""
    narrow, wide = sketch_width, 2 * sketch_width + 1
    return (narrow, wide) if rows >= columns else (wide, narrow)


def experts_solved_at_once(entries: int, device: str) -> int:
    """For gradients of so many entries. A CPU has no launches to save, so it takes what stays in its cache."""
    return max(1, (2**21 if device == "cpu" else 2**26) // entries)


def curvature_width(size: int) -> int:
    """How many directions of curvature are kept for a side of a layer that has `size` features."""
    return max(1, min(48, size // 4))


def whitening_bytes(blocks: Iterable[Block]) -> int:
    """What one process keeps of the curvature, during the estimate and in the whitened optimizer."""
    counts = Counter(blocks).items()
    return 4 * sum(count * held * (curvature_width(size) + 1) for block, count in counts for size, held in block.sides)


def other_text_bytes(blocks: Iterable[Block]) -> int:
    """What other text adds to that, from its pass until the SVD. Only the inputs' side is kept."""
    return 4 * sum(
        count * block.held_rows * (curvature_width(block.rows) + 1) for block, count in Counter(blocks).items()
    )


def state_bytes(blocks: Sequence[Block], sketch_width: int | None, *, whitened: bool = False) -> int:
    """What one process keeps during the estimate: exact blocks, or sketches of this width."""
    count = 0
    shared = set()  # the test matrices
    for block, alike in Counter(blocks).items():  # A mixture has thousands of modules of one shape.
        count += alike * block.rows * PROBES  # the first half's probes
        shared.add(("probes", block.columns, block.held_columns, PROBES))
        if sketch_width is None:
            count += alike * block.held_rows * block.held_columns
        else:
            first, second = side_widths(block.rows, block.columns, sketch_width)
            count += alike * (block.held_rows * (first + PROBES) + block.held_columns * second)
            shared.add(("sketch", block.columns, block.held_columns, first))
            shared.add(("sketch", block.rows, block.held_rows, second))
        if whitened:
            shared |= {("curvature", size, held, curvature_width(size)) for size, held in block.sides}
    return 4 * (count + sum(held * width for *_, held, width in shared)) + whitened * whitening_bytes(blocks)


def svd_bytes(
    blocks: Sequence[Block], stacked: int, directions: int, sketch_width: int | None, in_batches: bool, offloaded: bool
) -> int:
    """About the most that the SVDs of these modules add to the state, when so many are `stacked` into one.

    With `in_batches`, several stacks are solved together.
    """
    if not blocks:
        return 0
    rows, columns, held_rows, held_columns = max(blocks, key=lambda block: block.rows + block.columns)
    count = stacked
    if in_batches:
        count = min(len(blocks), BATCH_MODULES * stacked, max(1, BATCH_ENTRIES // (held_rows * held_columns)))
    # A solver holds a few matrices of the subspace's width along each side.
    each, once = 4 * 4 * (rows + columns) * min(2 * directions + 16, rows, columns), 0
    if offloaded:
        each += 4 * held_rows * held_columns
    if sketch_width:  # G is rebuilt as a product of two matrices, by way of several more in float64.
        product = 4 * (rows + columns) * sum(side_widths(rows, columns, sketch_width))
        each, once = each + product, 6 * product * stacked
    return count * each + once
