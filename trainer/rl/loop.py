"""One training loop for GRPO and PPO. They differ only in where the advantages come from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle

from loraga import console
from loraga.adapter.merged import adapter_disabled
from loraga.config.rl import PPOConfig, RLConfig
from loraga.errors import JobFailedError, LoRAGAError, PeerLostError
from loraga.job.run import Run
from loraga.job.tuning import Tuning
from loraga.parallel.passes import Batch
from trainer.base import AdapterTrainer
from trainer.checkpoints import Checkpoints
from trainer.divergence import PolicyGuard
from trainer.evaluation import answer_metrics
from trainer.rl.critic import Critic
from trainer.rl.experience import TokenValues, take, token_places
from trainer.rl.objectives import group_advantages, kl_estimate, mean_kl, policy_loss
from trainer.rl.plan import RLPlan
from trainer.rl.rollouts import Rollouts

_MISMATCH = 1e-3  # the gen_kl_error that is worth a warning
_EVAL_PROMPTS = 1024  # in one order to the engines


class RLTrainer(AdapterTrainer):
    config: RLConfig

    def __init__(self, run: Run, checkpoints: Checkpoints, tuning: Tuning, plan: RLPlan, rollouts: Rollouts) -> None:
        eval_digest = plan.eval_prompts.rows.digest if plan.eval_prompts else None
        super().__init__(run, checkpoints, tuning, plan.steps.per_epoch, eval_digest=eval_digest)
        self._plan, self.rollouts, self.steps_per_batch = plan, rollouts, plan.config.updates_per_rollout
        self.critic = None
        if isinstance(plan.config, PPOConfig) and plan.config.do_train:
            self.critic = Critic(run, plan.config, plan.critic_targets, self.autocast_smart_context_manager)
            self.critic_parameters = self.critic.parameters
        self._warned_of = _MISMATCH / 10
        self._batches: list[Batch] = []
        self._old: np.ndarray | None = None  # the log-probabilities before the batch's first update
        self._guard = PolicyGuard(next((line for line in self.metrics.lines if "kl" in line), None))

    def go_back(self, start: list[tuple[paddle.Tensor, np.ndarray]], rate: float) -> int:
        self.rollouts.forget()
        self._batches = []
        return super().go_back(start, rate)

    def epoch_batches(self, epoch: int) -> Iterator[tuple[list[Batch], int]]:
        """Only placeholders: the stock loop also draws the batches that a resumed run skips."""
        for _ in range(self._plan.steps.per_epoch):
            yield [{}] * self.args.gradient_accumulation_steps, 0

    def training_step(self, model: Any, inputs: Batch, step_control: int = 0) -> paddle.Tensor:
        if step_control == 0:
            self._step_start = time.perf_counter()
            # A run that is extended may resume in the middle of a batch's updates.
            if self.state.global_step % self.config.updates_per_rollout == 0 or not self._batches:
                self._take_rollouts()
            if self.critic:
                self.step_metrics["value_loss"] = self.critic.backward(self._batches, self.scaled)
            self._log_probs = TokenValues(len(self._experience), self.layout)
        loss = super().training_step(model, self._batches[step_control] | {"count": len(self._experience)})
        if step_control == len(self._batches) - 1:
            log_probs = self._log_probs.whole()
            self._old = log_probs if self._old is None else self._old
            self.step_metrics["kl"] = mean_kl(self._reference - log_probs)
            self._check_engine(mean_kl(self._old - self._experience.engine_log_probs))
            step, reward = self.state.global_step + 1, self.step_metrics["reward"]
            kl = float(np.mean(log_probs - self._reference))  # One rare token can blow up the logged estimate.
            self._guard.check_step(reward, kl, step, is_last=step == self.state.max_steps)
        return loss

    def _take_rollouts(self) -> None:
        with self._saving_on_failure():
            experience = self._experience = self.rollouts.for_step(self.state.global_step)
        self.step_metrics |= self._plan.reward.metrics(experience.scores.mean(0))
        self.step_metrics |= {
            "completion_length": float(np.mean(experience.lengths)),
            "refit_seconds": round(self.rollouts.refit_seconds, 3),
        }
        self._batches = self.run.packer.batches(experience.rows, self.args.gradient_accumulation_steps)
        with adapter_disabled(self.model):
            self._reference = self._measure_log_probs()
        # Without dropout, the first update's own forward pass gives them.
        self._old = self._measure_log_probs() if self.config.lora_dropout else None
        if self.critic:
            self._advantages = self.critic.advantages(experience, self._batches)
        else:
            self._advantages = group_advantages(experience.rewards, experience.lengths, self.config.num_generations)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """If an engine or the reward fails, every rank hears of it. They save the steps so far before they end."""
        try:
            yield
        except (JobFailedError, PeerLostError):
            raise
        except LoRAGAError:
            step = self.state.global_step
            if self.config.save_strategy != "no" and step not in (self.saved_step, self.held_step):
                self.write_checkpoint(is_sound=True)
                console.say(f"Step {step} is saved, and the same command resumes from it.")
                if self.config.overwrite_output_dir:
                    saved = self._checkpoints.folder / f"checkpoint-{step}"
                    console.say(f"If you edit the reward first, add resume_from_checkpoint: {saved}")
            raise

    def _measure_log_probs(self) -> np.ndarray:
        self.model.eval()
        measure = partial(self._experience.log_probs, self.run.decoder)
        return TokenValues(len(self._experience), self.layout).measured(self.passes, self._batches, measure)

    def summed_loss(self, output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        config, experience, places = self.config, self._experience, token_places(labels)
        log_probs = self._log_probs.note(labels, experience.log_probs(self.run.decoder, output, labels))
        old = log_probs.detach() if self._old is None else take(self._old, places)
        loss = policy_loss(log_probs, old, take(self._advantages, places), config.clip_range_ratio)
        if self._plan.weighs_rollouts:
            loss = loss * experience.importance(old, places, config.importance_cap)
        return (loss + config.kl_coeff * kl_estimate(take(self._reference, places) - log_probs)).sum()

    def _check_engine(self, error: float) -> None:
        self.step_metrics["gen_kl_error"] = error
        if error > 10 * self._warned_of:
            self._warned_of = error
            console.warn(
                f"gen_kl_error is {error:.3g} at step {self.state.global_step + 1}, above {_MISMATCH:g}, so the "
                f"rollouts don't come from the policy being trained: {_mismatch_cause(self.config)}."
            )

    def log(self, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:
            self.step_metrics["step_seconds"] = round(time.perf_counter() - self._step_start, 3)
        super().log(logs, **kwargs)

    def measure(self) -> dict[str, float]:
        prompts = self._plan.eval_prompts
        assert prompts is not None
        total = np.zeros(len(self._plan.reward.weights))
        with console.progress("Evaluating", len(prompts), "row", hidden=self.config.disable_tqdm) as bar:
            for start in range(0, len(prompts), _EVAL_PROMPTS):
                part = [prompts[index] for index in range(start, min(start + _EVAL_PROMPTS, len(prompts)))]
                with self._saving_on_failure():
                    total += self.rollouts.greedy(part, self.state.global_step).scores.sum(0)
                bar.update(len(part))
        answers = self._plan.eval_rows
        rewards = {f"eval_{key}": mean for key, mean in self._plan.reward.metrics(total / len(prompts)).items()}
        return rewards | (answer_metrics(self, answers) if answers else {})


def _mismatch_cause(config: RLConfig) -> str:
    """The likely reason why the engine's log-probabilities are not the trainer's."""
    if config.rollout_ahead:
        return "rollout_ahead lags by a batch, and importance weights correct for that only in part"
    if config.rollout_engine != "vllm":
        return "the engine's weights are stale, or it computes in another precision"
    precision = "the vLLM server may round more than the trainer does (--dtype float16 rounds less than bfloat16)"
    if config.rollout_refit == "merged":
        return f"{precision}, or another client may have replaced the weights"
    return f"{precision}, or it may skip some of target_modules, which rollout_refit: merged would bring along"
