"""From rewards to credit."""

from collections.abc import Sequence

import torch
from torch import Tensor


def group_advantages(rewards: Sequence[float | None], epsilon: float) -> list[float]:
    """(R - mean) / (unbiased std + epsilon). An unscored sample gets 0 and stays out of the baseline."""
    scored = torch.tensor([reward for reward in rewards if reward is not None], dtype=torch.float64)
    # The mean of equal numbers can differ from them by round-off, which the division would amplify.
    if len(scored) < 2 or scored.min() == scored.max():
        return [0.0] * len(rewards)
    mean, scale = scored.mean().item(), scored.std().item() + epsilon
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def discounted_sums(values: Tensor, factor: float) -> Tensor:
    """out[t] = values[t] + factor * out[t + 1]."""
    sums = values.tolist()
    for index in range(len(sums) - 2, -1, -1):
        sums[index] += factor * sums[index + 1]
    return values.new_tensor(sums)


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns of one response, each [tokens]. The value after its end is 0."""
    following = torch.cat([values[1:], values.new_zeros(1)])
    advantages = discounted_sums(rewards + gamma * following - values, gamma * gae_lambda)
    return advantages, advantages + values


def whiten(advantages: Sequence[Tensor]) -> list[Tensor]:
    """Zero mean and unit variance over the tokens of all responses."""
    variance, mean = torch.var_mean(torch.cat(list(advantages)).double(), correction=0)
    return [((part - mean) * torch.rsqrt(variance + 1e-8)).float() for part in advantages]
