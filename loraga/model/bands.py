"""Cuts plain attention into tiles of a fixed size. It needs no Paddle, so the dry run counts the same tiles."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loraga.data.batches.prefixes import branch_starts, subtree_ends


class TileSize(NamedTuple):
    queries: int
    keys: int  # The tile in which queries meet their own keys has those on top.


# Small tiles skip more of the masked scores and stay in the cache. An accelerator needs fewer and larger calls.
ON_CPU, ON_ACCELERATOR = TileSize(96, 1024), TileSize(512, 2048)
# Up to this many keys for the mean query, a layer keeps its attention weights, which adds a sixth to its activations.
_KEYS_KEPT = 256


class Tile(NamedTuple):
    keys: np.ndarray
    is_masked: bool  # Some of the queries don't see some of these keys.


class Band(NamedTuple):
    """Consecutive queries, with tiles that hold each key that any of them sees."""

    queries: np.ndarray
    tiles: list[Tile]


def cut_into_bands(positions: np.ndarray, window: int | None, size: TileSize) -> list[Band]:
    """The bands of a micro-batch. Tiles with the same keys share one array, so the result is linear in the tokens."""
    ends, bands = subtree_ends(positions), []
    known: dict[bytes, np.ndarray] = {}
    for start, end in _query_spans(positions, size.queries):
        queries, earlier = np.arange(start, end), np.flatnonzero(ends[:start] > start)
        if window:  # A key is left out if it is too far back even for the lowest of the positions that follow it.
            lowest = np.minimum.accumulate(positions[queries])[np.minimum(ends[earlier], end) - start - 1]
            earlier = earlier[lowest - positions[earlier] < window]
        # Cuts at fixed positions give the same tiles to all the bands that follow a prefix.
        cuts = np.flatnonzero(np.diff(positions[earlier] // size.keys)) + 1
        *far, near = np.split(earlier, cuts) if len(earlier) > size.keys else [earlier]
        tiles = []
        for keys in far:
            leaves_window = bool(window and positions[queries].max() - positions[keys[0]] >= window)
            tiles.append(Tile(known.setdefault(keys.tobytes(), keys), leaves_window or bool(ends[keys[-1]] < end)))
        bands.append(Band(queries, [*tiles, Tile(np.concatenate([near, queries]), is_masked=True)]))
    return bands


def keeps_weights(bands: list[Band]) -> bool:
    """Whether the rows are so short that a layer keeps its attention weights for the backward pass."""
    scores = sum(len(band.queries) * len(tile.keys) for band in bands for tile in band.tiles)
    return scores <= _KEYS_KEPT * sum(len(band.queries) for band in bands)


def _query_spans(positions: np.ndarray, most: int) -> Iterator[tuple[int, int]]:
    """Short rows share a span of up to `most` tokens, and a longer row is cut into equal ones."""
    blocks: list[range] = []
    for start, end in pairwise([*branch_starts(positions), len(positions)]):
        if blocks and end - blocks[-1].start <= most:
            start = blocks.pop().start
        blocks.append(range(start, end))
    for block in blocks:
        count = -(-len(block) // most)
        yield from pairwise(block.start + len(block) * index // count for index in range(count + 1))
