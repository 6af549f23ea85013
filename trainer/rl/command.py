"""The outline of `trainer.grpo` and `trainer.ppo`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from loraga.config.rl import RLConfig
from loraga.config.schema import RunConfig
from loraga.job.command import Command
from loraga.launch.degrees import Degrees
from loraga.launch.sharing import HostShare
from trainer.command import start_adapter, train, tune_optimizer

if TYPE_CHECKING:
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from trainer.base import AdapterTrainer


class RLCommand(Command):
    def busy_processes(self, config: RunConfig, degrees: Degrees) -> int:
        assert isinstance(config, RLConfig)
        return degrees.processes + degrees.replicas * (config.rollout_ahead and config.rollout_engine == "process")

    def plan(self, config: RunConfig, share: HostShare | None) -> "Plan":
        from trainer.rl.plan import RLPlan

        assert isinstance(config, RLConfig)
        return RLPlan(config, share)

    def run(self, plan: "Plan") -> None:
        from trainer.checkpoints import Checkpoints
        from trainer.rl.plan import ADJUSTABLE, RLPlan

        assert isinstance(plan, RLPlan)
        checkpoints = Checkpoints(plan, plan.order(), plan.steps.total, ADJUSTABLE)

        @contextmanager
        def prepared(run: "Run") -> Iterator["AdapterTrainer"]:
            from loraga.job.estimate import AnswerObjective
            from trainer.rl.loop import RLTrainer
            from trainer.rl.rollouts import Rollouts
            from trainer.rl.start import PolicyGradientObjective, continue_adapter, policy_sample

            with closing(Rollouts(run, plan)) as rollouts:
                if plan.adapter and not checkpoints.resume:
                    continue_adapter(run, plan.adapter)
                elif plan.config.init_from == "rollouts":
                    # A reward may also depend on files or servers, so starting afresh takes new rollouts.
                    afresh = plan.config.overwrite_output_dir and plan.config.estimates
                    start_adapter(run, checkpoints, PolicyGradientObjective(run, plan, rollouts), afresh=afresh)
                else:
                    start_adapter(run, checkpoints, AnswerObjective(run))
                tuning = tune_optimizer(run, checkpoints, lambda: policy_sample(plan, rollouts))
                yield RLTrainer(run, checkpoints, tuning, plan, rollouts)

        arguments = {"metric_for_best_model": "reward"} if plan.config.load_best_model_at_end else {}
        train(plan, checkpoints, plan.steps.total, prepared, **arguments)
