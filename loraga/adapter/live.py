"""Moves factors between a live `LoRAModel`, in any layout, and their whole stored form."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import paddle
from paddle import nn
from paddlenlp.trainer import TrainingArguments

from loraga.adapter.files import LORA_CONFIG, RECORD, Adapter, Init, Tensors
from loraga.adapter.inspect import base_name, describe_model
from loraga.adapter.layers import applied_init, cancel_start, mark_applied
from loraga.adapter.merged import row_parameters, whole_rows
from loraga.adapter.model import AdaptedModel
from loraga.adapter.records import AdapterRecord
from loraga.adapter.request import misfits
from loraga.adapter.stock_repairs import repair_factor_splits, repair_stock_routing
from loraga.adapter.stock_saves import repair_stock_saves
from loraga.adapter.token_rows import TokenRows
from loraga.compat.layers import dtype_name, set_parameter, to_array
from loraga.errors import InputError, abbreviate, raise_problems
from loraga.model.build import add_token_rows, set_frozen_adapter
from loraga.model.builder import Options
from loraga.model.linear import MAIN
from loraga.parallel.assemble import assemble
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS, Placement, base_tensors, find_targets, lora_model_of, unwrap
from loraga.storage import staged_folder
from loraga.tensor_file import FLOAT_DTYPES

KeepBase = bool | Literal["auto"]


def apply_init(model: nn.Layer, path: str | Path, *, keep_base: KeepBase = "auto") -> Init:
    """Set `model`'s factors from the `init/` folder at `path`, and return that init. Call it on every rank.

    On a model that already has this init it changes nothing, so an offset is never applied twice.
    """
    layout = Layout.current()
    with layout.all_or_raise():
        init = Init.load(path)
    spec, modules = describe_model(model, init.spec.method, layout)
    raise_problems(misfits(init, spec, modules), f"the init in {init.path} doesn't fit this model")
    init = replace(init, spec=replace(init.spec, base_digest=spec.base_digest))  # An older init has none.
    repair_stock_routing(model)
    if keep_base == "auto" and paddle.get_device() != "cpu":
        keep_base = True  # A Trainer may yet turn on mixed precision, which would round the offset.
    apply(model, init, keep_base, layout)
    return init


def save_adapter(model: nn.Layer, init: Init, path: str | Path, *, overwrite: bool = False) -> None:
    """Write an ordinary PaddleNLP LoRA adapter for the original base. Call it on every rank.

    `init` is what `initialize` or `apply_init` returned. `overwrite` allows replacing an earlier adapter.
    """
    layout, folder = Layout.current(), Path(path).expanduser()
    layout.require_shared(folder.parent)
    with layout.all_or_raise():
        applied = applied_init(model)
        if applied is None or not _same(applied, init):
            raise InputError("this model was not started from the given init. Pass the one that was applied to it.")
        trained = _other_trained_tensors(model)
        if folder.is_file() or (folder.exists() and any(folder.iterdir())):
            if not ((folder / RECORD).exists() and (folder / LORA_CONFIG).exists()):
                raise InputError(f"{folder} exists and is not an adapter. Choose another folder.")
            if not overwrite:
                raise InputError(f"{folder} already holds an adapter. Pass overwrite=True to replace it.")
    adapter = collect_adapter(model, layout, folder)
    pieces = [(placement, to_array(tensor)) for placement, tensor in trained if layout.has_first_copy(placement)]
    spec = replace(adapter.spec, base_name=adapter.spec.base_name or base_name(model))
    prompting = vars(model).get("prompting")  # A model from `load_model` may have templates of its own.
    record = AdapterRecord(**spec.record(), prompting=prompting) if prompting else None
    adapter = replace(adapter, spec=spec, record=record, trained=assemble(pieces, layout, folder))
    with layout.all_or_raise():
        if layout.is_first:
            with staged_folder(folder) as staging:
                write_adapter(adapter, model, staging)


def _other_trained_tensors(model: nn.Layer) -> list[tuple[Placement, paddle.Tensor]]:
    """What is trainable besides the factors, such as a classifier's head."""
    trained = [(placement, tensor) for placement, tensor in base_tensors(model) if not tensor.stop_gradient]
    adapted = {target.weight.name for target in find_targets(model)}
    unfit = [place.name for place, _ in trained if place.axis is not None or place.name in adapted]
    if unfit:
        raise InputError(
            f"{abbreviate(unfit)} are trainable too, but an adapter can't hold the weight of a LoRA layer or a "
            "tensor that is split over tensor shards. Leave them out of trainable_modules."
        )
    return trained


