"""SAPO (Soft Adaptive Policy Optimization): a smooth gate on the policy ratio takes the place of PPO's clip."""

import torch


def sapo(logprobs, old_logprobs, advantages, log_metric, tau_positive=1.0, tau_negative=1.05):
    ratios = (logprobs - old_logprobs).exp()
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    gate = torch.sigmoid(tau * (ratios - 1))
    # The share of its gradient that a token keeps: all at a ratio of 1, and less the further the ratio has moved.
    log_metric("gradient_kept", 4 * gate * (1 - gate))
    return -advantages * gate * 4 / tau
