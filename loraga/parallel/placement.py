"""Describes each tensor once: its single-model name, its whole shape, and the part held here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import nn

from loraga.errors import InputError
from loraga.spec.names import of_expert
from loraga.tensor_file import Shape

T = TypeVar("T", np.ndarray, paddle.Tensor)


@dataclass(frozen=True, eq=False)
class Placement:
    """This process holds the entries `indices` along `axis`, or the whole tensor if `axis` is None.

    A stack holds several such tensors, its `members`, along a first axis that `shape` and `axis` leave out. Only a
    live model has stacks. What is stored has a name for each member.
    """

    name: str
    shape: Shape
    axis: int | None = None
    indices: np.ndarray | None = None
    expert_local: bool = False  # It belongs to an expert that no other data replica holds.
    members: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The names under which it is stored."""
        return self.members or (self.name,)

    def held(self, axis: int) -> np.ndarray:
        return self.indices if self.indices is not None and axis == self.axis else np.arange(self.shape[axis])

    def take(self, whole: np.ndarray) -> np.ndarray:
        return whole if self.indices is None else whole.take(self.indices, axis=self.axis)

    def take_from(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """What this process holds, given a function that reads a whole stored tensor by its name."""
        parts = [self.take(read(name)) for name in self.names]
        return np.stack(parts) if self.members else parts[0]

    def unstacked(self, held: T) -> list[tuple["Placement", T]]:
        """Each stored tensor's placement, with its part of `held`."""
        if not self.members:
            return [(self, held)]
        return [(replace(self, name=name, members=()), held[slot]) for slot, name in enumerate(self.members)]

    def renamed(self, prefix: str = "", suffix: str = "") -> "Placement":
        members = tuple(prefix + name + suffix for name in self.members)
        return replace(self, name=prefix + self.name + suffix, members=members)


@dataclass(frozen=True, eq=False)
class Target:
    """A LoRA layer of this process. Its factors are split as its base weight is."""

    name: str
    layer: nn.Layer
    weight: Placement
    slots: tuple[int, ...] = ()  # In a stack of experts, those at these places are adapted.

    @property
    def modules(self) -> list[str]:
        """The single-model name of each adapted module."""
        return [self.weight.members[slot].removesuffix(".weight") for slot in self.slots] or [self.name]

    def factor(self, which: str, lora_rank: int | None = None) -> Placement:
        """The placement of `lora_A` or `lora_B`, by default at the layer's own rank."""
        shape = list(self.weight.shape)
        long_axis = FACTORS.index(which)
        shape[1 - long_axis] = lora_rank or self.layer.r
        axis, indices = (long_axis, self.weight.indices) if self.weight.axis == long_axis else (None, None)
        members = tuple(f"{module}.{which}" for module in self.modules) if self.slots else ()
        return Placement(f"{self.name}.{which}", tuple(shape), axis, indices, self.weight.expert_local, members)


FACTORS = ("lora_A", "lora_B")


def is_expert_local(parameter: paddle.Tensor) -> bool:
    """Whether it belongs to an expert that no other data replica holds, by fleet's own mark."""
    return bool(getattr(parameter, "no_sync", False))


def unwrap(model: nn.Layer) -> nn.Layer:
    """The PaddleNLP model inside fleet's wrappers and `LoRAModel`."""
    model = lora_model_of(model)
    return model.model if "lora_config" in vars(model) else model


def lora_model_of(model: nn.Layer) -> nn.Layer:
    while "_layers" in model._sub_layers:
        model = model._layers
    return model


def base_tensors(model: nn.Layer) -> list[tuple[Placement, paddle.Tensor]]:
    """This process's float base-model tensors.

    A Pipe model's `state_dict` gives single-model names through its pp-to-single mapping.
    """
    place, tensors = _placer(model), unwrap(model).state_dict()
    return [(place(name, tensor), tensor) for name, tensor in tensors.items() if ".lora_" not in name]


def quantized_layers(model: nn.Layer) -> list[tuple[Placement, nn.Layer]]:
    """This process's layers whose weight is quantized, each with that weight's placement."""
    place = _placer(model)
    layers = [layer for layer in unwrap(model).sublayers() if vars(layer).get("quantized_weight")]
    return [(place(layer.quantized_weight.name, layer.quantized_weight), layer) for layer in layers]


def split_action(actions: dict[str, partial], name: str) -> partial | None:
    """PaddleNLP's tensor-parallel mappings may leave out the model's prefix."""
    return actions.get(name) or actions.get(name.partition(".")[2])


def _placer(model: nn.Layer) -> Callable[[str, Any], Placement]:
    """The held indices come from running the tensor's own split action on an array of indices."""
    model = unwrap(model)
    degree = max(model.config.tensor_parallel_degree, 1)
    actions = model._get_tensor_parallel_mappings(model.config, is_split=True) if degree > 1 else {}

    def place(name: str, held: Any) -> Placement:
        members = tuple(of_expert(name, number) for number in getattr(held, "experts", None) or ())
        is_stacked_tensor = bool(members) and isinstance(held, paddle.Tensor)
        shape, expert_local = list(held.shape[1:] if is_stacked_tensor else held.shape), is_expert_local(held)
        action = split_action(actions, members[0] if members else name)
        if action is None:
            if degree > 1 and getattr(held, "is_distributed", False):
                raise InputError(f"{name} is split, but {type(model).__name__} has no tensor-parallel mapping for it")
            return Placement(name, tuple(shape), None, None, expert_local, members)
        axis = len(shape) - 1 if action.keywords.get("is_column", True) else 0
        shape[axis] *= degree
        return Placement(name, tuple(shape), axis, action(np.arange(shape[axis])), expert_local, members)

    return place


def find_targets(model: nn.Layer) -> list[Target]:
    """This process's layers with a main adapter, in the model's order. A stage may have none."""
    layers = find_layers(model, lambda layer: "lora_A" in layer._parameters)
    return [replace(target, slots=target.layer.slots) if target.weight.members else target for target in layers]


def find_layers(model: nn.Layer, is_wanted: Callable[[nn.Layer], bool]) -> Iterator[Target]:
    """These layers of this process, each with its weight's placement. No expert of a stack is chosen yet."""
    weights = {id(tensor): placement for placement, tensor in base_tensors(model)}
    quantized = {id(layer): placement for placement, layer in quantized_layers(model)}
    for local_name, layer in unwrap(model).named_sublayers():
        if is_wanted(layer):
            weight = quantized.get(id(layer)) or weights.get(id(layer._parameters.get("weight")))
            if weight is None or len(weight.shape) != 2:
                raise InputError(f"{local_name} is a {type(layer).__name__}. Only linear layers are supported.")
            yield Target(weight.name.removesuffix(".weight"), layer, weight)
