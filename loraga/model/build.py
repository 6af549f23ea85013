"""Builds this process's part of the decoder, adds its adapters and streams its weights in."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers.model_utils import dtype_guard

from loraga import console
from loraga.base.checkpoint import Checkpoint
from loraga.base.packed import Packed
from loraga.compat.layers import set_parameter, to_tensor
from loraga.compat.patching import overridden
from loraga.model.builder import Builder, Options
from loraga.model.decoder import Decoder, StageDecoder, WholeDecoder
from loraga.model.head import Head
from loraga.model.linear import MAIN, Linear, LoRA
from loraga.model.token_rows import NO_ADAPTER, TokenTable
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS, Placement, Target, base_tensors, find_layers, quantized_layers
from loraga.spec.architecture import Architecture


def build_decoder(architecture: Architecture, layout: Layout, options: Options) -> Decoder:
    """The layers have shapes but no values yet."""
    container = StageDecoder if layout.stages > 1 else WholeDecoder
    with paddle.LazyGuard(), dtype_guard(options.dtype):
        return container(Builder(architecture, layout, options))


def add_adapter(
    decoder: Decoder,
    name: str,
    modules: Mapping[str, tuple[int, float]],
    *,
    dropout: float = 0.0,
    lora_plus_scale: float = 1.0,
) -> list[tuple[Placement, paddle.Tensor]]:
    """Add an adapter with each module's own rank and scale. Returns this process's factors, which are still zeros."""
    factors: list[tuple[Placement, paddle.Tensor]] = []
    for target in _targets_among(decoder, modules):
        ((lora_rank, scaling),) = {modules[module] for module in target.modules}  # A stack's experts have one rank.
        lora = target.layer.add_adapter(name, lora_rank, scaling, dropout, target.slots)
        lora.b.optimize_attr["learning_rate"] = lora_plus_scale
        factors += zip([target.factor(which, lora_rank) for which in FACTORS], (lora.a, lora.b), strict=True)
    decoder._single_to_pp_mapping = None  # A pipeline then maps its names again, with the new ones.
    return factors


def _targets_among(decoder: Decoder, modules: Collection[str]) -> Iterator[Target]:
    """The layers that hold any of these `modules` in this process."""
    for target in find_layers(decoder, lambda layer: isinstance(layer, Linear)):
        members = enumerate(target.weight.members)
        slots = tuple(slot for slot, name in members if name.removesuffix(".weight") in modules)
        if slots or target.name in modules:
            yield replace(target, slots=slots)


def set_frozen_adapter(
    decoder: Decoder, name: str, factors: Mapping[str, np.ndarray], scaling: float, dtype: paddle.dtype
) -> None:
    """Hold this process's part of the whole `factors` as constants, in place of any adapter of that `name`."""
    for layer in decoder.sublayers():
        if isinstance(layer, Linear):
            layer.adapters.pop(name, None)
    for target in _targets_among(decoder, {factor.rpartition(".")[0] for factor in factors}):
        a, b = (to_tensor(target.factor(which, 1).take_from(factors.__getitem__), dtype) for which in FACTORS)
        target.layer.adapters[name] = LoRA(a, b, scaling, slots=target.slots)


def add_token_rows(
    decoder: Decoder, name: str, ids: Sequence[int], embedding: np.ndarray, head: np.ndarray | None
) -> None:
    """Give an adapter these rows for the tokens `ids`, in place of any that it had. Only the main one's are trainable.

    The main adapter comes first. Its rows beyond the base's vocabulary also serve, as they are now, wherever it is off.
    """
    architecture, ids = decoder.builder.architecture, list(ids)
    vocab_size = decoder.config.vocab_size = max(decoder.config.vocab_size, max(ids) + 1)
    grown = [token for token in ids if token >= architecture.vocab_size]
    borrowed = [token for token in decoder.token_ids.get(NO_ADAPTER, ()) if token not in ids]
    decoder.token_ids[name] = (*ids, *borrowed)
    if name == MAIN and grown:
        decoder.token_ids[NO_ADAPTER] = tuple(grown)
    rows = None
    for table in decoder.token_tables:
        values = head if isinstance(table, Head) and head is not None and not architecture.tied else embedding
        if borrowed:
            starts = table.adapters[NO_ADAPTER]
            values = np.vstack([values, starts.values.numpy()[np.isin(starts.ids, borrowed)]])
        if rows is None or not architecture.tied:  # Within one process, a tied head shares the embedding's parameter.
            rows = paddle.create_parameter(values.shape, "float32", default_initializer=nn.initializer.Constant(0))
            set_parameter(rows, values)
            rows.stop_gradient = name != MAIN
            # By this mark, fleet's clipping and ours count tied rows once, though two stages hold them.
            rows.is_firstly_shared = not (architecture.tied and isinstance(table, Head))
        table.add_rows(name, decoder.token_ids[name], rows, vocab_size)
        if name == MAIN and grown:
            table.add_rows(NO_ADAPTER, grown, paddle.to_tensor(values[np.isin(ids, grown)]), vocab_size)
    decoder._single_to_pp_mapping = None


@contextmanager
def using_adapter(model: nn.Layer, name: str) -> Iterator[None]:
    """In this block `model` is the original base with the adapter `name` alone. Run the backward pass in it too."""
    with ExitStack() as stack:
        for layer in model.sublayers():
            if isinstance(layer, Linear | TokenTable):
                stack.enter_context(overridden(layer, active=name))
        yield


def load_weights(model: nn.Layer, checkpoint: Checkpoint, *, hide_progress: bool = False) -> None:
    """Fill each base tensor that has no values yet."""
    tensors, layers = base_tensors(model), quantized_layers(model)

    def read(name: str) -> np.ndarray:
        checkpoint.verify(name)
        return checkpoint.read(name)

    with console.progress("Loading weights", len(tensors) + len(layers), "tensor", hidden=hide_progress) as bar:
        for placement, tensor in tensors:
            if not tensor._is_initialized():  # A tied head has been filled as the embedding.
                set_parameter(tensor, placement.take_from(read))
            bar.update()
        for placement, layer in layers:
            if not layer.quantized_weight.tiles:
                layer.quantized_weight.fill(*(_read_packed(name, placement, checkpoint) for name in placement.names))
            bar.update()


def _read_packed(name: str, placement: Placement, checkpoint: Checkpoint) -> Packed:
    """The weight is quantized as a whole and then cut, so its values are the same in every layout."""
    checkpoint.verify(name)
    packed = checkpoint.read_packed(name)
    if placement.axis == 0:
        inputs = placement.held(0)
        return packed.take_inputs(int(inputs[0]), len(inputs))
    return packed.take_outputs(placement.held(1)) if placement.axis == 1 else packed


def share_weights(model: nn.Layer, twin: nn.Layer, except_in: Collection[str] = ()) -> None:
    """Give `model` each base weight that `twin` holds in the same shape, in the same memory.

    The weights of the modules `except_in` are left out.
    """
    sources = {placement.names: tensor for placement, tensor in base_tensors(twin)}
    for placement, tensor in base_tensors(model):
        source = sources.get(placement.names)
        is_left_out = any(name.removesuffix(".weight") in except_in for name in placement.names)
        if source is not None and source.shape == tensor.shape and not is_left_out:
            source._share_underline_tensor_to(tensor)
    packed = {placement.names: layer.quantized_weight for placement, layer in quantized_layers(twin)}
    for placement, layer in quantized_layers(model):
        weight = packed.get(placement.names)
        if weight and weight.shape == layer.quantized_weight.shape:
            layer.quantized_weight = weight
