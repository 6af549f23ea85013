"""What the training commands do in each process, whatever they train on."""

import time
from abc import abstractmethod
from collections.abc import Callable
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
    from trainer.loop import AdapterTrainer
    from trainer.output_folder import OutputFolder


class TrainingCommand(Command):
    def run(self, plan: "Plan") -> None:
        from loraga.job.plan import TOKENS_CHANGED
        from trainer.output_folder import OutputFolder
        from trainer.plan import TrainingPlan

        assert isinstance(plan, TrainingPlan)
        output = OutputFolder(plan)
        if output.is_finished and not on_several_hosts():  # Hosts first compare what they see.
            console.warn(*(note for note in plan.notes if note.startswith(TOKENS_CHANGED)))
            _say_finished(output)
            return

        start = time.perf_counter()
        import_frameworks(mute=not plan.config.verbose)
        from loraga.job.run import started

        with started(plan) as run, ExitStack() as cleanup:
            output.decide_again(run.layout)
            if output.is_finished:
                _say_finished(output)
                return
            with run.layout.all_or_raise():
                if run.layout.is_first:
                    output.prepare()
            trainer = self.make_trainer(run, output, cleanup)
            trainer.fit()
            trainer.results.predict(trainer.step)
        if plan.config.do_train:
            trainer.results.say_last_lines(trainer.step, time.perf_counter() - start)

    @abstractmethod
    def make_trainer(self, run: "Run", output: "OutputFolder", cleanup: ExitStack) -> "AdapterTrainer":
        """Call `start_adapter` and `tune_optimizer`, and make the trainer. `cleanup` closes when the run has ended."""


def start_adapter(
    run: "Run",
    output: "OutputFolder",
    objective_on: "Callable[[Sample], Objective] | None" = None,
    *,
    afresh: bool = False,
) -> None:
    """Apply the start that the resumed checkpoint holds, the stored init, or a new one."""
    from loraga.job.start import initialize

    if output.resume:
        run.start_from(output.resume.init())
    elif not run.plan.config.do_train and run.plan.config.loraga_init_path is None:
        console.say("There is no trained adapter in output_dir, so this evaluates the base model.")  # B is still zero.
    else:
        initialize(run, output.work_dir, objective_on, afresh=afresh)


def tune_optimizer(run: "Run", output: "OutputFolder", draw: Callable[[], "Sample"]) -> "Tuning":
    """Measure the optimizer's rate and whitening, unless the resumed checkpoint has them."""
    from loraga.job.start import Tuning, tune

    config, resume = run.plan.config, output.resume
    if not config.do_train:
        return Tuning(0.0)
    if resume is None:
        tuning = tune(run, output.work_dir, draw)
    else:
        whitening = resume.whitening() if config.optim == "whitened" else None
        if config.learning_rate != "auto":
            return Tuning(config.learning_rate, None, whitening)
        tuning = Tuning(resume.training.learning_rate, resume.training.auto_rate, whitening)
        console.say(f"learning_rate: auto keeps the checkpoint's {tuning.learning_rate:g}.")
    if config.lr_scheduler_type == "polynomial" and config.lr_end >= tuning.learning_rate:
        raise InputError(f"lr_end must be below learning_rate, for which auto chose {tuning.learning_rate:g}")
    return tuning


def _say_finished(output: "OutputFolder") -> None:
    console.say(f"This run has already finished: its result is {output.adapter_folder}.")
    console.say("To train on, raise max_steps or num_train_epochs. To evaluate it, run `loraga eval`.")
