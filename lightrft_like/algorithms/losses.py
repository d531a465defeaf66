"""Per-token losses, the importance weights that correct them, and the weights that reduce them to one number.

Every tensor is [tokens], for responses laid end to end. `lengths` gives each response's number of tokens.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.kl import MAX_LOG_RATIO
from lightrft_like.config import AlgorithmConfig
from lightrft_like.config.algorithm import Reduction


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a clip has changed it."""
    log_ratios = logprobs - old_logprobs
    low = config.clip
    high = config.clip_high or config.clip
    if config.loss == "ppo":
        return _clipped_surrogate(log_ratios, advantages, low, high, config.dual_clip)
    if config.loss == "gspo":
        # The ratio's value is that of the whole response, and its gradient is each token's own.
        response_log_ratios = _per_response(log_ratios, lengths, mean=True).detach()
        return _clipped_surrogate(response_log_ratios + (logprobs - logprobs.detach()), advantages, low, high)
    if config.loss == "gmpo":
        clipped = _clip_pessimistically(log_ratios, advantages, -low, high)
        return -advantages * _ratio(_per_response(clipped, lengths, mean=True)), clipped != log_ratios
    if config.loss == "cispo":
        ratios = _ratio(log_ratios).detach()
        return -ratios.clamp(max=1 + high) * advantages * logprobs, ratios > 1 + high
    if config.loss == "cpgd":
        clipped = _clip_pessimistically(log_ratios, advantages, math.log(1 - low), math.log(1 + high))
        return -advantages * clipped, clipped != log_ratios
    return -advantages * logprobs, torch.zeros_like(logprobs, dtype=torch.bool)  # "likelihood"


def _clipped_surrogate(
    log_ratios: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's loss, -min(ratio * advantage, clip(ratio) * advantage), and where the clip acts."""
    ratios = _ratio(log_ratios)
    clipped = _clip_pessimistically(ratios, advantages, 1 - low, 1 + high)
    if dual_clip is not None:
        clipped = torch.where(advantages < 0, clipped.clamp(max=dual_clip), clipped)
    return -advantages * clipped, (clipped != ratios) & (advantages != 0)


def _clip_pessimistically(values: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Clip only on the side where moving further would lower the loss."""
    return torch.where(advantages > 0, values.clamp(max=high), values.clamp(min=low))


def _ratio(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=MAX_LOG_RATIO).exp()


def _per_response(values: Tensor, lengths: Sequence[int], mean: bool = False) -> Tensor:
    """Each token gets the sum, or the mean, of the values of its response."""
    counts = torch.tensor(lengths, device=values.device)
    totals = torch.stack([response.sum() for response in values.split(list(lengths))])
    if mean:
        totals = totals / counts.clamp(min=1)
    return totals.repeat_interleave(counts, output_size=len(values))


def drift(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """CPGD's term, which has the gradient of the k3 estimate of KL(old || new) until the ratio passes 3."""
    log_ratios = logprobs - old_logprobs
    return (_ratio(log_ratios).detach() - 1).clamp(max=2) * log_ratios


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """The critic's loss: half the squared error, or that of the clipped value if it is larger."""
    error = (values - returns).square()
    if clip is not None:
        clipped = old_values + (values - old_values).clamp(-clip, clip)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2


def importance_weights(log_ratios: Tensor, lengths: Sequence[int], config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Correct for a sampler that differs slightly from the trainer, by rounding or by having older weights.

    `log_ratios` are log(trainer / sampler). Returns each token's weight, and whether the limit has changed it.
    """
    if config.correction == "none":
        return torch.ones_like(log_ratios), torch.zeros_like(log_ratios, dtype=torch.bool)
    if config.correction in ("sequence_truncate", "sequence_mask"):
        log_ratios = _per_response(log_ratios, lengths)
    weights = _ratio(log_ratios)
    limit = config.correction_limit
    if config.correction in ("token_truncate", "sequence_truncate"):
        return weights.clamp(max=limit), weights > limit
    outside = (weights > limit) | (weights < 1 / limit)
    return weights * ~outside, outside


def token_weights(lengths: Sequence[int], reduction: Reduction, max_new_tokens: int) -> list[float]:
    """For each response, the weight that one of its tokens has in the loss of an update.

    Here `lengths` covers the whole minibatch on all ranks. So the weighted sums of the micro-batches add up to the
    same loss however the minibatch is cut.
    """
    responses = len(lengths)
    if reduction == "sequence_mean":
        return [1 / (max(1, length) * responses) for length in lengths]
    denominator = sum(lengths) if reduction == "token_mean" else max_new_tokens * responses
    return [1 / max(1, denominator)] * responses
