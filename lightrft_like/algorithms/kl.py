"""KL estimators and the controller of their coefficient."""

import torch
from torch import Tensor

from lightrft_like.config import AlgorithmConfig
from lightrft_like.config.algorithm import KLEstimator

# Log-ratios are clamped before exp: clamping afterwards leaves 0 * inf = NaN in the backward pass.
MAX_LOG_RATIO = 20.0


def estimate_kl(logprobs: Tensor, reference: Tensor, estimator: KLEstimator) -> Tensor:
    difference = logprobs - reference
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    difference = difference.clamp(min=-MAX_LOG_RATIO)
    return torch.expm1(-difference) + difference


def next_kl_coef(coef: float, kl: float, samples: int, config: AlgorithmConfig) -> float:
    """The proportional controller of Ziegler et al. (2019); without a target, the coefficient is fixed."""
    if config.kl_target is None:
        return coef
    error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
    # A step larger than the horizon would otherwise be able to turn the coefficient negative.
    return coef * (1 + error * min(samples / config.kl_horizon, 1.0))
