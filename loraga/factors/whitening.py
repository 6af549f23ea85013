"""Whitening by a layer's curvature, which is kept as a diagonal and a few directions. docs/method.md derives it.

Each side of a layer has a second moment C: that of its input x, or that of its output gradient dy. Its whitening
is a matrix P for which Pᵀ·C·P is near a multiple of the identity. Neither C nor P is ever formed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import paddle

from loraga.factors.svd import Operator, small_eigh

Total = Callable[[paddle.Tensor], paddle.Tensor]  # It sums a small tensor over the shards that split the rows.

_ROUNDING = 1e-6  # Float32 sums leave about this share of the largest eigenvalue in every direction.
_LEAST_REST = 0.01  # Data with few distinct tokens leaves nothing outside the strong directions, so this is assumed.
# Inputs from varied text keep over this share of a typical neuron's energy outside their strong directions.
_VARIED_REST = 0.3
_STRONGEST_PRIOR = 5.0  # This is the prior's weight for inputs that keep nothing there.
_POLAR_FLOOR = 0.01  # A direction with less than this share of the mean energy is not lifted to full size.


def unsplit(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor


@dataclass(frozen=True)
class Whitening:
    """P = diag(scale)·(I − directions·directionsᵀ), with scale [n, 1] and directions [n, k].

    Both may have a leading axis of modules. They may also hold just one shard's rows, if `total` is given.
    """

    scale: paddle.Tensor
    directions: paddle.Tensor
    total: Total = unsplit

    def times(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return self._scaled(self._shrunk(vectors))

    def transposed_times(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return self._shrunk(self._scaled(vectors))

    def _scaled(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return self.scale.expand(vectors.shape) * vectors  # On CPU, a broadcast product takes ten times as long.

    def _shrunk(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return vectors - self.directions @ self.total(paddle.matmul(self.directions, vectors, transpose_x=True))


class Side(NamedTuple):
    whitening: Whitening
    level: float  # This is C's size for one token in a typical direction, where P changes nothing.
    prior: float = 0.0  # Every direction was given this share of a typical neuron's energy, on top of its own.


def fit_side(
    sketch: paddle.Tensor,
    test: paddle.Tensor,
    diagonal: paddle.Tensor,
    tokens: int,
    damping: float,
    prior: float | None = None,
) -> Side:
    """From `sketch` = C·`test`, both [n, k], and C's `diagonal` [n, 1]. C is a sum over `tokens` tokens.

    C is taken to be N·Nᵀ + D. N is the Nyström approximation, and the diagonal D holds what that leaves of C's own,
    plus `damping` times its mean. All roots are symmetric, so the result has no arbitrary signs or rotations.

    A narrow sample spans few directions. The others would look flat, so steps along them would be huge, and blow up
    as soon as training moves an input there. So D also gets a `prior`, which by default grows with that narrowness.
    """
    if not tokens or not float(diagonal.max()):
        return Side(Whitening(paddle.ones_like(diagonal), paddle.zeros_like(sketch)), 0.0)
    sketch, diagonal = sketch.astype("float64") / tokens, diagonal.astype("float64") / tokens
    core = paddle.matmul(test.astype("float64"), sketch, transpose_x=True)
    low_rank = sketch @ _of_eigenvalues(core, lambda values: (values + _ROUNDING * values.max()).rsqrt())
    rest = (diagonal - (low_rank * low_rank).sum(1, keepdim=True)).clip(min=0)

    # With no more tokens than directions, N explains all of them and nothing is known about any other token. This
    # term then outgrows N, and P goes to the identity. The mean of the roots keeps a few huge neurons out of it.
    doubt, typical = (test.shape[1] / tokens) ** 2, float(diagonal.sqrt().mean()) ** 2
    if prior is None:
        prior = _STRONGEST_PRIOR * max(0.0, 1 - float(rest.mean()) / typical / _VARIED_REST) ** 3
    rest = rest + prior * typical
    mean_rest = max(float(rest.mean()), _LEAST_REST * typical)
    level = mean_rest + typical * doubt / (1 + doubt)
    damped = rest + damping * mean_rest + typical * doubt

    # With Z = D^-½·N and e the eigenvalues of Zᵀ·Z, (I + Z·Zᵀ)^-½ = I − Z·f(e)²·Zᵀ for f(e)² = (1 − (1 + e)^-½) / e.
    z = low_rank * damped.rsqrt()
    gram = paddle.matmul(z, z, transpose_x=True)
    directions = z @ _of_eigenvalues(gram, lambda values: (1 + values + (1 + values).sqrt()).rsqrt())
    scale = (damped / damped.mean()).rsqrt()
    return Side(Whitening(scale.astype("float32"), directions.astype("float32")), level, prior)


@dataclass(frozen=True)
class WhitenedGradient:
    """`unit`·Pᵀ·G·Q, as an operator."""

    gradient: Operator
    inputs: Whitening
    outputs: Whitening
    unit: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.shape

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self.inputs.transposed_times(self.gradient.times(self.outputs.times(right * self.unit)))

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self.outputs.transposed_times(self.gradient.transposed_times(self.inputs.times(left * self.unit)))


def equalized(vectors: paddle.Tensor, length: int, total: Total = unsplit) -> paddle.Tensor:
    """The polar factor Z·(Zᵀ·Z)^-½ of `vectors` [..., n, r], with entries of RMS 1. Zero stays zero.

    `length` is the whole n, of which `vectors` may hold one shard's rows.
    """

    def inverse_root(values: paddle.Tensor) -> paddle.Tensor:
        floored = values + _POLAR_FLOOR * values.mean(-1, keepdim=True) + 1e-60
        return (floored * ((values / floored).mean(-1, keepdim=True) + 1e-6)).rsqrt() * math.sqrt(length)

    gram = total(paddle.matmul(vectors, vectors, transpose_x=True)).astype("float64")
    return vectors @ _of_eigenvalues(gram, inverse_root).astype("float32")


def _of_eigenvalues(matrix: paddle.Tensor, function: Callable[[paddle.Tensor], paddle.Tensor]) -> paddle.Tensor:
    """A function of a symmetric matrix that has no negative eigenvalue but for rounding."""
    values, vectors = small_eigh(matrix)
    return paddle.matmul(vectors * function(values.clip(min=0)).unsqueeze(-2), vectors, transpose_y=True)
