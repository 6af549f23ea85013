"""What a run on rollouts knows, and checks, before any weights load."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

from loraga.config.rates import RunSize
from loraga.config.rl import PPOConfig, RLConfig, RolloutConfig
from loraga.data.batches.rows import Sample
from loraga.data.dataset import Dataset
from loraga.data.mixture import draw_indices
from loraga.data.tokens.stored import Prompt, Prompts
from loraga.errors import InputError, LoRAGAError, raise_problems
from loraga.rollout.interface import Sampling
from loraga.rollout.vllm import ServerError, VLLMEngine
from loraga.spec.names import match_targets
from loraga.spec.tensors import linear_modules
from loraga.tensor_file import Shape
from trainer.plan import TrainingPlan
from trainer.rl.rewards import Rewards
from trainer.steps import Steps

_SAMPLING_KEYS = ("max_new_tokens", "temperature", "stop_tokens")


class RolloutPlan(TrainingPlan):
    """What GRPO, PPO and distillation share. A subclass's constructor calls `_check_stored_init`."""

    config: RolloutConfig
    needs_answers = False
    adjustable_keys = [*TrainingPlan.adjustable_keys, *_SAMPLING_KEYS, "rollout_ahead", "importance_cap"]
    reward_weights: Sequence[float] = ()

    def __init__(self, config: RolloutConfig, updates_per_rollout: int = 1) -> None:
        super().__init__(config)
        config = self.config  # The plan has added the keys that a resumed run keeps.
        replicas = self.model.degrees.replicas
        self.steps = Steps(self.prompts.rows, config, replicas, config.num_generations, updates_per_rollout)
        self.sampling = Sampling(config.max_new_tokens, config.temperature, self.stop_ids, config.rollout_batch_size)

        self.eval_prompts = self._checked_prompts(self.data.held_out) if self.evaluates else None
        self.eval_rows = None  # These are the held-out rows that have an answer.
        if self.eval_prompts and any(_answers(self.eval_prompts)):
            self.eval_rows, _ = self.data.held_out.tokenize(hide_progress=config.disable_tqdm)
        self._check_engine()

    def scores(self, prompt: Prompt, completion: Sequence[int]) -> Sequence[float]:
        """One for each of `reward_weights`."""
        return ()

    def origin_of_rollouts(self) -> dict[str, Any]:
        """What decides an init's rollouts, besides the prompts."""
        return {key: getattr(self.config, key) for key in ("num_generations", *_SAMPLING_KEYS)}

    def _check_engine(self) -> None:
        config = self.config
        if (config.rollout_device or "cpu") != "cpu" and self.model.device == "cpu":
            raise InputError(f"rollout_device is {config.rollout_device}, but this run has no GPU or other accelerator")
        if config.rollout_url:
            if config.rollout_refit == "merged" and not self._weights.is_hugging_face:
                raise InputError("rollout_refit: merged needs the base model in Hugging Face's format, as vLLM does")
            self.connect()

    def connect(self) -> VLLMEngine:
        """A client of the server that samples the rollouts."""
        return connect("rollout_url", str(self.config.rollout_url), self.config.rollout_timeout, self.longest_rollout)

    @property
    def longest_rollout(self) -> int:
        prompts = filter(None, (self.prompts, self.eval_prompts))
        return max(max(part.rows.sizes) for part in prompts) + self.config.max_new_tokens

    @property
    def weighs_rollouts(self) -> bool:
        """Whether the engine's probabilities can differ from the trainer's, so that importance weights are needed."""
        return self.config.rollout_engine == "vllm" or self.config.rollout_ahead or self.model.amp_dtype is not None

    @cached_property
    def prompts(self) -> Prompts:
        return self._checked_prompts(self.train_data)

    def _checked_prompts(self, data: Dataset) -> Prompts:
        prompts, notes = data.prompts(self.config.longest_prompt, hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return prompts

    def _draw_rows(self) -> tuple[Sample, list[str]]:
        """The prompts of the init's rollouts."""
        rows, count = self.prompts.rows, math.ceil(self.sample_size / self.config.num_generations)
        indices = draw_indices(rows, count, self.config.seed)
        return Sample(indices, [rows[index] for index in indices]), []

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        tokenizer, model = self.encoder.tokenizer, self.model.architecture
        found = {text: tokenizer.spellings(text, model.vocab_size) for text in self.config.stop_tokens}
        raise_problems([f"stop_tokens: {text!r} is no single token" for text, ids in found.items() if not ids])
        return self.encoder.stop_ids(model.config).union(*found.values())

    @property
    def run_size(self) -> RunSize:
        return RunSize(self.steps.batch_size, self.steps.total, self.config.adjusts_policy)

    def facts(self) -> dict[str, Any]:
        facts = super().facts()
        for kind, prompts in (("training", self.prompts), ("held-out", self.eval_prompts)):
            if prompts:
                content = repr([prompts.rows.digest, _answers(prompts)])
                facts[f"the digest of the {kind} prompts and answers"] = short_digest(content)
        return facts

    def order(self) -> dict[str, Any]:
        return super().order() | {"num_generations": self.config.num_generations}


class RLPlan(RolloutPlan):
    config: RLConfig
    headline = "reward"
    adjustable_keys = [
        *RolloutPlan.adjustable_keys,
        *("reward", "reward_weights", "clip_range_ratio", "kl_coeff", "reference_policy"),
        *("gae_gamma", "gae_lambda", "clip_range_value", "critic_learning_rate"),
    ]

    def __init__(self, config: RLConfig) -> None:
        self.reward = Rewards(config.rewards, config.reward_weights)
        self.reward_code, self.for_reward = self.reward.code_digest, self.reward.columns
        self.reward_weights = self.reward.weights
        super().__init__(config, config.updates_per_rollout)
        self.critic_targets: dict[str, Shape] = {}
        if isinstance(config, PPOConfig):
            modules = linear_modules(self.model.architecture, self.model.fusion)
            self.critic_targets = match_targets(modules, config.critic_target_modules, "critic_target_modules")
        has_rollouts = self.request.sample and config.init_from == "rollouts"
        self._check_stored_init(self.origin_of_rollouts() if has_rollouts else None)

    def scores(self, prompt: Prompt, completion: Sequence[int]) -> Sequence[float]:
        return self.reward(prompt, self.encoder.tokenizer.decode_answer(completion, self.sampling.stop_ids))

    def origin_of_rollouts(self) -> dict[str, Any]:
        """Here it also covers their rewards, apart from the reward's code."""
        config = self.config
        origin = super().origin_of_rollouts() | {"init_from": config.init_from, "reward": config.reward}
        if config.reward_weights is not None or not isinstance(config.reward, str):
            origin["reward_weights"] = config.reward_weights
        sampled = [self.prompts[index] for index in self.sample().indices]
        answers = [[own.answer, own.for_reward] if own.for_reward else own.answer for own in sampled]
        return origin | {"answers_digest": short_digest(repr(answers))}

    def _checked_prompts(self, data: Dataset) -> Prompts:
        prompts = super()._checked_prompts(data)
        self.reward.check(prompts[index] for index in range(len(prompts)))
        return prompts

    def _draw_rows(self) -> tuple[Sample, list[str]]:
        return TrainingPlan._draw_rows(self) if self.config.init_from == "answers" else super()._draw_rows()

    def facts(self) -> dict[str, Any]:
        facts = super().facts() | {"reward": [Path(name).name for name in self.config.rewards]}  # Paths may differ.
        return facts | {"the digest of the reward's code": self.reward.code_digest}

    def order(self) -> dict[str, Any]:
        config = self.config
        order = super().order() | {"updates_per_rollout": config.updates_per_rollout}
        order["algorithm"] = "PPO" if isinstance(config, PPOConfig) else "GRPO"
        if isinstance(config, PPOConfig):
            order["critic_lora_rank"], order["critic_lora_alpha"] = config.critic_lora_rank, config.critic_alpha
            order["critic_targets_digest"] = short_digest(" ".join(self.critic_targets))
        return order


def connect(key: str, url: str, timeout: float, needed: int) -> VLLMEngine:
    """A client of the vLLM server that `key` names. It must be up, and have room for `needed` tokens."""
    try:
        client = VLLMEngine(url.rstrip("/").removesuffix("/v1"), timeout)
    except LoRAGAError as error:
        remedy = "Start vLLM there, and wait until it is ready"
        if isinstance(error, ServerError) and error.status == HTTPStatus.UNAUTHORIZED:
            remedy = "Set VLLM_API_KEY to its --api-key"
        raise InputError(f"{key}: {error}. {remedy}.") from None
    if client.longest and client.longest < needed:
        raise InputError(
            f"{key}: the vLLM server takes {client.longest} tokens, but a rollout may have {needed}. "
            f"Start it with --max-model-len {needed} or more."
        )
    return client


def _answers(prompts: Prompts) -> list[Any]:
    return [prompts[index].answer for index in range(len(prompts))]


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
