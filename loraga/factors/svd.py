"""The top singular vectors of a matrix that is known only through its products."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import paddle

from loraga import seeding

_MIN_ITERATIONS, _MAX_ITERATIONS = 3, 60
# The weaker half of the wanted directions converges last. Once it gains less than this share of its
# energy in an iteration, it is within 0.2% of its limit even at a convergence ratio of 0.95.
_CONVERGED = 1e-4
# Float32 rounding gives a gradient false singular values near 1e-7 of its largest.
_NOISE_FLOOR = 1e-5

Result = TypeVar("Result")


class Operator(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        """G @ right"""

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        """G.T @ left"""


@dataclass(frozen=True)
class Decomposition:
    left: paddle.Tensor  # [in, k], orthonormal
    values: paddle.Tensor  # [k], descending
    right: paddle.Tensor  # [out, k], orthonormal
    found: int  # The directions from here on are seeded ones, with the value 0.


# It yields each product of its operator, and is sent that product's sum over the processes that hold the matrix.
Solver = Generator[paddle.Tensor, paddle.Tensor, Result]


def solve_together(
    solvers: Sequence[Solver[Result]], total: Callable[[list[paddle.Tensor]], list[paddle.Tensor]]
) -> list[Result]:
    """Run the solvers in step, so that one call of `total` sums a product of each."""
    results: dict[int, Result] = {}
    terms = {index: next(solver) for index, solver in enumerate(solvers)}
    while terms:
        for index, whole in zip(list(terms), total(list(terms.values())), strict=True):
            try:
                terms[index] = solvers[index].send(whole)
            except StopIteration as end:
                results[index] = end.value
                del terms[index]
    return [results[index] for index in range(len(solvers))]


def top_singular_vectors(matrix: Operator, needed: int, seed: int, name: str) -> Solver[Decomposition]:
    """Subspace iteration (Halko, Martinsson and Tropp 2011, algorithm 4.4).

    The first `needed` directions are converged, and as many again come along. The result depends only on
    the matrix, `seed` and `name`: each left vector's largest entry is positive.
    """
    rows, columns = matrix.shape
    width = min(2 * needed + 16, rows, columns)
    right = paddle.to_tensor(seeding.gaussian((columns, width), seed, name, "svd"))
    energy = 0.0
    for iteration in range(1, _MAX_ITERATIONS + 1):
        basis, _ = paddle.linalg.qr((yield matrix.times(right)))
        projected = yield matrix.transposed_times(basis)  # G is near basis @ projected.T.
        if iteration >= _MIN_ITERATIONS - 1:
            precise = projected.astype("float64")
            squares, rotation = (x.flip(-1) for x in small_eigh(precise.T @ precise))
            before, energy = energy, float(squares[needed // 2 : needed].sum())
            floor = _NOISE_FLOOR**2 * float(squares[0])
            if iteration >= _MIN_ITERATIONS and energy - before <= _CONVERGED * energy + floor:
                break
        right, _ = paddle.linalg.qr(projected)

    kept = min(2 * needed, width)
    values, rotation = squares[:kept].clip(min=0).sqrt(), rotation[:, :kept]
    found = int((values > _NOISE_FLOOR * values[0]).sum())
    left = basis @ rotation.astype("float32")
    right = (precise @ rotation / values.clip(min=1e-300)).astype("float32")
    if found < kept:
        values = values * (paddle.arange(kept) < found).astype("float64")
        left = _completed(left, found, seed, name, "left")
        right = _completed(right, found, seed, name, "right")
    signs = paddle.where(left.max(0) >= -left.min(0), 1.0, -1.0).astype("float32")
    return Decomposition(left * signs, values.astype("float32"), right * signs, found)


def small_eigh(matrix: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Ascending eigenvalues and their vectors. At these sizes, NumPy is several times as quick as Paddle on CPU."""
    values, vectors = np.linalg.eigh(matrix.numpy())
    return paddle.to_tensor(values), paddle.to_tensor(vectors)


def _completed(vectors: paddle.Tensor, found: int, seed: int, *purpose: str) -> paddle.Tensor:
    """Keep the first `found` vectors, and replace the rest with seeded ones orthogonal to them."""
    seeded = paddle.to_tensor(seeding.gaussian(tuple(vectors.shape), seed, *purpose))
    if found:
        seeded = paddle.concat([vectors[:, :found], seeded[:, found:]], axis=1)
    basis, triangle = paddle.linalg.qr(seeded.astype("float64"))
    return (basis * paddle.sign(paddle.diagonal(triangle))).astype("float32")
