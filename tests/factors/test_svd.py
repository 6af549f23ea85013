import numpy as np
import paddle
import pytest

from loraga.factors.svd import solve_together
from loraga.factors.svd import top_singular_vectors as solver


def top_singular_vectors(operator, needed, seed, name):
    return solve_together([solver(operator, needed, seed, [name])], lambda terms: terms)[0][0]


class Dense:
    def __init__(self, *matrices):
        self.shape, self.stack, self.products = matrices[0].shape, paddle.to_tensor(np.stack(matrices), "float32"), 0

    def times(self, right):
        self.products += 1
        return self.stack @ right

    def transposed_times(self, left):
        return self.stack.mT @ left


def with_spectrum(values, rows=300, columns=200):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((size, len(values))))[0] for size in (rows, columns))
    return (left * values) @ right.T


def test_a_flat_spectrum_gets_more_iterations_and_still_converges():
    flat, steep = np.random.default_rng(1).standard_normal((700, 500)), with_spectrum(0.7 ** np.arange(100))
    operators = [Dense(flat), Dense(steep)]
    for matrix, operator in zip((flat, steep), operators, strict=True):
        top = top_singular_vectors(operator, 16, 0, "m")
        exact = np.linalg.svd(matrix, compute_uv=False) ** 2
        assert np.sum((top.left[:, :8].T @ matrix) ** 2) > 0.995 * exact[:8].sum()
        assert np.sum((matrix @ top.right[:, 8:16]) ** 2) > 0.995 * exact[8:16].sum()
    assert operators[0].products > operators[1].products == 3


def test_signs_come_from_the_matrix_and_pairs_flip_together():
    matrix = with_spectrum(0.7 ** np.arange(60))
    one, other = (top_singular_vectors(Dense(matrix), 8, seed, "m") for seed in (0, 1))
    np.testing.assert_allclose(one.left[:, :8], other.left[:, :8], atol=1e-4)
    np.testing.assert_allclose(np.diag(one.left.T @ matrix @ one.right), one.values, atol=1e-5)


@pytest.mark.parametrize("found", [0, 3])
def test_missing_directions_do_not_depend_on_rounding_noise(found):
    matrix = with_spectrum(np.array([3.0, 2.0, 1.0])) * (found > 0)
    noisy = matrix * (1 + 1e-7 * np.random.default_rng(2).standard_normal(matrix.shape))
    one, other = (top_singular_vectors(Dense(m), 8, 0, "m") for m in (matrix, noisy))
    assert np.count_nonzero(one.values) == np.count_nonzero(other.values) == found
    for first, second in ((one.left, other.left), (one.right, other.right)):
        np.testing.assert_allclose(first, second, atol=1e-5)
        np.testing.assert_allclose(first.T @ first, np.eye(16), atol=1e-5)


def test_a_matrix_in_a_stack_gets_the_result_that_it_gets_alone():
    """They converge after different numbers of iterations, and one has nothing to find."""
    flat = np.random.default_rng(1).standard_normal((300, 200))
    matrices = {"flat": flat, "slow": with_spectrum(0.98 ** np.arange(200)), "tiny": 1e-9 * flat, "zero": 0 * flat}
    (stacked,) = solve_together([solver(Dense(*matrices.values()), 8, 0, list(matrices))], lambda terms: terms)
    products = set()
    for (name, matrix), found in zip(matrices.items(), stacked, strict=True):
        alone = top_singular_vectors(operator := Dense(matrix), 8, 0, name)
        products.add(operator.products)
        np.testing.assert_allclose(found.values, alone.values, rtol=1e-5)
        np.testing.assert_allclose(found.left, alone.left, atol=1e-4)
    assert len(products) > 2
