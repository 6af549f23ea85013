"""Lays rows end to end, so that a micro-batch has almost no padding."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from loraga.data.batches.prefixes import Sharing, token_paths
from loraga.data.batches.rows import IGNORE, Row

PADDING = -1  # This is the position of a token that belongs to no row.
NO_ROW = -1  # In `label_rows`, this marks a token without a label.

Group = Sequence[Row]


def count_real(positions: np.ndarray) -> int:
    """The number of a pass's tokens that are no padding. They come first."""
    return int((positions != PADDING).sum())


def deal(rows: Sequence[Row], count: int, sharing: Sharing) -> list[list[Row]]:
    """Deal `rows` into `count` groups, so that the largest micro-batch is small. Some may stay empty."""
    ways = _by_size(rows, count, sharing), _by_prefix(rows, count, sharing)
    return min(ways, key=lambda groups: max(map(sharing.size, groups), default=0))


def _by_size(rows: Sequence[Row], count: int, sharing: Sharing) -> list[list[Row]]:
    """The longest rows go first, each to the group that has the fewest tokens."""
    groups: list[list[Row]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    sized = [(row, sharing.size_alone(row)) for row in rows]
    for row, size in sorted(sized, key=lambda item: -item[1]):
        load, index = loads[0]
        groups[index].append(row)
        heapq.heapreplace(loads, (load + size, index))
    return groups


def _by_prefix(rows: Sequence[Row], count: int, sharing: Sharing) -> list[list[Row]]:
    """Rows that start alike stay together: the sorted rows are cut into runs of the least size that will do."""
    arranged = [(row, sharing.size_alone(row), shared) for row, shared in sharing.arrange_whole(rows)]

    def runs(limit: int) -> list[list[Row]]:
        groups: list[list[Row]] = []
        load = 0
        for row, size, shared in arranged:
            load += size - shared
            if not groups or load > limit:
                groups.append([])
                load = size
            groups[-1].append(row)
        return groups

    total = sum(size - shared for _, size, shared in arranged)
    groups = runs(bisect_left(range(total), True, key=lambda limit: len(runs(limit)) <= count))
    return groups + [[] for _ in range(count - len(groups))]


def rising_then_falling(groups: Sequence[Group], sharing: Sharing) -> list[Group]:
    """The order in which a pipeline idles least.

    Its stages work on neighbouring micro-batches in lockstep, so those should be alike in size. All but one
    wait during the first and the last, so those should be small.
    """
    ordered = sorted(groups, key=sharing.size)
    return ordered[::2] + ordered[1::2][::-1]


def pack(groups: Sequence[Group], sharing: Sharing, *, same_length: bool, multiple: int) -> list[dict[str, np.ndarray]]:
    """One micro-batch of [tokens] arrays for each group.

    A row's positions count from its own start, also where it leaves out a shared prefix. `label_rows` has the number
    of the row that each label belongs to.
    """
    lengths = [max(1, sharing.size(group)) for group in groups]
    fills = {"input_ids": 0, "position_ids": PADDING, "labels": IGNORE, "label_rows": NO_ROW}
    batches = []
    for group, length in zip(groups, [max(lengths)] * len(groups) if same_length else lengths, strict=True):
        batch = {key: np.full(length + -length % multiple, fill, np.int64) for key, fill in fills.items()}
        start = 0
        for number, (row, shared) in enumerate(sharing.arrange(group)):
            span, labels = slice(start, start + row.size - shared), row.labels[shared:]
            batch["input_ids"][span], batch["labels"][span] = row.input_ids[shared:], labels
            batch["position_ids"][span] = np.arange(shared, row.size)
            batch["label_rows"][span] = np.where(labels == IGNORE, NO_ROW, number)
            start = span.stop
        batches.append(batch)
    return batches


def pack_prompts(
    prompts: Sequence[Sequence[int]], sharing: Sharing, *, multiple: int = 1
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The ids and positions of one pass that reads all `prompts`, and which of its tokens each prompt has."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    # As its one label, each row has its own place in that list. So its last token is found again after packing.
    rows = [Row(np.array(ids), np.array([IGNORE] * (len(ids) - 1) + [place])) for place, ids in enumerate(distinct)]
    (batch,) = pack([rows], sharing, same_length=False, multiple=multiple)
    lasts = np.flatnonzero(batch["labels"] != IGNORE)
    found = token_paths(batch["position_ids"][: lasts[-1] + 1], lasts)
    path_of = {distinct[place]: path for place, path in zip(batch["labels"][lasts], found, strict=True)}
    return batch["input_ids"], batch["position_ids"], [path_of[tuple(prompt)] for prompt in prompts]
