"""Makes each layer's parameters and linear layers from the tensor table, for this process's place in the layout."""

from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear
from paddle.distributed.fleet.utils.sequence_parallel_utils import (
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
)

from loraga.model.fused import Kernel
from loraga.parallel.layout import Layout
from loraga.spec.architecture import Architecture
from loraga.spec.fusion import UNFUSED, Fusion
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

    @property
    def product_dtype(self) -> str:
        return self.amp_dtype or self.dtype


class Builder:
    """Every layer is made as `cls(builder, name)`, where `name` is its single-model name."""

    def __init__(self, architecture: Architecture, layout: Layout, options: Options) -> None:
        self.architecture, self.layout, self.options = architecture, layout, options
        self.table = tensor_table(architecture, options.fusion, layout.tp_degree)

    def is_split(self, name: str) -> bool:
        """Whether the tensor shards hold different parts of the tensor `name`."""
        return self.layout.tp_degree > 1 and self.table[name].axis is not None

    def parameter(self, name: str) -> paddle.Tensor:
        entry = self.table[name]
        dtype = "float32" if entry.role == "router" else self.options.dtype
        shape, zeros = entry.held_shape(self.layout.tp_degree), nn.initializer.Constant(0)
        parameter = paddle.create_parameter(shape, dtype, default_initializer=zeros)
        parameter.is_distributed = self.is_split(name)
        return parameter

    def linear(self, name: str, *, split_tokens: bool) -> nn.Layer:
        """A plain, column-parallel or row-parallel layer, as the table says.

        With `split_tokens`, a column layer gathers the shards' tokens and a row layer scatters them again.
        """
        weight, has_bias = self.table[f"{name}.weight"], f"{name}.bias" in self.table
        if not self.is_split(f"{name}.weight"):
            return nn.Linear(*weight.shape, bias_attr=None if has_bias else False)
        if weight.axis == 1:
            column = ColumnSequenceParallelLinear if split_tokens else ColumnParallelLinear
            return column(*weight.shape, has_bias=has_bias, gather_output=False)
        row = RowSequenceParallelLinear if split_tokens else RowParallelLinear
        return row(*weight.shape, has_bias=has_bias, input_is_parallel=True)
