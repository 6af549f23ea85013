"""One process or rank on the simulated device, which runs several jobs in turn, since starting it is the slow part.

A job is a command with its settings, or a function of this file with its arguments.
"""

import json
import os
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from loraga.compat.imports import import_frameworks

import_frameworks(mute=True)

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddlenlp.trainer import Trainer, TrainerCallback  # noqa: E402

from loraga import console  # noqa: E402
from loraga.base.checkpoint import Checkpoint  # noqa: E402
from loraga.compat import fleet_cpu  # noqa: E402
from loraga.estimate import spectra, steps  # noqa: E402
from loraga.rollout.engine import LocalEngine  # noqa: E402
from loraga.rollout.interface import EngineModel, Request, Sampling  # noqa: E402
from tests.accelerator.simulator import meter  # noqa: E402
from tests.support import api_script, mishaps, shortcuts, stock, tiny, user_script  # noqa: E402
from tests.support.commands import flags  # noqa: E402
from trainer import loop  # noqa: E402
from trainer.sft import SFTCommand  # noqa: E402


class CountsSecondStep(TrainerCallback):
    """From the end of the first step to the end of the second, so with the loading of its batch."""

    def __init__(self):
        self._stack, self.counts = ExitStack(), None

    def on_step_end(self, args, state, control, **kwargs):
        self.after(state.global_step)

    def after(self, step):
        self._stack.close()
        if step == 1:
            self.counts = self._stack.enter_context(meter.counting())


def write_counts(output, counts):
    if console.process_rank() == 0:
        Path(output).mkdir(parents=True, exist_ok=True)
        Path(output, "counts.json").write_text(json.dumps(counts))


def count(whole_init=False, **settings):
    """What a training step of `trainer.sft` asks of the device, and what its init does, in all or by phase."""
    step, phases, before = CountsSecondStep(), {}, meter.plugin().bytes_broadcast()

    class Counted(SFTCommand):
        def make_trainer(self, *args):
            trainer = super().make_trainer(*args)
            trainer.after_step.append(lambda: step.after(trainer.step))
            return trainer

    def counted(name, function):
        def call(*args, **options):
            with meter.counting() as phases[name]:
                return function(*args, **options)

        return call

    by_phase = {"estimate": (steps, "accumulate"), "svd": (spectra, "_solve")}
    with ExitStack() as stack:
        for name, (owner, function) in ({"init": (loop, "initialize")} if whole_init else by_phase).items():
            stack.enter_context(patch.object(owner, function, counted(name, getattr(owner, function))))
        assert Counted().main(flags(settings | {"max_steps": 2, "evaluation_strategy": "no"})) == 0
    broadcast = meter.plugin().bytes_broadcast() - before
    write_counts(settings["output_dir"], {"step": step.counts, "bytes broadcast": broadcast} | phases)


def count_stock(model, data, output, **options):
    """The same for a step of stock PaddleNLP."""
    step, options = CountsSecondStep(), options | {"max_steps": 2, "gradient_accumulation_steps": 1, "save_steps": 9}
    args, lora_model = user_script.build(model, output, {}, **options)
    rows = tiny.read_jsonl(Path(data))
    # The CPU kernel of the stock loss has no gradient under tensor parallelism, so a few operators stand in.
    paddle._C_ops.c_softmax_with_cross_entropy = fleet_cpu._Kernels().c_softmax_with_cross_entropy
    Trainer(lora_model, args=args, train_dataset=rows, data_collator=stock.collate, callbacks=[step]).train()
    write_counts(output, {"step": step.counts})


def described(variables=(), **settings):
    """`trainer.sft` on a device that `variables` describe. It notes which dtypes the run had."""

    class Described(SFTCommand):
        def make_trainer(self, run, *args):
            trainer = super().make_trainer(run, *args)
            weight = run.decoder.state_dict()["llama.layers.0.mlp.up_proj.weight"]
            dtypes = {"weights": weight.dtype.name, "bf16": run.args.bf16}
            write_counts(settings["output_dir"], dtypes | {"kernels": sorted(run.decoder.builder.options.kernels)})
            return trainer

    with patch.dict(os.environ, variables), mishaps.planned_for(settings["output_dir"]):
        assert Described().main(flags(settings)) == 0


def generated(model, output):
    """The kernels of an engine in bfloat16, and the most entries that it uploads at once for each token."""
    paddle.set_device("sim")
    engine = LocalEngine(EngineModel(Checkpoint(Path(model)), "bfloat16"))
    with patch.object(paddle, "to_tensor", wraps=paddle.to_tensor) as uploads:
        sizes = []

        def note_uploads(token):
            sizes.append(max(np.size(call.args[0]) for call in uploads.call_args_list))
            uploads.reset_mock()

        engine.sample([Request(tuple(range(2, 90)) * 4, 0)], Sampling(3, 0.0, frozenset()), on_token=note_uploads)
    write_counts(output, {"kernels": sorted(engine.model.builder.options.kernels), "uploads": sizes})


def script(**arguments):
    paddle.set_device("sim")
    user_script.main(**arguments)


def loaded(**arguments):
    """A script on `load_model`. It notes the dtypes that the Trainer has left the model in."""
    paddle.set_device("sim")
    model = api_script.main(**arguments)
    dtypes = {name: tensor.dtype.name for name, tensor in model.model.state_dict().items()}
    write_counts(arguments["output"], dtypes)


def refused(module, **settings):
    assert import_module(module).main(flags(settings)) == 1


if __name__ == "__main__":
    shortcuts.install()
    for name, arguments in json.loads(Path(sys.argv[1]).read_text()):
        print("job", name, arguments, flush=True)
        if name in globals():
            globals()[name](**arguments)
        elif status := import_module(name).main(flags(arguments)):
            sys.exit(status)
