"""PPO's critic: a second adapter on the policy's base weights, with a value head."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.utils.sequence_parallel_utils import register_sequence_parallel_allreduce_hooks

from loraga.adapter.live import factor_parameters, set_factors
from loraga.compat.layers import full_precision
from loraga.config.rl import PPOConfig
from loraga.data.batches.rows import IGNORE
from loraga.factors.methods import standard_factors
from loraga.job.run import Run
from loraga.parallel.passes import Batch, Passes
from loraga.parallel.placement import Placement
from loraga.tensor_file import Shape
from trainer.rl.experience import Experience, TokenValues, take, token_places
from trainer.rl.objectives import gae, standardized, value_loss


class Critic:
    def __init__(
        self,
        run: Run,
        config: PPOConfig,
        targets: dict[str, Shape],
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._config, self._layout = config, run.layout
        twin = run.model if run.plan.request.config.keep_base else None  # otherwise the policy's base is offset
        self.model, decoder = run.load(targets, config.critic_lora_rank, config.critic_alpha, twin=twin)
        set_factors(self.model, standard_factors(targets, config.critic_lora_rank, config.seed))
        self._passes = Passes(decoder, autocast)
        if run.args.sequence_parallel:
            register_sequence_parallel_allreduce_hooks(self.model, run.args.gradient_accumulation_steps, False)

        own = factor_parameters(self.model)
        if self._layout.stage == self._layout.stages - 1:
            shapes = {"weight": (run.plan.model.architecture.hidden_size,), "bias": (1,)}
            zero = paddle.nn.initializer.Constant(0)
            self._head = [paddle.create_parameter(s, "float32", default_initializer=zero) for s in shapes.values()]
            own += [(Placement(f"value_head.{n}", s), p) for (n, s), p in zip(shapes.items(), self._head, strict=True)]
        self.parameters = [(replace(placement, name=f"critic.{placement.name}"), p) for placement, p in own]
        for _, parameter in self.parameters:  # one optimizer and one schedule serve both models
            parameter.optimize_attr["learning_rate"] *= config.critic_learning_rate / run.args.learning_rate

    def advantages(self, experience: Experience, batches: list[Batch]) -> np.ndarray:
        """Standardized over the batch's tokens. The values and returns are kept for `backward`."""
        config = self._config
        self._old = TokenValues(len(experience), self._layout).measured(self._passes, batches, self._values)
        advantages = gae(experience.rewards, experience.lengths, self._old, config.gae_gamma, config.gae_lambda)
        self._returns = self._old + advantages
        return standardized(advantages)

    def backward(self, batches: list[Batch], scaled: Callable[[paddle.Tensor], paddle.Tensor]) -> float:
        """Add the gradient of the value loss, and return that loss."""
        losses = TokenValues(len(self._old), self._layout)

        def share(hidden: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
            old, returns = (take(array, token_places(labels)) for array in (self._old, self._returns))
            loss = value_loss(self._values(hidden, labels), old, returns, self._config.clip_range_value)
            return scaled(losses.note(labels, loss).sum() * self._layout.replicas / len(self._old))

        self._passes.run(batches, share, backward=True)
        return float(losses.whole().mean())

    def _values(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        """The value of the state from which each labelled token was sampled."""
        labelled = np.flatnonzero(labels.numpy() != IGNORE)
        weight, bias = self._head
        with full_precision():
            states = paddle.gather(hidden, paddle.to_tensor(labelled if len(labelled) else [0])).astype("float32")
            # Without the scale, an Adam step would move the value in proportion to the model's width.
            values = states @ weight * hidden.shape[1] ** -0.5 + bias
        return values if len(labelled) else values * 0
