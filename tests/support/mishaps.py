"""Things that go wrong in the middle of a training run."""

import math
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from trainer.loop import AdapterTrainer


@contextmanager
def nan_once(*steps):
    """A run's loss and gradient are NaN at the first of `steps` and, each time that it goes back, at the next one."""
    backward = AdapterTrainer.forward_backward

    def spoiled(self, objective, batches):
        rate = self.optimizer.tuning.learning_rate
        attempt = round(math.log2(self.__dict__.setdefault("first_rate", rate) / rate))
        if self.step + 1 in steps[attempt : attempt + 1]:
            summed_loss = objective.summed_loss
            objective.summed_loss = lambda output, batch: summed_loss(output, batch) * math.nan
        return backward(self, objective, batches)

    with patch.object(AdapterTrainer, "forward_backward", spoiled):
        yield


def planned_for(output_dir):
    """A run in a folder named `retry` goes back twice: to its start, and then to the checkpoint of step 3."""
    return nan_once(2, 5) if Path(output_dir).name == "retry" else nullcontext()


@contextmanager
def interrupted_at(step):
    """The process is stopped, as by Ctrl-C, when it comes to `step`."""
    backward = AdapterTrainer.forward_backward

    def stopping(self, *args):
        if self.step + 1 == step:
            raise KeyboardInterrupt
        return backward(self, *args)

    with patch.object(AdapterTrainer, "forward_backward", stopping):
        yield
