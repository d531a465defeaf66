"""Per-token losses, and the weights that reduce them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.correction import per_response
from lightrft_like.algorithms.kl import MAX_LOG_RATIO
from lightrft_like.config import AlgorithmConfig
from lightrft_like.config.algorithm import Reduction


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a clip has changed it. `lengths` says where the responses end."""
    log_ratios, low, high = logprobs - old_logprobs, config.clip, config.clip_high or config.clip
    if config.loss == "ppo":
        return _surrogate(log_ratios, advantages, low, high, config.dual_clip)
    if config.loss == "gspo":  # the value is the response's, and the gradient each token's own
        shared = per_response(log_ratios, lengths, mean=True).detach()
        return _surrogate(shared + (logprobs - logprobs.detach()), advantages, low, high)
    if config.loss == "gmpo":
        clipped = _pessimistic(log_ratios, advantages, -low, high)
        return -advantages * _ratio(per_response(clipped, lengths, mean=True)), clipped != log_ratios
    if config.loss == "cispo":
        ratios = _ratio(log_ratios).detach()
        return -ratios.clamp(max=1 + high) * advantages * logprobs, ratios > 1 + high
    if config.loss == "cpgd":
        clipped = _pessimistic(log_ratios, advantages, math.log(1 - low), math.log(1 + high))
        return -advantages * clipped, clipped != log_ratios
    return -advantages * logprobs, torch.zeros_like(logprobs, dtype=torch.bool)


def _ratio(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=MAX_LOG_RATIO).exp()


def _pessimistic(values: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Clipped only on the side where moving further would lower the loss."""
    return torch.where(advantages > 0, values.clamp(max=high), values.clamp(min=low))


def _surrogate(
    log_ratios: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> tuple[Tensor, Tensor]:
    ratios = _ratio(log_ratios)
    clipped = _pessimistic(ratios, advantages, 1 - low, 1 + high)
    clipped = clipped if dual is None else torch.where(advantages < 0, clipped.clamp(max=dual), clipped)
    return -advantages * clipped, (clipped != ratios) & (advantages != 0)


def drift(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """CPGD's term, which has the gradient of the k3 estimate of KL(old || new) until the ratio passes 3."""
    log_ratios = logprobs - old_logprobs
    return (_ratio(log_ratios).detach() - 1).clamp(max=2) * log_ratios


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is not None:
        clipped = old_values + (values - old_values).clamp(-clip, clip)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2


def token_weights(lengths: Sequence[int], reduction: Reduction, limit: int) -> list[float]:
    """The weight of one token of each response in an update's loss; `limit` is the most that a response may have.

    `lengths` covers the whole update on all ranks, so weighted sums add up to the same loss however it is cut.
    """
    if reduction == "sequence_mean":
        return [1 / (max(1, length) * len(lengths)) for length in lengths]
    return [1 / max(1, sum(lengths) if reduction == "token_mean" else limit * len(lengths))] * len(lengths)
