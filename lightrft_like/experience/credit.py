"""Giving each trained token its advantage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.advantages import discounted_sums, gae, group_advantages, whiten
from lightrft_like.algorithms.kl import estimate_kl
from lightrft_like.config import AlgorithmConfig
from lightrft_like.data.types import Group, Rollout
from lightrft_like.models.batching import rollouts_of


def assign_credit(groups: Sequence[Group], config: AlgorithmConfig, kl_coef: float) -> None:
    """Sets `advantages` and, with a critic, `returns`. An unscored sample teaches neither policy nor critic."""
    for group in groups:
        baselined = group_advantages([rollout.reward for rollout in group.rollouts], config.std_epsilon)
        for rollout, advantage in zip(group.rollouts, baselined, strict=True):
            arrays = rollout.arrays
            if rollout.reward is None:
                arrays["advantages"] = torch.zeros(rollout.trained)
            elif config.has_critic:
                rewards = _kl_penalty(rollout, config, kl_coef)
                rewards[-1] += rollout.reward
                arrays["advantages"], arrays["returns"] = gae(
                    rewards, arrays["values"], config.gamma, config.gae_lambda
                )
            else:
                # The penalty comes after the baseline, or a group with equal rewards would scale it up to unit size.
                arrays["advantages"] = advantage + discounted_sums(_kl_penalty(rollout, config, kl_coef), 1.0)
    scored = [rollout for rollout in rollouts_of(groups) if rollout.reward is not None]
    if config.whiten_advantages and scored:
        for rollout, whitened in zip(scored, whiten([r.arrays["advantages"] for r in scored]), strict=True):
            rollout.arrays["advantages"] = whitened


def _kl_penalty(rollout: Rollout, config: AlgorithmConfig, kl_coef: float) -> Tensor:
    if config.kl_in != "reward" or kl_coef == 0:
        return torch.zeros(rollout.trained)
    arrays = rollout.arrays
    return -kl_coef * estimate_kl(arrays["old_logprobs"], arrays["reference_logprobs"], config.kl_estimator)
