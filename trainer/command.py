"""What the training commands check, do and say, whatever they train on."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from loraga import console
from loraga.compat.distributed import on_several_hosts
from loraga.compat.imports import import_frameworks
from loraga.errors import InputError

if TYPE_CHECKING:
    from loraga.data.batches.rows import Sample
    from loraga.estimate.objective import Objective
    from loraga.job.run import Run
    from loraga.job.tuning import Tuning
    from trainer.base import AdapterTrainer
    from trainer.checkpoints import Checkpoints
    from trainer.plan import TrainingPlan


def train(
    plan: "TrainingPlan",
    checkpoints: "Checkpoints",
    last_step: int,
    prepared: Callable[["Run"], AbstractContextManager["AdapterTrainer"]],
    **arguments: object,
) -> None:
    """Train up to `last_step`. `prepared` applies the init and gives the trainer. `arguments` go to the Trainer."""
    from loraga.job.plan import TOKENS_CHANGED

    if checkpoints.is_finished and not on_several_hosts():  # Hosts first compare what they see.
        console.warn(*(note for note in plan.notes if note.startswith(TOKENS_CHANGED)))
        _say_finished(checkpoints)
        return
    config, start = plan.config, time.perf_counter()

    import_frameworks(mute=not config.verbose)
    from loraga.job.run import started

    if not plan.evaluates:
        arguments["evaluation_strategy"] = "no"
    with started(plan, report_to=config.report_to, **arguments) as run:
        checkpoints.decide_again(run.layout)
        if checkpoints.is_finished:
            _say_finished(checkpoints)
            return
        with run.layout.all_or_raise():
            if run.layout.is_first:
                checkpoints.prepare()
        run.args.output_dir = str(checkpoints.folder)  # The init is stored there. Loggers keep to output_dir itself.
        with prepared(run) as trainer:
            trainer.fit(last_step)
            trainer.results.predict(trainer.held_step)
    if config.do_train:
        _say_result(trainer, checkpoints, last_step, time.perf_counter() - start)


def start_adapter(run: "Run", checkpoints: "Checkpoints", objective: "Objective", *, afresh: bool = False) -> None:
    """Apply the start that the resumed checkpoint holds, the stored init, or a new one."""
    from loraga.job.estimate import initialize
    from loraga.report.summary import describe_init

    if checkpoints.resume:
        run.start_from(checkpoints.resume.init())
    elif not run.plan.config.do_train and run.plan.config.loraga_init_path is None:
        console.say("There is no trained adapter in output_dir, so this evaluates the base model.")  # B is still zero.
    elif (init := initialize(run, objective, afresh=afresh)).path:
        console.say(describe_init(init) if "estimate" in run.phases else f"Reusing the init in {init.path}.")


def tune_optimizer(run: "Run", checkpoints: "Checkpoints", draw: Callable[[], "Sample"]) -> "Tuning":
    """Measure the optimizer's rate and whitening, unless the resumed checkpoint has them."""
    from loraga.job.tuning import Tuning, tune

    config, resume = run.plan.config, checkpoints.resume
    if not config.do_train:
        return Tuning(0.0)
    if resume is None:
        tuning = tune(run, draw)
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
    console.say("To train on, raise max_steps or num_train_epochs. To evaluate or predict, set do_train: false.")


def _say_result(trainer: "AdapterTrainer", checkpoints: "Checkpoints", last_step: int, seconds: float) -> None:
    console.say(f"Adapter in {checkpoints.adapter_folder}, after {last_step} steps and {seconds:.0f} s")
    held = trainer.held_step
    if held != last_step:
        console.say(f"  it holds step {held}, the best one")
    key = f"eval_{trainer.headline}"
    values = {line["step"]: line[key] for line in trainer.metrics.lines if key in line}
    if 0 in values and held in values:
        console.say(f"  held-out {trainer.headline}  {values[0]:.4f} before, {values[held]:.4f} after")
