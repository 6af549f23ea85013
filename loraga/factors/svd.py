"""The top singular vectors of matrices that are known only through their products."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, TypeVar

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
    """A stack of matrices G of one shape. Its products are [matrices, n, k]."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        """G @ right"""

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        """G.T @ left"""


class Directions(NamedTuple):
    """The top of a gradient's SVD: G ≈ left · diag(values) · rightᵀ, with left [in, k] and right [out, k].

    The values descend. Where G has fewer than k directions, seeded ones with the value 0 complete them.
    """

    left: np.ndarray
    values: np.ndarray
    right: np.ndarray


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


def top_singular_vectors(matrices: Operator, needed: int, seed: int, names: Sequence[str]) -> Solver[list[Directions]]:
    """Subspace iteration (Halko, Martinsson and Tropp 2011, algorithm 4.4), on a stack with a matrix for each name.

    The first `needed` directions are converged, and as many again come along. Each result depends only on its own
    matrix, `seed` and its name: one that has converged stands still, and a left vector's largest entry is positive.
    """
    rows, columns = matrices.shape
    width = min(2 * needed + 16, rows, columns)
    right = paddle.to_tensor(np.stack([seeding.gaussian((columns, width), seed, name, "svd") for name in names]))
    energy, has_converged = np.zeros(len(names)), np.zeros(len(names), bool)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        basis, _ = paddle.linalg.qr((yield matrices.times(right)))
        projected = yield matrices.transposed_times(basis)  # G is near basis @ projected.T.
        if iteration >= _MIN_ITERATIONS - 1:
            precise = projected.astype("float64")
            # At these sizes, NumPy is several times as quick as Paddle on CPU.
            ascending = np.linalg.eigh(paddle.matmul(precise, precise, transpose_x=True).numpy())
            squares, rotation = (np.flip(x, -1) for x in ascending)
            before, energy = energy, squares[:, needed // 2 : needed].sum(1)
            if iteration >= _MIN_ITERATIONS:
                has_converged |= energy - before <= _CONVERGED * energy + _NOISE_FLOOR**2 * squares[:, 0]
            if has_converged.all():
                break
        moved, _ = paddle.linalg.qr(projected)
        if has_converged.any():
            moved = paddle.where(paddle.to_tensor(has_converged[:, None, None]), right, moved)
        right = moved

    kept = min(2 * needed, width)
    values, turn = np.sqrt(squares[:, :kept].clip(min=0)), paddle.to_tensor(rotation[..., :kept].copy())
    lefts = (basis @ turn.astype("float32")).numpy()
    rights = (precise @ turn).numpy() / values[:, None].clip(min=1e-30)
    return [_finished(lefts[slot], values[slot], rights[slot], seed, name) for slot, name in enumerate(names)]


def _finished(left: np.ndarray, values: np.ndarray, right: np.ndarray, seed: int, name: str) -> Directions:
    is_found = values > _NOISE_FLOOR * values[0]
    if not is_found.all():
        left, right = _completed(left, is_found, seed, name, "left"), _completed(right, is_found, seed, name, "right")
    signs = np.where(left.max(0) >= -left.min(0), 1, -1)
    return Directions(*(x.astype(np.float32) for x in (left * signs, values * is_found, right * signs)))


def _completed(vectors: np.ndarray, is_found: np.ndarray, seed: int, *purpose: str) -> np.ndarray:
    """Keep the vectors that were found, and replace the rest with seeded ones orthogonal to them."""
    seeded = seeding.gaussian((len(vectors), len(is_found)), seed, *purpose)
    basis, triangle = np.linalg.qr(np.where(is_found, vectors, seeded).astype(np.float64))
    return basis * np.sign(np.diagonal(triangle))
