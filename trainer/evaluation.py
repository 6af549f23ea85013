"""The held-out loss, accuracy and exact match."""

import paddle

from loraga import console
from loraga.data.batches.rows import IGNORE, Row
from loraga.data.tokens.stored import StoredRows
from loraga.parallel.passes import Batch
from trainer.base import AdapterTrainer

_EVAL_MICRO_BATCHES = 16  # in one run of the pipeline schedule


def answer_metrics(
    trainer: AdapterTrainer, data: StoredRows | list[Row], *, width: int | None = None, quiet: bool = False
) -> dict[str, float]:
    """How well the present weights predict the answers in `data`, in micro-batches of `width` rows."""
    totals, label_count = [0.0, 0.0, 0.0], 0  # The totals are the loss, the right tokens and the right rows.
    waiting: list[Batch] = []

    def tally(output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        log_probs, correct = trainer.run.decoder.score(output, labels)
        # The batches come in order. After them, a pipeline may run filler batches, which have no labels.
        if waiting and (batch := waiting.pop(0)) and trainer.layout.tp_rank == 0:
            totals[0] -= float(log_probs.sum())
            totals[1] += float(correct.sum())
            row_of_label = batch["label_rows"].numpy()[labels.numpy() != IGNORE]
            wrong = row_of_label[correct.numpy()[: len(row_of_label)] == 0]
            totals[2] += len(set(row_of_label)) - len(set(wrong))
        return log_probs.sum()

    width = (width or trainer.config.per_device_eval_batch_size) * trainer.layout.replicas
    with console.progress("Evaluating", len(data), "row", hidden=quiet or trainer.config.disable_tqdm) as bar:
        for start in range(0, len(data), width * _EVAL_MICRO_BATCHES):
            rows = [data[i] for i in range(start, min(start + width * _EVAL_MICRO_BATCHES, len(data)))]
            label_count += sum(row.label_count for row in rows)
            batches = trainer.run.packer.batches(rows, -(-len(rows) // width))
            waiting[:] = batches
            trainer.passes.run(batches, tally, backward=False, tick=lambda: bar.update(min(width, len(data) - bar.n)))
    loss, correct, exact = trainer.layout.sum_over_world(totals)
    return {
        "eval_loss": loss / label_count,
        "eval_accuracy": correct / label_count,
        "eval_exact_match": exact / len(data),
    }
