"""The init of a command's run."""

from collections.abc import Sequence
from pathlib import Path

import paddle

from loraga.adapter.files import Init
from loraga.adapter.request import InitRequest
from loraga.compat.layers import KeepsFactorsInFloat32
from loraga.compat.patching import overridden
from loraga.data.sample import Sample
from loraga.estimate.trainer import LoRAGATrainer
from loraga.job.run import Run
from loraga.parallel.passes import Batch


class PackedLoRAGATrainer(KeepsFactorsInFloat32, LoRAGATrainer):
    """Takes the plan's sample and runs it packed. With `afresh`, it replaces a stored init."""

    _routes_padding = False

    def __init__(self, run: Run, *, afresh: bool = False) -> None:
        super().__init__(model=run.model, args=run.args, loraga_config=run.plan.request.config)
        self._run = run
        self._afresh = afresh
        self._phases = run.phases

    def initialize(self) -> Init:
        with overridden(self._run.packed, activation_tokens=self._run.batch_tokens):
            return super().initialize()

    def _remind(self) -> None:
        """The commands' own checkpoints load anywhere."""

    def _request(self) -> InitRequest:
        return self._run.plan.request

    def _stored(self, request: InitRequest, folder: Path) -> Init | None:
        return None if self._afresh else super()._stored(request, folder)

    def _batches(self, sample: Sample, parts: Sequence[slice]) -> list[list[Batch]]:
        budget = self._run.batch_tokens * self._layout.replicas
        shares = (sample.rows[part] for part in parts)
        return self._run.packed.batches_by_part(
            [(rows, -(-sum(row.size for row in rows) // budget)) for rows in shares]
        )

    def _summed_loss(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return -self._run.packed.score(hidden, labels)[0].sum()
