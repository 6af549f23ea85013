"""`python -m trainer.sft --config FILE` fine-tunes an adapter and writes `<output_dir>/adapter/`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from loraga.config.schema import RunConfig
from loraga.job.command import Command
from loraga.launch.sharing import HostShare
from trainer.command import start_adapter, train, tune_optimizer

if TYPE_CHECKING:
    from loraga.job.plan import Plan
    from loraga.job.run import Run
    from trainer.base import AdapterTrainer


class SFTCommand(Command):
    module = "trainer.sft"
    summary = "Fine-tune a LoRA adapter. Runs the init if there is none, and resumes from the newest checkpoint."

    def plan(self, config: RunConfig, share: HostShare | None) -> "Plan":
        from trainer.plan import SFTPlan

        return SFTPlan(config, share)

    def run(self, plan: "Plan") -> None:
        from trainer.checkpoints import Checkpoints
        from trainer.plan import SFTPlan

        assert isinstance(plan, SFTPlan)
        checkpoints = Checkpoints(plan, plan.order(), plan.steps.total)

        @contextmanager
        def prepared(run: "Run") -> Iterator["AdapterTrainer"]:
            from loraga.job.estimate import AnswerObjective
            from trainer.supervised import SFTTrainer

            start_adapter(run, checkpoints, AnswerObjective(run))
            tuning = tune_optimizer(run, checkpoints, plan.sample)
            trainer = SFTTrainer(run, checkpoints, tuning, plan.steps, plan.eval_rows)
            self.observe(trainer)
            yield trainer

        train(plan, checkpoints, plan.steps.total, prepared)

    def observe(self, trainer: "AdapterTrainer") -> None:
        """A subclass may add callbacks here, before the training starts."""


def main(argv: Sequence[str] | None = None) -> int:
    return SFTCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
