"""Makes each layer's parameters and linear layers from the tensor table, for this process's place in the layout."""

from dataclasses import dataclass, field

import paddle
from paddle import nn

from loraga.errors import InputError
from loraga.model.attention import exact_sharing
from loraga.model.experts import ExpertsLinear
from loraga.model.fused import Kernel
from loraga.model.linear import Linear, Split
from loraga.model.quantized import QuantizedWeight
from loraga.parallel.layout import Layout
from loraga.spec.architecture import Architecture
from loraga.spec.names import UNFUSED, Fusion, of_expert
from loraga.spec.quantization import Schemes, table_schemes
from loraga.spec.tensors import tensor_table


@dataclass(frozen=True)
class Options:
    """How a decoder computes its function. None of these changes the function itself."""

    dtype: str = "float32"
    fusion: Fusion = UNFUSED
    virtual_stages: int = 1
    sequence_parallel: bool = False  # Outside attention and the MLP, each tensor shard holds a share of the tokens.
    spread_experts: bool = False  # Each data replica holds a consecutive share of the experts.
    recompute: bool = False
    amp_dtype: str | None = None  # Under mixed precision, the large products are in this dtype.
    kernels: frozenset[Kernel] = frozenset()  # These fused kernels replace their plain forms.
    quantized: Schemes = field(default_factory=dict)  # The checkpoint gives these weights packed, and they stay so.

    @property
    def product_dtype(self) -> str:
        return self.amp_dtype or self.dtype


class Builder:
    """Every layer is made as `cls(builder, name)`, where `name` is its single-model name."""

    def __init__(self, architecture: Architecture, layout: Layout, options: Options) -> None:
        self.architecture, self.layout, self.options = architecture, layout, options
        self.table = tensor_table(architecture, options.fusion, layout.tp_degree)
        self.sharing = exact_sharing(architecture, options.kernels)
        # Sequence parallelism deals a pass's tokens evenly to this many shards.
        self.token_shards = layout.tp_degree if options.sequence_parallel else 1
        self._schemes = table_schemes(architecture, self.table, options.quantized)

    def is_split(self, name: str) -> bool:
        """Whether the tensor shards hold different parts of the tensor `name`."""
        return self.layout.tp_degree > 1 and self.table[name].axis is not None

    def parameter(self, name: str, experts: range | None = None) -> paddle.Tensor:
        """With `experts`, it is a stack of their tensors, and `name` lacks an expert's number."""
        first = of_expert(name, experts[0]) if experts else name
        entry = self.table[first]
        dtype = "float32" if entry.is_float32 else self.options.dtype
        shape = [*([len(experts)] if experts else []), *entry.held_shape(self.layout.tp_degree)]
        parameter = paddle.create_parameter(shape, dtype, default_initializer=nn.initializer.Constant(0))
        parameter.is_distributed = self.is_split(first)
        self._mark(parameter, experts)
        return parameter

    def linear(self, module: str, *, split_tokens: bool, experts: range | None = None) -> Linear:
        """A layer that is split as the table says, with a float or a quantized weight. It may stack `experts`."""
        name, layout = f"{module}.weight", self.layout
        members = [of_expert(name, number) for number in experts] if experts else [name]
        entry = self.table[members[0]]
        scheme, *others = {self._schemes.get(member) for member in members}
        if others:
            raise InputError(f"the experts of {module} are not all quantized alike, which is not supported")
        if scheme:
            weight = QuantizedWeight(name, scheme, entry.held_shape(layout.tp_degree), self.options.product_dtype)
            self._mark(weight, experts)
        else:
            weight = self.parameter(name, experts)
        has_bias = members[0].removesuffix("weight") + "bias" in self.table
        bias = self.parameter(f"{module}.bias", experts) if has_bias else None
        split = Split(entry.axis if self.is_split(members[0]) else None, layout.tp_group, split_tokens)
        return ExpertsLinear(weight, bias, split) if experts else Linear(weight, bias, split)

    def _mark(self, weight: paddle.Tensor | QuantizedWeight, experts: range | None) -> None:
        if experts:
            weight.experts = experts
            weight.no_sync = self.options.spread_experts  # This is fleet's mark for what the replicas don't share.
