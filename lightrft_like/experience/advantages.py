"""Giving each trained token of a step its advantage. The formulas are in algorithms/advantages.py."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightrft_like.algorithms.advantages import (
    best_samples,
    discounted_sums,
    gae,
    group_advantages,
    rewards_to_go,
    whiten,
)
from lightrft_like.algorithms.kl import estimate_kl
from lightrft_like.algorithms.shaping import Moments, normalised, overlong_penalty
from lightrft_like.config import AlgorithmConfig
from lightrft_like.data.types import Group, Rollout, computed, select
from lightrft_like.errors import UserError
from lightrft_like.experience.logged import LoggedMeans
from lightrft_like.models.batching import rollouts_of


class AdvantageEstimator:
    """An unscored sample gets an advantage of 0, and stays out of every baseline and of the critic's loss."""

    def __init__(self, config: AlgorithmConfig, max_new_tokens: int) -> None:
        self.config = config
        self.max_new_tokens = max_new_tokens
        self.user_function = config.user_advantage()
        self.reward_moments = Moments()  # of the run so far
        self.logged = LoggedMeans("algorithm.advantage")

    @property
    def needs_actor_pass(self) -> bool:
        """Whether `compute` or `trainable` reads the actor's log-probs or entropies."""
        config = self.config
        if self.user_function and self.user_function.inputs & {"old_logprobs", "entropy"}:
            return True
        return config.high_entropy_share < 1 or config.has_kl_term("reward", config.kl_coef)

    def track_rewards(self, groups: Sequence[Group]) -> None:
        """Add new samples to the running moments. One that is replayed must not count again."""
        self.reward_moments = self.reward_moments.including(self._penalised_rewards(groups))

    def compute(self, groups: Sequence[Group], kl_coef: float, progress: float = 0.0) -> None:
        """Set each rollout's `advantages`, and with a critic its `returns`. `progress` goes from 0 to 1 in a run."""
        for rollout in rollouts_of(groups):
            rollout.advantages = torch.zeros(rollout.num_trained_tokens)
        scored = select(groups, lambda rollout: rollout.reward is not None)
        moments = self.reward_moments
        if self.config.reward_norm == "step":
            moments = Moments().including(self._penalised_rewards(scored))

        for group in scored:
            rewards, token_rewards = self._shaped_rewards(group, moments)
            kl_rewards = [self._kl_rewards(rollout, kl_coef) for rollout in group.rollouts]
            if self.config.has_critic:
                for rollout, earned, kl in zip(group.rollouts, token_rewards, kl_rewards, strict=True):
                    rollout.advantages, rollout.returns = gae(
                        earned.float() + kl, computed(rollout.values), self.config.gamma, self.config.gae_lambda
                    )
            else:
                estimates = self._compare_in_group(group, rewards, token_rewards, progress)
                for rollout, estimate, kl in zip(group.rollouts, estimates, kl_rewards, strict=True):
                    # The KL penalty is added after the baseline, or a group with equal rewards would scale it up.
                    rollout.advantages = estimate.float() + discounted_sums(kl, 1.0)
        self._whiten_and_clip(rollouts_of(scored))

    def trainable(self, groups: Sequence[Group]) -> list[Group]:
        """The samples to train on. The others do not count in the loss's denominator either."""
        config = self.config
        if config.advantage == "best":
            groups = select(groups, has_advantage)
        trained = select(groups, lambda rollout: not (config.mask_truncated and rollout.truncated))
        if config.high_entropy_share < 1:
            mark_high_entropy(trained, config.high_entropy_share)
        return trained

    def _penalised_rewards(self, groups: Sequence[Group]) -> list[float]:
        """The scored samples' rewards with the length penalty, before they are normalised."""
        return [
            rollout.reward + overlong_penalty(len(rollout.ids), self.max_new_tokens, self.config)
            for rollout in rollouts_of(groups)
            if rollout.reward is not None
        ]

    def _shaped_rewards(self, group: Group, moments: Moments) -> tuple[Tensor, list[Tensor]]:
        """The samples' rewards, [samples]; and for each sample the same sum spread over its tokens, [tokens]."""
        totals = []
        token_rewards = []
        for rollout, reward in zip(group.rollouts, self._penalised_rewards([group]), strict=True):
            total, scale = normalised(reward, moments, self.config)
            per_token = (
                torch.zeros(rollout.num_trained_tokens) if rollout.token_rewards is None else rollout.token_rewards
            )
            per_token = per_token.double() * scale
            per_token[-1] += total - per_token.sum()  # whatever is not tied to a token comes at the end
            totals.append(total)
            token_rewards.append(per_token)
        return torch.tensor(totals, dtype=torch.float64), token_rewards

    def _kl_rewards(self, rollout: Rollout, kl_coef: float) -> Tensor:
        """[tokens]: the KL penalty, if it is part of the reward."""
        if not self.config.has_kl_term("reward", kl_coef):
            return torch.zeros(rollout.num_trained_tokens)
        kl = estimate_kl(computed(rollout.old_logprobs), computed(rollout.reference_logprobs), self.config.kl_estimator)
        return -kl_coef * kl

    def _compare_in_group(
        self, group: Group, rewards: Tensor, token_rewards: list[Tensor], progress: float
    ) -> Sequence[Tensor]:
        """Advantages without a critic. Each sample gets one number, or one for each token."""
        config = self.config
        lengths = [rollout.num_trained_tokens for rollout in group.rollouts]
        if self.user_function:
            result = self.user_function(
                rewards=rewards,
                lengths=list(lengths),
                token_rewards=token_rewards,
                progress=progress,
                log_metric=self.logged.add,
                **_further_inputs(group.rollouts, self.user_function.inputs),
            )
            return _checked_advantages(result, lengths)
        if config.advantage == "best":
            first, last = config.quantiles
            responses = [tuple(rollout.ids) for rollout in group.rollouts]
            return list(best_samples(rewards, responses, first + (last - first) * progress))
        has_token_rewards = any(rollout.token_rewards is not None for rollout in group.rollouts)
        returns = rewards_to_go(rewards, token_rewards) if has_token_rewards else rewards[:, None]
        advantages = group_advantages(returns, config.advantage, config.std_epsilon)
        return [row[:length] for row, length in zip(advantages, lengths, strict=True)]

    def _whiten_and_clip(self, rollouts: list[Rollout]) -> None:
        advantages = [computed(rollout.advantages) for rollout in rollouts]
        if self.config.whiten_advantages and rollouts:
            advantages = whiten(advantages)
        limit = self.config.advantage_clip
        for rollout, values in zip(rollouts, advantages, strict=True):
            rollout.advantages = values.clamp(-limit, limit) if limit else values


