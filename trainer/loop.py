"""The course of a training run, whatever it trains on: steps, evaluations, checkpoints and the result.

A subclass has the loop over its batches, in `train`. For each step it calls `forward_backward` and then `update`.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from loraga import console, seeding
from loraga.adapter.layers import applied_init
from loraga.adapter.live import set_adapter, set_factors
from loraga.adapter.records import Best, Progress
from loraga.adapter.token_rows import name_tokens, unlearned_labels, unlearned_tokens
from loraga.compat.patching import do_nothing
from loraga.data.batches.rows import Sample
from loraga.errors import InputError, JobFailedError, LoRAGAError
from loraga.job.run import Run
from loraga.job.start import Tuning, initialize, tune
from loraga.launch.launcher import TERMINATED, DeferredSigterm
from loraga.model.linear import MAIN
from loraga.objective import Objective
from loraga.parallel.batches import MicroBatch
from loraga.report.summary import keys_of_rate
from trainer.banks import Parameters
from trainer.divergence import DivergenceError
from trainer.drift import Drift
from trainer.metrics import is_lower_better
from trainer.optimizer import Optimizer
from trainer.output_folder import OutputFolder
from trainer.plan import TrainingPlan
from trainer.results import Results

_MOST_HALVINGS = 4  # An automatic rate that diverges at a sixteenth of its size is not the cause.


class AdapterTrainer(ABC):
    """A subclass's constructor calls `start_adapter` and `make_optimizer`. Call all methods on every rank."""

    optimizer: Optimizer  # A run that only evaluates has none.
    results: Results
    _bar: tqdm

    def __init__(self, run: Run, output: OutputFolder, eval_digest: str | None) -> None:
        """`eval_digest` identifies the held-out data, if there is any."""
        assert isinstance(run.plan, TrainingPlan)
        self.run, self.plan, self.config, self.layout = run, run.plan, run.plan.config, run.layout
        self.output = output
        self.last_step = run.plan.steps.total
        self.step = output.resume.step if output.resume else 0  # The model's present weights have had so many updates.
        self.after_step: list[Callable[[], None]] = []  # A benchmark can watch the run through these.
        self._has_held_out = eval_digest is not None
        self.drift = Drift(run)
        self._sigterm = DeferredSigterm()
        self._saved_step = self.step  # The weights of this step are on disk, so they need no checkpoint.
        self._checked_step: int | None = None  # The weights of this step have been found fit to be the result.
        self._best = _BestStep(run.plan, output, eval_digest)
        # A run that diverges goes back to its last checkpoint that passed `check_weights`, and to the best until then.
        self._fallback_step, self._best_at_fallback = self.step, self._best.record
        self._start_rows()

    @abstractmethod
    def train(self) -> None:
        """Train from `step` up to `last_step`."""

    @abstractmethod
    def measure(self, may_stop: Callable[[], None]) -> dict[str, float]:
        """The `eval_*` metrics of the present weights. It calls `may_stop` before each part of the held-out rows."""

    def check_weights(self, *, is_result: bool) -> bool:
        """Whether the present weights are sound enough to be the result.

        It raises `DivergenceError` if they are to be the result and are not, or are unfit even for a checkpoint.
        """
        return True

    # Before the first step

    def _start_rows(self) -> None:
        """A resumed run has rows for the tokens of its checkpoint. A new one looks for labels that need them."""
        config, resume, tokenizer = self.config, self.output.resume, self.plan.encoder.tokenizer
        ids: Sequence[int] = resume.adapter.rows.ids if resume and resume.adapter.rows else ()
        inherited = self.plan.inherited_rows if config.do_train or not resume else None
        if not resume and config.do_train and config.train_unlearned_tokens and self.plan.needs_answers:
            with self.layout.all_or_raise():
                unlearned = unlearned_labels(self.run.model.base, self.plan.steps.rows)
            ids = sorted(set(unlearned).difference(tokenizer.new_ids, inherited.ids if inherited else ()))
            if ids:
                console.say(
                    f"The base model never learned {name_tokens(ids, tokenizer)}, so this run also trains those rows "
                    "of the embedding and the head (train_unlearned_tokens)."
                )
        self.run.start_rows(ids, inherited)
        if config.do_train and not self.plan.needs_answers:
            self._warn_of_unlearned_ends()

    def _warn_of_unlearned_ends(self) -> None:
        """A policy learns only from tokens that it samples, so it can't learn such an end token by itself."""
        base, encoder = self.run.model.base, self.plan.encoder
        ends = set(encoder.turn_end_ids).difference(self.run.decoder.token_ids.get(MAIN, ()))
        if unlearned := ends and unlearned_tokens(base, np.array(sorted(ends))):
            console.warn(
                f"the base model never learned {name_tokens(unlearned, encoder.tokenizer)}, so its answers won't stop. "
                "Teach it the template with `loraga sft` first, and name that run in init_adapter_path."
            )

    def start_adapter(self, objective_on: Callable[[Sample], Objective] | None = None, *, afresh: bool = False) -> None:
        """Apply the start that the resumed checkpoint holds, `init_adapter_path`, the stored init, or a new one."""
        resume, start = self.output.resume, self.plan.start
        if start:
            self.run.keep_start(start.adapter)
        if resume:
            self.run.start_from(resume.init())
        elif start:
            self.run.start_from(start.adapter.as_init())
            set_factors(self.run.model, start.adapter.factors)
        elif not self.config.do_train and self.config.loraga_init_path is None:  # B stays zero.
            console.say("There is no trained adapter in output_dir, so this evaluates the base model.")
        else:
            initialize(self.run, self.output.work_dir, objective_on, afresh=afresh)

    def make_optimizer(self, draw: Callable[[], Sample], critic: Parameters = ()) -> None:
        """Its rate and whitening are measured on the rows of `draw`, unless the resumed checkpoint has them."""
        config, resume = self.config, self.output.resume
        if not config.do_train:
            return
        if resume is None:
            tuning = tune(self.run, self.output.work_dir, draw)
        else:
            whitening = resume.whitening
            if config.learning_rate == "auto":
                tuning = Tuning(resume.training.learning_rate, resume.training.auto_rate, whitening)
                console.say(f"learning_rate: auto keeps the checkpoint's {tuning.learning_rate:g}.")
            else:
                tuning = Tuning(config.learning_rate, None, whitening)
        if config.lr_scheduler_type == "polynomial" and config.lr_end >= tuning.learning_rate:
            raise InputError(f"lr_end must be below learning_rate, for which auto chose {tuning.learning_rate:g}")
        self.run.args.learning_rate = tuning.learning_rate  # The loggers record these arguments.
        self.optimizer = Optimizer(self.run, tuning, self.plan.steps, critic)

    # The run

    def fit(self) -> None:
        """Train, evaluate, and write `adapter/`. Afterwards the model holds that result, and `step` is its step."""
        resume, self.results = self.output.resume, Results(self.run, self.output)
        if not self.config.do_train:
            if resume:
                set_adapter(self.run.model, resume.adapter)
            self._evaluate_once()
            return
        if resume:
            self.optimizer.restore(resume)
        try:
            with self.results.reporting():
                if self.step < self.last_step:
                    self._evaluate_start()
                    self._train_with_retries()
                self._evaluate_once()
            if self.config.load_best_model_at_end:
                self._take_best()
            self._check_result()
        except DivergenceError as error:
            raise LoRAGAError(f"the run has diverged, so no adapter was saved: {error}. {self._remedy()}") from None
        self.output.save(self.run, self._progress())
        with self.layout.all_or_raise():
            if self.layout.is_first:
                self.results.plot()
                self.output.finish()

    def _train_with_retries(self) -> None:
        """If an automatic rate diverges, go back to the last sound checkpoint, or to the start, and halve it."""
        halvings_left = _MOST_HALVINGS if self.config.learning_rate == "auto" else 0
        first_step, start = self.step, self.optimizer.copy_parameters() if halvings_left else []
        self._sigterm.begin()
        try:
            while True:
                self._bar = console.progress(
                    "Training", self.last_step, "step", hidden=self.config.disable_tqdm, done=self.step
                )
                try:
                    with self._bar:
                        return self.train()
                except DivergenceError as error:
                    rate = self.optimizer.tuning.learning_rate / 2
                    is_too_low = self.config.lr_scheduler_type == "polynomial" and rate <= self.config.lr_end
                    if not halvings_left or is_too_low:
                        raise
                    halvings_left -= 1
                    self.optimizer.start_again(start, rate)
                    self._go_back(first_step)
                    console.say(
                        f"The run has diverged: {error}. It goes back to step {self.step}, at the rate {rate:g}."
                    )
        except Exception:
            self._sigterm.has_arrived = False  # The run ends anyway, and should get to say why.
            raise
        finally:
            self._sigterm.end()

    def _go_back(self, first_step: int) -> None:
        self.step = self._saved_step = self._fallback_step
        self._best.record = self._best_at_fallback
        with self.layout.all_or_raise():
            if self.layout.is_first:
                self.output.remove_after(self.step)
            checkpoint = self.output.open_step(self.step) if self.step > first_step else self.output.resume
            if checkpoint:
                self.optimizer.restore(checkpoint)
            self.results.log.forget_after(self.step)

    def _remedy(self) -> str:
        if self.config.learning_rate != "auto":
            return "Lower learning_rate. Or remove it, to have one measured in a new output_dir."
        keys = keys_of_rate(self.config.optim, applied_init(self.run.model))
        return f"Lower learning_rate to a number below {self.optimizer.tuning.learning_rate:g}, with {keys}."

    # One step

    def forward_backward(self, objective: Objective, batches: list[MicroBatch]) -> float:
        """Take the gradient of this step's loss, and return that loss."""
        # A resumed run must draw the same dropout masks, and so must tensor shards, which share their input.
        generator = seeding.generator(self.config.seed, self.step, self.layout.replica, self.layout.stage)
        paddle.seed(int(generator.integers(2**31)))
        loss = self.optimizer.add_gradient(objective, batches)
        if not math.isfinite(loss) and self.plan.model.amp_dtype != "float16":  # Float16 skips such a step.
            raise DivergenceError(f"the loss is {loss} at step {self.step + 1}")
        return loss

    def update(self, metrics: dict[str, Any], started: float | None = None) -> None:
        """Take the optimizer's step, and then log, evaluate and save where that is due.

        `metrics` are the step's own. Given the time at which it `started`, its duration is logged too.
        """
        metrics = metrics | self.optimizer.step()
        if started is not None:
            metrics["step_seconds"] = round(time.perf_counter() - started, 3)
        self.step += 1
        for observer in self.after_step:
            observer()
        self._bar.set_postfix({self.plan.headline: f"{metrics[self.plan.headline]:.4f}"}, refresh=False)
        self._bar.update()

        steps = self.plan.steps
        if steps.should_log(self.step):
            self.results.add(self.step, metrics)
        if self._has_held_out and steps.should_evaluate(self.step):
            self._evaluate()
        elif self._can_afford_evaluation():
            self._evaluate(self._stop_if_preempted)  # Nobody has asked for this one, so it must not delay a save.
        if steps.should_save(self.step):
            self._check_and_save()
        elif self.step == self.last_step:
            self._check_result()
        if self.step % steps.repeats == 0 or self.step == self.last_step:  # Amid a batch, it could not be resumed.
            self._stop_if_preempted()

    def _stop_if_preempted(self) -> None:
        """If any rank has been sent SIGTERM, all save the steps so far and end."""
        if self.layout.is_true_anywhere(self._sigterm.has_arrived):
            self.save_checkpoint(is_sound=False)  # There may be no time to check the weights.
            message = f"terminated by SIGTERM. Step {self.step} is saved, and the same command resumes from it."
            raise JobFailedError(TERMINATED, message)

    # Evaluations

    def _evaluate(self, may_stop: Callable[[], None] = do_nothing) -> None:
        metrics = self.measure(may_stop)
        if self.config.eval_drift:
            init = applied_init(self.run.model)
            has_moved = self.step > 0 or (init and init.spec.method == "lora_one")  # No other init changes the model.
            metrics["eval_drift"] = self.drift.measure(may_stop) if has_moved else 0.0
        self.results.add_evaluation(self.step, metrics)

    def _evaluate_once(self) -> None:
        if self._has_held_out and self.results.evaluation(self.step) is None:
            self._evaluate()

    def _can_afford_evaluation(self) -> bool:
        return self._has_held_out and self.plan.steps.can_afford_evaluation(self.step, len(self.plan.data.held_out))

    def _evaluate_start(self) -> None:
        """Evaluate the first weights if they may be the best so far, are the init, or were saved in a hurry."""
        if self._has_held_out and self._best.may_be_resumed_step:
            self._evaluate()
            self._best.consider(self.results.evaluation(self.step))
            self._best_at_fallback = self._best.record
        elif self.step == 0 or self._can_afford_evaluation():
            self._evaluate_once()

    def _take_best(self) -> None:
        """Put the model back to the best checkpoint."""
        self._best.consider(self.results.evaluation(self.step))
        if self._best.record and self._best.record.step != self.step:
            self.step = self._best.record.step
            with self.layout.all_or_raise():
                set_adapter(self.run.model, self.output.open_step(self.step).adapter)

    # Checkpoints

    def _check_result(self) -> None:
        if self._checked_step != self.step:
            self.check_weights(is_result=True)
            self._checked_step = self.step

    def _check_and_save(self) -> None:
        """Weights that have diverged raise `DivergenceError` here, before they reach a checkpoint."""
        may_take_earlier = self.config.load_best_model_at_end and self._fallback_step > 0
        is_result = self.step == self.last_step and not may_take_earlier
        self.save_checkpoint(is_sound=self.check_weights(is_result=is_result))
        if is_result:
            self._checked_step = self.step

    def save_checkpoint(self, *, is_sound: bool) -> bool:
        """Returns False if this step is on disk already. A run that diverges goes back only to a sound checkpoint."""
        if self.step == self._saved_step:
            return False
        self._best.consider(self.results.evaluation(self.step))
        if is_sound:
            self._fallback_step, self._best_at_fallback = self.step, self._best.record
        kept = {self._fallback_step, *(best.step for best in (self._best.record, self._best_at_fallback) if best)}
        progress = self._progress(**self.optimizer.record())
        self.output.save(self.run, progress, self.optimizer, kept)
        self._saved_step = self.step
        return True

    def _progress(self, **optimizer_state: Any) -> Progress:
        """What this trainer adds to the record of a checkpoint or the final adapter."""
        best, rate, auto_rate = self._best.record, self.optimizer.tuning.learning_rate, self.optimizer.tuning.auto_rate
        return Progress(step=self.step, best=best, learning_rate=rate, auto_rate=auto_rate, **optimizer_state)


