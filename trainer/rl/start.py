"""Where a policy starts: from the policy gradient of a first batch of rollouts, or from an adapter."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from loraga.adapter.files import Adapter
from loraga.adapter.live import set_factors
from loraga.data.batches.rows import Row, Sample, draw_order
from loraga.errors import InputError
from loraga.job.estimate import AnswerObjective
from loraga.job.run import Run
from trainer.rl.experience import take, token_places
from trainer.rl.objectives import group_advantages
from trainer.rl.plan import RLPlan
from trainer.rl.rollouts import Rollouts


def continue_adapter(run: Run, adapter: Adapter) -> None:
    run.start_from(adapter.as_init({}))
    set_factors(run.model, adapter.factors)


def policy_sample(plan: RLPlan, rollouts: Rollouts) -> Sample:
    """The starting policy's own completions as answers. The learning rate and the whitening are measured on them."""
    indices = draw_order(len(plan.prompts), plan.config.seed)[: plan.sample_size].tolist()
    experience = rollouts.for_tuning([plan.prompts[index] for index in indices])
    return Sample(indices, [Row(ids, experience.tokens_at(places)) for ids, places in experience.rows])


@dataclass(frozen=True)
class _RolloutSample(Sample):
    """Its record has the digest of the prompts, so that a later run can match a stored init without new rollouts."""

    prompts: Sample

    def record(self) -> dict[str, Any]:
        return super().record() | {"digest": self.prompts.record()["digest"]}


class PolicyGradientObjective(AnswerObjective):
    """The loss is the token mean of −advantage × log-probability. No critic is trained yet."""

    def __init__(self, run: Run, plan: RLPlan, rollouts: Rollouts) -> None:
        super().__init__(run)
        self._plan, self._rollouts = plan, rollouts

    def sample(self, planned: Sample) -> Sample:
        """Rollouts of the planned prompts."""
        copies = self._plan.config.num_generations
        with self.run.phases.measure("rollouts"):
            experience = self._experience = self._rollouts.for_init([self._plan.prompts[i] for i in planned.indices])
        rewards = experience.rewards
        self._advantages = group_advantages(rewards, experience.lengths, copies if copies > 1 else len(rewards))
        if not self._advantages.any():
            alike = f"all {len(rewards)} rollouts have the reward {rewards[0]:g}"
            raise InputError(
                f"{'the rollouts of each prompt have equal rewards' if np.ptp(rewards) else alike}, so there is no "
                "policy gradient to start from. Raise loraga_init_samples or temperature, give partial rewards, "
                "or set init_from: answers."
            )
        return _RolloutSample(np.repeat(planned.indices, copies).tolist(), experience.rows, planned)

    def summed_loss(self, output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        log_probs = self._experience.log_probs(self.run.decoder, output, labels)
        places = token_places(labels)
        weights = take(self._advantages, places)
        if self._plan.weighs_rollouts:
            weights = weights * self._experience.importance(log_probs, places, self._plan.config.importance_cap)
        return -(weights * log_probs).sum()
