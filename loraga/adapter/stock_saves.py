"""Makes what stock PaddleNLP saves of a `LoRAModel` an ordinary adapter for the original base.

After LoRA-GA the live model keeps its rank r and adds `s·(A·B − A₀·B₀)`. A save holds `[A, A₀]` and `[B; −B₀]`,
under a config of rank 2r with the same `s`. Loading takes A and B back, bit for bit.

PaddleNLP saves by `LoRAModel.save_pretrained` or as a unified checkpoint. Both take the tensors from
`get_trainable_state_dict`, and both come back through `set_state_dict`.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.unified_checkpoint import UnifiedCheckpointHandler, load_dynamic, unified_checkpoint
from paddlenlp.transformers.utils import weight_name_suffix

from loraga.adapter.files import (
    ADAPTER_INDEX,
    LORA_CONFIG,
    LORA_WEIGHTS,
    RECORD,
    REFUSED_BY_PADDLENLP,
    is_wide_save,
    rows_record,
)
from loraga.adapter.layers import applied_init, cancelled_start
from loraga.adapter.merged import Part, whole_tensors
from loraga.compat.layers import dtype_name, full_precision, to_array
from loraga.compat.patching import overridden
from loraga.errors import InputError
from loraga.families import STOCK_CLASSES
from loraga.model.decoder import Decoder
from loraga.model.linear import MAIN
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS, Placement, base_tensors, find_targets
from loraga.storage import json_text, write_lines

State = dict[str, paddle.Tensor]

# Training moves the factors mostly at right angles to their start, so about all of it stays in them.
_LEAST_SHARE_OF_START = 0.2
_HOW_TO_RESUME = (
    "To resume, apply the init/ that their run began with, by LoRAGAConfig(init_path=...) or loraga.apply_init(), "
    "to a model with that run's LoRAConfig and dtype. To start anew, don't resume from them."
)


def repair_stock_saves(model: LoRAModel) -> None:
    """From now on, every stock way to save or load `model` takes account of the init that it has."""
    model.save_pretrained = partial(_save_pretrained, model)
    model.set_state_dict = partial(_set_state_dict, model)
    _patch_unified_checkpoints()


def _save_pretrained(
    model: LoRAModel, save_directory: str | Path, merge_tensor_parallel: bool = False, **options: Any
) -> None:
    layout, state = Layout.current(), _saved_state(model)
    is_main = options.get("is_main_process", layout.is_first)
    is_split = layout.stages > 1 or (layout.tp_degree > 1 and not merge_tensor_parallel)
    if layout.stages > 1 and not options.get("variant"):
        options["variant"] = weight_name_suffix()  # Otherwise all stages would write the same file.

    # `from_pretrained` finds no stage's file, and a tensor shard's only in the same layout, so they are joined too.
    # It would split a joined fused layer wrongly, so there the shards' own files are the better ones.
    joins = is_split and (layout.stages > 1 or not _has_fused_shards(model))
    whole = _joined_state(model, state, layout, keep=is_main) if joins else {}

    with overridden(model, get_trainable_state_dict=lambda **unused: dict(state)):
        type(model).save_pretrained(model, save_directory, merge_tensor_parallel, **options)
    if is_main:
        if joins:
            paddle.save(whole, str(Path(save_directory, LORA_WEIGHTS)))
        Path(save_directory, ADAPTER_INDEX).unlink(missing_ok=True)  # Loaders would prefer the save being replaced.
        _write_config(model, Path(save_directory), layout.tp_degree if is_split and not joins else -1)


def _saved_state(model: LoRAModel) -> State:
    """This process's trainable tensors, and any frozen factors too, since no loader could draw those again."""
    state = dict(type(model).get_trainable_state_dict(model))
    for target in find_targets(model):
        a, b = target.layer.lora_A, target.layer.lora_B
        start = cancelled_start(target.layer)
        if start:
            with paddle.no_grad(), full_precision():
                a, b = paddle.concat([a, start[0]], axis=-1), paddle.concat([b, -start[1]], axis=-2)
        state[f"{target.name}.lora_A"], state[f"{target.name}.lora_B"] = a, b
    return _by_module(model, state)


