"""The tensor table: the name, shape, split and role of every tensor of an architecture.

The layers, the tensor-parallel mappings, the checkpoint reader and the dry run are all made from it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from loraga.spec.architecture import MLP, Architecture, Attention, Experts, Layer
from loraga.spec.names import GATE_UP, HEAD, PARTS, QKV, UNFUSED, Fusion, layer_index
from loraga.tensor_file import Shape

# Only a "linear" weight can take an adapter. A "router" tensor is always held in float32.
Role = Literal["embedding", "head", "linear", "bias", "norm", "sinks", "router"]


@dataclass(frozen=True)
class Entry:
    """One tensor. A weight's shape is [in, out]."""

    shape: Shape
    role: Role
    axis: int | None = None  # Tensor parallelism splits it along this axis. With None, each shard has a copy.

    def held_shape(self, tp_degree: int) -> Shape:
        """The shape of the part on one tensor shard."""
        return tuple(size // tp_degree if axis == self.axis else size for axis, size in enumerate(self.shape))


Table = dict[str, Entry]
_Entries = Iterator[tuple[str, Entry]]


def tensor_table(architecture: Architecture, fusion: Fusion = UNFUSED, tp_degree: int = 1) -> Table:
    """Every tensor by its single-model name, in the order of use. A tied head is not a tensor of its own.

    A vocabulary or KV heads that `tp_degree` doesn't divide are not split.
    """
    prefix, hidden, vocab = architecture.prefix, architecture.hidden_size, architecture.vocab_size
    splits_vocab = vocab % tp_degree == 0
    table = {architecture.embedding: Entry((vocab, hidden), "embedding", 0 if splits_vocab else None)}
    for index, layer in enumerate(architecture.layers):
        table |= {f"{prefix}.layers.{index}.{name}": entry for name, entry in _layer(layer, hidden, fusion, tp_degree)}
    table[f"{prefix}.norm.weight"] = Entry((hidden,), "norm")
    if not architecture.tied:
        table[HEAD] = Entry((hidden, vocab), "head", 1 if splits_vocab else None)
    return table


def linear_modules(architecture: Architecture, fusion: Fusion = UNFUSED) -> dict[str, Shape]:
    """The modules that can take an adapter."""
    table = tensor_table(architecture, fusion)
    return {name.removesuffix(".weight"): entry.shape for name, entry in table.items() if entry.role == "linear"}


def stage_layers(architecture: Architecture, stages: int, virtual: int = 1) -> list[list[int]]:
    """The decoder layers of each pipeline stage. The last stage takes fewer where the head outweighs a layer."""
    count = len(architecture.layers)
    if virtual > 1:
        chunk = count // (stages * virtual)
        return [[i for i in range(count) if i // chunk % stages == stage] for stage in range(stages)]
    if stages == 1:
        return [list(range(count))]
    layer_size = sum(map(math.prod, linear_modules(architecture).values())) / count
    # The head takes two matrix products where a layer takes three, and only for tokens with a label.
    head = int(0.4 * architecture.vocab_size * architecture.hidden_size / layer_size)
    last = max(1, (count + head) // stages - head)
    earlier = np.array_split(np.arange(count - last), stages - 1)
    return [*(part.tolist() for part in earlier), list(range(count - last, count))]


def stage_table(architecture: Architecture, table: Table, layers: list[int]) -> Table:
    """The part of `table` that the stage with these layers holds.

    A last stage without the embedding has its own copy of a tied head.
    """
    is_first, is_last = 0 in layers, len(architecture.layers) - 1 in layers
    held = {}
    for name, entry in table.items():
        index = layer_index(name)
        if index in layers or (index is None and (is_first if entry.role == "embedding" else is_last)):
            held[name] = entry
    if architecture.tied and is_last and not is_first:
        held[HEAD] = table[architecture.embedding]
    return held


def _layer(layer: Layer, hidden: int, fusion: Fusion, tp_degree: int) -> _Entries:
    for name in filter(None, layer.norm_names):
        yield f"{name}.weight", Entry((hidden,), "norm")
    yield from _attention(layer.attention, hidden, fusion, tp_degree)
    if isinstance(layer.feed_forward, Experts):
        yield from _experts(layer.feed_forward, hidden, fusion)
    else:
        yield from _mlp(layer.feed_forward_name, layer.feed_forward, hidden, fusion)


def _attention(spec: Attention, hidden: int, fusion: Fusion, tp_degree: int) -> _Entries:
    q_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    kv_axis = 1 if spec.kv_heads % tp_degree == 0 else None
    if fusion.qkv:
        yield from _linear(f"self_attn.{QKV}", (hidden, q_size + 2 * kv_size), kv_axis, spec.qkv_bias)
    else:
        for name, size, axis in zip(PARTS[QKV], (q_size, kv_size, kv_size), (1, kv_axis, kv_axis), strict=True):
            yield from _linear(f"self_attn.{name}", (hidden, size), axis, spec.qkv_bias)
    for name in ("q_norm", "k_norm") if spec.head_norm else ():
        yield f"self_attn.{name}.weight", Entry((spec.head_dim,), "norm")
    if spec.sinks:
        yield "self_attn.sinks", Entry((spec.heads,), "sinks", 0)
    yield from _linear("self_attn.o_proj", (q_size, hidden), 0, spec.output_bias)


def _mlp(parent: str, spec: MLP, hidden: int, fusion: Fusion) -> _Entries:
    gate, up, down = spec.names
    for name, size in [(GATE_UP, 2 * spec.size)] if fusion.ffn else [(gate, spec.size), (up, spec.size)]:
        yield from _linear(f"{parent}.{name}", (hidden, size), 1, spec.bias)
    yield from _linear(f"{parent}.{down}", (spec.size, hidden), 0, spec.bias)


def _experts(spec: Experts, hidden: int, fusion: Fusion) -> _Entries:
    yield f"{spec.name}.gate.weight", Entry((hidden, spec.count), "router")
    if spec.router_bias:
        yield f"{spec.name}.gate.bias", Entry((spec.count,), "router")
    if spec.choice_bias:
        yield f"{spec.name}.gate.choice_bias", Entry((1, spec.count), "router")
    for index in range(spec.count):
        yield from _mlp(f"{spec.name}.experts.{index}", spec.expert, hidden, fusion)
    if spec.shared:
        yield from _mlp(f"{spec.name}.{spec.shared_name}", spec.shared, hidden, fusion)
    if spec.shared_gate:
        yield f"{spec.name}.shared_expert_gate.weight", Entry((hidden, 1), "router")


def _linear(module: str, shape: tuple[int, int], axis: int | None, bias: bool) -> _Entries:
    yield f"{module}.weight", Entry(shape, "linear", axis)
    if bias:
        yield f"{module}.bias", Entry(shape[1:], "bias", 0 if axis == 1 else None)
