"""Advantages and losses against values worked out by hand."""

import math

import numpy as np
import paddle
import pytest

from trainer.rl.objectives import gae, group_advantages, kl_estimate, mean_kl, policy_loss, value_loss


def leaf(values):
    return paddle.to_tensor(values, "float64", stop_gradient=False)


def test_group_advantages():
    """The first group has mean 2 and sample deviation √3, and the second has no spread."""
    advantages = group_advantages(np.array([1, 1, 4, 0.1, 0.1, 0.1]), [1, 2, 2, 1, 1, 1], group=3)
    assert advantages[:5] == pytest.approx(np.array([-1, -1, -1, 2, 2]) / math.sqrt(3), rel=1e-5)
    assert advantages[5:].tolist() == [0, 0, 0]


def test_gae():
    """The deltas are 0.9·0.4 − 0.5, 0.9·0.8 − 0.4 and 1 − 0.8, and later ones count 0.45-fold for each step."""
    values = np.array([0.5, 0.4, 0.8, 0.3])
    assert gae(np.array([1.0, -1.0]), [3, 1], values, 0.9, 0.5) == pytest.approx([0.0445, 0.41, 0.2, -1.3])
    assert gae(np.array([1.0, -1.0]), [3, 1], values, 1, 1) == pytest.approx([0.5, 0.6, 0.2, -1.3])


def test_the_policy_loss_clips_only_where_that_makes_it_larger():
    log_probs = leaf(np.log([1.0, 1.5, 1.5, 0.5, 0.5, 1.1]))
    loss = policy_loss(log_probs, leaf([0.0] * 6), leaf([2.0, 2, -2, 2, -2, 1]), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2, -2.4, 3, -1, 1.6, -1.1])
    assert log_probs.grad.tolist() == pytest.approx([-2, 0, 3, -1, 0, -1.1])


def test_the_value_loss_clips_only_where_that_makes_it_larger():
    values = leaf([0.1, 0.5, -0.5])
    loss = value_loss(values, leaf([0.0] * 3), leaf([1.0] * 3), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.5])


def test_the_kl_estimate_averages_to_the_divergence():
    """Four samples in the proportions of p = (3/4, 1/4), against q = (1/2, 1/2)."""
    difference = np.log([2 / 3, 2 / 3, 2 / 3, 2])
    assert mean_kl(difference) == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert kl_estimate(leaf([0.0, math.log(2)])).tolist() == pytest.approx([0, 1 - math.log(2)])
