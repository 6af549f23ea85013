"""How far training has moved the model on text that is not the task's. This is what a run forgets."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from statistics import mean
from typing import NamedTuple

import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision
from loraga.data.batches.rows import Row
from loraga.data.tokens.stored import StoredRows
from loraga.job.own_text import write_own_answers, write_own_text
from loraga.job.run import Run
from loraga.parallel.batches import MicroBatch
from trainer.plan import TrainingPlan

OWN_ROWS, OWN_LENGTH = 12, 24
# A chat model that has lost its skills differs at an answer's first token, and hardly at all once it is past that.
ANSWER_LENGTH = 8
_LOGITS_AT_ONCE = 2**22


class _OwnText(NamedTuple):
    """The model's own text is short enough to keep its starting states. Only the last stage has any."""

    batches: list[MicroBatch]
    start_states: list[paddle.Tensor]
    labels: int  # over all replicas


class Drift:
    """The mean KL(start ‖ present) of the next token, over the whole vocabulary. Call its methods on every rank.

    Unless the user gives a text, the starting model writes one. A chat model's answers then count for half.
    """

    def __init__(self, run: Run) -> None:
        assert isinstance(run.plan, TrainingPlan)
        self._run, self._given, self._chat_prompts = run, run.plan.drift_rows, run.plan.drift_prompts

    @property
    def covers_chats(self) -> bool:
        """A base model may come with a template whose tokens it has never learned."""
        return bool(self._chat_prompts) and self._run.new_token_ids.isdisjoint(chain(*self._chat_prompts))

    def measure(self, may_stop: Callable[[], None]) -> float:
        if self._given:
            return self._on_given(self._given, may_stop)
        may_stop()
        return mean(self._mean(self._summed(text.batches, text.start_states), text.labels) for text in self._own_texts)

    @cached_property
    def _own_texts(self) -> list[_OwnText]:
        texts = [self._keep(write_own_text(self._run, OWN_ROWS, OWN_LENGTH, "drift"))]
        if self.covers_chats:
            texts.append(self._keep(write_own_answers(self._run, self._chat_prompts, ANSWER_LENGTH)))
        return texts

    def _keep(self, rows: list[Row]) -> _OwnText:
        batches = self._run.packer.batches(rows, 1)
        return _OwnText(batches, self._start_states(batches), sum(row.label_count for row in rows))

    def _on_given(self, rows: StoredRows, may_stop: Callable[[], None]) -> float:
        run, total, labels = self._run, 0.0, 0
        width = run.plan.config.per_device_eval_batch_size * run.layout.replicas
        for start in range(0, len(rows), width):
            may_stop()
            part = [rows[index] for index in range(start, min(start + width, len(rows)))]
            batches = run.packer.batches(part, 1)
            total += self._summed(batches, self._start_states(batches))
            labels += sum(row.label_count for row in part)
        return self._mean(total, labels)

    def _mean(self, total: float, labels: int) -> float:
        return max(self._run.layout.sum_over_replicas([total])[0] / labels, 0.0)  # Rounding can take it below zero.

    def _start_states(self, batches: Sequence[MicroBatch]) -> list[paddle.Tensor]:
        with self._run.as_start():
            return self._run.passes.labelled_outputs(batches)

    def _summed(self, batches: Sequence[MicroBatch], before: list[paddle.Tensor]) -> float:
        """This replica's sum."""
        run, total = self._run, 0.0
        step = math.ceil(_LOGITS_AT_ONCE / run.plan.model.architecture.vocab_size)
        for old, new in zip(before, run.passes.labelled_outputs(batches), strict=True):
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