def has_advantage(rollout: Rollout) -> bool:
    return bool(computed(rollout.advantages).any())


def mark_high_entropy(groups: Sequence[Group], share: float) -> None:
    """Set `high_entropy` on this share of all the groups' tokens."""
    rollouts = rollouts_of(groups)
    if not rollouts:
        return
    entropies = torch.cat([computed(rollout.entropy) for rollout in rollouts])
    threshold = entropies.topk(max(1, round(share * len(entropies)))).values[-1]
    for rollout in rollouts:
        # Samples that begin alike have the same entropies up to round-off. The margin treats them all alike.
        rollout.high_entropy = computed(rollout.entropy) >= threshold - 1e-5


def _further_inputs(rollouts: Sequence[Rollout], wanted: set[str]) -> dict[str, Any]:
    """For a user's function. They are copies, so that a function which edits them cannot change what is trained."""
    inputs: dict[str, Any] = {}
    if "completion_ids" in wanted:
        inputs["completion_ids"] = [list(rollout.ids) for rollout in rollouts]
    if "truncated" in wanted:
        inputs["truncated"] = torch.tensor([rollout.truncated for rollout in rollouts])
    for name in wanted & {"old_logprobs", "entropy", "reference_logprobs"}:
        inputs[name] = [getattr(rollout, name).clone() for rollout in rollouts]
    if "rewards_by_name" in wanted:
        by_name = defaultdict(list)
        for rollout in rollouts:
            for name, value in rollout.rewards.items():
                by_name[name].append(math.nan if value is None else value)
        inputs["rewards_by_name"] = {name: torch.tensor(row, dtype=torch.float64) for name, row in by_name.items()}
    return inputs


def _checked_advantages(result: Any, lengths: list[int]) -> list[Tensor]:
    """What a user's function returned, as one number for each token."""
    try:
        advantages = [torch.as_tensor(values).expand(length) for values, length in zip(result, lengths, strict=True)]
        if all(values.isfinite().all() for values in advantages):
            return advantages
    except (TypeError, ValueError, RuntimeError):  # it is not a sequence of numbers, or has the wrong shape
        pass
    raise UserError(
        f"algorithm.advantage must return a finite number, or one per token, for each sample: {result!r:.80}"
    )
