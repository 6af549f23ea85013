"""Which rows each step trains on. It depends on the seed and the global batch size, never on the layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from loraga import seeding
from loraga.config.schema import RunConfig
from loraga.data.batches.rows import Row
from loraga.data.tokens.stored import StoredRows
from loraga.errors import InputError


@dataclass(frozen=True)
class Steps:
    rows: StoredRows
    config: RunConfig
    replicas: int
    copies: int = 1  # A batch holds each row this many times, once for each of its rollouts.
    repeats: int = 1  # This many consecutive steps train on each batch.

    def __post_init__(self) -> None:
        if self.batch_size % self.copies:
            raise InputError(
                f"a step's {self.batch_size} rollouts (per_device_train_batch_size x gradient_accumulation_steps x "
                f"data replicas) must be a multiple of num_generations {self.copies}"
            )
        if self.per_epoch == 0:
            raise InputError(
                f"dataloader_drop_last leaves no step: the data has {len(self.rows)} rows "
                f"and a step takes {self.batch_size // self.copies}"
            )
        if self.total == 0:
            raise InputError(
                f"num_train_epochs {self.config.num_train_epochs} of {self.per_epoch} steps each is no whole step"
            )
        warmup = self.config.warmup_steps or int(self.config.warmup_ratio * self.total)
        if self.config.lr_scheduler_type == "polynomial" and warmup == self.total:
            raise InputError(f"a polynomial schedule needs a warm-up shorter than the run's {self.total} steps")

    @cached_property
    def _starts(self) -> Sequence[int]:
        """The first row of each unit that batch sizes count, and the end of the last.

        A unit is a row or, with `zero_padding`, as many consecutive rows as fit in `max_length`.
        """
        if not self.config.zero_padding:
            return range(len(self.rows) + 1)
        starts, filled = [0], 0
        for index, size in enumerate(self.rows.sizes):
            if filled and filled + size > self.config.max_length:
                starts.append(index)
                filled = 0
            filled += size
        return [*starts, len(self.rows)]

    @property
    def batch_size(self) -> int:
        return self.config.per_device_train_batch_size * self.config.gradient_accumulation_steps * self.replicas

    @property
    def per_epoch(self) -> int:
        whole, rest = divmod(len(self._starts) - 1, self.batch_size // self.copies)
        return (whole + (rest > 0 and not self.config.dataloader_drop_last)) * self.repeats

    @property
    def total(self) -> int:
        config = self.config
        return config.max_steps if config.max_steps > 0 else int(self.per_epoch * config.num_train_epochs)

    def order(self) -> dict[str, object]:
        """What a run must share with its checkpoint for the step count to be a position in the data."""
        return {
            "seed": self.config.seed,
            "global_batch_size": self.batch_size,
            "zero_padding_length": self.config.zero_padding and self.config.max_length,
            "dataloader_drop_last": self.config.dataloader_drop_last,
            "data_digest": self.rows.digest[:16],
        }

    def indices(self, step: int) -> list[int]:
        """The rows of the global batch that follows `step` updates."""
        epoch, within = divmod(step, self.per_epoch)
        size, number = self.batch_size // self.copies, within // self.repeats
        units = _shuffled(self.config.seed, epoch, len(self._starts) - 1)[number * size : (number + 1) * size]
        return [index for unit in units for index in range(self._starts[unit], self._starts[unit + 1])]

    def epoch(self, number: int) -> Iterator[list[Row]]:
        """The global batch of each step."""
        for step in range(number * self.per_epoch, (number + 1) * self.per_epoch):
            yield [self.rows[index] for index in self.indices(step)]


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return seeding.generator(seed, "epoch", epoch).permutation(count)
