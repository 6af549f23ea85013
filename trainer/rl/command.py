"""The outline of the commands that train on rollouts."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from loraga.config.rl import RLConfig, RolloutConfig
from loraga.config.schema import RunConfig
from loraga.launch.degrees import Degrees
from trainer.command import TrainingCommand
from trainer.output_folder import OutputFolder
from trainer.rl.plan import RLPlan

if TYPE_CHECKING:
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer


class RolloutCommand(TrainingCommand):
    def busy_processes(self, config: RunConfig, degrees: Degrees) -> int:
        assert isinstance(config, RolloutConfig)
        return degrees.processes + degrees.replicas * (config.rollout_ahead and config.rollout_engine == "process")


class RLCommand(RolloutCommand):
    def plan(self, config: RunConfig) -> RLPlan:
        assert isinstance(config, RLConfig)
        return RLPlan(config)

    def make_trainer(self, run: "Run", output: OutputFolder, cleanup: ExitStack) -> "AdapterTrainer":
        from trainer.rl.loop import RLTrainer

        return RLTrainer(run, output, cleanup)
