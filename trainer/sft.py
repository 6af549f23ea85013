"""`python -m trainer.sft --config FILE` fine-tunes an adapter and writes `<output_dir>/adapter/`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from loraga import console
from loraga.config.schema import RunConfig
from loraga.job.command import Command
from trainer.command import check_training, start_adapter, train

if TYPE_CHECKING:
    from loraga.data.dataset import DataFile
    from loraga.data.rows import Rows
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from trainer.base import AdapterTrainer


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

        config = plan.config
        eval_data = plan.read(plan.eval_file) if plan.eval_file and plan.evaluates else None
        steps = Steps(_tokenized(plan.train_data, config), config, plan.model.degrees.replicas)
        eval_rows = _tokenized(eval_data, config) if eval_data else None
        checkpoints = Checkpoints(plan, steps.order(), steps.total)

        @contextmanager
        def prepared(run: "Run") -> Iterator["AdapterTrainer"]:
            from loraga.job.estimate import AnswerObjective
            from trainer.supervised import SFTTrainer

            start_adapter(run, checkpoints, AnswerObjective(run))
            yield SFTTrainer(run, checkpoints, steps, eval_rows)

        train(plan, checkpoints, steps.total, prepared)


def _tokenized(data: "DataFile", config: RunConfig) -> "Rows":
    rows, notes = data.tokenize(hide_progress=config.disable_tqdm)
    console.warn(*notes)
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    return _SFTCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
