"""The formulas that turn rewards into advantages. experience/advantages.py applies them to a step's samples."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


def group_advantages(returns: Tensor, kind: str, epsilon: float = 0.0) -> Tensor:
    """Compare the samples of one prompt with each other, as GRPO, Dr. GRPO and RLOO do.

    `returns` and the result are [samples, tokens], where a return is a token's reward-to-go. If all reward comes at
    the end of a response, then one column stands for all its tokens.
    """
    if kind == "reward":
        return returns
    samples = len(returns)
    # The mean of equal numbers can differ from them by round-off, which the division below would amplify.
    differ = returns.amax(0) > returns.amin(0)
    centred = (returns - returns.mean(0)) * differ
    if kind == "centred" or samples < 2:
        return centred
    if kind == "leave_one_out":
        return centred * samples / (samples - 1)
    # `group` (GRPO): (reward - mean) / (std + eps). With per-token rewards, use the largest std over positions.
    return centred / (returns.std(0).max() + epsilon)


def rewards_to_go(totals: Tensor, token_rewards: Sequence[Tensor]) -> Tensor:
    """[samples, longest response]: each sample's total reward, less what it earned before each token.

    Earlier rewards do not depend on a token, so they would only add noise to its advantage. Past a sample's end the
    value at its last token is repeated, so that the later tokens of longer samples are still compared with it.
    """
    longest = max(len(rewards) for rewards in token_rewards)
    rows = []
    for rewards in token_rewards:
        earned_before = torch.cat([rewards.new_zeros(1), rewards[:-1].cumsum(0)])
        padding = earned_before[-1].expand(longest - len(rewards))
        rows.append(torch.cat([earned_before, padding]))
    return totals[:, None] - torch.stack(rows)


def best_samples(rewards: Tensor, responses: Sequence[Hashable], quantile: float) -> Tensor:
    """[samples]: 1 for each distinct response from the group's `quantile` on, else 0. The worst are never kept."""
    is_first_copy = torch.tensor([responses.index(response) == index for index, response in enumerate(responses)])
    is_good = (rewards >= rewards.quantile(quantile)) & (rewards > rewards.min())
    return (is_good & is_first_copy).to(rewards.dtype)


def discounted_sums(values: Tensor, factor: float) -> Tensor:
    """out[t] = values[t] + factor * out[t + 1]."""
    sums = values.tolist()
    for index in reversed(range(len(sums) - 1)):
        sums[index] += factor * sums[index + 1]
    return values.new_tensor(sums)


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation: one response's advantages and returns, each [tokens]."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])  # the value after the end is 0
    td_errors = rewards + gamma * next_values - values
    advantages = discounted_sums(td_errors, gamma * gae_lambda)
    return advantages, advantages + values


def whiten(advantages: Sequence[Tensor]) -> list[Tensor]:
    """Zero mean and unit variance over the tokens of all responses."""
    variance, mean = torch.var_mean(torch.cat(list(advantages)).double(), correction=0)
    return [((response - mean) * torch.rsqrt(variance + 1e-8)).float() for response in advantages]
