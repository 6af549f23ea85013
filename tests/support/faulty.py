"""`trainer.sft` with a fault. FAULT is "place:action:rank", and FAULT_SIGN a file that marks its moment."""

import os
import signal
import sys
import time
from pathlib import Path

from loraga.compat.imports import import_frameworks
from trainer import sft

PLACES = {
    "estimate": ("loraga.estimate.taps", "Tap._add", 20),
    "init-save": ("loraga.adapter.files", "write_json", 1),
    "checkpoint-save": ("trainer.checkpoints", "write_json", 2),
    "step": ("trainer.steps", "Steps.epoch", 2),
}


def act(action):
    Path(os.environ["FAULT_SIGN"]).touch()
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "raise":
        raise RuntimeError("a planted fault")
    time.sleep(float(action))


def plant():
    from importlib import import_module

    place, action, process_rank = os.environ["FAULT"].split(":")
    module, path, count = PLACES[place]
    if os.environ.get("PADDLE_TRAINER_ID", "0") == process_rank:
        *owners, name = path.split(".")
        owner = getattr(import_module(module), owners[0]) if owners else import_module(module)
        original, calls = getattr(owner, name), []

        def faulty(*args, **kwargs):
            calls.append(None)
            if len(calls) == count:
                act(action)
            return original(*args, **kwargs)

        setattr(owner, name, faulty)


class Faulty(sft._SFTCommand):
    module = "tests.support.faulty"

    def run(self, plan):
        import_frameworks(mute=True)
        plant()
        super().run(plan)


def main():
    return Faulty().main(None)


if __name__ == "__main__":
    sys.exit(main())
