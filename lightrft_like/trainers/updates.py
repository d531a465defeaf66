"""One optimizer update of the actor or the critic, and the figures that it yields."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.correction import importance_weights
from lightrft_like.algorithms.kl import estimate_kl
from lightrft_like.algorithms.losses import policy_loss, token_weights, value_loss
from lightrft_like.config import AlgorithmConfig, RolloutConfig
from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import TrainingError
from lightrft_like.experience.buffer import select
from lightrft_like.experience.dealer import Dealer
from lightrft_like.models.batching import MicroBatch, rollouts_of
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Learner

_GAP_LIMITS = {torch.float32: 0.02, torch.bfloat16: 0.2}


class Updater:
    def __init__(
        self, algorithm: AlgorithmConfig, rollout: RolloutConfig, aux_coef: float, dealer: Dealer, suspects: str
    ) -> None:
        self.algorithm, self.temperature, self.dealer, self.world = algorithm, rollout.temperature, dealer, dealer.world
        self.aux_coef, self.suspects = aux_coef, suspects
        self.max_gap = rollout.max_logprob_gap or _GAP_LIMITS[dealer.strategy.dtype]
        self._sums: dict[str, float] = defaultdict(float)  # over the step's updates and all ranks

    def update_actor(self, actor: Learner, groups: list[Group], rate: float | None, kl_coef: float) -> None:
        """Without a `rate`, as in the critic's warm-up, the actor is only measured."""
        weights = self._weights(groups)
        if not self.aux_coef and not (kl_coef and self.algorithm.kl_in == "loss"):
            # A sample without advantage adds nothing to the gradient, and it has already counted in the weights.
            # If that goes for all, one still runs, so that the engine is checked on every step.
            first = groups[0].rollouts[0]
            groups = select(groups, lambda r: bool(r.arrays["advantages"].any())) or select(
                groups, lambda r: r is first
            )
        sums: dict[str, Tensor] = {}
        for batch in self.dealer.batches(actor, groups):
            with torch.set_grad_enabled(rate is not None):
                figures = self._actor_figures(actor, batch, weights, kl_coef)
            if rate is not None:
                actor.backward(figures["loss"])
            sums |= {name: sums.get(name, 0) + value.detach() for name, value in figures.items()}
        totals = self._add(sums)
        self._check_gap(totals["logprob_gap"] / totals["tokens"])
        self._sums["grad_norm"] += 0.0 if rate is None else actor.step(rate)
        self._sums["updates"] += 1

    def _actor_figures(
        self, actor: Learner, batch: MicroBatch, weights: Mapping[Rollout, float], kl_coef: float
    ) -> dict[str, Tensor]:
        logprobs, entropy, imbalance = actor(batch, self.temperature, self.aux_coef > 0)
        arrays = self._arrays(batch, weights)
        old = arrays.get("old_logprobs", logprobs.detach())
        losses, clipped = policy_loss(logprobs, old, arrays["advantages"], self.algorithm.clip)
        figures = {
            "tokens": torch.tensor(len(logprobs)),
            "entropy": entropy.sum(),
            "clip_fraction": clipped.sum(),
            "logprob_gap": (old - arrays["sampler_logprobs"]).abs().sum(),
        }
        if self.algorithm.correction != "none":
            lengths = [rollout.trained for rollout in rollouts_of(batch)]
            importance, limited = importance_weights(old - arrays["sampler_logprobs"], lengths, self.algorithm)
            losses = losses * importance
            figures |= {"importance_weight": importance.sum(), "importance_limited": limited.sum()}
            figures["importance_square"] = importance.square().sum()
        if "reference_logprobs" in arrays:
            reference, estimator = arrays["reference_logprobs"], self.algorithm.kl_estimator
            figures["kl"] = estimate_kl(old, reference, estimator).sum()
            if self.algorithm.kl_in == "loss":
                losses = losses + kl_coef * estimate_kl(logprobs, reference, estimator)
        figures["loss"] = (losses * arrays["weights"]).sum()
        if self.aux_coef:
            figures["aux_loss"] = imbalance / len(weights)
            figures["loss"] = figures["loss"] + self.aux_coef * figures["aux_loss"]
        return figures

    def update_critic(self, critic: Learner, groups: list[Group], rate: float) -> None:
        groups = select(groups, lambda rollout: rollout.reward is not None)
        if not groups:
            return
        weights, total = self._weights(groups), torch.zeros((), device=self.world.device)
        for batch in self.dealer.batches(critic, groups):
            arrays = self._arrays(batch, weights)
            losses = value_loss(critic(batch), arrays["values"], arrays["returns"], self.algorithm.value_clip)
            loss = (losses * arrays["weights"]).sum()
            critic.backward(loss)
            total += loss.detach()
        self._add({"value_loss": total})
        self._sums["critic_grad_norm"] += critic.step(rate)
        self._sums["critic_updates"] += 1

    def take_metrics(self) -> Record:
        """Means over the step's tokens or updates."""
        sums, self._sums = self._sums, defaultdict(float)
        record: Record = {"kl": None}
        for count, names in (
            ("tokens", ("kl", "entropy", "clip_fraction", "logprob_gap", "importance_weight", "importance_limited")),
            ("updates", ("loss", "aux_loss", "grad_norm")),
            ("critic_updates", ("value_loss", "critic_grad_norm")),
        ):
            record |= {name: sums[name] / sums[count] for name in names if name in sums}
        if "importance_square" in sums:  # the effective sample size, as a share of the tokens
            record["importance_ess"] = sums["importance_weight"] ** 2 / (
                sums["importance_square"] * sums["tokens"] or 1
            )
        return record

    def _weights(self, groups: Sequence[Group]) -> dict[Rollout, float]:
        rollouts = rollouts_of(groups)
        return dict(zip(rollouts, token_weights([r.trained for r in rollouts], self.algorithm.reduction), strict=True))

    def _arrays(self, batch: MicroBatch, weights: Mapping[Rollout, float]) -> dict[str, Tensor]:
        """The batch's per-token numbers, each [trained tokens] on the device. A filler batch has empty ones."""
        rollouts, device = [rollout for rollout in rollouts_of(batch) if rollout in weights], self.world.device
        arrays: dict[str, Tensor] = defaultdict(lambda: torch.zeros(0, device=device))
        if rollouts:
            for name in set.intersection(*(set(rollout.arrays) for rollout in rollouts)):
                arrays[name] = torch.cat([rollout.arrays[name] for rollout in rollouts]).to(device)
            arrays["weights"] = torch.cat([torch.full((r.trained,), weights[r]) for r in rollouts]).to(device)
        return arrays

    def _add(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        totals = self.dealer.sum({name: float(value) for name, value in sums.items()})
        for name, value in totals.items():
            self._sums[name] += value
        return totals

    def _check_gap(self, gap: float) -> None:
        if gap > self.max_gap:
            raise TrainingError(
                f"the engine's log-probs differ from the trainer's by {gap:.3g} on average, and "
                f"rollout.max_logprob_gap is {self.max_gap:g}, so the samples do not come from the trained model. "
                f"No update was made. Likely causes:\n{self.suspects}"
            )
