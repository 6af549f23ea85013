"""`loraga sft CONFIG` fine-tunes an adapter and writes `<output_dir>/adapter/`."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from loraga.config.schema import RunConfig
from loraga.launch.sharing import HostShare
from trainer.command import TrainingCommand, start_adapter, tune_optimizer

if TYPE_CHECKING:
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer
    from trainer.output_folder import OutputFolder


class SFTCommand(TrainingCommand):
    module = "trainer.sft"

    def plan(self, config: RunConfig, share: HostShare | None) -> "Plan":
        from trainer.plan import SFTPlan

        return SFTPlan(config, share)

    def make_trainer(self, run: "Run", output: "OutputFolder", cleanup: ExitStack) -> "AdapterTrainer":
        from trainer.plan import SFTPlan
        from trainer.supervised import SFTTrainer

        assert isinstance(run.plan, SFTPlan)
        start_adapter(run, output)
        return SFTTrainer(run, run.plan, output, tune_optimizer(run, output, run.plan.sample))


main = SFTCommand.main

if __name__ == "__main__":
    sys.exit(main())