def keep_base_under(args: TrainingArguments, setting: KeepBase) -> KeepBase:
    """Mixed precision rounds the weights at each use, even where it stores them in float32."""
    return True if setting == "auto" and (args.bf16 or args.fp16) else setting


def keeps_base(model: nn.Layer, method: str, setting: KeepBase) -> bool:
    """Resolve `loraga_keep_base`: the offset is lost to rounding in 16 bits and can't cancel under dropout."""
    dropout = lora_model_of(model).lora_config.lora_dropout > 0
    if method == "lora_ga" and setting is False and dropout:
        raise InputError("lora_dropout needs loraga_keep_base: it would stop the adapter from cancelling the offset")
    options = model.model.builder.options if isinstance(model, AdaptedModel) else Options()
    if setting is False and options.quantized:
        raise InputError("keep_base is False, but a quantized base can't take an offset. Leave it out.")
    if setting != "auto":
        return bool(setting)
    return bool(dropout or options.quantized or options.amp_dtype) or _weight_dtype(model) != "float32"


def apply(model: nn.Layer, init: Init, keep_base: KeepBase, layout: Layout) -> None:
    """Start `model` from `init`, which is known to fit it."""
    with layout.all_or_raise():
        keep = keeps_base(model, init.spec.method, keep_base)
        applied = applied_init(model)
        if applied is not None and not _same(applied, init):
            raise InputError("this model already has another init. Load the base model again to change it.")
    if applied is None:
        set_factors(model, init.factors)
        for target in find_targets(model) if init.spec.method == "lora_ga" else []:
            cancel_start(target.layer, keep_base=keep)
        if layout.tp_degree > 1:
            repair_factor_splits(lora_model_of(model))
        mark_applied(model, init)
        repair_stock_saves(lora_model_of(model))


def _same(first: Init, second: Init) -> bool:
    one, other = first.factors, second.factors
    return first is second or (set(one) == set(other) and all(np.array_equal(one[name], other[name]) for name in one))


def factor_parameters(model: nn.Layer) -> list[tuple[Placement, paddle.Tensor]]:
    return [(target.factor(which), getattr(target.layer, which)) for target in find_targets(model) for which in FACTORS]


def set_factors(model: nn.Layer, factors: Tensors) -> None:
    for placement, parameter in factor_parameters(model):
        set_parameter(parameter, placement.take_from(factors.__getitem__))


def give_rows(model: nn.Layer, rows: TokenRows | None, name: str = MAIN) -> None:
    """Give the adapter `name` of our decoder rows of its own, if there are any."""
    if rows:
        add_token_rows(unwrap(model), name, rows.ids, rows.embedding, rows.head)


def set_adapter(model: nn.Layer, adapter: Adapter) -> None:
    """Take the values of an adapter that has the model's own modules and tokens."""
    set_factors(model, adapter.factors)
    rows = adapter.rows.tensors() if adapter.rows else {}
    for placement, parameter in row_parameters(model):
        set_parameter(parameter, rows[placement.name])


def add_frozen_adapter(decoder: nn.Layer, adapter: Adapter, name: str) -> None:
    """Give our decoder this process's part of `adapter`, as constants under `name`. Its modules must be the model's."""
    set_frozen_adapter(decoder, name, adapter.plain(as_difference=True)[0], adapter.spec.scaling, paddle.float32)
    give_rows(decoder, adapter.rows, name)


def collect_adapter(model: nn.Layer, layout: Layout, result: Path) -> Adapter:
    """The model's present adapter, on its way to the folder `result`. Only the first process's has tensors."""
    init, parameters = applied_init(model), factor_parameters(model)
    assert init is not None
    pieces = [
        (placement, to_array(p.astype("float32"))) for placement, p in parameters if layout.has_first_copy(placement)
    ]
    factors, rows = assemble(pieces, layout, result), whole_rows(model)
    if init.spec.method != "lora_ga":
        return Adapter(init.spec, factors, None, rows=rows)
    # Factors of 16 bits started from the rounded init, and that is what the layers cancel.
    dtype = FLOAT_DTYPES[next(filter(None, layout.gather(dtype_name(parameters[0][1]) if parameters else None)))]
    start = {name: init.factors[name].astype(dtype).astype(np.float32) for name in factors}
    return Adapter(init.spec, factors, start, rows=rows)


def write_adapter(adapter: Adapter, model: nn.Layer, folder: Path) -> None:
    adapter.write(folder, getattr(unwrap(model).config, "num_hidden_layers", 0), _weight_dtype(model))


def _weight_dtype(model: nn.Layer) -> str:
    """The dtype of the largest tensor, since mixed precision may leave norms in float32."""
    return dtype_name(max(unwrap(model).parameters(), key=lambda parameter: np.prod(parameter.shape)))
