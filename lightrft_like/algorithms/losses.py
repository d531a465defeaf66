"""Per-token losses, and the weights that reduce them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.kl import MAX_LOG_RATIO
from lightrft_like.config.algorithm import Reduction


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, and which tokens it clipped."""
    ratio = (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.maximum(free, clipped), clipped > free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is not None:
        clipped = old_values + (values - old_values).clamp(-clip, clip)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2


def token_weights(lengths: Sequence[int], reduction: Reduction) -> list[float]:
    """The weight of one token of each response in an update's loss.

    `lengths` covers the whole update on all ranks, so weighted sums add up to the same loss however it is cut.
    """
    if reduction == "token_mean":
        return [1 / sum(lengths)] * len(lengths)
    return [1 / (length * len(lengths)) for length in lengths]
