"""The init of a command's run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import paddle

from loraga.adapter.files import Init
from loraga.compat.layers import KeepsFloat32
from loraga.compat.patching import overridden
from loraga.data.batches.prefixes import NO_SHARING
from loraga.data.batches.rows import Sample
from loraga.estimate.objective import Objective
from loraga.estimate.setup import Setup
from loraga.estimate.trainer import LoRAGATrainer
from loraga.job.run import Run
from loraga.parallel.passes import Batch, call_without_labels
from loraga.spec.names import expert_index


class AnswerObjective:
    """The cross-entropy of the answers in the plan's sample, run packed."""

    is_padded = False

    def __init__(self, run: Run) -> None:
        self.run = run

    def sample(self, planned: Sample) -> Sample:
        return planned

    def batches(self, sample: Sample, parts: Sequence[slice], *, separate: bool = False) -> list[list[Batch]]:
        run = self.run
        # The init records how many tokens each expert saw, so those must all be computed, and one by one.
        counts_tokens = any(expert_index(name) is not None for name in run.plan.model.targets)
        sharing = NO_SHARING if separate or counts_tokens else run.sharing
        budget, shares = run.batch_tokens * run.layout.replicas, [sample.rows[part] for part in parts]
        counts = [(rows, -(-sharing.size(rows) // budget)) for rows in shares]
        batches = replace(run.packer, sharing=sharing).batches_by_part(counts)
        if counts_tokens:
            for batch in chain(*batches):
                del batch["label_rows"]  # Without it, the last layer computes the tokens that have no label too.
        return batches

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
