"""One update of the adapter, which comes out the same in every layout, and the state that a checkpoint keeps of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.distributed.fleet.utils.sequence_parallel_utils import is_sequence_parallel_parameter
from paddle.distributed.sharding import group_sharded_parallel
from paddle.optimizer import AdamW
from paddle.optimizer.lr import LRScheduler
from paddlenlp.trainer import get_scheduler

from loraga.adapter.files import WHITENING_PARTS
from loraga.adapter.live import factor_parameters, set_adapter
from loraga.adapter.merged import row_parameters
from loraga.adapter.optimizer import WhitenedOptimizer
from loraga.adapter.token_rows import HEAD_ROWS, entry_size
from loraga.compat.layers import set_parameter, to_array
from loraga.errors import LoRAGAError
from loraga.job.run import Run
from loraga.job.start import Tuning
from loraga.model.linear import MAIN
from loraga.objective import Objective
from loraga.parallel.batches import MicroBatch
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from loraga.parallel.placement import Placement, is_expert_local
from trainer.banks import Banks, Parameters
from trainer.checkpoints import SavedStep
from trainer.divergence import DivergenceError
from trainer.steps import Steps

Gradients = list[tuple[paddle.Tensor, paddle.Tensor]]  # Each parameter comes with its gradient.

_MOMENTS = ("moment1", "moment2")
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_STEPS_TO_DOUBLE = 2000  # Float16's loss scale doubles after so many steps without an overflow, and halves at one.
# At step t, a row of a token has one of these rates, over √t, times the size of its entries and the schedule's share.
# The first lets a new row leave its twins within a few steps. It serves only where given answers teach such a row.
_NEW_ROW_STEP, _ROW_STEP = 0.1, 0.002


class Optimizer:
    """AdamW or the whitened optimizer, with its schedule, clipping and loss scale. Call its methods on every rank."""

    def __init__(self, run: Run, tuning: Tuning, steps: Steps, critic: Parameters = ()) -> None:
        """The parameters of a `critic` are trained beside the adapter's, at a rate of their own."""
        config, layout = run.plan.config, run.layout
        self._run, self._layout, self._steps = run, layout, steps
        self.tuning = tuning
        is_stage_2 = layout.sharding_degree > 1 and config.sharding == "stage2"
        self._factors, self._critic, self._banks = factor_parameters(run.model), critic, Banks()
        self._rows = row_parameters(run.model)
        # These are the parameters that the passes use. The optimizer sees banks in the place of the factors.
        self._own, self._own_critic = [*self._factors, *self._rows, *critic], critic
        if not is_stage_2:  # There, fleet itself lays the parameters end to end, and hooks each one's gradient.
            self._factors, self._critic = self._banks.join(self._factors), self._banks.join(critic)
        self._row_steps = _row_steps(run)
        self._entry_sizes = [entry_size(run.model.base, is_head=at.name == HEAD_ROWS) for at, _ in self._rows]
        self._trained = [*self._factors, *self._rows, *self._critic]
        # One schedule serves both, and Paddle multiplies its rate by each parameter's.
        for _, parameter in self._critic:
            parameter.optimize_attr["learning_rate"] /= tuning.learning_rate
        self._is_float16 = run.plan.model.amp_dtype == "float16"
        self._loss_scale = config.scale_loss if self._is_float16 else 1.0
        self._steps_at_loss_scale = 0
        self._schedule = self._new_schedule()
        self._clip = _UnscaleAndClip(config.max_grad_norm, layout, [self._critic, self._rows])

        # Paddle refuses an empty list, so a stage without targets gets a parameter that nothing uses.
        self._parameters = [parameter for _, parameter in self._trained] or [paddle.create_parameter([1], "float32")]
        options: dict[str, Any] = {
            "beta1": config.adam_beta1,
            "beta2": config.adam_beta2,
            "epsilon": config.adam_epsilon,
            "weight_decay": config.weight_decay,
            "parameters": self._parameters,
            "grad_clip": self._clip,
        }
        if tuning.whitening is None:
            self._inner = AdamW(self._schedule, **options)
        else:
            self._inner = _BankedWhitenedOptimizer(
                self._factors, run.model, self._schedule, whitening=tuning.whitening, **options
            )

        self._passes, self._wrapped = run.passes, self._inner
        if is_stage_2:
            # This wrapper sends each gradient to its owner during the backward pass, so the passes go through it.
            groups = {"group": layout.sharding_group, "dp_group": layout.dp_group}
            model, self._wrapped, _ = group_sharded_parallel(run.decoder, self._inner, "os_g", **groups)
            self._passes = Passes(model, layout, run.autocast)
        elif run.args.use_hybrid_parallel:
            self._wrapped = fleet.distributed_optimizer(self._inner)

    def _new_schedule(self) -> LRScheduler:
        config, steps = self._run.plan.config, self._steps
        shape = {"num_cycles": config.num_cycles, "lr_end": config.lr_end, "power": config.power}
        return get_scheduler(config.lr_scheduler_type, self.tuning.learning_rate, steps.warmup, steps.total, **shape)

    def add_gradient(self, objective: Objective, batches: list[MicroBatch]) -> float:
        """Run the forward and backward passes of the objective's mean loss, with dropout on. Returns that loss."""
        self._run.decoder.train()
        # The replicas' gradients are averaged later on, and it is their sum that is wanted.
        return objective.backward(self._passes, batches, self._loss_scale * self._layout.replicas)

    def step(self) -> dict[str, float | None]:
        """Update the parameters, and return the step's metrics. In float16, a step that overflows is skipped."""
        metrics: dict[str, float | None] = {"learning_rate": self._inner.get_lr(), "grad_norm": None}
        if self._is_float16:
            metrics["loss_scale"] = self._loss_scale
        self._clip.loss_scale = self._loss_scale
        try:
            with self._banks.filled(), self._at_row_rates():
                self._complete_gradients()
                self._average_and_update()
        except DivergenceError:  # `_UnscaleAndClip` has found a gradient that isn't finite, before any update.
            if not self._is_float16:
                raise
            if self._loss_scale < 2:
                remedy = "Use bf16, or lower learning_rate."
                raise LoRAGAError(f"float16 overflows even without loss scaling. {remedy}") from None
            self._loss_scale, self._steps_at_loss_scale = self._loss_scale / 2, 0
        else:
            metrics["grad_norm"] = self._clip.norm
            self._schedule.step()
            self._steps_at_loss_scale += 1
            if self._is_float16 and self._steps_at_loss_scale == _STEPS_TO_DOUBLE:
                self._loss_scale, self._steps_at_loss_scale = self._loss_scale * 2, 0
        self._clear_gradients()
        return metrics

    def _clear_gradients(self) -> None:
        """Freeing them takes no kernel, but sharding needs them to stay where they are."""
        if self._layout.sharding_degree > 1:
            self._wrapped.clear_grad()
        else:
            self._wrapped.clear_grad(False)

    @contextmanager
    def _at_row_rates(self) -> Iterator[None]:
        """A parameter has one rate, so all its rows step at the largest, and each then keeps its share of that step."""
        peak, step, largest = self.tuning.learning_rate, self._schedule.last_epoch + 1, self._row_steps.max(initial=0)
        for (_, rows), size in zip(self._rows, self._entry_sizes, strict=True):
            # Paddle multiplies the schedule's rate by each parameter's, so the peak rate is divided out.
            rows.optimize_attr["learning_rate"] = float(largest * size / math.sqrt(step) / peak) if peak else 0.0
        starts = [(rows, rows.detach().clone()) for _, rows in self._rows if (self._row_steps < largest).any()]
        yield
        for rows, start in starts:
            shares = paddle.to_tensor(self._row_steps[:, None] / largest, "float32")
            rows.set_value(start + (rows.detach() - start) * shares)

    @paddle.no_grad()
    def _complete_gradients(self) -> None:
        """Make each gradient ready for the replicas' average."""
        if self._layout.stages > 1:
            self._run.decoder.allreduce_shared_weight_gradients()
        for placement, parameter in self._trained:
            gradient = parameter._grad_ivar()
            if placement.expert_local:  # It already holds every replica's part, and is left out of the average.
                gradient.scale_(1 / self._layout.replicas)
            if gradient is not None and is_sequence_parallel_parameter(parameter):
                dist.all_reduce(gradient, group=self._layout.tp_group)  # Each shard has seen other tokens.

    def _average_and_update(self) -> None:
        if self._layout.sharding_degree > 1:  # Fleet averages each gradient on the rank that updates its parameter.
            self._wrapped.step()
            return
        is_hybrid = self._wrapped is not self._inner
        if self._layout.dp_degree > 1:
            shared = [parameter for placement, parameter in self._trained if not placement.expert_local]
            fused_allreduce_gradients(shared, fleet.get_hybrid_communicate_group() if is_hybrid else None)
        if is_hybrid:
            self._wrapped._step(self._parameters)  # Its `step` would also average experts that differ by replica.
        else:
            self._inner.step()

    def record(self) -> dict[str, Any]:
        """The numbers that a checkpoint keeps."""
        record: dict[str, Any] = {"scheduler_step": self._schedule.last_epoch}
        if self._is_float16:
            record.update(loss_scale=self._loss_scale, steps_at_loss_scale=self._steps_at_loss_scale)
        return record

    def pieces(self) -> list[tuple[Placement, np.ndarray]]:
        """This process's parts of the tensors that a checkpoint keeps beside the adapter."""
        layout, pieces = self._layout, []
        for placement, tensor in self._accumulators():
            if layout.dp_rank == 0 or placement.expert_local:
                values = tensor.numpy()
                if placement.members and values.ndim == 1:  # The members of a stack share their powers.
                    values = np.tile(values, (len(placement.members), 1))
                pieces.append((placement, values))
        return pieces + [(at, to_array(parameter)) for at, parameter in self._own_critic if layout.has_first_copy(at)]

    def whitening_pieces(self) -> list[tuple[Placement, np.ndarray]] | None:
        """This process's part of the whitening, if there is one. With it, a checkpoint resumes without init/."""
        whitening = self.tuning.whitening
        if whitening is None:
            return None
        own = [name for at, _ in self._factors if self._layout.has_first_copy(at) for name in at.names]
        names = [f"{factor}.{part}" for factor in own for part in (*WHITENING_PARTS, "first_step")]
        return [(Placement(name, whitening[name].shape), whitening[name]) for name in names if name in whitening]

    def restore(self, checkpoint: SavedStep) -> None:
        """Take the parameters and the state of a checkpoint."""
        stored, training = checkpoint.optimizer_state, checkpoint.training
        set_adapter(self._run.model, checkpoint.adapter)
        for placement, parameter in self._own_critic:
            set_parameter(parameter, placement.take_from(stored.__getitem__))
        for placement, tensor in self._accumulators():
            values = placement.take_from(stored.__getitem__)
            tensor.set_value(np.array(values[0] if values.ndim > tensor.ndim else values))
        self._schedule.step(training.scheduler_step)
        if self._is_float16 and training.loss_scale:
            self._loss_scale = training.loss_scale
            self._steps_at_loss_scale = training.steps_at_loss_scale

    def copy_parameters(self) -> list[np.ndarray]:
        return [to_array(parameter) for _, parameter in self._own]

    def start_again(self, parameters: list[np.ndarray], learning_rate: float) -> None:
        """Return to the state before the first step, with what `copy_parameters` gave and another peak rate."""
        with self._banks.filled():
            self._clear_gradients()
        if isinstance(self._inner, WhitenedOptimizer):
            self._inner.expect_first_step()
        for (_, parameter), value in zip(self._own, parameters, strict=True):
            set_parameter(parameter, value)
        starts = {"beta1_pow_acc": self._inner._beta1, "beta2_pow_acc": self._inner._beta2}
        for placement, tensor in self._accumulators():
            tensor.set_value(np.full(tensor.shape, starts.get(placement.name.rpartition(".")[2], 0), np.float32))
        for _, parameter in self._critic:  # The critic's rate is a multiple of the policy's, and must stay as it is.
            parameter.optimize_attr["learning_rate"] *= self.tuning.learning_rate / learning_rate
        self.tuning = replace(self.tuning, learning_rate=learning_rate)
        self._schedule = self._new_schedule()
        self._inner.set_lr_scheduler(self._schedule)

    def _accumulators(self) -> Iterator[tuple[Placement, paddle.Tensor]]:
        """This process's part of Adam's state, under the factors' names. Paddle's own names shift with the layout."""
        owned = self._trained
        if self._layout.sharding_degree > 1:
            owned = [(at, p) for at, p in owned if self._wrapped._param2rank[p.name] == self._layout.sharding_rank]
        if self._inner.helper is None:  # Paddle makes it in the first step.
            self._inner.helper = paddle.base.layer_helper.LayerHelper(type(self._inner).__name__)
        block = paddle.base.framework.default_main_program().global_block()
        self._inner._create_accumulators(block, [parameter for _, parameter in owned])
        for placement, parameter in owned:
            for kind in _MOMENTS:
                yield placement.renamed(suffix=f".{kind}"), self._inner._get_accumulator(kind, parameter)
            for kind in _POWERS:
                scalar = replace(placement.renamed(suffix=f".{kind}"), shape=(1,), axis=None, indices=None)
                yield scalar, self._inner._get_accumulator(kind, parameter)


