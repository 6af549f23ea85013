"""A live model's whole weights with its adapter merged in, its whole update, and its outputs with the adapter off."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddlenlp.transformers import PretrainedConfig

from loraga.adapter.layers import main_lora
from loraga.compat.layers import dtype_name, full_precision
from loraga.compat.patching import overridden
from loraga.errors import InputError
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS, Placement, base_tensors, find_targets, quantized_layers, unwrap
from loraga.spec.names import HEAD, fused_parts, hugging_face_name, is_transposed
from loraga.tensor_file import FLOAT_DTYPES


@contextmanager
def adapter_disabled(model: nn.Layer) -> Iterator[None]:
    """Within the block, `model` gives the original model's outputs, whether or not its base is offset."""
    layers = [target.layer for target in find_targets(model)]
    if any(layer.merged for layer in layers):
        raise InputError("the adapter is merged into the base weights. Call unmerge() first.")
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(overridden(layer, disable_lora=True))
        yield


def merged_weights(
    model: nn.Layer, *, naming: Literal["paddlenlp", "huggingface"] = "paddlenlp", dtype: str | None = None
) -> Iterator[tuple[str, paddle.Tensor]]:
    """Yield `(name, tensor)` for every tensor of the whole model, with the adapter merged in.

    Each tensor is a new copy, whose update is formed in float32 and rounded once to `dtype` (by default
    the weight's own). The model is never written to. "huggingface" gives Transformers' names, with fused
    layers split and weights as [out, in]. A tied head is yielded too.

    In a layout of several processes, every rank must run the generator to the same point, and every rank
    gets every tensor.
    """
    if naming not in ("paddlenlp", "huggingface"):
        raise InputError(f"naming is {naming!r}, but must be 'paddlenlp' or 'huggingface'")
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise InputError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOAT_DTYPES)}")
    stream = whole_tensors(_all_merged(model, dtype), Layout.current())
    return stream if naming == "paddlenlp" else _renamed(stream, unwrap(model).config)


def adapter_updates(model: nn.Layer) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Each adapted module of the whole model, with two matrices whose product is added to its original weight.

    Every rank must run the generator to its end.
    """
    waiting: dict[str, np.ndarray] = {}
    for name, tensor in whole_tensors(_update_parts(model), Layout.current()):
        module, _, which = name.rpartition(".")
        if which == "lora_A":
            waiting[module] = tensor.numpy()
        else:
            yield module, (waiting.pop(module), tensor.numpy())


class Part(NamedTuple):
    """This process's part of a tensor of the stream."""

    placement: Placement
    dtype: str
    make: Callable[[], paddle.Tensor]


class _Home(NamedTuple):
    stage: int
    dp_rank: int
    dtype: str


def _all_merged(model: nn.Layer, dtype: str | None) -> Iterator[Part]:
    layers = {target.weight.name: target.layer for target in find_targets(model)}
    for placement, tensor in base_tensors(model):
        own = dtype or dtype_name(tensor)
        yield Part(placement, own, partial(_merged, tensor.detach, layers.get(placement.name), own))
    for placement, layer in quantized_layers(model):
        own = dtype or unwrap(model).config.dtype
        yield Part(placement, own, partial(_merged, layer.quantized_weight.values, layers.get(placement.name), own))


def _update_parts(model: nn.Layer) -> Iterator[Part]:
    for target in find_targets(model):
        lora = main_lora(target.layer)
        with paddle.no_grad(), full_precision():
            left, right = lora.factors("float32", to_original=True)
            pair = left * lora.scaling, right
        for which, factor in zip(FACTORS, pair, strict=True):
            yield Part(target.factor(which, len(right)), "float32", factor.detach)


def whole_tensors(parts: Iterable[Part], layout: Layout) -> Iterator[tuple[str, paddle.Tensor]]:
    """Each tensor that any process of `layout` has a part of, whole and on all of them."""
    held = {part.placement.name: part for part in parts}
    own = [
        (part.placement, _Home(layout.stage, layout.dp_rank, part.dtype))
        for part in held.values()
        if layout.has_first_copy(part.placement)
    ]
    catalog: dict[str, tuple[_Home, list[Placement]]] = {}  # Each list has a placement for each tensor shard.
    for entries in layout.gather(own, Placement, _Home):
        for placement, home in entries:
            catalog.setdefault(placement.name, (home, []))[1].append(placement)

    for name, (home, placements) in catalog.items():
        with paddle.no_grad(), full_precision():  # The yield stays outside, since the caller's code runs there.
            if home.stage == layout.stage and name in held:
                tensor = _joined(held[name].make(), placements, layout)
            else:
                tensor = paddle.empty(placements[0].shape, home.dtype)
            if home.stage == layout.stage and placements[0].expert_local and layout.dp_group is not None:
                dist.broadcast(tensor, layout.dp_group.ranks[home.dp_rank], layout.dp_group)
            if layout.pp_group is not None:
                dist.broadcast(tensor, layout.pp_group.ranks[home.stage], layout.pp_group)
        yield name, tensor
        del tensor


def _merged(read_weight: Callable[[], paddle.Tensor], layer: nn.Layer | None, dtype: str) -> paddle.Tensor:
    weight = read_weight()
    if layer is None or layer.merged:
        return weight.clone().astype(dtype)
    lora = main_lora(layer)
    left, right = lora.factors("float32")
    update, weight = left @ right * lora.scaling, weight.astype("float32")
    return paddle.where(update == 0, weight, weight + update).astype(dtype)  # −0 + 0 would change a bit


def _joined(shard: paddle.Tensor, placements: list[Placement], layout: Layout) -> paddle.Tensor:
    axis = placements[0].axis
    if axis is None:
        return shard
    shards: list[paddle.Tensor] = []
    dist.all_gather(shards, shard, layout.tp_group)
    order = np.argsort(np.concatenate([placement.held(axis) for placement in placements]))
    whole = paddle.concat(shards, axis)
    return whole if (np.diff(order) == 1).all() else paddle.index_select(whole, paddle.to_tensor(order), axis)


def _renamed(
    stream: Iterator[tuple[str, paddle.Tensor]], config: PretrainedConfig
) -> Iterator[tuple[str, paddle.Tensor]]:
    for name, whole in stream:
        parts = fused_parts(name, whole.shape[-1], config.num_attention_heads, config.num_key_value_heads)
        for part in parts or [name]:
            tensor = paddle.index_select(whole, paddle.to_tensor(parts[part]), whole.ndim - 1) if parts else whole
            if is_transposed(part, tuple(tensor.shape)) and not (part == HEAD and config.tie_word_embeddings):
                tensor = tensor.T.contiguous()
            yield hugging_face_name(part), tensor
        del whole, tensor
