"""One optimizer update of the actor or the critic, and the figures that it yields."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.correction import importance_weights
from lightrft_like.algorithms.kl import estimate_kl
from lightrft_like.algorithms.losses import drift, policy_loss, token_weights, value_loss
from lightrft_like.config import AlgorithmConfig, RolloutConfig
from lightrft_like.config.algorithm import LOSSES
from lightrft_like.config.importing import import_function
from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.minibatches import select
from lightrft_like.models.batching import MicroBatch, rollouts_of
from lightrft_like.rewards.calling import call_with
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Learner

_GAP_LIMITS = {torch.float32: 0.02, torch.bfloat16: 0.2}


class Updater:
    def __init__(
        self, algorithm: AlgorithmConfig, rollout: RolloutConfig, aux_coef: float, dispatcher: Dispatcher, suspects: str
    ) -> None:
        self.algorithm, self.rollout, self.dispatcher, self.world = algorithm, rollout, dispatcher, dispatcher.world
        self.aux_coef, self.suspects = aux_coef, suspects
        self.own_loss = None if algorithm.loss in LOSSES else import_function(algorithm.loss, "algorithm.loss")
        self.max_gap = rollout.max_logprob_gap or _GAP_LIMITS[dispatcher.strategy.dtype]
        self._sums: dict[str, float] = defaultdict(float)  # over the step's updates and all ranks
        self._entropies: dict[Rollout, Tensor] = {}  # from this rank's passes, where no earlier pass gave them

    def with_gradient(self, groups: list[Group], kl_coef: float) -> list[Group]:
        """The samples that an update must run. One without advantage adds nothing, unless the loss has other terms."""
        algorithm = self.algorithm
        kl_in_loss = kl_coef > 0 and algorithm.kl_in == "loss"
        if kl_in_loss or self.aux_coef or algorithm.entropy_coef or algorithm.drift_coef or self.own_loss:
            return groups
        return select(groups, lambda rollout: bool(rollout.arrays["advantages"].any()))

    def count_measured(self, groups: list[Group]) -> None:
        """Count `entropy` and `kl` for the samples that had a pass before the updates. The update counts the others."""
        rollouts = [rollout for rollout in rollouts_of(groups) if "old_logprobs" in rollout.arrays]
        if rollouts:
            names = {"old_logprobs", "entropy", "reference_logprobs"} & rollouts[0].arrays.keys()
            arrays = {name: torch.cat([rollout.arrays[name] for rollout in rollouts]) for name in names}
            figures = self._policy_figures(arrays["old_logprobs"], arrays["entropy"], arrays.get("reference_logprobs"))
            for name, value in figures.items():
                self._sums[name] += float(value)  # every rank has all of these arrays

    def _policy_figures(self, logprobs: Tensor, entropy: Tensor, reference: Tensor | None) -> dict[str, Tensor]:
        """Sums that describe the policy as it was at the start of the step."""
        figures = {"measured_tokens": torch.tensor(len(logprobs)), "entropy": entropy.sum()}
        if reference is not None:
            figures["kl"] = estimate_kl(logprobs, reference, self.algorithm.kl_estimator).sum()
        return figures

    def update_actor(self, actor: Learner, groups: list[Group], step: int, rate: float | None, kl_coef: float) -> None:
        """Without a `rate`, as in the critic's warm-up, the actor is only measured."""
        samples = len(rollouts_of(groups))
        self._weigh(groups)
        self._mark(groups, step)
        # The samples that are skipped have already counted in the weights.
        # If all are skipped, one still runs, so that the engine is checked on every step.
        first = groups[0].rollouts[0]
        groups = self.with_gradient(groups, kl_coef) or select(groups, lambda rollout: rollout is first)
        sums: dict[str, Tensor] = {}
        for batch in self.dispatcher.batches(actor, groups):
            with torch.set_grad_enabled(rate is not None):
                figures = self._actor_figures(actor, batch, samples, kl_coef)
            if rate is not None:
                actor.backward(figures["loss"])
            sums |= {name: sums.get(name, 0) + value.detach() for name, value in figures.items()}
        totals = self._add(sums)
        self._check_gap(totals["logprob_gap"] / max(1, totals["checked"]))
        self._sums["grad_norm"] += 0.0 if rate is None else actor.step(rate)
        self._sums["updates"] += 1

    def _actor_figures(self, actor: Learner, batch: MicroBatch, samples: int, kl_coef: float) -> dict[str, Tensor]:
        algorithm, arrays = self.algorithm, self._arrays(batch)
        logprobs, entropy, imbalance = actor(batch, self.rollout.temperature, self.aux_coef > 0)
        old, lengths = arrays.get("old_logprobs", logprobs.detach()), [r.trained for r in rollouts_of(batch)]
        losses, clipped = self._policy_loss(logprobs, old, arrays["advantages"], lengths)
        gaps = old - arrays["sampler_logprobs"]
        importance, limited = importance_weights(gaps * (1 - arrays["hot"]), lengths, algorithm)
        # FIRE's token came from another distribution on purpose. Its weight is exact, and bounded by its top-k.
        weights = importance * (gaps * arrays["hot"] * (algorithm.loss != "likelihood")).exp()
        others = algorithm.drift_coef * drift(logprobs, old) if algorithm.drift_coef else torch.zeros_like(losses)
        figures = {
            "tokens": torch.tensor(len(logprobs)),
            "clip_fraction": clipped.sum(),
            "checked": arrays["checked"].sum(),
            "logprob_gap": (gaps.abs() * arrays["checked"]).sum(),
        }
        if "old_logprobs" not in arrays:
            self._entropies.update(zip(rollouts_of(batch), entropy.detach().split(lengths), strict=True))
            figures |= self._policy_figures(old, entropy, arrays.get("reference_logprobs"))
        if algorithm.correction != "none":
            figures |= {"importance_weight": importance.sum(), "importance_limited": limited.sum()}
            figures["importance_square"] = importance.square().sum()
        if algorithm.entropy_coef:
            others = others - algorithm.entropy_coef * entropy
        if "reference_logprobs" in arrays and algorithm.kl_in == "loss":
            others = others + kl_coef * estimate_kl(logprobs, arrays["reference_logprobs"], algorithm.kl_estimator)
        figures["loss"] = (losses * weights * arrays["policy_weights"] + others * arrays["weights"]).sum()
        if self.aux_coef:
            figures["aux_loss"] = imbalance / samples
            figures["loss"] = figures["loss"] + self.aux_coef * figures["aux_loss"]
        return figures

    def _policy_loss(
        self, logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int]
    ) -> tuple[Tensor, Tensor]:
        if not (self.own_loss and len(logprobs)):
            return policy_loss(logprobs, old, advantages, lengths, self.algorithm)
        lengths = [length for length in lengths if length]
        losses = call_with(
            self.own_loss, {"logprobs": logprobs, "old_logprobs": old, "advantages": advantages, "lengths": lengths}
        )
        if not (isinstance(losses, Tensor) and losses.shape == logprobs.shape):
            raise UserError(
                "algorithm.loss must return a tensor with one loss per token; algorithm.reduction sums them"
            )
        return losses, torch.zeros_like(losses)

    def update_critic(self, critic: Learner, groups: list[Group], rate: float) -> None:
        groups = select(groups, lambda rollout: rollout.reward is not None)
        if not groups:
            return
        self._weigh(groups)
        total = torch.zeros((), device=self.world.device)
        for batch in self.dispatcher.batches(critic, groups):
            arrays = self._arrays(batch)
            losses = value_loss(critic(batch), arrays["values"], arrays["returns"], self.algorithm.value_clip)
            loss = (losses * arrays["weights"]).sum()
            critic.backward(loss)
            total += loss.detach()
        self._add({"value_loss": total})
        self._sums["critic_grad_norm"] += critic.step(rate)
        self._sums["critic_updates"] += 1

    def take_entropies(self) -> dict[Rollout, Tensor]:
        entropies, self._entropies = self._entropies, {}
        return entropies

    def take_metrics(self) -> Record:
        """Means over the step's tokens or updates."""
        sums, self._sums = self._sums, defaultdict(float)
        record: Record = dict.fromkeys(("kl", "entropy", "logprob_gap"))
        for count, names in (
            ("measured_tokens", ("kl", "entropy")),
            ("tokens", ("clip_fraction", "importance_weight", "importance_limited")),
            ("checked", ("logprob_gap",)),
            ("updates", ("loss", "aux_loss", "grad_norm")),
            ("critic_updates", ("value_loss", "critic_grad_norm")),
        ):
            record |= {name: sums[name] / sums[count] for name in names if name in sums and sums[count]}
        if "importance_square" in sums:  # the effective sample size, as a share of the tokens
            record["importance_ess"] = sums["importance_weight"] ** 2 / (
                sums["importance_square"] * sums["tokens"] or 1
            )
        return record

    def _weigh(self, groups: Sequence[Group]) -> None:
        """Each token's weight in this update's loss; in the policy loss, only the `chosen` tokens have one."""
        rollouts, settings = rollouts_of(groups), (self.algorithm.reduction, self.rollout.max_new_tokens)
        everything = [torch.ones(rollout.trained) for rollout in rollouts]
        chosen = [rollout.arrays.get("chosen", own) for rollout, own in zip(rollouts, everything, strict=True)]
        for name, masks in (("weights", everything), ("policy_weights", chosen)):
            weights = token_weights([int(mask.sum()) for mask in masks], *settings)
            for rollout, mask, weight in zip(rollouts, masks, weights, strict=True):
                rollout.arrays[name] = mask * weight

    def _mark(self, groups: Sequence[Group], step: int) -> None:
        """Which tokens FIRE drew; and which came from these very weights, so that their log-probs must agree."""
        for group in groups:
            for rollout in group.rollouts:
                rollout.arrays["hot"] = hot = torch.zeros(rollout.trained)
                hot[0] = self.rollout.first_token_temperature is not None
                rollout.arrays["checked"] = (1 - hot) * (group.step == step)

    def _arrays(self, batch: MicroBatch) -> dict[str, Tensor]:
        """The batch's per-token numbers, each [trained tokens] on the device. A filler batch has empty ones."""
        rollouts, device = [rollout for rollout in rollouts_of(batch) if rollout.trained], self.world.device
        arrays: dict[str, Tensor] = defaultdict(lambda: torch.zeros(0, device=device))
        for name in set.intersection(*(set(rollout.arrays) for rollout in rollouts)) if rollouts else ():
            arrays[name] = torch.cat([rollout.arrays[name] for rollout in rollouts]).to(device)
        return arrays

    def _add(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        totals = self.dispatcher.sum({name: float(value) for name, value in sums.items()})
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
