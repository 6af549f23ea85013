"""PPO's critic: a second adapter on the policy's layers, with a value head."""

from contextlib import AbstractContextManager

import numpy as np
import paddle

from loraga.compat.layers import full_precision, set_parameter
from loraga.config.method import lora_scaling
from loraga.config.rl import PPOConfig
from loraga.data.batches.rows import IGNORE
from loraga.factors.methods import standard_factors
from loraga.job.run import Run
from loraga.model.build import add_adapter, using_adapter
from loraga.objective import measure_labels
from loraga.parallel.batches import MicroBatch
from loraga.parallel.placement import Placement
from loraga.tensor_file import Shape
from trainer.rl.objectives import Experience, ValueLoss, gae, standardized

_ADAPTER = "critic"


class Critic:
    def __init__(self, run: Run, config: PPOConfig, targets: dict[str, Shape]) -> None:
        self._config, self._layout = config, run.layout
        self._run, lora_rank = run, config.critic_lora_rank
        sizes = dict.fromkeys(targets, (lora_rank, lora_scaling(config.critic_alpha, lora_rank, config.rslora)))
        own = add_adapter(run.decoder, _ADAPTER, sizes, lora_plus_scale=config.lora_plus_scale)
        factors = standard_factors(targets, lora_rank, config.seed)
        for placement, parameter in own:
            set_parameter(parameter, placement.take_from(factors.__getitem__))
        if self._layout.stage == self._layout.stages - 1:
            shapes = {"weight": (run.plan.model.architecture.hidden_size,), "bias": (1,)}
            zero = paddle.nn.initializer.Constant(0)
            self._head = [paddle.create_parameter(s, "float32", default_initializer=zero) for s in shapes.values()]
            own += [(Placement(f"value_head.{n}", s), p) for (n, s), p in zip(shapes.items(), self._head, strict=True)]
        self.parameters = [(placement.renamed(prefix="critic."), p) for placement, p in own]
        for _, parameter in self.parameters:  # The optimizer makes this relative to the policy's rate.
            parameter.optimize_attr["learning_rate"] *= config.critic_learning_rate

    def active(self) -> AbstractContextManager[None]:
        """In this block, the run's decoder is the critic's."""
        return using_adapter(self._run.decoder, _ADAPTER)

    def judge(self, experience: Experience, batches: list[MicroBatch]) -> tuple[np.ndarray, ValueLoss]:
        """The advantages, standardized over the batch's tokens, and the loss that trains the critic on this batch."""
        config, sample = self._config, experience.sample
        with self.active():
            values = measure_labels(self._run.passes, sample, batches, self._values)
        advantages = gae(experience.rewards, experience.lengths, values, config.gae_gamma, config.gae_lambda)
        returns = values + advantages
        return standardized(advantages), ValueLoss(self._values, sample, values, returns, config.clip_range_value)

    def _values(self, hidden: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
        """The value of the state from which each labelled token was sampled."""
        labelled = np.flatnonzero(batch.labels != IGNORE)
        weight, bias = self._head
        with full_precision():
            states = paddle.gather(hidden, paddle.to_tensor(labelled if len(labelled) else [0])).astype("float32")
            # Without the scale, an Adam step would move the value in proportion to the model's width.
            values = states @ weight * hidden.shape[1] ** -0.5 + bias
        return values if len(labelled) else values * 0
