"""Advantages and per-token losses. Arrays hold the completions' tokens end to end."""

from collections.abc import Sequence

import numpy as np
import paddle


def standardized(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Equal values give exactly zero."""
    if values.shape[-1] < 2:
        return np.zeros_like(values)
    shifted = values - values[..., :1]
    return (shifted - shifted.mean(-1, keepdims=True)) / (shifted.std(-1, ddof=1, keepdims=True) + 1e-6)


def group_advantages(rewards: np.ndarray, lengths: Sequence[int], group: int) -> np.ndarray:
    """Each token gets its completion's reward, standardized within each run of `group` completions."""
    return np.repeat(standardized(rewards.reshape(-1, group)).ravel(), lengths)


def gae(rewards: np.ndarray, lengths: Sequence[int], values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Generalized advantage estimates (Schulman et al. 2015). A completion's last token earns its reward."""
    advantages = np.empty(len(values))
    for reward, end, length in zip(rewards, np.cumsum(lengths), lengths, strict=True):
        target, later = reward, 0.0
        for index in range(end - 1, end - length - 1, -1):
            later = advantages[index] = target - values[index] + gamma * lam * later
            target = gamma * values[index]
    return advantages


def policy_loss(log_probs: paddle.Tensor, old: paddle.Tensor, advantages: paddle.Tensor, clip: float) -> paddle.Tensor:
    ratio = (log_probs - old).exp()
    return _larger(-advantages * ratio, -advantages * ratio.clip(1 - clip, 1 + clip))


def value_loss(values: paddle.Tensor, old: paddle.Tensor, returns: paddle.Tensor, clip: float) -> paddle.Tensor:
    clipped = old + (values - old).clip(-clip, clip)
    return 0.5 * _larger((values - returns).square(), (clipped - returns).square())


def _larger(plain: paddle.Tensor, clipped: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(plain >= clipped, plain, clipped)


def kl_estimate(difference: paddle.Tensor) -> paddle.Tensor:
    """Its mean over samples from p is KL(p ‖ q), where `difference` is log q − log p."""
    return difference.expm1() - difference


def mean_kl(difference: np.ndarray) -> float:
    return float(kl_estimate(paddle.to_tensor(difference, "float64")).mean())