class _BestStep:
    """Follows the checkpoint that is best by `metric_for_best_model`, also across restarts."""

    def __init__(self, plan: TrainingPlan, output: OutputFolder, eval_digest: str | None) -> None:
        config, resume = plan.config, output.resume
        self._metric = config.metric_for_best_model or (plan.headline if config.load_best_model_at_end else None)
        self._greater_is_better = config.greater_is_better
        if self._metric and self._greater_is_better is None:
            self._greater_is_better = not is_lower_better(self._metric)
        # A best step counts only against steps with the same metric and held-out data.
        self._key = (str(self._metric), bool(self._greater_is_better), eval_digest)
        self.record: Best | None = resume.training.best if resume else None
        # A run writes its last checkpoint before its last evaluation, so that record can't say if it is the best.
        self.may_be_resumed_step = bool(self._metric and resume and resume.step == resume.training.last_step)
        if self.record and not self._is_comparable(self.record.metric_key) and config.do_train:
            console.warn("the metric or the evaluation data changed, so only later steps can be the best one")
            self.record, self.may_be_resumed_step = None, False

    def _is_comparable(self, key: tuple[str, bool, str | None]) -> bool:
        return key[1:] == self._key[1:] and key[0].removeprefix("eval_") == str(self._metric).removeprefix("eval_")

    def consider(self, evaluation: dict[str, Any] | None) -> None:
        if not self._metric or not evaluation:
            return
        value = evaluation["eval_" + self._metric.removeprefix("eval_")]
        sign = 1 if self._greater_is_better else -1
        if self.record is None or sign * value > sign * self.record.value:
            self.record = Best(step=evaluation["step"], value=value, metric_key=self._key)
