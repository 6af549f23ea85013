"""`trainer.sft` with faults. FAULT lists each as "place:action:rank". At one, FAULT_SIGN gets the process's id."""

import ctypes
import os
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

from loraga.compat.imports import import_frameworks
from trainer import sft

PLACES = {
    "estimate": ("loraga.estimate.accumulate", "Tap._add", 20),
    "init-save": ("loraga.adapter.files", "write_json", 1),
    "checkpoint-save": ("trainer.output_folder", "write_tensors", 2),
    "step": ("trainer.loop", "AdapterTrainer.forward_backward", 4),
}


def act(action):
    sign = Path(os.environ["FAULT_SIGN"])
    if action.startswith("compute"):  # A call into C that keeps Python's lock, so that no other thread runs.
        ctypes.PyDLL(None).sleep(int(action.removeprefix("compute")))
        return
    sign.with_suffix(".draft").write_text(str(os.getpid()))
    sign.with_suffix(".draft").rename(sign)
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "raise":
        raise RuntimeError("a planted fault")
    if action == "pause":
        while sign.exists():
            time.sleep(0.05)
    else:
        time.sleep(float(action))


def plant(place, action, process_rank):
    if place.isdecimal():  # That step of this process.
        module, path, count = "trainer.loop", "AdapterTrainer.forward_backward", int(place)
    else:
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


class Faulty(sft.SFTCommand):
    module = "tests.support.faulty"

    def run(self, plan):
        import_frameworks(mute=True)
        for fault in os.environ["FAULT"].split():
            plant(*fault.split(":"))
        super().run(plan)


def main(argv=None):
    return Faulty().main(argv)


if __name__ == "__main__":
    sys.exit(main())
