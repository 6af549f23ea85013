"""`python -m trainer.sft --config FILE` fine-tunes an adapter and writes `<output_dir>/adapter/`."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from loraga import console
from loraga.config.schema import RunConfig
from loraga.job.command import Command
from trainer.command import check_training, say_result, start_adapter, training_arguments, warn_all

if TYPE_CHECKING:
    from loraga.data.dataset import DataFile
    from loraga.data.rows import Rows
    from loraga.job.plan import Plan


class _SFTCommand(Command):
    module = "trainer.sft"
    summary = "Fine-tune a LoRA adapter. Runs the init if there is none, and resumes from the newest checkpoint."

    def plan(self, config: RunConfig) -> "Plan":
        from loraga.job.plan import Plan

        plan = Plan(config)
        check_training(plan)
        return plan

    def run(self, plan: "Plan") -> None:
        from trainer.checkpoints import Checkpoints
        from trainer.steps import Steps

        config, start = plan.config, time.perf_counter()
        eval_data = plan.read(plan.eval_file) if plan.eval_file and plan.evaluates else None
        steps = Steps(_tokenized(plan.train_data, config), config, plan.model.degrees.replicas)
        eval_rows = _tokenized(eval_data, config) if eval_data else None
        checkpoints = Checkpoints(plan, steps.order(), steps.total)
        if checkpoints.is_finished:
            console.say(f"This run has already finished: its result is {checkpoints.adapter_folder}.")
            return

        from loraga.job.estimate import PackedLoRAGATrainer
        from loraga.job.run import started
        from trainer.supervised import SFTTrainer

        with started(plan, **training_arguments(plan)) as run:
            start_adapter(run, checkpoints, PackedLoRAGATrainer(run))
            trainer = SFTTrainer(run, checkpoints, steps, eval_rows)
            trainer.fit(steps.total)
        say_result(trainer, checkpoints, steps.total, time.perf_counter() - start)


def _tokenized(data: "DataFile", config: RunConfig) -> "Rows":
    rows, notes = data.tokenize(hide_progress=config.disable_tqdm)
    warn_all(notes)
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    return _SFTCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
