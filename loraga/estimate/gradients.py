"""What is kept of a module's gradient G: this process's block of it, or a sketch.

Both are linear in G, so the whole is the sum of every process's part. Only thin matrices are ever
summed across processes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import paddle

from loraga import seeding
from loraga.estimate.sizes import PROBES, corange_width
from loraga.factors.svd import Operator
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement


class TestMatrices:
    """Gaussian matrices that depend on the seed and their size alone, so that modules share them."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._drawn: dict[tuple[object, ...], paddle.Tensor] = {}

    def rows(self, placement: Placement, axis: int, widths: dict[str, int]) -> paddle.Tensor:
        """The named matrices side by side, with the rows for what is held along `axis`."""
        size, held = placement.shape[axis], placement.held(axis)
        key = (size, held.tobytes(), *widths.items())
        if key not in self._drawn:
            parts = [seeding.gaussian((size, width), self._seed, name)[held] for name, width in widths.items()]
            self._drawn[key] = paddle.concat([paddle.to_tensor(part) for part in parts], axis=1)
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
        return self._layout.sum_over_stage(local, shards=self._partial, replicas=not self._placement.private)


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
        return self._summed(self._block() @ self._matrices.rows(self._placement, 1, {"probes": PROBES}), 0)

    def operator(self) -> Operator:
        self.state, self._offload = [self._block()], False
        return self

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self._summed(self.state[0] @ self._local(right, 1), 0)

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self._summed(paddle.matmul(self.state[0], self._local(left, 0), transpose_x=True), 1)


class SketchedGradient(Gradient):
    """Y = G·Ω and W = Ψᵀ·G, from which G ≈ Q·(Ψᵀ·Q)⁺·W with Q a basis of Y.

    Tropp, Yurtsever, Udell and Cevher 2017, "Practical sketching algorithms for low-rank matrix
    approximation". The probes are further columns of Ω.
    """

    def __init__(
        self, placement: Placement, layout: Layout, matrices: TestMatrices, *, partial: bool, width: int
    ) -> None:
        super().__init__(placement, layout, matrices, partial=partial)
        self._width = width
        self._omega = matrices.rows(placement, 1, {"range": width, "probes": PROBES})
        self._psi = matrices.rows(placement, 0, {"co-range": corange_width(width)})
        self.state = [
            paddle.zeros([len(self._psi), self._omega.shape[1]], "float32"),
            paddle.zeros([len(self._omega), self._psi.shape[1]], "float32"),  # W transposed
        ]

    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        self.state[0].add_(paddle.matmul(x, dy @ self._omega, transpose_x=True))
        self.state[1].add_(paddle.matmul(dy, x @ self._psi, transpose_x=True))

    def probe(self) -> paddle.Tensor:
        return self._summed(self.state[0][:, self._width :].contiguous(), 0)

    def operator(self) -> Operator:
        basis = paddle.linalg.qr(self._summed(self.state[0][:, : self._width].contiguous(), 0))[0]
        whole = Placement(self._placement.name, self.shape)
        psi = self._matrices.rows(whole, 0, {"co-range": corange_width(self._width)})
        q, r = paddle.linalg.qr(paddle.matmul(psi, basis, transpose_x=True))
        pseudo_inverse = paddle.linalg.triangular_solve(r, q.T.contiguous())
        return _Product(
            self.shape, basis, paddle.matmul(self._summed(self.state[1], 1), pseudo_inverse, transpose_y=True)
        )


@dataclass
class _Product:
    """left @ right.T"""

    shape: tuple[int, ...]
    left: paddle.Tensor
    right: paddle.Tensor

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self.left @ paddle.matmul(self.right, right, transpose_x=True)

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self.right @ paddle.matmul(self.left, left, transpose_x=True)
