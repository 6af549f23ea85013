"""`python -m trainer.sft --config FILE` fine-tunes an adapter and writes `<output_dir>/adapter/`."""

import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from loraga import console
from loraga.config.schema import RunConfig
from loraga.errors import InputError
from loraga.job.command import Command

if TYPE_CHECKING:
    from loraga.data.dataset import DataFile, Rows
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from trainer.checkpoints import Checkpoints


class _SFTCommand(Command):
    module = "trainer.sft"
    summary = "Fine-tune a LoRA adapter. Runs the init if there is none, and resumes from the newest checkpoint."

    def plan(self, config: RunConfig) -> "Plan":
        from loraga.job.plan import Plan

        plan = Plan(config)
        if plan.eval_file is None or config.do_eval is False:
            needs = {
                "do_eval": config.do_eval,
                "do_train: false": not config.do_train,
                "load_best_model_at_end": config.load_best_model_at_end,
            }
            if wanted := [key for key, on in needs.items() if on]:
                raise InputError(
                    f"{wanted[0]} needs evaluation: set do_eval, and eval_dataset_name_or_path or a dev.* file"
                )
        for logger, package in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
            if logger in config.report_to and find_spec(package) is None:
                raise InputError(f"report_to: {logger} needs `pip install {package}`")
        plan.request.find_stored(plan.output_dir / "init", overwrite=config.overwrite_output_dir)
        return plan

    def run(self, plan: "Plan") -> None:
        from trainer.checkpoints import Checkpoints
        from trainer.steps import Steps

        config, start = plan.config, time.perf_counter()
        eval_data = plan.read(plan.eval_file) if plan.eval_file and config.do_eval is not False else None
        steps = Steps(_tokenized(plan.train_data, config), config, plan.model.degrees.replicas)
        eval_rows = _tokenized(eval_data, config) if eval_data else None
        checkpoints = Checkpoints(plan, steps.order(), steps.total)
        if checkpoints.is_finished:
            console.say(f"This run has already finished: its result is {checkpoints.adapter_folder}.")
            return

        from loraga.job.run import started
        from trainer.supervised import SFTTrainer

        arguments = {"evaluation_strategy": "no"} if eval_rows is None else {}
        with started(plan, report_to=config.report_to, **arguments) as run:
            _initialize(run, checkpoints)
            trainer = SFTTrainer(run, checkpoints, steps, eval_rows)
            trainer.fit(steps.total)
        if config.do_train:
            seconds = time.perf_counter() - start
            console.say(f"Adapter in {checkpoints.adapter_folder}, after {steps.total} steps and {seconds:.0f} s")
            losses = {line["step"]: line["eval_loss"] for line in trainer.metrics.lines if "eval_loss" in line}
            held = trainer.best["step"] if config.load_best_model_at_end and trainer.best else steps.total
            if held != steps.total:
                console.say(f"  it holds step {held}, the best one")
            if 0 in losses and held in losses:
                console.say(f"  held-out loss  {losses[0]:.4f} before, {losses[held]:.4f} after")


def _tokenized(data: "DataFile", config: RunConfig) -> "Rows":
    rows, notes = data.tokenize(hide_progress=config.disable_tqdm)
    for note in notes:
        console.warn(note)
    return rows


def _initialize(run: "Run", checkpoints: "Checkpoints") -> None:
    from loraga.adapter.live import apply, keep_base_under
    from loraga.report.summary import describe_init

    if checkpoints.resume:  # it holds its own start
        apply(
            run.model,
            checkpoints.resume.init(),
            keep_base_under(run.args, run.plan.config.loraga_keep_base),
            run.layout,
        )
    elif (init := run.initialize()).path:
        console.say(describe_init(init) if "estimate" in run.phases else f"Reusing the init in {init.path}.")


def main(argv: Sequence[str] | None = None) -> int:
    return _SFTCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
