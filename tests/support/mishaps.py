"""Things that go wrong in the middle of a training run."""

import math
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from trainer.base import AdapterTrainer


@contextmanager
def nan_once(*steps):
    """A run's loss and gradient are NaN at the first of `steps` and, each time that it goes back, at the next one."""
    share = AdapterTrainer._share

    def spoiled(self, output, labels, count):
        first_rate = self.__dict__.setdefault("first_rate", self.args.learning_rate)
        attempt = round(math.log2(first_rate / self.args.learning_rate))
        is_hit = self.state.global_step + 1 in steps[attempt : attempt + 1]
        return share(self, output, labels, math.nan if is_hit else count)

    with patch.object(AdapterTrainer, "_share", spoiled):
        yield


def planned_for(output_dir):
    """A run in a folder named `retry` goes back twice: to its start, and then to the checkpoint of step 3."""
    return nan_once(2, 5) if Path(output_dir).name == "retry" else nullcontext()


@contextmanager
def interrupted_at(step):
    """The process is stopped, as by Ctrl-C, when it comes to `step`."""
    training_step = AdapterTrainer.training_step

    def stopping(self, *args, step_control=0):
        if self.state.global_step + 1 == step:
            raise KeyboardInterrupt
        return training_step(self, *args, step_control)

    with patch.object(AdapterTrainer, "training_step", stopping):
        yield
