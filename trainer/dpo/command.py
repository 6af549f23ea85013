"""`loraga dpo CONFIG` trains an adapter on preferences and writes `<output_dir>/adapter/`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from loraga.config.dpo import LOSS_KEYS, DPOConfig
from loraga.config.schema import RunConfig
from trainer.command import TrainingCommand
from trainer.output_folder import OutputFolder
from trainer.plan import SFTPlan

if TYPE_CHECKING:
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer


class DPOPlan(SFTPlan):
    """Each of its rows is a `Pair`."""

    config: DPOConfig
    adjustable_keys = [*SFTPlan.adjustable_keys, *LOSS_KEYS, "reference_policy"]

    def _check_stored_init(self, origin: dict[str, Any] | None = None) -> None:
        super()._check_stored_init(self.config.model_dump(include=set(LOSS_KEYS)))

    def order(self) -> dict[str, Any]:
        return super().order() | {"algorithm": "DPO"}


class DPOCommand(TrainingCommand):
    module = "trainer.dpo.command"
    schema = DPOConfig

    def plan(self, config: RunConfig) -> DPOPlan:
        return DPOPlan(config)

    def make_trainer(self, run: "Run", output: OutputFolder, cleanup: ExitStack) -> "AdapterTrainer":
        from trainer.dpo.loop import DPOTrainer

        return DPOTrainer(run, output)


main = DPOCommand.main
