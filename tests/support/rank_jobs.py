"""A rank that runs several commands in turn, and notes what the model is at the end of each training run."""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import loraga
from loraga.compat.imports import import_frameworks

import_frameworks(mute=False)  # as the commands do: it saves each rank seconds

import paddle  # noqa: E402

from loraga.adapter.live import factor_parameters  # noqa: E402
from loraga.adapter.merged import whole_rows  # noqa: E402
from loraga.parallel.placement import Placement, base_tensors, quantized_layers  # noqa: E402
from tests.support import mishaps, ours, shortcuts  # noqa: E402
from trainer.loop import AdapterTrainer  # noqa: E402

PROBE = {"input_ids": list(range(20, 36)), "labels": list(range(20, 36))}


def note_what_is_held(trainer, output):
    stacks = {id(p): at for at, p in [*base_tensors(trainer.run.model), *factor_parameters(trainer.run.model)]}
    held = {
        at.name: {"shape": list(own.shape), "split": p.is_distributed, "digest": hashlib.sha256(own).hexdigest()}
        for name, p in trainer.run.decoder.state_dict().items()
        for at, own in stacks.get(id(p), Placement(name, ())).unstacked(p.numpy())
    }
    (output / f"held-{trainer.layout.process_rank}.json").write_text(json.dumps(held))
    size = sum(p.numpy().nbytes for p in trainer.run.decoder.parameters() if p.stop_gradient)
    tiles = [tile for _, layer in quantized_layers(trainer.run.model) for tile in layer.quantized_weight.tiles]
    size += sum(part.numpy().nbytes for tile in tiles for part in tile)
    weights = {"bytes": size, "replica": trainer.layout.replica}
    (output / f"weights-{trainer.layout.process_rank}.json").write_text(json.dumps(weights))


def note_logits(trainer, path, rows=None):
    """The ranks' own forward pass on PROBE, times the checkpoint's head with these `rows` of tokens."""
    layout, plan, model = trainer.layout, trainer.run.plan, trainer.run.plan.model.architecture

    def keep(hidden, batch):
        if layout.tp_rank == layout.replica == 0 and len(batch.label_places):
            head = plan.convert_model().read("lm_head.weight").astype("float32")
            head = head if model.tied else head.T
            logits = hidden.numpy()[:16] @ (rows.put_into(head, is_head=True) if rows else head).T
            cap = model.logit_cap
            np.save(path, cap * np.tanh(logits / cap) if cap else logits)

    row = {key: [*values, 2] for key, values in PROBE.items()}  # a row's last token is never an input
    trainer.run.passes.forward(trainer.run.packer.batches(ours.as_rows([row]), 1), keep)


def note_stream(trainer, output):
    if trainer.run.model.config.hidden_size == 64:  # only of tiny models
        stream = {
            name: tensor.numpy() for name, tensor in loraga.merged_weights(trainer.run.model, naming="huggingface")
        }
        if trainer.layout.process_rank == trainer.layout.world_size - 1:
            save_file(stream, output / "stream.safetensors")


def fit_and_note(trainer, fit=AdapterTrainer.fit):
    output = trainer.output.work_dir
    with mishaps.planned_for(output):
        fit(trainer)
    note_what_is_held(trainer, output)
    note_stream(trainer, output)
    note_logits(trainer, output / "logits.npy", whole_rows(trainer.run.model))
    if hasattr(trainer, "rollouts") and trainer.rollouts.engine:  # the last evaluation has refitted it
        np.save(
            output / f"engine-logits-{trainer.layout.replica}.npy",
            ours.logits(trainer.rollouts.engine.model, [PROBE]),
        )
    with loraga.adapter_disabled(trainer.run.model):
        note_logits(trainer, output / "reference-logits.npy")


def refuse_pickles(*args, **kwargs):
    raise AssertionError("a command's ranks exchanged a pickle")


if __name__ == "__main__":
    shortcuts.install()
    AdapterTrainer.fit = fit_and_note
    for name in ("all_gather_object", "broadcast_object_list", "scatter_object_list"):
        setattr(paddle.distributed, name, refuse_pickles)
    for module, argv in json.loads(Path(sys.argv[1]).read_text()):
        if status := import_module(module).main(argv):
            sys.exit(status)
