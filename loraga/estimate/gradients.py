"""What is kept of a module's gradient G: this process's block of it, or a sketch.

Both are linear in G, so the whole is the sum of every process's part. Only thin matrices are ever
summed across processes. Every tensor has a first axis of modules, which are a stack's experts or one dense layer.
"""

import copy
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import paddle

from loraga import seeding
from loraga.estimate.setup import Setup
from loraga.estimate.sizes import PROBES, side_widths
from loraga.factors.sketch import Product, rebuild
from loraga.factors.svd import Operator
from loraga.model.tiles import Tiles
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement, Target

_FLOAT16_LENGTH = 2.0**7  # The product of two vectors of this length stays below float16's largest number.


def product(left: paddle.Tensor, right: paddle.Tensor, dtype: str, *, transpose_left: bool = False) -> paddle.Tensor:
    """The float32 product of two float32 matrices, which are rounded to `dtype` for an accelerator's matrix units."""
    if dtype != "float16":
        return paddle.matmul(left.astype(dtype), right.astype(dtype), transpose_x=transpose_left).astype("float32")
    # Gradients are too small for float16 and their sums too large, so each vector is scaled to one length.
    left_scale, right_scale = _scales(left, -2 if transpose_left else -1), _scales(right, -2)
    scaled = paddle.matmul((left / left_scale).astype(dtype), (right / right_scale).astype(dtype), transpose_left)
    return scaled.astype("float32") * left_scale.reshape([*scaled.shape[:-1], 1]) * right_scale


def _scales(matrix: paddle.Tensor, axis: int) -> paddle.Tensor:
    return ((matrix * matrix).sum(axis, keepdim=True).sqrt() / _FLOAT16_LENGTH).clip(min=1e-24)


class TestMatrices:
    """Gaussian matrices that depend on the seed and their size alone, so that modules share them."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._drawn: dict[tuple[object, ...], paddle.Tensor] = {}

    def rows(self, placement: Placement, axis: int, name: str, width: int) -> paddle.Tensor:
        """The named matrix's rows for what is held along `axis`."""
        size, held = placement.shape[axis], placement.held(axis)
        key = (size, held.tobytes(), name, width)
        if key not in self._drawn:
            self._drawn[key] = paddle.to_tensor(seeding.gaussian((size, width), self._seed, name, width)[held])
        return self._drawn[key]

    def whole(self, size: int, name: str, width: int) -> paddle.Tensor:
        return self.rows(Placement(name, (size,)), 0, name, width)

    @property
    def byte_count(self) -> int:
        return 4 * sum(int(matrix.size) for matrix in self._drawn.values())


class Holders(NamedTuple):
    """The processes of a stage over which a sum runs."""

    shards: bool
    replicas: bool


class ThinSums:
    """Sums a module's thin matrices over the processes that hold parts of it. A sum may overwrite its argument."""

    def __init__(self, placement: Placement, layout: Layout, modules: int = 1, *, split_tokens: bool = False) -> None:
        """With `split_tokens`, the tensor shards' copies of a whole layer see different tokens."""
        self.placement, self._layout, self._modules = placement, layout, modules
        self._split_tokens = split_tokens and placement.axis is None
        if placement.axis is not None:
            held = placement.held(placement.axis)
            sources = np.full(placement.shape[placement.axis], len(held))  # `term` puts a row of zeros there.
            sources[held] = np.arange(len(held))
            self._held, self._sources = paddle.to_tensor(held), paddle.to_tensor(sources)

    @classmethod
    def of(cls, target: Target, setup: Setup) -> "ThinSums":
        split_tokens = bool(getattr(setup.model.config, "sequence_parallel", False))
        return cls(target.weight, setup.layout, len(target.modules), split_tokens=split_tokens)

    def zeros(self, rows: int, columns: int) -> paddle.Tensor:
        """An empty sum for each module."""
        return paddle.zeros([self._modules, rows, columns], "float32")

    def local(self, whole: paddle.Tensor, axis: int) -> paddle.Tensor:
        """The rows held here, of a matrix whose rows run along `axis` of the weight."""
        return paddle.gather(whole, self._held, 1) if axis == self.placement.axis else whole

    def whole(self, local: paddle.Tensor, axis: int) -> paddle.Tensor:
        """The whole of such a matrix, to which every process adds a term of its own."""
        shards, replicas = self.holders
        return self._layout.sum_over_stage(self.term(local, axis), shards=shards, replicas=replicas)

    def term(self, local: paddle.Tensor, axis: int) -> paddle.Tensor:
        """This process's term of `whole`, with zeros in the rows that it doesn't hold."""
        if axis != self.placement.axis:
            return local
        return paddle.gather(paddle.concat([local, paddle.zeros([len(local), 1, local.shape[2]])], 1), self._sources, 1)

    @property
    def holders(self) -> Holders:
        return Holders(self._split_tokens or self.placement.axis is not None, not self.placement.expert_local)

    def over_tokens(self, term: paddle.Tensor) -> paddle.Tensor:
        """The sum over the processes that saw different tokens."""
        return self._layout.sum_over_stage(term, shards=self._split_tokens, replicas=not self.placement.expert_local)

    def over_features(self, term: paddle.Tensor, axis: int) -> paddle.Tensor:
        """The sum over the shards that hold different parts of `axis` of the weight."""
        return self._layout.sum_over_stage(term, shards=axis == self.placement.axis and len(term) > 0, replicas=False)


