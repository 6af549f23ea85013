"""A live model's whole weights with its adapter merged in, its whole update, and its outputs with the adapter off."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddlenlp.transformers import PretrainedConfig

from loraga.adapter.layers import adapted_layers, main_lora
from loraga.adapter.records import Spec
from loraga.adapter.token_rows import EMBEDDING_ROWS, HEAD_ROWS, TokenRows
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import locate
from loraga.compat.layers import dtype_name, full_precision, to_array, to_tensor
from loraga.compat.patching import overridden
from loraga.errors import InputError
from loraga.model.decoder import Decoder
from loraga.model.head import Head
from loraga.model.linear import MAIN
from loraga.model.quantized import QuantizedWeight
from loraga.parallel.layout import Layout
from loraga.parallel.placement import (
    FACTORS,
    Placement,
    Target,
    base_tensors,
    find_targets,
    lora_model_of,
    quantized_layers,
    unwrap,
)
from loraga.spec.names import HEAD, fused_parts, hugging_face_name, is_transposed, layer_index
from loraga.spec.storage import Place
from loraga.tensor_file import FLOAT_DTYPES

Stream = Iterator[tuple[str, paddle.Tensor]]


@contextmanager
def adapter_disabled(model: nn.Layer) -> Iterator[None]:
    """Within the block, `model` gives the original model's outputs, whether or not its base is offset."""
    layers = adapted_layers(model)
    if any(getattr(layer, "merged", False) for layer in layers):
        raise InputError("the adapter is merged into the base weights. Call unmerge() first.")
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(overridden(layer, disable_lora=True))
        yield


def merged_weights(
    model: nn.Layer,
    *,
    naming: Literal["paddlenlp", "huggingface", "checkpoint"] = "paddlenlp",
    dtype: str | None = None,
) -> Stream:
    """Yield `(name, tensor)` for every tensor of the whole model, with the adapter merged in.

    Each tensor is a new copy, whose update is formed in float32 and rounded once to `dtype` (by default
    the weight's own). The model is never written to. "huggingface" gives a tensor for each module, with names
    as in Transformers' Llama and weights as [out, in]. With it and "paddlenlp", a tied head is yielded too.
    "checkpoint" gives the language model as the base's files hold it, for a model from `load_model`.

    In a layout of several processes, every rank must run the generator to the same point, and every rank
    gets every tensor.
    """
    if naming not in ("paddlenlp", "huggingface", "checkpoint"):
        raise InputError(f"naming is {naming!r}, but must be 'paddlenlp', 'huggingface' or 'checkpoint'")
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise InputError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOAT_DTYPES)}")
    stream = _with_rows(whole_tensors(_all_merged(model, dtype), Layout.current()), model)
    if naming == "checkpoint":
        spec = vars(lora_model_of(model)).get("spec")
        if not isinstance(spec, Spec):
            raise InputError("naming='checkpoint' needs a model from loraga.load_model. Use 'huggingface'.")
        return _as_stored(stream, Checkpoint(locate(str(spec.base_name), revision=spec.base_revision)))
    return stream if naming == "paddlenlp" else _renamed(stream, unwrap(model).config)


def adapter_updates(model: nn.Layer) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Each adapted module of the whole model, with two matrices whose product is added to its original weight.

    Every rank must run the generator to its end.
    """
    waiting: dict[str, np.ndarray] = {}
    for stack, tensor in _whole_parts(_update_parts(model), Layout.current()):
        for placement, factor in stack.unstacked(to_array(tensor)):
            module, _, which = placement.name.rpartition(".")
            if which == "lora_A":
                waiting[module] = factor
            else:
                yield module, (waiting.pop(module), factor)


def row_parameters(model: nn.Layer, name: str = MAIN) -> list[tuple[Placement, paddle.Tensor]]:
    """An adapter's rows of tokens in this process. A stage's own copy of tied rows has the embedding's name too."""
    decoder, held = unwrap(model), {}
    if isinstance(decoder, Decoder) and name in decoder.token_ids:
        for table in decoder.token_tables:
            is_own_head = isinstance(table, Head) and not decoder.builder.architecture.tied
            held[HEAD_ROWS if is_own_head else EMBEDDING_ROWS] = table.adapters[name].values
    return [(Placement(stored_name, tuple(rows.shape)), rows) for stored_name, rows in held.items()]


