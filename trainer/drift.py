"""How far training has moved the model on text that is not the task's. This is what a run forgets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from statistics import mean

import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision
from loraga.data.batches.rows import Row
from loraga.data.tokens.stored import StoredRows
from loraga.job.own_text import write_own_answers, write_own_text
from loraga.job.run import Run
from loraga.parallel.batches import MicroBatch

OWN_ROWS, OWN_LENGTH = 12, 24
# A chat model that has lost its skills differs at an answer's first token, and hardly at all once it is past that.
ANSWER_LENGTH = 8
_LOGITS_AT_ONCE = 2**22


@dataclass
class _OwnText:
    """The model's own text is short enough to keep its starting states. Only the last stage has any."""

    rows: list[Row]
    start_states: list[paddle.Tensor] | None = None


class Drift:
    """The mean KL(start ‖ present) of the next token, over the whole vocabulary. Call its methods on every rank."""

    def __init__(self, run: Run, rows: StoredRows | None, chat_prompts: list[list[int]]) -> None:
        """Without `rows`, the starting model writes the text. Its answers to any `chat_prompts` count for half."""
        self._run, self._given, self._chat_prompts = run, rows, chat_prompts

    @property
    def covers_chats(self) -> bool:
        """A base model may come with a template whose tokens it has never learned."""
        return bool(self._chat_prompts) and self._run.new_token_ids.isdisjoint(chain(*self._chat_prompts))

    def measure(self, may_stop: Callable[[], None]) -> float:
        if self._given:
            return self._on_given(self._given, may_stop)
        may_stop()
        return mean(map(self._on_own, self._own_texts))

    @cached_property
    def _own_texts(self) -> list[_OwnText]:
        texts = [_OwnText(write_own_text(self._run, OWN_ROWS, OWN_LENGTH, "drift"))]
        if self.covers_chats:
            texts.append(_OwnText(write_own_answers(self._run, self._chat_prompts, ANSWER_LENGTH)))
        return texts

    def _on_own(self, text: _OwnText) -> float:
        batches = self._run.packer.batches(text.rows, 1)
        if text.start_states is None:
            text.start_states = self._start_states(batches)
        return self._mean(self._summed(batches, text.start_states), sum(row.label_count for row in text.rows))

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
