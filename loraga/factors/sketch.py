"""Rebuilds a matrix G from Y = G·Ω and W = Gᵀ·Ψ, for Gaussian Ω of k columns and Ψ of more.

The sketch is that of Tropp, Yurtsever, Udell and Cevher 2017, "Practical sketching algorithms for low-rank
matrix approximation". They fit G within the range of Y. Here, what lies outside it is fitted too, guided by
how much energy each row and column has. In a gradient that differs widely between neurons, so the same
sketch loses about half as much.
"""

from dataclasses import dataclass

import paddle

_ROUNDING = 1e-10  # This share of W's energy is taken for float32 noise.
_DAMPING = 1e-3  # This bounds the correction where Ω is nearly square.


@dataclass(frozen=True)
class Product:
    """left @ right.T, for one matrix or a stack of them."""

    left: paddle.Tensor
    right: paddle.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.shape[-2], self.right.shape[-2]

    def times(self, right: paddle.Tensor) -> paddle.Tensor:
        return self.left @ _inner(self.right, right)

    def transposed_times(self, left: paddle.Tensor) -> paddle.Tensor:
        return self.right @ _inner(self.left, left)


def rebuild(y: paddle.Tensor, omega: paddle.Tensor, w: paddle.Tensor, psi: paddle.Tensor) -> Product:
    """G [in, out] from y [in, k] and omega [out, k], and from w [out, l] and psi [in, l]. y and w may be stacks."""
    y, omega, w, psi = (tensor.astype("float64") for tensor in (y, omega, w, psi))
    # The mean of G given W, if its columns have the covariance Y·Yᵀ + diag(each row's energy in Y's weak part).
    weak = y @ paddle.linalg.eigh(_inner(y, y))[1][..., : y.shape[-1] - y.shape[-1] // 3].contiguous()
    guide = y @ _inner(y, psi) + (weak * weak).sum(-1, keepdim=True) * psi
    whitening = _inverse_root(_inner(psi, guide), _ROUNDING)
    left, right = guide @ whitening, w @ whitening

    # Then what that leaves of Y, shared out among the columns by their energy.
    guide = (w * w).sum(-1, keepdim=True) * omega
    whitening = _inverse_root(_inner(omega, guide), _DAMPING)
    rest = y - left @ _inner(right, omega)
    spread = paddle.matmul(guide @ whitening, whitening, transpose_y=True)
    return Product(*(paddle.concat(pair, axis=-1).astype("float32") for pair in ([left, rest], [right, spread])))


def _inner(first: paddle.Tensor, second: paddle.Tensor) -> paddle.Tensor:
    return paddle.matmul(first, second, transpose_x=True)


def _inverse_root(gram: paddle.Tensor, ridge: float) -> paddle.Tensor:
    """R with R·Rᵀ the inverse of `gram`, after `ridge` times its mean eigenvalue is added to each."""
    identity = paddle.eye(gram.shape[-1], dtype=gram.dtype)
    added = ridge * (gram * identity).sum([-2, -1], keepdim=True) / len(identity)
    is_zero = (added <= 0).astype(gram.dtype)  # Paddle's `==` takes floats within 1e-8 of each other for equal.
    upper = paddle.linalg.cholesky(gram + identity * (added + is_zero), upper=True)
    return paddle.linalg.triangular_solve(upper, identity.expand(gram.shape).contiguous())
