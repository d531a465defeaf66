"""From rewards to credit."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


def group_advantages(returns: Tensor, kind: str, epsilon: float = 0.0) -> Tensor:
    """[samples, tokens], from each token's reward to go; where all reward comes at the end, one column serves."""
    if kind == "reward":
        return returns
    # The mean of equal numbers can differ from them by round-off, which a division would amplify.
    centred = (returns - returns.mean(0)) * (returns.amax(0) > returns.amin(0))
    if kind == "centred" or len(returns) < 2:
        return centred
    if kind == "leave_one_out":
        return centred * len(returns) / (len(returns) - 1)
    return centred / (returns.std(0).max() + epsilon)  # not the totals' deviation, which may be far below a token's


def best_samples(rewards: Tensor, responses: Sequence[Hashable], quantile: float) -> Tensor:
    """1 for each distinct response from the group's `quantile` on, else 0. The worst are never kept."""
    first = torch.tensor([responses.index(response) == place for place, response in enumerate(responses)])
    return ((rewards >= rewards.quantile(quantile)) & (rewards > rewards.min()) & first).to(rewards.dtype)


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
