"""Importance weights for samples that came from a slightly different model than the one being trained."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.kl import MAX_LOG_RATIO
from lightrft_like.config import AlgorithmConfig


def per_response(values: Tensor, lengths: Sequence[int], mean: bool = False) -> Tensor:
    """[tokens] -> [tokens]: each token gets the sum, or the mean, over its response."""
    counts = torch.tensor(lengths, device=values.device)
    sums = torch.stack([part.sum() for part in values.split(list(lengths))])
    return (sums / counts.clamp(min=1) if mean else sums).repeat_interleave(counts, output_size=len(values))


def importance_weights(log_ratios: Tensor, lengths: Sequence[int], config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """From each token's log(trainer / sampler): its weight, and whether the limit changed that."""
    if config.correction == "none":
        return torch.ones_like(log_ratios), torch.zeros_like(log_ratios, dtype=torch.bool)
    if config.correction.startswith("sequence"):
        log_ratios = per_response(log_ratios, lengths)
    weights, limit = log_ratios.clamp(max=MAX_LOG_RATIO).exp(), config.correction_limit
    if config.correction.endswith("truncate"):
        return weights.clamp(max=limit), weights > limit
    outside = (weights > limit) | (weights < 1 / limit)
    return weights * ~outside, outside
