"""The outline of `trainer.grpo` and `trainer.ppo`."""

import time
from contextlib import closing
from typing import TYPE_CHECKING

from loraga import console
from loraga.config.rl import RLConfig
from loraga.config.schema import RunConfig
from loraga.job.command import Command
from loraga.job.degrees import Degrees
from trainer.command import check_training, say_result, start_adapter, training_arguments, warn_all

if TYPE_CHECKING:
    from loraga.job.plan import Plan


class RLCommand(Command):
    def busy_processes(self, config: RunConfig, degrees: Degrees) -> int:
        assert isinstance(config, RLConfig)
        return degrees.processes + degrees.replicas * config.rollout_ahead

    def plan(self, config: RunConfig) -> "Plan":
        from trainer.rl.plan import RLPlan

        assert isinstance(config, RLConfig)
        plan = RLPlan(config)
        check_training(plan)
        return plan

    def run(self, plan: "Plan") -> None:
        from trainer.checkpoints import Checkpoints
        from trainer.rl.plan import ADJUSTABLE, RLPlan

        assert isinstance(plan, RLPlan)
        config, steps, start = plan.config, plan.steps, time.perf_counter()
        warn_all(plan.notes)
        checkpoints = Checkpoints(plan, plan.order(), steps.total, ADJUSTABLE)
        if checkpoints.is_finished:
            console.say(f"This run has already finished: its result is {checkpoints.adapter_folder}.")
            return

        from loraga.job.estimate import PackedLoRAGATrainer
        from loraga.job.run import started
        from trainer.rl.loop import RLTrainer
        from trainer.rl.rollouts import Rollouts
        from trainer.rl.start import PolicyGradientTrainer, continue_adapter

        arguments = training_arguments(plan)
        if config.load_best_model_at_end:
            arguments["metric_for_best_model"] = "reward"
        with started(plan, **arguments) as run, closing(Rollouts(run, plan)) as rollouts:
            if plan.adapter and not checkpoints.resume:
                continue_adapter(run, plan.adapter)
            elif config.init_from == "rollouts":
                start_adapter(run, checkpoints, PolicyGradientTrainer(run, plan, rollouts))
            else:
                start_adapter(run, checkpoints, PackedLoRAGATrainer(run))
            trainer = RLTrainer(run, checkpoints, plan, rollouts)
            trainer.fit(steps.total)
        say_result(trainer, checkpoints, steps.total, time.perf_counter() - start)
