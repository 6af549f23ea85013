"""The keys that all commands with rollouts add, and those of `loraga grpo` and `loraga ppo`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from loraga.config.method import Count, LoRAGAConfig, Positive
from loraga.config.schema import MAX_NEW_TOKENS, Imitation, NotNegative, ReferencePolicy, RunConfig, Targets, Text, key

Share = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")]
SourceReward = Annotated[str, Field(pattern=r"^.+_reward$")]  # The plan checks the source's name.


class RolloutConfig(RunConfig):
    """Batch sizes and `loraga_init_samples` count rollouts."""

    learning_rate: Positive | Literal["auto"] = key("auto", "peak learning rate of the policy, or auto to measure one")
    save_steps: Count = key(60, "steps between checkpoints")

    num_generations: Count = key(1, "rollouts for each prompt")
    max_new_tokens: Count = key(MAX_NEW_TOKENS, "most tokens in a completion")
    temperature: Positive = key(1.0, "sampling temperature")
    stop_tokens: list[Text] = key([], "tokens that end a completion, besides the model's own")
    rollout_engine: Literal["local", "process", "vllm"] = key(
        "local", "in the trainer's process, in one of its own, or a vLLM server"
    )
    rollout_url: Url | None = key(None, "the vLLM server, such as http://127.0.0.1:8000")
    rollout_refit: Literal["adapter", "merged"] = key("adapter", "what the vLLM server gets after each update")
    rollout_timeout: Positive = key(600.0, "seconds to wait for the vLLM server's answer, or for its return")
    rollout_ahead: bool = key(False, "sample the next batch during the update; needs rollout_engine: process or vllm")
    rollout_device: Annotated[str, Field(pattern=r"^(cpu|\w+:\d+)$")] | None = key(
        None, "cpu or a device such as gpu:1, for rollout_engine: process; the trainer's by default"
    )
    rollout_batch_size: Count = key(64, "completions that the engine decodes together")
    importance_cap: Annotated[float, Field(ge=1)] = key(2.0, "largest importance weight")

    @property
    def imitation(self) -> Imitation:
        return "none"

    @property
    def longest_prompt(self) -> int:
        return min(self.src_length or self.max_length, self.max_length - self.max_new_tokens)

    def loraga_config(self) -> LoRAGAConfig:
        config = super().loraga_config()
        return replace(config, keep_base=True) if config.keep_base == "auto" else config

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        engine = self.rollout_engine
        if self.zero_padding:
            yield "zero_padding has no meaning for rollouts, which are always packed. Remove it."
        if self.sharding in ("stage2", "stage3"):
            yield f"sharding {self.sharding} is not supported for training on rollouts. Use stage1."
        if engine == "local" and self.rollout_ahead:
            yield "rollout_ahead needs rollout_engine: process or vllm"
        if engine != "process" and self.rollout_device:
            yield "rollout_device needs rollout_engine: process"
        if engine == "vllm" and not self.rollout_url:
            yield "rollout_engine: vllm needs rollout_url"
        if engine != "vllm" and (self.rollout_url or self.rollout_refit == "merged"):
            yield "rollout_url and rollout_refit: merged need rollout_engine: vllm"
        if engine == "vllm" and not 0.01 <= self.temperature <= 2:
            yield "vLLM takes a temperature from 0.01 to 2"
        if self.max_new_tokens >= self.max_length:
            yield "max_new_tokens must be below max_length, to leave a prompt room"


class RLConfig(RolloutConfig):
    metric_for_best_model: Literal["reward", "eval_reward"] | SourceReward | None = key(
        None, "what makes a checkpoint the best, also a source's eval_NAME_reward; reward by default"
    )
    num_generations: Count = key(8, "rollouts for each prompt")

    reward: Targets = key("exact_match", "exact_match, final_number, module:function, file.py:function, or a list")
    reward_weights: list[float] | None = key(None, "one weight for each reward; 1 by default")
    updates_per_rollout: Count = key(1, "steps that train on each batch of rollouts")
    clip_range_ratio: Positive = key(0.2, "the objective stops rewarding a probability ratio this far from 1")
    kl_coeff: NotNegative = key(0.01, "weight of the KL divergence from the reference policy")
    reference_policy: ReferencePolicy = key("start", "with init_adapter_path: that adapter, or the base model")
    init_from: Literal["rollouts", "answers"] = key("rollouts", "whose gradient the init takes")

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            yield f"reward_weights must have one weight for each of the {len(self.rewards)} rewards"
        if len(set(self.rewards)) < len(self.rewards):
            yield "reward names one function twice. Give it a weight instead."
        if self.save_strategy == "steps" and self.save_steps % self.updates_per_rollout:
            yield "save_steps must be a multiple of updates_per_rollout, since a checkpoint holds no rollouts"


class GRPOConfig(RLConfig):
    num_generations: Annotated[int, Field(ge=2)] = key(8, "rollouts for each prompt, which are compared")

    @property
    def has_default_batch(self) -> bool:
        return not {"per_device_train_batch_size", "gradient_accumulation_steps"} & self.model_fields_set

    def model_post_init(self, context: Any) -> None:
        """One prompt's rollouts often all earn the same, which teaches nothing. So a default step has eight prompts."""
        super().model_post_init(context)
        if self.has_default_batch:
            self.__dict__["gradient_accumulation_steps"] = self.num_generations


class PPOConfig(RLConfig):
    num_generations: Count = key(1, "rollouts for each prompt")
    gae_gamma: Share = key(1.0, "discount for each token")
    gae_lambda: Share = key(0.95, "GAE's lambda")
    clip_range_value: Positive = key(0.2, "the value loss stops rewarding a change of a value beyond this")
    critic_lora_rank: Count = key(8, "the critic's r")
    critic_lora_alpha: Positive | None = key(None, "the critic's alpha; 2 x critic_lora_rank by default")
    critic_target_modules: Targets = key("all-linear", "the critic's target_modules")
    critic_learning_rate: Positive = key(5e-4, "peak learning rate of the critic and its value head")

    @property
    def critic_alpha(self) -> float:
        return self.critic_lora_alpha or 2.0 * self.critic_lora_rank
