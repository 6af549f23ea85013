"""`loraga sft CONFIG` fine-tunes an adapter and writes `<output_dir>/adapter/`."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from loraga.config.schema import RunConfig
from trainer.command import TrainingCommand
from trainer.output_folder import OutputFolder
from trainer.plan import SFTPlan

if TYPE_CHECKING:
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer


class SFTCommand(TrainingCommand):
    module = "trainer.sft"

    def plan(self, config: RunConfig) -> SFTPlan:
        return SFTPlan(config)

    def make_trainer(self, run: "Run", output: OutputFolder, cleanup: ExitStack) -> "AdapterTrainer":
        from trainer.supervised import SFTTrainer

        return SFTTrainer(run, output)


main = SFTCommand.main

if __name__ == "__main__":
    sys.exit(main())
