"""What the training commands do in each process, whatever they train on."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from loraga import console
from loraga.compat.distributed import on_several_hosts
from loraga.compat.imports import import_frameworks
from loraga.errors import InputError
from loraga.job.command import Command

if TYPE_CHECKING:  # These import Paddle, which takes seconds. So they are imported once the config has been checked.
    from loraga.data.batches.rows import Sample
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from loraga.job.start import Tuning
    from loraga.objective import Objective
    from trainer.checkpoints import Checkpoints
    from trainer.loop import AdapterTrainer


class TrainingCommand(Command):
    def run(self, plan: "Plan") -> None:
        from loraga.job.plan import TOKENS_CHANGED
        from trainer.checkpoints import Checkpoints
        from trainer.plan import TrainingPlan

        assert isinstance(plan, TrainingPlan)
        checkpoints = Checkpoints(plan, plan.order(), plan.steps.total, self.adjustable_keys())
        if checkpoints.is_finished and not on_several_hosts():  # Hosts first compare what they see.
            console.warn(*(note for note in plan.notes if note.startswith(TOKENS_CHANGED)))
            _say_finished(checkpoints)
            return

        start = time.perf_counter()
        import_frameworks(mute=not plan.config.verbose)
        from loraga.job.run import started

        with started(plan) as run, ExitStack() as cleanup:
            checkpoints.decide_again(run.layout)
            if checkpoints.is_finished:
                _say_finished(checkpoints)
                return
            with run.layout.all_or_raise():
                if run.layout.is_first:
                    checkpoints.prepare()
            trainer = self.make_trainer(run, checkpoints, cleanup)
            trainer.fit()
            trainer.results.predict(trainer.step)
        if plan.config.do_train:
            trainer.results.say_last_lines(trainer.step, time.perf_counter() - start)

    def adjustable_keys(self) -> Sequence[str]:
        """The keys of this command alone that may change when a run resumes."""
        return ()

    @abstractmethod
    def make_trainer(self, run: "Run", checkpoints: "Checkpoints", cleanup: ExitStack) -> "AdapterTrainer":
        """Call `start_adapter` and `tune_optimizer`, and make the trainer. `cleanup` closes when the run has ended."""


def start_adapter(
    run: "Run",
    checkpoints: "Checkpoints",
    objective_on: "Callable[[Sample], Objective] | None" = None,
    *,
    afresh: bool = False,
) -> None:
    """Apply the start that the resumed checkpoint holds, the stored init, or a new one."""
    from loraga.job.start import initialize

    if checkpoints.resume:
        run.start_from(checkpoints.resume.init())
    elif not run.plan.config.do_train and run.plan.config.loraga_init_path is None:
        console.say("There is no trained adapter in output_dir, so this evaluates the base model.")  # B is still zero.
    else:
        initialize(run, checkpoints.folder, objective_on, afresh=afresh)


def tune_optimizer(run: "Run", checkpoints: "Checkpoints", draw: Callable[[], "Sample"]) -> "Tuning":
    """Measure the optimizer's rate and whitening, unless the resumed checkpoint has them."""
    from loraga.job.start import Tuning, tune

    config, resume = run.plan.config, checkpoints.resume
    if not config.do_train:
        return Tuning(0.0)
    if resume is None:
        tuning = tune(run, checkpoints.folder, draw)
    else:
        whitening = resume.whitening() if config.optim == "whitened" else None
        if config.learning_rate != "auto":
            return Tuning(config.learning_rate, None, whitening)
        tuning = Tuning(resume.learning_rate, resume.training.get("auto_rate"), whitening)
        console.say(f"learning_rate: auto keeps the checkpoint's {tuning.learning_rate:g}.")
    if config.lr_scheduler_type == "polynomial" and config.lr_end >= tuning.learning_rate:
        raise InputError(f"lr_end must be below learning_rate, for which auto chose {tuning.learning_rate:g}")
    return tuning


def _say_finished(checkpoints: "Checkpoints") -> None:
    console.say(f"This run has already finished: its result is {checkpoints.adapter_folder}.")
    console.say("To train on, raise max_steps or num_train_epochs. To evaluate it, run `loraga eval`.")
