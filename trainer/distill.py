"""`loraga distill` trains a student's adapter on a teacher's scores, and writes `<output_dir>/adapter/`."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from loraga.config.distill import DistillConfig
from loraga.config.schema import RunConfig
from trainer.distillation.plan import DistillPlan
from trainer.output_folder import OutputFolder
from trainer.rl.command import RolloutCommand

if TYPE_CHECKING:
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer


class DistillCommand(RolloutCommand):
    module = "trainer.distill"
    schema = DistillConfig

    def plan(self, config: RunConfig) -> DistillPlan:
        assert isinstance(config, DistillConfig)
        return DistillPlan(config)

    def make_trainer(self, run: "Run", output: OutputFolder, cleanup: ExitStack) -> "AdapterTrainer":
        from trainer.distillation.loop import DistillTrainer

        return DistillTrainer(run, output, cleanup)


main = DistillCommand.main

if __name__ == "__main__":
    sys.exit(main())
