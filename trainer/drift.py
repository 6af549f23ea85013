"""How far training has moved the model on text that is not the task's. This is what a run forgets."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision
from loraga.data.batches.rows import Row
from loraga.data.tokens.stored import StoredRows
from loraga.job.own_text import write_own_text
from loraga.job.run import Run
from loraga.parallel.batches import MicroBatch

OWN_ROWS, OWN_LENGTH = 12, 24
_LOGITS_AT_ONCE = 2**22


class Drift:
    """The mean KL(start ‖ present) of the next token, over the whole vocabulary. Call its methods on every rank."""

    def __init__(self, run: Run, rows: StoredRows | None) -> None:
        """Without `rows`, it is measured on text that the starting model writes."""
        self._run, self._given = run, rows
        self._start_states: list[paddle.Tensor] | None = None  # Those of the model's own text are few enough to keep.

    @cached_property
    def _rows(self) -> StoredRows | list[Row]:
        return self._given or write_own_text(self._run, OWN_ROWS, OWN_LENGTH, "drift")

    def measure(self, may_stop: Callable[[], None]) -> float:
        run, rows, total, labels = self._run, self._rows, 0.0, 0
        size = run.plan.config.per_device_eval_batch_size if self._given else len(rows)
        width = size * run.layout.replicas
        for start in range(0, len(rows), width):
            may_stop()
            part = [rows[index] for index in range(start, min(start + width, len(rows)))]
            total += self._summed(run.packer.batches(part, 1))
            labels += sum(row.label_count for row in part)
        return max(run.layout.sum_over_replicas([total])[0] / labels, 0.0)  # Rounding can take it below zero.

    def _summed(self, batches: Sequence[MicroBatch]) -> float:
        """This replica's sum. Only the last stage has final states."""
        run, before = self._run, self._start_states
        if before is None:
            with run.as_start():
                before = run.passes.labelled_outputs(batches)
            self._start_states = None if self._given else before
        after, total = run.passes.labelled_outputs(batches), 0.0
        step = math.ceil(_LOGITS_AT_ONCE / run.plan.model.architecture.vocab_size)
        for old, new in zip(before, after, strict=True):
            for start in range(0, len(old), step):
                with run.as_start():
                    reference = self._probs(old[start : start + step])
                total += float((reference * (reference / self._probs(new[start : start + step])).log()).sum())
        return total

    def _probs(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """On CPU, Paddle's `log_softmax` takes a quarter of a second for each token of a real vocabulary."""
        head = self._run.decoder.head
        with paddle.no_grad(), full_precision():
            return F.softmax(head.logits(hidden.astype(head.weight.dtype))).clip(min=1e-30)
