"""The init of a command's run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import paddle

from loraga.adapter.files import Init
from loraga.compat.layers import KeepsFloat32
from loraga.compat.patching import overridden
from loraga.data.sample import Sample
from loraga.estimate.objective import Objective
from loraga.estimate.setup import Setup
from loraga.estimate.trainer import LoRAGATrainer
from loraga.job.run import Run
from loraga.parallel.passes import Batch, call_without_labels


class AnswerObjective:
    """The cross-entropy of the answers in the plan's sample, run packed."""

    routes_padding = False

    def __init__(self, run: Run) -> None:
        self.run = run

    def sample(self, planned: Sample) -> Sample:
        return planned

    def batches(self, sample: Sample, parts: Sequence[slice]) -> list[list[Batch]]:
        budget = self.run.batch_tokens * self.run.layout.replicas
        shares = (sample.rows[part] for part in parts)
        return self.run.packer.batches_by_part([(rows, -(-sum(row.size for row in rows) // budget)) for rows in shares])

    def forward(self, batch: Batch) -> paddle.Tensor:
        return call_without_labels(self.run.decoder, batch)

    def summed_loss(self, output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return -self.run.decoder.score(output, labels)[0].sum()


class _Trainer(KeepsFloat32, LoRAGATrainer):
    """The run has given each tensor its dtype already."""

    setup = LoRAGATrainer._setup


def initialize(run: Run, objective: Objective, *, afresh: bool = False) -> Init:
    """Apply the plan's init, making it first unless it is stored. With `afresh`, a stored one is replaced."""
    trainer = _Trainer(model=run.model, args=run.args)
    with overridden(run.decoder, activation_tokens=run.batch_tokens):
        return trainer.initialize_from(run.plan.request, objective, run.phases, afresh=afresh)


@contextmanager
def measuring(run: Run) -> Iterator[Setup]:
    """What further passes over a sample need, after the init."""
    with overridden(run.decoder, activation_tokens=run.batch_tokens):
        yield _Trainer(model=run.model, args=run.args).setup(run.phases)
