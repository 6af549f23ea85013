"""Lays rows end to end, so that a micro-batch has almost no padding."""

import heapq
from collections.abc import Sequence

import numpy as np

from loraga.data.encoder import Row
from loraga.data.examples import IGNORE

PADDING = -1  # the position of a token that belongs to no row


def balance(rows: Sequence[Row], count: int) -> list[list[Row]]:
    """Deal `rows` into `count` groups with nearly equal token counts. Some may stay empty."""
    groups: list[list[Row]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for row in sorted(rows, key=lambda row: -row.size):
        load, index = loads[0]
        groups[index].append(row)
        heapq.heapreplace(loads, (load + row.size, index))
    return groups


def rising_then_falling(groups: Sequence[Sequence[Row]]) -> list[Sequence[Row]]:
    """The order in which a pipeline idles least.

    Its stages work on neighbouring micro-batches in lockstep, so those should be alike in size. All but one
    wait during the first and the last, so those should be small.
    """
    ordered = sorted(groups, key=lambda group: sum(row.size for row in group))
    return ordered[::2] + ordered[1::2][::-1]


def pack(groups: Sequence[Sequence[Row]], *, same_length: bool, multiple: int) -> list[dict[str, np.ndarray]]:
    """One micro-batch of [tokens] arrays for each group. Positions restart at 0 with each row."""
    lengths = [max(1, sum(row.size for row in group)) for group in groups]
    batches = []
    for group, length in zip(groups, [max(lengths)] * len(groups) if same_length else lengths, strict=True):
        length += -length % multiple
        batch = {
            key: np.full(length, fill, np.int64)
            for key, fill in (("input_ids", 0), ("position_ids", PADDING), ("labels", IGNORE))
        }
        start = 0
        for row in group:
            span = slice(start, start + row.size)
            batch["input_ids"][span], batch["labels"][span] = row
            batch["position_ids"][span] = np.arange(row.size)
            start += row.size
        batches.append(batch)
    return batches
