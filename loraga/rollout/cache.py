"""The cache that lets many sequences be decoded one token at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loraga.data.batches.packing import count_real
from loraga.model.builder import Builder
from loraga.model.context import Context
from loraga.rollout.stores import DeltaStates, KeysAndValues, Store
from loraga.spec.mixers import Attention, DeltaNet

# Every step attends over all the room that there is. So the room stays only this far ahead of the longest sequence.
_SPARE_TOKENS, _SPARE_SHARE = 32, 0.25
_LEAST_BUSY = 0.75  # If a smaller share of the slots is in use, the cache is moved into fewer.


class Cache:
    """Each sequence has a slot, which is the same in the store of each kind of mixer."""

    def __init__(self, builder: Builder, longest: int) -> None:
        """No sequence will have more than `longest` tokens."""
        self._longest, self._room = longest, 0
        self._holders: list[int | None] = []  # This has the number of the sequence in each slot.
        self._stores: dict[type, Store] = {Attention: KeysAndValues(builder), DeltaNet: DeltaStates()}
        self._constants: dict[int, Any] = {}

    def hold(self, lengths: dict[int, int]) -> None:
        """Make room for these sequences, by number, to reach these lengths. All other sequences give up their slots."""
        holders = [number if number in lengths else None for number in self._holders]
        needed = max(lengths.values())
        if needed > self._room or not _LEAST_BUSY * len(holders) <= len(lengths) <= len(holders):
            # The slots that are kept come first. Those after them may hold any finite values.
            kept = [slot for slot, number in enumerate(holders) if number is not None]
            free = len(lengths) - len(kept)
            self._room = min(needed + max(_SPARE_TOKENS, int(needed * _SPARE_SHARE)), self._longest)
            for store in self._stores.values():
                store.move(np.array(kept + [0] * free), self._room)
            holders = [holders[slot] for slot in kept] + [None] * free
        newcomers = iter(sorted(lengths.keys() - set(holders)))
        self._holders = [next(newcomers, None) if number is None else number for number in holders]

    def prefill(self, positions: np.ndarray, paths: dict[int, np.ndarray]) -> Context:
        """A pass that reads whole sequences. `paths` says which tokens of the pass each one has, by its number."""
        slots, tokens = self._slots(list(paths)), list(paths.values())
        return Context(
            lambda spec: self._stores[type(spec)].prefill(spec, slots, positions, tokens),
            real=count_real(positions),
            wanted=np.unique([path[-1] for path in tokens]),
            constants=self._constants,
        )

    def step(self, numbers: Sequence[int], positions: np.ndarray) -> Context:
        """A pass over one more token of each of these sequences."""
        slots = self._slots(numbers)
        return Context(
            lambda spec: self._stores[type(spec)].step(spec, slots, positions),
            real=len(slots),
            constants=self._constants,
        )

    def _slots(self, numbers: Sequence[int]) -> np.ndarray:
        slot_of = {number: slot for slot, number in enumerate(self._holders)}
        return np.array([slot_of[number] for number in numbers])
