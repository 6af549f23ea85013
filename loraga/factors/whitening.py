"""Whitening by a layer's curvature, which is kept as a diagonal and a few directions. docs/method.md derives it.

Each side of a layer has a second moment C: that of its input x, or that of its output gradient dy. Its whitening
is a matrix P for which Pᵀ·C·P is near a multiple of the identity. Neither C nor P is ever formed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle

from loraga.factors.svd import Directions, Operator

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
    """One side of a stack of modules. Each number below is a float64 tensor [modules, 1, 1]."""

    whitening: Whitening
    level: paddle.Tensor  # This is C's size for one token in a typical direction, where P changes nothing.
    prior: paddle.Tensor  # Every direction was given this share of a typical neuron's energy, on top of its own.


def fit_side(
    sketch: paddle.Tensor,
    test: paddle.Tensor,
    diagonal: paddle.Tensor,
    tokens: paddle.Tensor,
    damping: float,
    prior: paddle.Tensor | None = None,
) -> Side:
    """From `sketch` = C·`test` [modules, n, k], and C's `diagonal` [modules, n, 1]. C is a sum over `tokens` tokens.

    C is taken to be N·Nᵀ + D. N is the Nyström approximation, and the diagonal D holds what that leaves of C's own,
    plus `damping` times its mean. All roots are symmetric, so the result has no arbitrary signs or rotations.

    A narrow sample spans few directions. The others would look flat, so steps along them would be huge, and blow up
    as soon as training moves an input there. So D also gets a `prior`, which by default grows with that narrowness.
    """
    # A module that has seen nothing is given C = I, so that its P is the identity too.
    is_seen = (tokens * diagonal.amax(-2, keepdim=True) > 0).astype("float64")
    tokens = tokens.astype("float64").clip(min=1)
    sketch = sketch.astype("float64") * (is_seen / tokens)
    diagonal = diagonal.astype("float64") * (is_seen / tokens) + (1 - is_seen)

    def inverse_root(values: np.ndarray) -> np.ndarray:
        return (values + _ROUNDING * values.max(-1, keepdims=True) + 1e-300) ** -0.5

    core = paddle.matmul(test.astype("float64"), sketch, transpose_x=True)
    low_rank = sketch @ paddle.to_tensor(_of_eigenvalues(core.numpy(), inverse_root))
    rest = (diagonal - (low_rank * low_rank).sum(-1, keepdim=True)).clip(min=0)

    # With no more tokens than directions, N explains all of them and nothing is known about any other token. This
    # term then outgrows N, and P goes to the identity. The mean of the roots keeps a few huge neurons out of it.
    doubt, typical = (test.shape[1] / tokens) ** 2, _mean(diagonal.sqrt()) ** 2
    if prior is None:
        prior = _STRONGEST_PRIOR * (1 - _mean(rest) / typical / _VARIED_REST).clip(min=0) ** 3
    rest = rest + prior * typical
    mean_rest = paddle.maximum(_mean(rest), _LEAST_REST * typical)
    level = mean_rest + typical * doubt / (1 + doubt)
    damped = rest + damping * mean_rest + typical * doubt

    # With Z = D^-½·N and e the eigenvalues of Zᵀ·Z, (I + Z·Zᵀ)^-½ = I − Z·f(e)²·Zᵀ for f(e)² = (1 − (1 + e)^-½) / e.
    z = low_rank * damped.rsqrt()
    gram = paddle.matmul(z, z, transpose_x=True).numpy()
    directions = z @ paddle.to_tensor(_of_eigenvalues(gram, lambda values: (1 + values + np.sqrt(1 + values)) ** -0.5))
    scale = (damped / _mean(damped)).rsqrt()
    return Side(Whitening(scale.astype("float32"), directions.astype("float32")), level * is_seen, prior)


def _mean(per_neuron: paddle.Tensor) -> paddle.Tensor:
    return per_neuron.mean(-2, keepdim=True)


@dataclass(frozen=True)
class WhitenedGradient:
    """`unit`·Pᵀ·G·Q, as an operator."""

    gradient: Operator
    inputs: Whitening
    outputs: Whitening
    unit: paddle.Tensor  # [modules, 1, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.shape

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self.inputs.transposed_times(self.gradient.times(self.outputs.times(right * self.unit)))

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self.outputs.transposed_times(self.gradient.transposed_times(self.inputs.times(left * self.unit)))

    def unwhitened(self, tops: Sequence[Directions]) -> list[Directions]:
        """Each module's top directions, as P·left and Q·right."""
        lefts = self.inputs.times(paddle.to_tensor(np.stack([top.left for top in tops]))).numpy()
        rights = self.outputs.times(paddle.to_tensor(np.stack([top.right for top in tops]))).numpy()
        return [Directions(left, top.values, right) for left, top, right in zip(lefts, tops, rights, strict=True)]


def equalized(vectors: paddle.Tensor) -> paddle.Tensor:
    """The polar factor Z·(Zᵀ·Z)^-½ of `vectors` [..., n, r], with entries of RMS 1. Zero stays zero."""
    return vectors @ equalizer(paddle.matmul(vectors, vectors, transpose_x=True)) * math.sqrt(vectors.shape[-2])


def equalizer(gram: paddle.Tensor) -> paddle.Tensor:
    """Given Zᵀ·Z [..., r, r], the matrix that turns Z into its polar factor, whose columns have a mean square of 1.

    It is the inverse root of M = Zᵀ·Z / trace + floor·I, by the coupled Newton-Schulz iteration, which stays on the
    device. The roots of M's eigenvalues lie in [`least`, 1], and each step is scaled to lift `least` the most.
    """
    size = gram.shape[-1]
    if not gram.place.is_cpu_place():  # A GPU may be set to round float32 products to TF32, in which it would blow up.
        gram = gram.astype("float64")
    floor, identity = _POLAR_FLOOR / size, paddle.eye(size, dtype=gram.dtype).tile([*gram.shape[:-2], 1, 1])
    trace = entry_sums(gram * identity).clip(min=1e-36)
    root, inverse_root = (gram / trace + identity * floor) / (1 + floor), identity
    least = math.sqrt(floor / (1 + floor))
    while least < 1 - 1e-7:
        lift = math.sqrt(3 / (1 + least + least**2))
        step = (inverse_root @ root).scale_(-(lift**3) / 2).add_(identity * (3 * lift / 2))
        root, inverse_root = root @ step, step @ inverse_root
        least = lift * least * (3 - (lift * least) ** 2) / 2
    # The floor leaves weak directions short. This is the mean square of the columns that it would give.
    reached = 1 - entry_sums(inverse_root * inverse_root) * (floor / (1 + floor) / size)
    return (inverse_root * (trace.rsqrt() * (reached.clip(min=1e-6) * (1 + floor)).rsqrt())).astype("float32")


def entry_sums(matrices: paddle.Tensor) -> paddle.Tensor:
    """Each matrix's sum, as [..., 1, 1]. On CPU, a product with ones is several times as quick as `sum`."""
    size = math.prod(matrices.shape[-2:])
    sums = paddle.mv(matrices.reshape([-1, size]), paddle.ones([size], matrices.dtype))
    return sums.reshape([*matrices.shape[:-2], 1, 1])


def _of_eigenvalues(matrices: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A function of symmetric matrices that have no negative eigenvalue but for rounding. They are small."""
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * function(values.clip(min=0))[..., None, :]) @ vectors.swapaxes(-1, -2)
