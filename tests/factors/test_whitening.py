"""The thin whitening against dense linear algebra in NumPy."""

import numpy as np
import paddle
import pytest

from loraga.factors.whitening import equalized, fit_side
from tests.support import dense

SIZE, WIDTH = 96, 12
TEST = np.random.default_rng(0).normal(size=(SIZE, WIDTH))


def activations(tokens):
    """Neurons of unequal size, and four directions that outweigh all the rest."""
    random = np.random.default_rng(1)
    sizes, strong = np.exp(random.normal(size=SIZE) / 2), 30 * random.normal(size=(4, SIZE))
    return random.normal(size=(tokens, SIZE)) * sizes + random.normal(size=(tokens, 4)) @ strong


def fitted(x, damping=0.1, prior=0.0):
    """The whole P, by way of both of its products."""
    moment = x.T @ x
    parts = (moment @ TEST, TEST, np.diag(moment)[:, None].copy())
    whitening = fit_side(*(paddle.to_tensor(part, "float32") for part in (*parts, len(x))), damping, prior).whitening
    whole = whitening.times(paddle.eye(SIZE)).numpy()
    np.testing.assert_allclose(whitening.transposed_times(paddle.eye(SIZE)).numpy(), whole.T, atol=1e-6)
    return whole


@pytest.mark.parametrize("tokens", [5, 40, 4000])
@pytest.mark.parametrize("prior", [0.0, None])
def test_equals_the_dense_inverse_root(tokens, prior):
    x = activations(tokens)
    expected = dense.whitening(x, TEST, 0.1, prior)[0]
    np.testing.assert_allclose(fitted(x, prior=prior), expected, atol=2e-3)  # The sums are float32.


def test_a_narrow_sample_does_not_make_the_directions_that_it_lacks_look_flat():
    random = np.random.default_rng(3)
    varied = random.normal(size=(4000, SIZE))
    narrow = np.tile(varied[:6], (500, 1))
    np.testing.assert_array_equal(fitted(varied, prior=None), fitted(varied))

    def gain_on_other_inputs(whole):
        """A step along a direction of the sample changes the outputs of other inputs this much more than its own."""
        step = whole @ whole.T @ (narrow[0] + 0.1 * varied[-1])
        return np.std(varied @ step) / np.sqrt(np.mean((narrow @ step) ** 2))

    assert gain_on_other_inputs(fitted(narrow, prior=None)) < 1 < 10 < gain_on_other_inputs(fitted(narrow))


def test_whitens_the_true_second_moment():
    x = activations(4000)
    assert np.linalg.cond(x.T @ x) > 1e5
    white = x @ fitted(x)
    assert np.linalg.cond(white.T @ white) < 100


def test_fades_to_no_whitening_as_the_tokens_run_out():
    gains = [np.linalg.svd(fitted(activations(tokens)), compute_uv=False) for tokens in (0, 1, 2, 4, 12, 4000)]
    spreads = [values.max() / values.min() for values in gains]
    assert spreads[0] == 1 and spreads[1] < 1.6 and spreads == sorted(spreads) and spreads[-1] > 100


def test_many_tokens_of_few_kinds_give_a_whitening_that_rounding_does_not_decide():
    x = np.tile(activations(5), (2000, 1))
    whole = fitted(x)
    np.testing.assert_allclose(whole, fitted(x * (1 + 1e-7)), atol=2e-3)
    assert np.linalg.svd(whole, compute_uv=False).min() > 1e-3


def test_equalizing_gives_the_polar_factor_but_leaves_absent_directions_out():
    random = np.random.default_rng(2)
    full, single = random.normal(size=(200, 4)) * [1, 1, 2, 2], np.outer(random.normal(size=200), [1, 2, 3, 4])
    found = equalized(paddle.to_tensor(np.stack([full, single * 1e-9, 0 * full]), "float32")).numpy()
    left, _, right = np.linalg.svd(full, full_matrices=False)
    assert np.linalg.norm(found[0] - left @ right * 200**0.5) < 0.01 * np.linalg.norm(found[0])  # the floor's effect
    np.testing.assert_allclose(found[1], single / np.sqrt(np.mean(single**2)), atol=1e-4)
    assert not found[2].any()
