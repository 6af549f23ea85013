import numpy as np
import paddle
import pytest

from loraga.factors.sketch import rebuild


def rebuilt(matrix, width):
    """By this package, and by least squares within the range of the first sketch."""
    rng = np.random.default_rng(1)
    omega, psi = rng.standard_normal((matrix.shape[1], width)), rng.standard_normal((len(matrix), 2 * width + 1))
    product = rebuild(*(paddle.to_tensor(x, "float32") for x in (matrix @ omega, omega, matrix.T @ psi, psi)))
    basis = np.linalg.qr(matrix @ omega)[0]
    return product.left.numpy() @ product.right.numpy().T, basis @ np.linalg.lstsq(psi.T @ basis, psi.T @ matrix, None)[
        0
    ]


@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
@pytest.mark.parametrize(("shape", "rank"), [((300, 200), 0), ((300, 200), 3), ((65, 32), 32), ((40, 20), 20)])
def test_what_the_sketch_can_hold_comes_back_whole(shape, rank, scale):
    rng = np.random.default_rng(0)
    matrix = scale * rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    assert np.linalg.norm(rebuilt(matrix, 32)[0] - matrix) <= 1e-4 * np.linalg.norm(matrix)


def test_it_beats_least_squares_where_rows_differ_in_energy():
    rng = np.random.default_rng(0)
    matrix = rng.lognormal(size=(400, 1)) * rng.standard_normal((400, 200)) / np.arange(1, 201) @ rng.random((200, 200))
    ours, plain = (np.sum((guess - matrix) ** 2) for guess in rebuilt(matrix, 24))
    assert ours < 0.8 * plain
