"""Giving each trained token its advantage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.advantages import best_samples, discounted_sums, gae, group_advantages, whiten
from lightrft_like.algorithms.kl import estimate_kl
from lightrft_like.algorithms.shaping import Moments, normalised, overlong_penalty
from lightrft_like.config.algorithm import ADVANTAGES, AlgorithmConfig
from lightrft_like.config.importing import import_function
from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import UserError
from lightrft_like.experience.minibatches import select
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.calling import call_with


class Credit:
    """An unscored sample has no advantage, and stays out of every baseline and of the critic's loss."""

    def __init__(self, config: AlgorithmConfig, limit: int) -> None:
        """`limit` is on a response's tokens."""
        self.config, self.limit = config, limit
        self.own = None if config.advantage in ADVANTAGES else import_function(config.advantage, "algorithm.advantage")

    def penalised(self, groups: Sequence[Group]) -> list[float]:
        """The scored samples' rewards, before they are normalised."""
        scored = [(r.reward, len(r.ids)) for r in rollouts_of(groups) if r.reward is not None]
        return [reward + overlong_penalty(length, self.limit, self.config) for reward, length in scored]

    def assign(self, groups: Sequence[Group], kl_coef: float, moments: Moments, progress: float = 0.0) -> None:
        """Sets `advantages` and, with a critic, `returns`. `moments` are the run's so far, `progress` its share."""
        config = self.config
        for rollout in rollouts_of(groups):
            rollout.arrays["advantages"] = torch.zeros(rollout.trained)
        groups = select(groups, lambda rollout: rollout.reward is not None)
        moments = Moments().including(self.penalised(groups)) if config.reward_norm == "step" else moments
        for group in groups:
            shaped = [normalised(reward, moments, config) for reward in self.penalised([group])]
            earned = [_per_token(rollout, *own) for rollout, own in zip(group.rollouts, shaped, strict=True)]
            if not config.has_critic:
                estimates = self._estimate(
                    group, torch.tensor([total for total, _ in shaped], dtype=torch.float64), earned, progress
                )
            for index, rollout in enumerate(group.rollouts):
                arrays, penalty = rollout.arrays, self._kl_penalty(rollout, kl_coef)
                if config.has_critic:
                    rewards = earned[index].float() + penalty
                    arrays["advantages"], arrays["returns"] = gae(
                        rewards, arrays["values"], config.gamma, config.gae_lambda
                    )
                else:
                    # The penalty comes after the baseline, or a group with equal rewards would scale it up.
                    arrays["advantages"] = estimates[index].float() + discounted_sums(penalty, 1.0)
        self._standardise(rollouts_of(groups))

    def _estimate(self, group: Group, rewards: Tensor, earned: list[Tensor], progress: float) -> Sequence[Tensor]:
        """For each sample: one number, or one per token."""
        config, lengths = self.config, [rollout.trained for rollout in group.rollouts]
        if self.own:
            return _checked(
                call_with(self.own, {"rewards": rewards, "lengths": lengths, "token_rewards": earned}), lengths
            )
        if config.advantage == "best":
            first, last = config.quantiles
            return list(
                best_samples(rewards, [tuple(r.ids) for r in group.rollouts], first + (last - first) * progress)
            )
        returns = rewards[:, None]
        if any("token_rewards" in rollout.arrays for rollout in group.rollouts):
            # What a sample has been paid before a token is none of that token's doing. Past its end it is all paid,
            # but for what came at the very end: that stays, so that a longer sample is still compared with it.
            paid = [torch.cat([own.new_zeros(1), own[:-1].cumsum(0)]) for own in earned]
            returns = returns - torch.stack([torch.cat([own, own[-1].expand(max(lengths) - len(own))]) for own in paid])
        advantages = group_advantages(returns, config.advantage, config.std_epsilon)
        return [own[:length] for own, length in zip(advantages, lengths, strict=True)]

    def _kl_penalty(self, rollout: Rollout, kl_coef: float) -> Tensor:
        if self.config.kl_in != "reward" or kl_coef == 0:
            return torch.zeros(rollout.trained)
        arrays = rollout.arrays
        return -kl_coef * estimate_kl(arrays["old_logprobs"], arrays["reference_logprobs"], self.config.kl_estimator)

    def _standardise(self, rollouts: list[Rollout]) -> None:
        advantages, limit = [rollout.arrays["advantages"] for rollout in rollouts], self.config.advantage_clip
        if self.config.whiten_advantages and rollouts:
            advantages = whiten(advantages)
        for rollout, own in zip(rollouts, advantages, strict=True):
            rollout.arrays["advantages"] = own.clamp(-limit, limit) if limit else own

    def trainable(self, groups: Sequence[Group]) -> list[Group]:
        """Those that are left out do not count in the loss's denominator either."""
        if self.config.advantage == "best":
            groups = select(groups, lambda rollout: bool(rollout.arrays["advantages"].any()))
        return select(groups, lambda rollout: not (self.config.mask_truncated and rollout.truncated))


def _per_token(rollout: Rollout, total: float, factor: float) -> Tensor:
    """[trained tokens], summing to `total`: whatever is not tied to a token comes at the end."""
    rewards = rollout.arrays.get("token_rewards", torch.zeros(rollout.trained)).double() * factor
    rewards[-1] += total - rewards.sum()
    return rewards


def _checked(result: Sequence[object], lengths: list[int]) -> list[Tensor]:
    try:
        advantages = [torch.as_tensor(own).expand(length) for own, length in zip(result, lengths, strict=True)]
        if all(own.isfinite().all() for own in advantages):
            return advantages
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UserError(
        f"algorithm.advantage must return a finite number, or one per token, for each sample: {result!r:.80}"
    )


def mark_high_entropy(groups: Sequence[Group], share: float) -> None:
    """Sets `chosen` on the step's tokens of the highest entropy."""
    if rollouts := rollouts_of(groups):
        entropies = torch.cat([rollout.arrays["entropy"] for rollout in rollouts])
        threshold = entropies.topk(max(1, round(share * len(entropies)))).values[-1]
        for rollout in rollouts:
            # Samples that begin alike have the same entropies but for round-off, which must not part them.
            rollout.arrays["chosen"] = rollout.arrays["entropy"] >= threshold - 1e-5
