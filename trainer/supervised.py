"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

from collections.abc import Iterator

import paddle

from loraga.data.batches.rows import Row
from loraga.data.tokens.stored import StoredRows
from loraga.job.run import Run
from loraga.job.tuning import Tuning
from loraga.parallel.passes import Batch
from trainer.base import AdapterTrainer
from trainer.checkpoints import Checkpoints
from trainer.divergence import LossGuard
from trainer.evaluation import answer_metrics
from trainer.steps import Steps


class SFTTrainer(AdapterTrainer):
    def __init__(
        self, run: Run, checkpoints: Checkpoints, tuning: Tuning, steps: Steps, eval_rows: StoredRows | None
    ) -> None:
        eval_digest = eval_rows.digest if eval_rows else None
        super().__init__(run, checkpoints, tuning, steps.per_epoch, eval_digest=eval_digest)
        self._steps = steps
        self._eval_rows = eval_rows
        self._guard = LossGuard(self.model, steps, self._loss_of)

    def _loss_of(self, rows: list[Row]) -> float:
        self.model.eval()
        return answer_metrics(self, rows, width=self.config.per_device_train_batch_size, quiet=True)["eval_loss"]

    def check_step(self, loss: float) -> None:
        self._guard.check_step(loss, self.state.global_step + 1)

    def check_weights(self, step: int, *, is_result: bool) -> bool:
        return self._guard.check_weights(step, is_result=is_result)

    def epoch_batches(self, epoch: int) -> Iterator[tuple[list[Batch], int]]:
        for rows in self._steps.epoch(epoch):
            batches = self.run.packer.batches(rows, self.args.gradient_accumulation_steps)
            yield batches, sum(row.label_count for row in rows)

    def summed_loss(self, output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return -self.run.decoder.score(output, labels)[0].sum()

    def measure(self) -> dict[str, float]:
        assert self._eval_rows is not None
        return answer_metrics(self, self._eval_rows)