def _by_module(model: LoRAModel, state: State) -> State:
    """`state` with a copy of each expert's factors in the place of their stacks."""
    stacks = [target.factor(which) for target in find_targets(model) if target.slots for which in FACTORS]
    for stack in (stack for stack in stacks if stack.name in state):
        state |= {member.name: own.clone() for member, own in stack.unstacked(state.pop(stack.name).detach())}
    return state


def _has_fused_shards(model: LoRAModel) -> bool:
    """Whether a tensor shard holds columns of a target that don't lie side by side, as it does of gate and up."""
    if isinstance(model.model, Decoder) and model.model.builder.architecture.model_type not in STOCK_CLASSES:
        return False  # No stock model can load this save, and the shards' files wouldn't show how each is split.
    if (getattr(model.config, "num_key_value_heads", None) or 0) % model.config.tensor_parallel_degree:
        return False  # The shards' files wouldn't show that the keys and values are not split.
    held = [target.weight.indices for target in find_targets(model)]
    return any((np.diff(indices) != 1).any() for indices in held if indices is not None)


def _joined_state(model: LoRAModel, state: State, layout: Layout, *, keep: bool) -> dict[str, np.ndarray]:
    """The whole tensors, for the processes that `keep` them. A `Trainer` calls this in its first replica alone."""
    placements = [placement for placement, _ in base_tensors(model) if placement.name in state]
    placements += [Placement(name, tuple(state[name].shape)) for name in state if name.endswith(".lora_rows")]
    for target in find_targets(model):
        saved_rank = len(state[f"{target.modules[0]}.lora_B"])
        stacks = [target.factor(which, saved_rank) for which in FACTORS]
        placements += [replace(stack, name=name, members=()) for stack in stacks for name in stack.names]
    parts = [Part(place, dtype_name(state[place.name]), state[place.name].detach) for place in placements]
    return {name: tensor.numpy() for name, tensor in whole_tensors(parts, layout.own_replica()) if keep}


def _write_config(model: LoRAModel, folder: Path, shard_files: int) -> None:
    """Replace the stock `lora_config.json`. PaddleNLP skips the record's keys in it, and the export reads them."""
    init = applied_init(model)
    spec = init.spec if init else replace(model.spec, method="standard")  # Only our own model gets here without one.
    config = model.lora_config.to_dict() | {"scaling": spec.scaling, "tensor_parallel_degree": shard_files}
    if spec.method == "lora_ga":
        config["r"] *= 2
        config["lora_alpha"] *= 2**0.5 if spec.rslora else 2
    if vars(model).get("prompting"):
        config["prompting"] = model.prompting
    config |= spec.record()
    if isinstance(model.model, Decoder) and MAIN in model.model.token_ids:
        config |= rows_record(model.model.token_ids[MAIN]) | REFUSED_BY_PADDLENLP
    write_lines(folder / LORA_CONFIG, [json_text(config)])
    (folder / RECORD).unlink(missing_ok=True)  # It would describe the adapter that this save has replaced.


def _set_state_dict(model: LoRAModel, state_dict: Mapping[str, Any]) -> None:
    """A unified checkpoint comes one file at a time, so `state_dict` may hold any of the factors."""
    state = dict(state_dict)
    overlaps = {which: np.zeros(2) for which in FACTORS}  # ⟨factor, start⟩ and ⟨start, start⟩ of rank-r factors
    for target in find_targets(model):
        starts = cancelled_start(target.layer) or (None, None)
        for which, axis, stacked_start in zip(FACTORS, (1, 0), starts, strict=True):
            stack = target.factor(which)
            for slot, name in enumerate(stack.names):
                if name not in state:
                    continue
                saved = paddle.to_tensor(state[name])
                start = stacked_start[slot] if stack.members and stacked_start is not None else stacked_start
                if saved.shape[axis] != target.layer.r:
                    state[name] = _narrowed(name, saved, start, axis, target.layer.r)
                elif start is not None and saved.shape == start.shape:
                    factor, origin = _floats(saved), _floats(start)
                    overlaps[which] += np.vdot(factor, origin), np.vdot(origin, origin)
            if state.keys() & stack.members:
                present = stack.unstacked(getattr(target.layer, which).numpy())
                state[stack.name] = np.stack([np.asarray(state.pop(at.name, own), own.dtype) for at, own in present])
    if any(shared < _LEAST_SHARE_OF_START * whole for shared, whole in overlaps.values()):
        raise InputError(f"the factors being loaded did not start from this model's LoRA-GA init. {_HOW_TO_RESUME}")
    type(model).set_state_dict(model, state)


