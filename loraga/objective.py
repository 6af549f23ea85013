"""What is minimized. One objective serves the init, the learning rate's trial, training and evaluation.

An objective is a loss on one global batch, which every process knows whole. It never sees the layout: it sums its loss
over one micro-batch, and the methods of the base class make that a mean over all micro-batches of all replicas.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import paddle

from loraga.compat.patching import do_nothing
from loraga.data.batches.rows import Sample
from loraga.model.decoder import Decoder
from loraga.parallel.batches import MicroBatch
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes, Pause, Tick


class Objective(ABC):
    sample: Sample  # These are the rows of the global batch.

    @property
    def count(self) -> int:
        """The loss is a mean over so many things, which are labels unless a subclass says otherwise."""
        return self.sample.label_count

    @abstractmethod
    def summed_loss(self, output: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
        """The loss, summed over a micro-batch. It is called on the last stage."""

    def backward(
        self,
        passes: Passes,
        batches: Sequence[MicroBatch],
        scale: float = 1.0,
        tick: Tick = do_nothing,
        pause: Pause | None = None,
    ) -> float:
        """Add this replica's part of the mean loss's gradient, times `scale`. Returns the mean loss."""
        shares, count = [], self.count

        def scaled_share(output: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
            share = self.summed_loss(output, batch) / count
            shares.append(share.detach())
            return share * scale

        passes.backward(batches, scaled_share, tick, pause)
        return passes.layout.sum_over_replicas(_total(shares))[0]

    def evaluate(self, passes: Passes, batches: Sequence[MicroBatch], tick: Tick = do_nothing) -> float:
        """The mean loss, without dropout."""
        sums: list[paddle.Tensor] = []
        passes.forward(batches, lambda output, batch: sums.append(self.summed_loss(output, batch)), tick)
        return passes.layout.sum_over_replicas(_total(sums))[0] / self.count


def _total(losses: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Their sum as a vector of one, still on the device. A stage before the last has no losses."""
    return sum((loss.astype("float64").reshape([1]) for loss in losses), paddle.zeros([1], "float64"))


class PerLabel:
    """A value for each label of a global batch. The last stage of each replica notes those of its micro-batches."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._noted: list[tuple[np.ndarray, paddle.Tensor]] = []

    def note(self, batch: MicroBatch, values: paddle.Tensor) -> None:
        self._noted.append((batch.label_places, values.detach()))

    def gather(self, layout: Layout) -> np.ndarray:
        """All values, with the rows end to end. Call it on every rank."""
        own = np.zeros(self._sample.label_count)
        for places, values in self._noted:
            own[places] = values.numpy()[: len(places)]
        return np.array(layout.sum_over_replicas(own.tolist()))


def measure_labels(
    passes: Passes,
    sample: Sample,
    batches: Sequence[MicroBatch],
    measure: Callable[[paddle.Tensor, MicroBatch], paddle.Tensor],
    tick: Tick = do_nothing,
) -> np.ndarray:
    """The value that `measure` gives each label of `sample`, from one forward pass."""
    values = PerLabel(sample)
    passes.forward(batches, lambda output, batch: values.note(batch, measure(output, batch)), tick)
    return values.gather(passes.layout)


class CrossEntropy(Objective):
    """The negative log-probability of each label. This is supervised fine-tuning."""

    def __init__(self, decoder: Decoder, sample: Sample) -> None:
        self._decoder, self.sample = decoder, sample
        self._greedy: list[tuple[np.ndarray, paddle.Tensor]] = []

    def summed_loss(self, output: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
        log_probs, is_likeliest = self._decoder.score(output, batch.labels)
        self._greedy.append((batch.row_numbers, is_likeliest))
        return -log_probs.sum()

    def count_right(self, layout: Layout) -> list[float]:
        """After a pass, how many labels and how many whole rows greedy decoding would give. Call it on every rank."""
        labels = rows = 0
        for row_numbers, is_likeliest in self._greedy:
            wrong = row_numbers[is_likeliest.numpy()[: len(row_numbers)] == 0]
            labels += len(row_numbers) - len(wrong)
            rows += len(set(row_numbers)) - len(set(wrong))
        return layout.sum_over_replicas([labels, rows])