class _BankedWhitenedOptimizer(WhitenedOptimizer):
    """It steps these `factors`, which are banks of the model's own."""

    def __init__(self, factors: Parameters, *args: Any, **options: Any) -> None:
        self._banked = factors
        super().__init__(*args, **options)

    def _factors(self, model: paddle.nn.Layer) -> Parameters:
        return self._banked


def _row_steps(run: Run) -> np.ndarray:
    """The step size of each token that has rows. One that an earlier run has trained needs no large steps."""
    is_new = np.isin(run.decoder.token_ids.get(MAIN, ()), list(run.new_token_ids))
    return np.where(is_new & (run.plan.config.imitation != "none"), _NEW_ROW_STEP, _ROW_STEP)


class _UnscaleAndClip(paddle.nn.clip.ClipGradBase):
    """Removes the loss scale, and clips by the norm of the whole model's gradient. Unlike fleet's, it keeps the norm.

    Paddle calls it within the optimizer's step, after the average, with the gradients that this rank updates.
    """

    def __init__(self, threshold: float, layout: Layout, apart: Sequence[Parameters]) -> None:
        """Each group of parameters in `apart` is clipped by a norm of its own. The norm that is kept is the others'."""
        super().__init__()
        self.loss_scale, self.norm = 1.0, 0.0
        self._threshold, self._layout = threshold if threshold > 0 else math.inf, layout
        self._group_count = 1 + len(apart)
        self._groups = {parameter.name: number for number, group in enumerate(apart, 1) for _, parameter in group}

    @paddle.no_grad()
    def _dygraph_clip(self, params_grads: Gradients) -> Gradients:
        layout = self._layout
        present = [(parameter, gradient) for parameter, gradient in params_grads if gradient is not None]
        squares = [[paddle.zeros([])] for _ in range(self._group_count)]
        for parameter, gradient in present:
            is_first_copy = layout.dp_rank == 0 or is_expert_local(parameter)
            is_first_copy &= getattr(parameter, "is_firstly_shared", True)
            if is_first_copy and (parameter.is_distributed or layout.tp_rank == 0):
                squares[self._groups.get(parameter.name, 0)].append(paddle._C_ops.squared_l2_norm(gradient).reshape([]))
        totals = paddle.stack([paddle.stack(part).astype("float64").sum() for part in squares])
        norms = [math.sqrt(total) / self.loss_scale for total in layout.sum_over_world(totals)]
        if not math.isfinite(sum(norms)):
            raise DivergenceError("the gradient is NaN or infinite")
        self.norm = norms[0]
        scales = [(self._threshold / norm if norm > self._threshold else 1) / self.loss_scale for norm in norms]
        if set(scales) == {1}:
            return params_grads
        return [(parameter, grad * scales[self._groups.get(parameter.name, 0)]) for parameter, grad in present]
