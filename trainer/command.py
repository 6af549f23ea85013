"""What the training commands do in each process, whatever they train on."""

import time
from abc import abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING, ClassVar

from loraga import console
from loraga.compat.distributed import on_several_hosts
from loraga.compat.imports import import_frameworks
from loraga.job.command import Command
from loraga.job.plan import TOKENS_CHANGED, Plan
from trainer.output_folder import OutputFolder
from trainer.plan import TrainingPlan

if TYPE_CHECKING:  # These import Paddle, which takes seconds. So they are imported once the config has been checked.
    from loraga.job.run import Run
    from trainer.loop import AdapterTrainer


class TrainingCommand(Command):
    keeps_result: ClassVar[bool] = True

    def run(self, plan: Plan) -> None:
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
        if plan.config.do_train and self.keeps_result:
            seconds = time.perf_counter() - start
            trainer.results.say_last_lines(trainer.step, seconds, drift_covers_chats=trainer.drift.covers_chats)

    @abstractmethod
    def make_trainer(self, run: "Run", output: OutputFolder, cleanup: ExitStack) -> "AdapterTrainer":
        """Making the trainer applies the init and measures the rate. `cleanup` closes when the run has ended."""


def _say_finished(output: OutputFolder) -> None:
    console.say(f"This run has already finished: its result is {output.adapter_folder}.")
    console.say("To train on, raise max_steps or num_train_epochs. To evaluate it, run `loraga eval`.")