def whole_rows(model: nn.Layer, name: str = MAIN) -> TokenRows | None:
    """An adapter's rows of tokens from all stages, if it has any. Call it on every rank."""
    decoder = unwrap(model)
    if not isinstance(decoder, Decoder) or name not in decoder.token_ids:
        return None
    parts = [Part(placement, "float32", rows.clone) for placement, rows in row_parameters(model, name)]
    whole = {stored_name: rows.numpy() for stored_name, rows in whole_tensors(parts, Layout.current())}
    return TokenRows(decoder.token_ids[name], whole[EMBEDDING_ROWS], whole.get(HEAD_ROWS))


def _with_rows(stream: Stream, model: nn.Layer) -> Stream:
    """`stream`, with the adapter's rows of tokens in the embedding and the head."""
    rows = whole_rows(model)
    for name, tensor in stream:
        if rows and name in (HEAD, unwrap(model).builder.architecture.embedding):
            is_own_head, table = name == HEAD and rows.head is not None, tensor.astype("float32").numpy()
            table = rows.put_into(table.T, is_head=True).T if is_own_head else rows.put_into(table, is_head=False)
            tensor = to_tensor(table, tensor.dtype)
        yield name, tensor
        del tensor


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
    """A stack comes one expert at a time, so that no copy is larger than a stored tensor."""
    targets = {target.weight.name: target for target in find_targets(model)}
    weights: list[tuple[Placement, paddle.Tensor | QuantizedWeight, str]] = [
        *((placement, tensor, dtype_name(tensor)) for placement, tensor in base_tensors(model)),
        *((at, layer.quantized_weight, unwrap(model).config.dtype) for at, layer in quantized_layers(model)),
    ]
    for stack, weight, own_dtype in weights:
        target = targets.get(stack.name)
        for slot, name in enumerate(stack.names):
            make = partial(_merged, weight, target, slot if stack.members else None, dtype or own_dtype)
            yield Part(replace(stack, name=name, members=()), dtype or own_dtype, make)


def _update_parts(model: nn.Layer) -> Iterator[Part]:
    for target in find_targets(model):
        lora = main_lora(target.layer)
        with paddle.no_grad(), full_precision():
            left, right = lora.factors("float32", to_original=True)
            pair = left * lora.scaling, right
        for which, factor in zip(FACTORS, pair, strict=True):
            yield Part(target.factor(which, right.shape[-2]), "float32", factor.detach)


def whole_tensors(parts: Iterable[Part], layout: Layout) -> Stream:
    """Each tensor that any process of `layout` has a part of, whole and on all of them."""
    for placement, tensor in _whole_parts(parts, layout):
        yield placement.name, tensor
        del tensor


def _whole_parts(parts: Iterable[Part], layout: Layout) -> Iterator[tuple[Placement, paddle.Tensor]]:
    held = {part.placement.names[0]: part for part in parts}  # Replicas may have other experts under a stack's name.
    own = [
        (part.placement, _Home(layout.stage, layout.dp_rank, part.dtype))
        for part in held.values()
        if layout.has_first_copy(part.placement)
    ]
    catalog: dict[str, tuple[_Home, list[Placement]]] = {}  # Each list has a placement for each tensor shard.
    for entries in layout.gather(own, Placement, _Home):
        for placement, home in entries:
            catalog.setdefault(placement.names[0], (home, []))[1].append(placement)

    names = list(catalog)
    if any(placements[0].expert_local for _, placements in catalog.values()):
        names.sort(key=lambda name: layer_index(name) or 0)  # This brings a layer's experts together again.
    for name in names:
        home, placements = catalog[name]
        first = placements[0]
        with paddle.no_grad(), full_precision():  # The yield stays outside, since the caller's code runs there.
            if home.stage == layout.stage and name in held:
                tensor = _joined(held[name].make(), placements, layout)
            else:
                tensor = paddle.empty([len(first.members), *first.shape] if first.members else first.shape, home.dtype)
            if home.stage == layout.stage and first.expert_local and layout.dp_group is not None:
                dist.broadcast(tensor, layout.dp_group.ranks[home.dp_rank], layout.dp_group)
            if layout.pp_group is not None:
                dist.broadcast(tensor, layout.pp_group.ranks[home.stage], layout.pp_group)
        yield first, tensor
        del tensor


