"""Estimators of the KL to the reference model, and the KL controller, which sets the weight of that term."""

import torch
from torch import Tensor

from lightrft_like.config import AlgorithmConfig
from lightrft_like.config.algorithm import KLEstimator

# Log-ratios are clamped before exp: clamping afterwards leaves 0 * inf = NaN in the backward pass.
MAX_LOG_RATIO = 20.0


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KLEstimator) -> Tensor:
    """[tokens]: an estimate of KL(policy || reference) from each sampled token."""
    log_ratios = logprobs - reference_logprobs
    if estimator == "k1":
        return log_ratios
    if estimator == "k2":
        return log_ratios.square() / 2
    log_ratios = log_ratios.clamp(min=-MAX_LOG_RATIO)
    return torch.expm1(-log_ratios) + log_ratios


class KLController:
    """Holds the KL coefficient. With a `kl_target` it is the proportional controller of Ziegler et al. (2019)."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config
        self.coef = config.kl_coef

    def update(self, kl: float | None, samples: int, step: int) -> None:
        """`kl` is the mean over the tokens of the step's `samples`, or None if none was measured."""
        config = self.config
        if config.kl_target is None or kl is None or not config.trains_actor(step):
            return
        error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
        # Without the cap, a step that is larger than the horizon could turn the coefficient negative.
        share_of_horizon = min(samples / config.kl_horizon, 1.0)
        self.coef *= 1 + error * share_of_horizon
