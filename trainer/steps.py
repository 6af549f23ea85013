"""Which rows each step trains on, and after which steps a run logs, evaluates and saves.

All of it follows from the config and the global batch size, never from the layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from loraga import seeding
from loraga.config.schema import RunConfig
from loraga.data.batches.rows import Sample
from loraga.data.tokens.stored import StoredRows
from loraga.errors import InputError

_MOST_EVALUATIONS = 9  # By default, a run has at most so many between its first and its last.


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
        if self.config.lr_scheduler_type == "polynomial" and self.warmup == self.total:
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

    @property
    def warmup(self) -> int:
        return self.config.warmup_steps or int(self.config.warmup_ratio * self.total)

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

    def batch(self, step: int) -> Sample:
        indices = self.indices(step)
        return Sample(indices, [self.rows[index] for index in indices])

    # What follows once `step` updates have been made

    def should_log(self, step: int) -> bool:
        config = self.config
        is_first = step == 1 and config.logging_first_step
        return is_first or self._is_due(step, config.logging_strategy, config.logging_steps)

    def should_save(self, step: int) -> bool:
        """The last step is saved too, since only a checkpoint can be trained further."""
        config = self.config
        is_last = step == self.total and config.save_strategy != "no"
        return is_last or self._is_due(step, config.save_strategy, config.save_steps)

    def should_evaluate(self, step: int) -> bool:
        """Besides this, every run evaluates at its start and its end."""
        return self._is_due(step, self.config.interval, self.config.eval_steps or self.config.logging_steps)

    def can_afford_evaluation(self, step: int, held_out_rows: int) -> bool:
        """With no key set, a run has as many further evaluations as take a tenth of its time, and one at least."""
        if self.config.evaluation_strategy or self.config.eval_steps or self.config.eval_with_do_generation:
            return False
        # Evaluating a row takes about 0.4 times as long as training on it.
        trained_rows = self.total * len(self.rows) * self.copies // self.per_epoch
        count = min(max(trained_rows // (4 * held_out_rows), 1), _MOST_EVALUATIONS)
        interval = self.repeats * math.ceil(self.total / self.repeats / (count + 1))
        return step < self.total and step % interval == 0

    def _is_due(self, step: int, strategy: str, interval: int) -> bool:
        if strategy == "epoch":
            return step % self.per_epoch == 0 or step == self.total
        return strategy == "steps" and step % interval == 0


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return seeding.generator(seed, "epoch", epoch).permutation(count)