def _merged(
    held: paddle.Tensor | QuantizedWeight, target: Target | None, slot: int | None, dtype: str
) -> paddle.Tensor:
    """`held` with its adapter merged in or, if it is a stack, the member at `slot`."""
    if isinstance(held, QuantizedWeight):
        weight = held.values() if slot is None else held.of_experts(slot, "float32").T.contiguous()
    else:
        weight = held.detach() if slot is None else held.detach()[slot]
    if target is None or target.layer.merged or (slot is not None and slot not in target.slots):
        return weight.clone().astype(dtype)
    lora = main_lora(target.layer) if slot is None else main_lora(target.layer).of_slot(slot)
    left, right = lora.factors("float32")
    update, weight = left @ right * lora.scaling, weight.astype("float32")
    return paddle.where(update == 0, weight, weight + update).astype(dtype)  # −0 + 0 would change a bit


def _joined(shard: paddle.Tensor, placements: list[Placement], layout: Layout) -> paddle.Tensor:
    if placements[0].axis is None:
        return shard
    shards: list[paddle.Tensor] = []
    dist.all_gather(shards, shard, layout.tp_group)
    indices = np.concatenate([placement.held(placements[0].axis) for placement in placements])
    axis = placements[0].axis + bool(placements[0].members)
    return _in_order(paddle.concat(shards, axis), indices, axis)


def _in_order(tensor: paddle.Tensor, indices: np.ndarray, axis: int) -> paddle.Tensor:
    """`indices` say where each slice along `axis` belongs."""
    order = np.argsort(indices)
    return tensor if (np.diff(order) == 1).all() else paddle.index_select(tensor, paddle.to_tensor(order), axis)


def _unfused(stream: Stream, heads: int, kv_heads: int) -> Stream:
    for name, whole in stream:
        parts = fused_parts(name, whole.shape[-1], heads, kv_heads)
        for part in parts or [name]:
            yield part, paddle.index_select(whole, paddle.to_tensor(parts[part]), whole.ndim - 1) if parts else whole
        del whole


def _renamed(stream: Stream, config: PretrainedConfig) -> Stream:
    for name, tensor in _unfused(stream, config.num_attention_heads, config.num_key_value_heads):
        if is_transposed(name, tuple(tensor.shape)) and not (name == HEAD and config.tie_word_embeddings):
            tensor = tensor.T.contiguous()
        yield hugging_face_name(name), tensor
        del tensor


def _as_stored(stream: Stream, base: Checkpoint) -> Stream:
    """Tensors that are one in the files, such as stacked experts, wait for the last of them."""
    counts = Counter(place.name for place in base.places.values())
    waiting: dict[str, list[tuple[Place, paddle.Tensor]]] = {}
    for name, tensor in _unfused(stream, base.architecture.heads, base.architecture.kv_heads):
        if place := base.places.get(name):  # A tied head has none.
            waiting.setdefault(place.name, []).append((place, tensor))
            if len(waiting[place.name]) == counts[place.name]:
                yield place.name, _assembled(waiting.pop(place.name))
        del tensor


def _assembled(parts: list[tuple[Place, paddle.Tensor]]) -> paddle.Tensor:
    """The tensor in which each of these has its place."""
    by_expert: dict[int | None, list[tuple[Place, paddle.Tensor]]] = {}
    for place, tensor in sorted(parts, key=lambda part: part[0].expert or 0):
        by_expert.setdefault(place.expert, []).append((place, tensor))
    matrices = []
    for own in by_expert.values():
        place, matrix = own[0]
        if matrix.shape[-1] < place.width:  # It lies beside others. Otherwise any others are copies of it.
            columns = np.concatenate([np.arange(place.width)[other.columns] for other, _ in own])
            matrix = _in_order(paddle.concat([tensor for _, tensor in own], -1), columns, matrix.ndim - 1)
        matrices.append(matrix.T.contiguous() if place.transposed else matrix)
    return matrices[0] if None in by_expert else paddle.stack(matrices)
