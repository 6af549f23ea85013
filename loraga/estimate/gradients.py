"""What is kept of a module's gradient G: this process's block of it, or a sketch.

Both are linear in G, so the whole is the sum of every process's part. Only thin matrices are ever
summed across processes.
"""

from abc import ABC, abstractmethod

import paddle

from loraga import seeding
from loraga.estimate.sizes import PROBES, side_widths
from loraga.factors.sketch import Product, rebuild
from loraga.factors.svd import Operator
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement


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

    @property
    def byte_count(self) -> int:
        return 4 * sum(int(matrix.size) for matrix in self._drawn.values())


class Gradient(ABC):
    def __init__(self, placement: Placement, layout: Layout, matrices: TestMatrices, *, partial: bool) -> None:
        """`partial` says that the tensor shards hold different terms of G, not copies."""
        self.shape = placement.shape
        self._placement = placement
        self._layout = layout
        self._matrices = matrices
        self._partial = partial
        self._held = None if placement.indices is None else paddle.to_tensor(placement.indices)
        self.state: list[paddle.Tensor] = []

    @abstractmethod
    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        """G += x.T @ dy, for the layer's float32 input and output gradient in this process."""

    @abstractmethod
    def probe(self) -> paddle.Tensor:
        """The whole G times the probes, [in, PROBES]."""

    @abstractmethod
    def operator(self) -> Operator:
        """The whole G, or its approximation."""

    def is_finite(self) -> bool:
        return all(bool(paddle.isfinite(tensor.sum())) for tensor in self.state)

    def _local(self, whole: paddle.Tensor, axis: int) -> paddle.Tensor:
        return paddle.gather(whole, self._held) if axis == self._placement.axis else whole

    def _summed(self, local: paddle.Tensor, axis: int) -> paddle.Tensor:
        """Sum over the processes a thin matrix whose rows run along `axis` of G. May overwrite `local`."""
        if axis == self._placement.axis:
            local = paddle.scatter(paddle.zeros([self.shape[axis], local.shape[1]]), self._held, local)
        return self._layout.sum_over_stage(local, shards=self._partial, replicas=not self._placement.expert_local)


class ExactGradient(Gradient):
    def __init__(
        self, placement: Placement, layout: Layout, matrices: TestMatrices, *, partial: bool, offload: bool
    ) -> None:
        super().__init__(placement, layout, matrices, partial=partial)
        self._offload = offload
        block = paddle.zeros([len(placement.held(0)), len(placement.held(1))], "float32")
        self.state = [block.cpu() if offload else block]

    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        term = paddle.matmul(x, dy, transpose_x=True)
        self.state[0].add_(term.cpu() if self._offload else term)

    def _block(self) -> paddle.Tensor:
        return self.state[0].to(paddle.get_device()) if self._offload else self.state[0]

    def probe(self) -> paddle.Tensor:
        return self._summed(self._block() @ self._matrices.rows(self._placement, 1, "probes", PROBES), 0)

    def operator(self) -> Operator:
        self.state, self._offload = [self._block()], False
        return self

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self._summed(self.state[0] @ self._local(right, 1), 0)

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self._summed(paddle.matmul(self.state[0], self._local(left, 0), transpose_x=True), 1)


class SketchedGradient(Gradient):
    """G and Gᵀ, each times a test matrix. The first also takes the probes."""

    def __init__(
        self, placement: Placement, layout: Layout, matrices: TestMatrices, *, partial: bool, width: int
    ) -> None:
        super().__init__(placement, layout, matrices, partial=partial)
        self._widths = side_widths(self.shape[0], self.shape[1], width)
        self._right, self._left = (self._test_matrix(placement, axis) for axis in (1, 0))
        self._probes = matrices.rows(placement, 1, "probes", PROBES)
        self.state = [
            paddle.zeros([len(self._left), self._right.shape[1] + PROBES], "float32"),
            paddle.zeros([len(self._right), self._left.shape[1]], "float32"),
        ]

    def _test_matrix(self, placement: Placement, axis: int) -> paddle.Tensor:
        return self._matrices.rows(placement, axis, "sketch", self._widths[1 - axis])

    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        mixed = paddle.concat([dy @ self._right, dy @ self._probes], axis=1)
        self.state[0].add_(paddle.matmul(x, mixed, transpose_x=True))
        self.state[1].add_(paddle.matmul(dy, x @ self._left, transpose_x=True))

    def probe(self) -> paddle.Tensor:
        return self._summed(self.state[0][:, -PROBES:].contiguous(), 0)

    def operator(self) -> Operator:
        whole = Placement(self._placement.name, self.shape)
        first = self._summed(self.state[0][:, :-PROBES].contiguous(), 0), self._test_matrix(whole, 1)
        second = self._summed(self.state[1], 1), self._test_matrix(whole, 0)
        if self._widths[0] < self._widths[1]:
            return rebuild(*first, *second)
        transposed = rebuild(*second, *first)
        return Product(transposed.right, transposed.left)
