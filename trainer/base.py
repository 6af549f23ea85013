"""PaddleNLP's training loop, made independent of the layout.

The loop and AdamW are the stock ones. This class replaces how the loss is
normalized, what is logged and how checkpoints are stored.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler
from paddlenlp.trainer import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerControl,
)
from paddlenlp.trainer import trainer as stock_trainer

from loraga import console
from loraga.adapter.layers import applied_init
from loraga.adapter.live import factor_parameters, set_factors
from loraga.adapter.optimizer import WhitenedOptimizer
from loraga.compat.layers import KeepsFloat32, set_parameter
from loraga.compat.patching import overridden
from loraga.errors import JobFailedError, LoRAGAError
from loraga.job.run import Run
from loraga.job.tuning import Tuning
from loraga.launch.launcher import TERMINATED
from loraga.launch.preemption import DeferredSigterm
from loraga.parallel.passes import Batch, Passes
from loraga.parallel.placement import Placement
from loraga.report.summary import keys_of_rate
from trainer.checkpoints import Checkpoints
from trainer.divergence import DivergenceError
from trainer.events import Events
from trainer.loss_scale import agree_on_overflows, checked_loss_scale
from trainer.metrics import METRICS, MetricsLog
from trainer.optimizer import AdamState, GlobalNormClip, settle_expert_gradients, whitening_pieces
from trainer.plan import TrainingPlan
from trainer.results import Results

_MOST_HALVINGS = 4  # An automatic rate that diverges at a sixteenth of its size is not the cause.


class AdapterTrainer(KeepsFloat32, Trainer):
    """A subclass supplies `epoch_batches`, `summed_loss` and, if it has evaluation data, `measure`."""

    control: TrainerControl
    optimizer: Optimizer
    lr_scheduler: LRScheduler
    steps_per_batch = 1  # So many steps train on one batch, and a checkpoint between them could not resume it.

    def __init__(
        self, run: Run, checkpoints: Checkpoints, tuning: Tuning, steps_per_epoch: int, *, eval_digest: str | None
    ) -> None:
        """`eval_digest` identifies the evaluation data, if there is any."""
        run.args.learning_rate, self._tuning = tuning.learning_rate, tuning
        self._events = Events(self)
        super().__init__(model=run.model, args=run.args, callbacks=[self._events])
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.run, self.config, self.layout = run, run.plan.config, run.layout
        assert isinstance(run.plan, TrainingPlan)
        self.headline = run.plan.headline
        self.train_dataset = range(steps_per_epoch)  # the stock loop only asks for its length
        self.evaluates = eval_digest is not None
        self.step_metrics: dict[str, Any] = {}
        # These are trained and checkpointed beside the adapter.
        self.critic_parameters: list[tuple[Placement, paddle.Tensor]] = []
        self.saved_step: int | None = None  # of the last checkpoint that this trainer wrote
        self.sigterm = DeferredSigterm()
        self._checkpoints = checkpoints
        self._steps_per_epoch = steps_per_epoch
        self._pending: list[Batch] = []
        self._loss_shares: list[paddle.Tensor] = []
        self._passes: Passes | None = None
        self._adam: Any = None
        self._is_wrapped = False
        self._checked_result: int | None = None  # The weights of this step have been found fit to be the result.
        resume = checkpoints.resume
        self._sound_step = resume.step if resume else 0  # A run that diverges goes back to here.
        # A best step counts only against steps with the same metric and evaluation data.
        self._best_metric_key = [self.args.metric_for_best_model, self.args.greater_is_better, eval_digest]
        self.best: dict[str, Any] | None = resume.training.get("best") if resume else None
        # A run's last checkpoint may be written before its last evaluation, so its record can't say if it is the best.
        self._may_resume_at_best = bool(resume and resume.step == resume.training["last_step"])
        if self.best and self.best["metric_key"] != self._best_metric_key and self.config.do_train:
            console.warn("the metric or the evaluation data changed, so only later steps can be the best one")
            self.best, self._may_resume_at_best = None, False
        self._best_when_sound = self.best
        path = checkpoints.folder / METRICS
        with self.layout.all_or_raise():
            if self.layout.is_first and self.config.do_train:
                checkpoints.begin()
            writes = self.layout.is_first and (self.config.do_train or not path.exists())
            self.metrics = MetricsLog(path, checkpoints.own_step, writes=writes)
            self.results = Results(run, checkpoints.folder, resume.folder if resume else None)
        self.held_step = resume.step if resume else 0  # of the weights that `fit` leaves in the model

    def epoch_batches(self, epoch: int) -> Iterator[tuple[list[Batch], int]]:
        """For each step, this replica's micro-batches and the count that the global loss is divided by."""
        raise NotImplementedError

    def summed_loss(self, output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        raise NotImplementedError

    def measure(self) -> dict[str, float]:
        """The `eval_*` metrics of the present weights."""
        raise NotImplementedError

    def check_step(self, loss: float) -> None:
        """Raise `DivergenceError` if the step whose gradient has just been taken shows that the run has diverged."""

    def check_weights(self, step: int, *, is_result: bool) -> bool:
        """Whether the present weights, those of `step`, are sound enough to be the result.

        It raises `DivergenceError` if they are to be the result and are not, or are unfit even for a checkpoint.
        """
        return True

    def fit(self, last_step: int) -> None:
        """Train up to `last_step`, evaluate, and write `adapter/`."""
        resume = self._checkpoints.resume
        if resume:
            set_factors(self.model, resume.adapter.factors)
            self.state.global_step = resume.step
        if not self.config.do_train:
            if self.evaluates:
                self.evaluate()
            return
        try:
            if self.state.global_step < last_step:
                self._train_with_retries(last_step)
            self.evaluate_once()
            self.held_step = self._take_best(last_step) if self.config.load_best_model_at_end else last_step
            self._check_result(self.held_step)
        except DivergenceError as error:
            raise LoRAGAError(f"the run has diverged, so no adapter was saved: {error}. {self._remedy()}") from None
        self._checkpoints.save(self.run, self.held_step, self._record())
        with self.layout.all_or_raise():
            self.results.plot(self.metrics.lines, self.headline)
            if self.layout.is_first:
                self._checkpoints.finish()

    def _remedy(self) -> str:
        if self.config.learning_rate != "auto":
            return "Lower learning_rate. Or remove it, to have one measured in a new output_dir."
        keys = keys_of_rate(self.config.optim, applied_init(self.model))
        return f"Lower learning_rate to a number below {self._tuning.learning_rate:g}, with {keys}."

    def _train_with_retries(self, last_step: int) -> None:
        """If an automatic rate diverges, go back to the last sound checkpoint, or to the start, and halve it."""
        halvings = _MOST_HALVINGS if self.config.learning_rate == "auto" else 0
        trained = factor_parameters(self.model) + self.critic_parameters
        start = [(parameter, parameter.numpy()) for _, parameter in trained] if halvings else []
        try:
            for halvings_left in range(halvings, -1, -1):
                try:
                    self._train_once(last_step)
                    break
                except DivergenceError as error:
                    rate = self._tuning.learning_rate / 2
                    is_too_low = self.config.lr_scheduler_type == "polynomial" and rate <= self.config.lr_end
                    if not halvings_left or is_too_low:
                        raise
                    step = self.go_back(start, rate)
                    console.say(f"The run has diverged: {error}. It goes back to step {step}, at the rate {rate:g}.")
            self.stop_if_preempted()
        except Exception:
            self.sigterm.has_arrived = False  # The run ends anyway, and should get to say why.
            raise
        finally:
            self.sigterm.end()

    def _train_once(self, last_step: int) -> None:
        resume = self._checkpoints.resume
        # The stock loop would send every rank a pickle of the checkpoint's state, which each has read itself.
        with overridden(stock_trainer, distributed_file=str, distributed_isfile=os.path.isfile):
            self.train(resume_from_checkpoint=str(resume.folder) if resume else None)
        # Only a checkpoint can be trained further. It comes first, since an evaluation may fail.
        if self.config.save_strategy != "no" and self.saved_step != last_step:
            self._save_checkpoint(self.model)
        elif self.config.save_strategy == "no":
            self._check_result(last_step)

    def go_back(self, start: list[tuple[paddle.Tensor, np.ndarray]], rate: float) -> int:
        """Prepare to train again at `rate`, from the last sound checkpoint or else from `start`. Returns that step."""
        self._events.close_bar()
        self.optimizer.clear_grad()
        step = self._sound_step
        self.saved_step, self.best = step or None, self._best_when_sound
        with self.layout.all_or_raise():
            if self.layout.is_first:
                self._checkpoints.remove_after(step)
            if step > self.held_step:
                self._checkpoints.resume = self._checkpoints.open_step(step)
            if resume := self._checkpoints.resume:  # The loop loads the rest of it.
                set_factors(self.model, resume.adapter.factors)
            else:
                for parameter, value in start:
                    set_parameter(parameter, value)
                self._adam_state().reset()
            self.metrics.forget_after(step)
        for _, parameter in self.critic_parameters:  # The critic's rate is a multiple of the policy's, and must stay.
            parameter.optimize_attr["learning_rate"] *= self._tuning.learning_rate / rate
        self._tuning = replace(self._tuning, learning_rate=rate)
        self.args.learning_rate, self.lr_scheduler = rate, None  # The loop makes a new schedule.
        return step

    def _check_result(self, step: int) -> None:
        if self._checked_result != step:
            self.check_weights(step, is_result=True)
            self._checked_result = step

    def _take_best(self, last_step: int) -> int:
        """Give the model the best checkpoint's factors, and return its step."""
        self._note_best()
        step = self.best["step"] if self.best else last_step
        if step != last_step:
            with self.layout.all_or_raise():
                set_factors(self.model, self._checkpoints.open_step(step).adapter.factors)
        return step

    def evaluate_start(self) -> None:
        """Evaluate the weights that the loop starts from, if they are the init or may be the best so far."""
        if self.state.global_step == 0:
            self.evaluate_once()
        elif self._may_resume_at_best and self.args.metric_for_best_model and self.evaluates:
            self._may_resume_at_best = False
            self.evaluate()
            self._note_best()
            self._best_when_sound = self.best

    def stop_if_preempted(self) -> None:
        """If any rank has been sent SIGTERM, all save the steps so far and end. Call it between steps."""
        if not self.layout.sum_over_world([float(self.sigterm.has_arrived)])[0]:
            return
        step = self.state.global_step
        if step not in (self.saved_step, self.held_step):
            self.write_checkpoint(is_sound=False)  # There may be no time to check it.
        kept = f" Step {step} is saved, and the same command resumes from it." if step else ""
        raise JobFailedError(TERMINATED, f"terminated by SIGTERM.{kept}")

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        step = self.state.global_step  # An epoch's last step may still have an evaluation to come.
        if step % self._steps_per_epoch and not step % self.steps_per_batch:
            self.stop_if_preempted()

    # The loss

    def get_train_dataloader(self) -> "_Loader":
        def micro_batches() -> Iterator[Batch]:
            for batches, count in self.epoch_batches(self.state.global_step // self._steps_per_epoch):
                yield from (batch | {"count": count} for batch in batches)

        return _Loader(micro_batches, self._steps_per_epoch * self.args.gradient_accumulation_steps)

    def _share(self, output: paddle.Tensor, labels: paddle.Tensor, count: int) -> paddle.Tensor:
        """A micro-batch's part of the step's loss, times the replica count, which fleet divides by."""
        share = self.summed_loss(output, labels) / count
        self._loss_shares.append(share.detach())
        return share * self.layout.replicas

    def scaled(self, loss: paddle.Tensor) -> paddle.Tensor:
        return self.scaler.scale(loss) if self.do_grad_scaling else loss

    def compute_loss(self, model: nn.Layer, inputs: Batch, return_outputs: bool = False) -> paddle.Tensor:
        output = model(
            input_ids=inputs["input_ids"], position_ids=inputs["position_ids"], label_rows=inputs["label_rows"]
        )
        return self._share(output, inputs["labels"], inputs["count"]) * self.args.gradient_accumulation_steps

    def training_step(self, model: nn.Layer, inputs: Batch, step_control: int = 0) -> paddle.Tensor:
        self._pending.append(inputs)
        if self.layout.stages == 1:
            super().training_step(model, inputs)
        if len(self._pending) < self.args.gradient_accumulation_steps:
            return paddle.zeros([])
        if self.layout.stages > 1:
            model.train()
            self.passes.run(
                self._pending,
                lambda output, labels: self.scaled(self._share(output, labels, inputs["count"])),
                backward=True,
            )
        if self.run.plan.model.architecture.experts:
            settle_expert_gradients(self._trained, self.layout)
        if self.layout.world_size > 1 and not self.args.use_hybrid_parallel:
            fused_allreduce_gradients([p for placement, p in self._trained if not placement.expert_local], None)
        (loss,) = self.layout.sum_over_world([float(sum(self._loss_shares)) if self.layout.tp_rank == 0 else 0.0])
        self._pending, self._loss_shares = [], []
        if math.isfinite(loss):
            self.check_step(loss)
        elif not self.do_grad_scaling:
            raise DivergenceError(f"the loss is {loss} at step {self.state.global_step + 1}")
        if self.do_grad_scaling:
            self.step_metrics["loss_scale"] = checked_loss_scale(self.scaler)
        self.step_metrics |= {"loss": loss, "learning_rate": self._get_learning_rate()}
        return paddle.to_tensor(loss)

    @property
    def passes(self) -> Passes:
        if self._passes is None:
            schedule = self.model_wrapped if self.model_wrapped is not self.model else None
            self._passes = Passes(self.run.decoder, self.autocast_smart_context_manager, schedule)
        return self._passes

    def _wrap_model(self, model: nn.Layer, training: bool = True) -> nn.Layer:
        # Plain replicas sum their few gradients once a step. DataParallel would also broadcast the base,
        # and on CPU give up on a replica that is 30 seconds behind.
        if not self.args.use_hybrid_parallel or self._is_wrapped:
            return model
        self._is_wrapped = True
        return super()._wrap_model(model, training)

    # The optimizer

    def create_optimizer(self, lr_scheduler: LRScheduler | None = None) -> Optimizer:
        if self._adam is not None:  # The run has gone back, and fleet's wrappers hold this optimizer.
            self._adam.set_lr_scheduler(lr_scheduler)
            return self._adam
        # Given the frozen weights too, sharding would allocate and reduce gradients for them. A stage
        # without targets gets a parameter that nothing uses, as Paddle refuses an empty list.
        self._trained = factor_parameters(self.model) + self.critic_parameters
        factors = [parameter for _, parameter in self._trained]
        self.optimizer_grouped_parameters = factors or [paddle.create_parameter([1], "float32")]
        if self._tuning.whitening is not None:
            self.optimizer = WhitenedOptimizer(
                self.model,
                lr_scheduler or self.lr_scheduler,
                beta1=self.args.adam_beta1,
                beta2=self.args.adam_beta2,
                epsilon=self.args.adam_epsilon,
                weight_decay=self.args.weight_decay,
                parameters=self.optimizer_grouped_parameters,
                whitening=self._tuning.whitening,
            )
        self._adam = super().create_optimizer(lr_scheduler)  # This makes AdamW, if there is no optimizer yet.
        critic = [parameter for _, parameter in self.critic_parameters]
        self._clip = GlobalNormClip(self.args.max_grad_norm, self.layout, critic, may_overflow=self.do_grad_scaling)
        self._adam._grad_clip = self._clip
        if self.do_grad_scaling:
            agree_on_overflows(self.scaler, self.layout)
        return self._adam

    def _adam_state(self) -> AdamState:
        return AdamState(self._adam, self.optimizer, self._trained, self.layout)

    # Logging

    def log(self, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:  # the stock loop gives a mean since the last log, and the next step's rate
            logs |= self.step_metrics | {"grad_norm": self._clip.norm}
            self.metrics.record(self.state.global_step, {key: logs[key] for key in (*self.step_metrics, "grad_norm")})
        super().log(logs, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.model.eval()
        metrics = self.measure() | self.results.generated_metrics()
        self.metrics.record(self.state.global_step, metrics)
        self.results.report(self.state.global_step, metrics)
        if self.is_in_train:
            self.log(dict(metrics))
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _evaluation_now(self) -> dict[str, Any] | None:
        line = self.metrics.lines[-1] if self.metrics.lines else {}
        return line if line.get("step") == self.state.global_step and f"eval_{self.headline}" in line else None

    def evaluate_once(self) -> None:
        if self.evaluates and self._evaluation_now() is None:
            self.evaluate()

    # Checkpoints

    def _note_best(self) -> None:
        if self.args.metric_for_best_model and (line := self._evaluation_now()):
            value = line["eval_" + self.args.metric_for_best_model.removeprefix("eval_")]
            if self.best is None or (value - self.best["value"]) * (1 if self.args.greater_is_better else -1) > 0:
                self.best = {"step": line["step"], "value": value, "metric_key": self._best_metric_key}

    def _record(self) -> dict[str, Any]:
        """What this trainer adds to the record of a checkpoint or the final adapter."""
        return {"best": self.best, "learning_rate": self._tuning.learning_rate, "auto_rate": self._tuning.auto_rate}

    def _save_checkpoint(self, model: nn.Layer, metrics: dict[str, float] | None = None) -> None:
        """None is written of weights that have diverged."""
        step = self.state.global_step
        may_take_earlier = self.config.load_best_model_at_end and self._sound_step > 0
        is_result = step == self.state.max_steps and not may_take_earlier
        self.write_checkpoint(is_sound=self.check_weights(step, is_result=is_result))
        if is_result:
            self._checked_result = step

    def write_checkpoint(self, *, is_sound: bool) -> None:
        self._note_best()
        if is_sound:
            self._sound_step, self._best_when_sound = self.state.global_step, self.best
        kept = {self._sound_step, *(best["step"] for best in (self.best, self._best_when_sound) if best)}
        extra = self._record() | {"scheduler_step": self.lr_scheduler.last_epoch}
        if self.do_grad_scaling:
            extra |= {"loss_scale": float(self.scaler._scale), "steps_at_loss_scale": self.scaler._incr_count}
        critic = [
            (placement, p.numpy()) for placement, p in self.critic_parameters if self.layout.has_first_copy(placement)
        ]
        pieces = self._adam_state().pieces() + critic
        if self._tuning.whitening is not None:
            pieces += whitening_pieces(self._tuning.whitening, factor_parameters(self.model), self.layout)
        self._checkpoints.save(self.run, self.state.global_step, extra, pieces, asdict(self.state), kept)
        self.saved_step = self.state.global_step

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if resume := self._checkpoints.resume:
            stored = resume.optimizer_state
            self._adam_state().restore(stored)
            for placement, parameter in self.critic_parameters:
                set_parameter(parameter, placement.take(stored[placement.name]))
            self.lr_scheduler.step(resume.training["scheduler_step"])
            if self.do_grad_scaling and "loss_scale" in resume.training:
                self.scaler.set_init_loss_scaling(resume.training["loss_scale"])
                self.scaler._incr_count = resume.training.get("steps_at_loss_scale", 0)

    def _load_from_checkpoint(self, resume_from_checkpoint: str | None = None) -> None:
        """`fit` has set the factors."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Each step seeds its own dropout."""


class _Loader:
    def __init__(self, start: Callable[[], Iterator[Batch]], length: int) -> None:
        self._start, self._length = start, length

    def __iter__(self) -> Iterator[Batch]:
        return self._start()

    def __len__(self) -> int:
        return self._length