def _narrowed(name: str, saved: paddle.Tensor, start: paddle.Tensor | None, axis: int, lora_rank: int) -> paddle.Tensor:
    """A of `[A, A₀]`, or B of `[B; −B₀]`, if the second half is the `start` that the layer cancels."""
    if start is None or saved.shape[axis] != 2 * lora_rank:
        raise InputError(
            f"the factors being loaded belong to another lora_init or rank: {name} has rank {saved.shape[axis]}, "
            f"and this model saves rank {lora_rank if start is None else 2 * lora_rank}. {_HOW_TO_RESUME}"
        )
    factor, second = paddle.split(saved, 2, axis=axis)
    sign = 1 if name.endswith("lora_A") else -1
    if not np.array_equal(sign * _floats(second.astype(start.dtype)), _floats(start)):
        raise InputError(
            f"the factors being loaded started from another init than this model's: {name} differs. {_HOW_TO_RESUME}"
        )
    return factor.contiguous()


def _floats(tensor: paddle.Tensor) -> np.ndarray:
    return to_array(tensor.astype("float32"))


@cache
def _patch_unified_checkpoints() -> None:
    """A `Trainer` builds its own handler, so the class is patched. Other models are treated as before."""
    stock_save = UnifiedCheckpointHandler.save_unified_checkpoint
    stock_resume = UnifiedCheckpointHandler.load_unified_checkpoint
    stock_load = unified_checkpoint.load_unified_checkpoint_dynamically
    stock_exchange = load_dynamic.distributed_send_recv

    def save(handler: Any, model: nn.Layer, optimizer: Any, output_dir: str, signal_dir: str | None = None) -> None:
        if not _is_repaired(model):
            stock_save(handler, model, optimizer, output_dir, signal_dir)
            return
        state = _saved_state(model)
        with overridden(model, get_trainable_state_dict=lambda **unused: dict(state)):
            stock_save(handler, model, optimizer, output_dir, signal_dir)
        if handler.args.should_save:
            _write_config(model, Path(output_dir), -1)

    def resume(handler: Any, model: nn.Layer, resume_from_checkpoint: str) -> None:
        """The files are expected to hold the names of the model's trainable tensors."""
        if not _is_repaired(model):
            stock_resume(handler, model, resume_from_checkpoint)
            return
        state = _by_module(model, dict(type(model).get_trainable_state_dict(model)))
        with overridden(model, get_trainable_state_dict=lambda **unused: dict(state)):
            stock_resume(handler, model, resume_from_checkpoint)

    def load_from_peers(args: TrainingArguments, model: nn.Layer, folder: str, **options: Any) -> None:
        """A host that lacks a file receives its tensors into those of the model, which are too narrow."""
        exchange = stock_exchange
        if _is_repaired(model) and any(Layout.current().gather(is_wide_save(Path(folder)))):
            exchange = partial(exchange_wide, model)
        with overridden(load_dynamic, distributed_send_recv=exchange):
            stock_load(args, model, folder, **options)

    def exchange_wide(model: LoRAModel, narrow: State, *routes: Any) -> State:
        return stock_exchange(_saved_state(model), *routes)

    UnifiedCheckpointHandler.save_unified_checkpoint = save
    UnifiedCheckpointHandler.load_unified_checkpoint = resume
    unified_checkpoint.load_unified_checkpoint_dynamically = load_from_peers


def _is_repaired(model: nn.Layer) -> bool:
    return isinstance(model, LoRAModel) and "set_state_dict" in vars(model)
