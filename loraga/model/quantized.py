"""A frozen weight that stays quantized.

The weight is turned into floats in the forward pass and again in the backward pass, a tile at a time, with
operations that every device has. No float copy outlives its product.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext

from loraga.base.packed import Packed, byte_levels, powers_of_two
from loraga.compat.layers import full_precision
from loraga.model.tiles import Which, pick
from loraga.spec.quantization import Scheme
from loraga.tensor_file import Shape

# The most entries in a tile. On CPU, larger ones would get fresh pages each time, which costs more than filling them.
_CPU_TILE, _DEVICE_TILE = 2**22, 2**26


class QuantizedWeight:
    """This process's part of a weight. It is no parameter, so fleet, AMP and the optimizer never touch it."""

    experts: range | None = None  # A stack has a weight for each of these, along a first axis of its one tile.
    no_sync = False

    def __init__(self, name: str, scheme: Scheme, shape: Shape, dtype: str) -> None:
        """`shape` is the [in, out] that is held here. Products with it are in `dtype`."""
        self.name, self.scheme, self.shape, self.dtype = name, scheme, shape, dtype
        self.tiles: list[tuple[paddle.Tensor, paddle.Tensor]] = []  # The codes and scales of consecutive outputs.

    def fill(self, *members: Packed) -> None:
        inputs, outputs = self.shape
        for packed in members:
            if (packed.scheme, packed.inputs, len(packed.codes)) != (self.scheme, inputs, outputs):
                size = f"{packed.inputs} x {len(packed.codes)}"
                raise ValueError(f"{self.name} can't hold {packed.scheme.name} of {size}")
        if self.experts:
            codes, scales = [packed.codes for packed in members], [packed.scales for packed in members]
            self.tiles = [(_uploaded(np.stack(codes)), _uploaded(np.stack(scales)))]
            return
        limit = _CPU_TILE if paddle.get_device() == "cpu" else _DEVICE_TILE
        step = max(1, limit // inputs // 64) * 64
        parts = (members[0].take_outputs(slice(start, start + step)) for start in range(0, outputs, step))
        self.tiles = [(_uploaded(part.codes), _uploaded(part.scales)) for part in parts]

    def times(self, x: paddle.Tensor) -> paddle.Tensor:
        return _Product.apply(x, self, self.dtype)

    def float_tiles(self, dtype: str) -> Iterator[paddle.Tensor]:
        """Each tile's values as [outputs, in]. They are formed in float32 and rounded once."""
        for codes, scales in self.tiles:
            yield self._dequantized(codes, scales, dtype)

    def of_experts(self, which: Which, dtype: str | None = None) -> paddle.Tensor:
        """The values of these members of a stack, each as [out, in]."""
        codes, scales = (pick(stack, which) for stack in self.tiles[0])
        values = self._dequantized(codes.flatten(0, -2), scales, dtype or self.dtype)
        return values.reshape([*codes.shape[:-1], -1])

    def _dequantized(self, codes: paddle.Tensor, scales: paddle.Tensor, dtype: str) -> paddle.Tensor:
        outputs, inputs = len(codes), self.shape[0]
        with full_precision():
            if codes.dtype == paddle.int8:
                levels = codes.astype("float32")
            else:
                levels = _looked_up(_byte_table(self.scheme, paddle.get_device()), codes).reshape([outputs, -1])
                levels = levels[:, :inputs] if levels.shape[1] > inputs else levels
            if scales.dtype == paddle.uint8:
                scales = _looked_up(_power_table(paddle.get_device()), scales)
            scales = scales.reshape([-1, 1])
            return (levels.reshape([len(scales), -1]) * scales).reshape([outputs, inputs]).astype(dtype)

    def values(self) -> paddle.Tensor:
        """The float32 weight [in, out]."""
        return paddle.concat(list(self.float_tiles("float32"))).T.contiguous()


def _uploaded(array: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(np.ascontiguousarray(array))


def _looked_up(table: paddle.Tensor, codes: paddle.Tensor) -> paddle.Tensor:
    return paddle.gather(table, codes.astype("int32").flatten())


@cache
def _byte_table(scheme: Scheme, device: str) -> paddle.Tensor:
    return paddle.to_tensor(byte_levels(scheme), place=device)


@cache
def _power_table(device: str) -> paddle.Tensor:
    return paddle.to_tensor(powers_of_two(), place=device)


class _Product(PyLayer):
    """`x @ W` in `dtype`. The weight is frozen, so the backward pass needs nothing but its codes."""

    @staticmethod
    def forward(ctx: PyLayerContext, x: paddle.Tensor, weight: QuantizedWeight, dtype: str) -> paddle.Tensor:
        ctx.saved = (weight, dtype, x.dtype)
        x = x.astype(dtype)
        parts = [paddle.matmul(x, tile, transpose_y=True) for tile in weight.float_tiles(dtype)]
        return paddle.concat(parts, axis=-1) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> paddle.Tensor:
        weight, dtype, input_dtype = ctx.saved
        gradient, widths = gradient.astype(dtype), [len(codes) for codes, _ in weight.tiles]
        parts = paddle.split(gradient, widths, axis=-1) if len(widths) > 1 else [gradient]
        terms = ((part @ tile).astype("float32") for part, tile in zip(parts, weight.float_tiles(dtype), strict=True))
        return sum(terms, next(terms)).astype(input_dtype)
