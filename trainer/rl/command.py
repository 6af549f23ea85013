"""The outline of `loraga grpo` and `loraga ppo`."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from loraga.config.rl import RLConfig
from loraga.config.schema import RunConfig
from loraga.launch.degrees import Degrees
from loraga.launch.sharing import HostShare
from trainer.command import TrainingCommand, start_adapter, tune_optimizer

if TYPE_CHECKING:
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer
    from trainer.output_folder import OutputFolder


class RLCommand(TrainingCommand):
    def busy_processes(self, config: RunConfig, degrees: Degrees) -> int:
        assert isinstance(config, RLConfig)
        return degrees.processes + degrees.replicas * (config.rollout_ahead and config.rollout_engine == "process")

    def plan(self, config: RunConfig, share: HostShare | None) -> "Plan":
        from trainer.rl.plan import RLPlan

        assert isinstance(config, RLConfig)
        return RLPlan(config, share)

    def make_trainer(self, run: "Run", output: "OutputFolder", cleanup: ExitStack) -> "AdapterTrainer":
        from loraga.adapter.live import set_factors
        from trainer.rl.loop import RLTrainer
        from trainer.rl.plan import RLPlan
        from trainer.rl.rollouts import Rollouts

        plan = run.plan
        assert isinstance(plan, RLPlan)
        rollouts = cleanup.enter_context(closing(Rollouts(run, plan)))
        if plan.adapter and not output.resume:
            run.start_from(plan.adapter.as_init())
            set_factors(run.model, plan.adapter.factors)
        elif plan.config.init_from == "rollouts":
            # A reward may also depend on files or servers, so starting afresh takes new rollouts.
            afresh = plan.config.overwrite_output_dir and plan.config.estimates
            start_adapter(run, output, rollouts.policy_gradient, afresh=afresh)
        else:
            start_adapter(run, output)
        return RLTrainer(run, plan, output, tune_optimizer(run, output, rollouts.for_tuning), rollouts)