class Gradient(ABC):
    def __init__(self, sums: ThinSums, matrices: TestMatrices, product_dtype: str) -> None:
        self.shape, self._product = sums.placement.shape, partial(product, dtype=product_dtype)
        self._inner = partial(self._product, transpose_left=True)
        self._placement, self._sums, self._matrices = sums.placement, sums, matrices
        self.state: list[paddle.Tensor] = []

    @abstractmethod
    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        """G += x.T @ dy, for the layer's float32 input and output gradient in this process."""

    @abstractmethod
    def probe(self) -> paddle.Tensor:
        """The whole G times the probes, [modules, in, PROBES]."""

    @abstractmethod
    def operator(self) -> tuple[Operator, Holders]:
        """An operator, and the processes over which its products sum to those of G or its approximation."""

    def is_finite(self) -> bool:
        return all(bool(paddle.isfinite(tensor.sum())) for tensor in self.state)

    def part(self, start: int, stop: int) -> Self:
        """The gradients of these modules, in the same memory."""
        part = copy.copy(self)
        part.state = [tensor._slice(start, stop) for tensor in self.state]
        return part


class ExactGradient(Gradient):
    def __init__(self, sums: ThinSums, matrices: TestMatrices, product_dtype: str, *, offload: bool) -> None:
        super().__init__(sums, matrices, product_dtype)
        self._offload = offload
        block = sums.zeros(*(len(sums.placement.held(axis)) for axis in (0, 1)))
        self.state = [block.cpu() if offload else block]

    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        block = self._sums.zeros(*self.state[0].shape[1:]) if self._offload else self.state[0]
        tiles.add_products(block, x, dy, self._inner)
        if self._offload:
            self.state[0].add_(block.cpu())

    def _block(self) -> paddle.Tensor:
        return self.state[0].to(paddle.get_device()) if self._offload else self.state[0]

    def probe(self) -> paddle.Tensor:
        return self._sums.whole(self._block() @ self._matrices.rows(self._placement, 1, "probes", PROBES), 0)

    def operator(self) -> tuple[Operator, Holders]:
        self.state, self._offload = [self._block()], False
        return self, self._sums.holders

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self._sums.term(self.state[0] @ self._sums.local(right, 1), 0)

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self._sums.term(paddle.matmul(self.state[0], self._sums.local(left, 0), transpose_x=True), 1)


class SketchedGradient(Gradient):
    """G and Gᵀ, each times a test matrix. The first also takes the probes."""

    def __init__(self, sums: ThinSums, matrices: TestMatrices, product_dtype: str, *, width: int) -> None:
        super().__init__(sums, matrices, product_dtype)
        placement = sums.placement
        self._widths = side_widths(self.shape[0], self.shape[1], width)
        self._right, self._left = (self._test_matrix(placement, axis) for axis in (1, 0))
        self._probes = matrices.rows(placement, 1, "probes", PROBES)
        self.state = [
            sums.zeros(len(self._left), self._right.shape[1] + PROBES),
            sums.zeros(len(self._right), self._left.shape[1]),
        ]

    def _test_matrix(self, placement: Placement, axis: int) -> paddle.Tensor:
        return self._matrices.rows(placement, axis, "sketch", self._widths[1 - axis])

    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        mixed = paddle.concat([self._product(dy, self._right), dy @ self._probes], axis=1)
        tiles.add_products(self.state[0], x, mixed, self._inner)
        tiles.add_products(self.state[1], dy, self._product(x, self._left), self._inner)

    def probe(self) -> paddle.Tensor:
        return self._sums.whole(self.state[0][..., -PROBES:].contiguous(), 0)

    def operator(self) -> tuple[Operator, Holders]:
        whole = Placement(self._placement.name, self.shape)
        first = self._sums.whole(self.state[0][..., :-PROBES].contiguous(), 0), self._test_matrix(whole, 1)
        second = self._sums.whole(self.state[1], 1), self._test_matrix(whole, 0)
        nobody = Holders(shards=False, replicas=False)  # The sketches are whole by now.
        if self._widths[0] < self._widths[1]:
            return rebuild(*first, *second), nobody
        transposed = rebuild(*second, *first)
        return Product(transposed.right, transposed.left), nobody


class FactorGradient:
    """The gradient of one factor, up to its scale: G·Bᵀ for `axis` 0, and Gᵀ·A for `axis` 1."""

    def __init__(self, sums: ThinSums, axis: int, other: paddle.Tensor) -> None:
        """`other` is this process's part of Bᵀ or A."""
        self.sums, self._axis, self._other = sums, axis, other
        self._sum = sums.zeros(len(sums.placement.held(axis)), other.shape[2])

    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        own, opposite = (dy, x) if self._axis else (x, dy)
        tiles.add_products(self._sum, own, tiles.times(opposite, self._other))

    def is_finite(self) -> bool:
        return bool(paddle.isfinite(self._sum.sum()))

    def whole(self) -> paddle.Tensor:
        return self.sums.whole(self._sum, self._axis)
