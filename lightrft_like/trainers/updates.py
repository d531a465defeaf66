"""One optimizer update of the actor or the critic on a minibatch, and the metrics that it yields."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightrft_like.algorithms.kl import estimate_kl
from lightrft_like.algorithms.losses import drift, importance_weights, policy_loss, token_weights, value_loss
from lightrft_like.config import AlgorithmConfig, RolloutConfig
from lightrft_like.data.types import Group, Rollout, computed, select
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.experience.advantages import has_advantage
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.logged import LoggedMeans, logged_means
from lightrft_like.models.batching import MicroBatch, rollouts_of
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Learner

_DEFAULT_MAX_GAP = {torch.float32: 0.02, torch.bfloat16: 0.2}  # between the sampler's log-probs and the trainer's
# A metric is added up over a step's micro-batches, updates and ranks, and then divided by one of these counts.
_METRICS_BY_COUNT = {
    "measured_tokens": ("kl", "entropy"),
    "tokens": ("clip_fraction", "importance_weight", "importance_limited"),
    "checked_tokens": ("logprob_gap",),
    "updates": ("loss", "aux_loss", "grad_norm"),
    "critic_updates": ("value_loss", "critic_grad_norm"),
}


@dataclass(frozen=True)
class LossWeights:
    """What turns per-token losses into the loss of a whole minibatch. Each tensor is [trained tokens]."""

    samples: int
    tokens: dict[Rollout, Tensor]
    policy_tokens: dict[Rollout, Tensor]  # for the policy loss, which may cover only the tokens of high entropy


@dataclass(frozen=True)
class LossInputs:
    """A micro-batch's responses, laid end to end. Each tensor is [trained tokens], on the device."""

    lengths: list[int]
    advantages: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None  # None if this pass is the step's first, and so gives them itself
    reference_logprobs: Tensor | None
    weights: Tensor
    policy_weights: Tensor
    # FIRE ("flaming-hot initiation") draws a response's first token at rollout.first_token_temperature.
    is_fire_token: Tensor  # 1 for such a token, else 0
    gap_check_mask: Tensor  # 1 where the sampler had this step's weights and temperature, so the log-probs must agree


class Updater:
    def __init__(
        self,
        algorithm: AlgorithmConfig,
        rollout_config: RolloutConfig,
        aux_loss_coef: float,
        dispatcher: Dispatcher,
        logprob_gap_causes: str,
    ) -> None:
        self.algorithm = algorithm
        self.rollout_config = rollout_config
        self.aux_loss_coef = aux_loss_coef
        self.dispatcher = dispatcher
        self.world = dispatcher.world
        self.logprob_gap_causes = logprob_gap_causes
        self.max_gap = rollout_config.max_logprob_gap or _DEFAULT_MAX_GAP[dispatcher.strategy.dtype]
        self.user_loss = algorithm.user_loss()
        self._logged = LoggedMeans("algorithm.loss")
        self._sums: dict[str, float] = defaultdict(float)  # over the step's updates and all ranks
        self._entropies: dict[Rollout, Tensor] = {}  # from this rank's updates, where no earlier pass gave them

    def update_actor(self, actor: Learner, groups: list[Group], step: int, rate: float | None, kl_coef: float) -> None:
        """Without a learning `rate`, as in the critic's warm-up, the actor is only measured."""
        weights = self._loss_weights(groups)  # before samples are skipped, since they count in the denominator
        to_run = self.with_gradient(groups, kl_coef)
        if not to_run:  # one sample still runs, so that fresh samples are still checked against the engine
            to_run = select(groups, lambda rollout: rollout is groups[0].rollouts[0])

        sums: dict[str, Tensor] = {}
        for batch in self.dispatcher.batches(actor, to_run):
            with torch.set_grad_enabled(rate is not None):
                results = self._actor_loss(actor, batch, weights, step, kl_coef)
            if rate is not None:
                actor.backward(results["loss"])
            for name, value in results.items():
                sums[name] = sums.get(name, 0) + value.detach()

        totals = self._add_from_all_ranks(sums)
        self._check_gap(totals["logprob_gap"] / max(1, totals["checked_tokens"]))
        self._sums["grad_norm"] += 0.0 if rate is None else actor.step(rate)
        self._sums["updates"] += 1

    def with_gradient(self, groups: list[Group], kl_coef: float) -> list[Group]:
        """The samples that an update must run. One without advantage adds nothing, unless the loss has other terms."""
        algorithm = self.algorithm
        has_kl_loss = algorithm.has_kl_term("loss", kl_coef)
        if has_kl_loss or self.aux_loss_coef or algorithm.entropy_coef or algorithm.drift_coef or self.user_loss:
            return groups
        return select(groups, has_advantage)

    def _actor_loss(
        self, actor: Learner, batch: MicroBatch, weights: LossWeights, step: int, kl_coef: float
    ) -> dict[str, Tensor]:
        """The micro-batch's share of the "loss", with its graph, and its sums for the other metrics."""
        algorithm = self.algorithm
        inputs = self._loss_inputs(batch, weights, step)
        logprobs, entropy, expert_imbalance = actor(batch, self.rollout_config.temperature, self.aux_loss_coef > 0)
        old_logprobs = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs

        policy_losses, clipped = self._policy_loss(logprobs, old_logprobs, entropy, inputs)
        correction, sums = self._sampler_correction(old_logprobs, inputs)
        penalties = torch.zeros_like(policy_losses)
        if algorithm.drift_coef:
            penalties = algorithm.drift_coef * drift(logprobs, old_logprobs)
        if algorithm.entropy_coef:
            penalties = penalties - algorithm.entropy_coef * entropy
        if algorithm.has_kl_term("loss", kl_coef) and inputs.reference_logprobs is not None:
            penalties = penalties + kl_coef * estimate_kl(logprobs, inputs.reference_logprobs, algorithm.kl_estimator)
        loss = (policy_losses * correction * inputs.policy_weights + penalties * inputs.weights).sum()
        if self.aux_loss_coef:
            sums["aux_loss"] = expert_imbalance / weights.samples
            loss = loss + self.aux_loss_coef * sums["aux_loss"]

        if inputs.old_logprobs is None:
            self._entropies.update(zip(rollouts_of(batch), entropy.detach().split(inputs.lengths), strict=True))
            sums |= self._entropy_and_kl(old_logprobs, entropy, inputs.reference_logprobs)
        return sums | {"loss": loss, "tokens": torch.tensor(len(logprobs)), "clip_fraction": clipped.sum()}

    def _policy_loss(
        self, logprobs: Tensor, old_logprobs: Tensor, entropy: Tensor, inputs: LossInputs
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether a clip has changed it."""
        tokens = len(logprobs)
        if self.user_loss is None or tokens == 0:  # a user's function never sees a dummy batch
            return policy_loss(logprobs, old_logprobs, inputs.advantages, inputs.lengths, self.algorithm)
        losses = self.user_loss(
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            advantages=inputs.advantages,
            lengths=[length for length in inputs.lengths if length],
            entropy=entropy,
            reference_logprobs=inputs.reference_logprobs,
            log_metric=partial(self._logged.add, weight=tokens),  # a single number is taken as the batch's mean
        )
        if not (isinstance(losses, Tensor) and losses.shape == logprobs.shape):
            raise UserError(
                "algorithm.loss must return a tensor with one loss per token; algorithm.reduction sums them"
            )
        return losses, torch.zeros_like(losses)

    def _sampler_correction(self, old_logprobs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's importance weight for the gap between sampler and trainer, and the sums that describe it."""
        algorithm = self.algorithm
        gaps = old_logprobs - inputs.sampler_logprobs
        weights, limited = importance_weights(gaps * (1 - inputs.is_fire_token), inputs.lengths, algorithm)
        sums = {
            "checked_tokens": inputs.gap_check_mask.sum(),
            "logprob_gap": (gaps.abs() * inputs.gap_check_mask).sum(),
        }
        if algorithm.correction != "none":
            sums["importance_weight"] = weights.sum()
            sums["importance_limited"] = limited.sum()
            sums["importance_square"] = weights.square().sum()
        # FIRE draws from another distribution on purpose, so that token's weight is exact; its top-k bounds it.
        # The likelihood loss imitates its samples wherever they came from.
        if algorithm.loss != "likelihood":
            weights = weights * (gaps * inputs.is_fire_token).exp()
        return weights, sums

    def _check_gap(self, gap: float) -> None:
        if gap > self.max_gap:
            raise TrainingError(
                f"the engine's log-probs differ from the trainer's by {gap:.3g} on average, and "
                f"rollout.max_logprob_gap is {self.max_gap:g}, so the samples do not come from the trained model. "
                f"This minibatch did not update the actor. Likely causes:\n{self.logprob_gap_causes}"
            )

    def update_critic(self, critic: Learner, groups: list[Group], rate: float) -> None:
        groups = select(groups, lambda rollout: rollout.reward is not None)
        if not groups:
            return
        weights = self._loss_weights(groups)
        total = torch.zeros((), device=self.world.device)
        for batch in self.dispatcher.batches(critic, groups):
            rollouts = _trained_rollouts(batch)
            old_values = self._joined(rollout.values for rollout in rollouts)
            returns = self._joined(rollout.returns for rollout in rollouts)
            losses = value_loss(critic(batch), old_values, returns, self.algorithm.value_clip)
            loss = (losses * self._joined(weights.tokens[rollout] for rollout in rollouts)).sum()
            critic.backward(loss)
            total += loss.detach()
        self._add_from_all_ranks({"value_loss": total})
        self._sums["critic_grad_norm"] += critic.step(rate)
        self._sums["critic_updates"] += 1

    def _loss_weights(self, minibatch: Sequence[Group]) -> LossWeights:
        rollouts = rollouts_of(minibatch)

        def weights_of(masks: list[Tensor]) -> dict[Rollout, Tensor]:
            lengths = [int(mask.sum()) for mask in masks]
            weights = token_weights(lengths, self.algorithm.reduction, self.rollout_config.max_new_tokens)
            return {rollout: mask * weight for rollout, mask, weight in zip(rollouts, masks, weights, strict=True)}

        tokens = weights_of([torch.ones(rollout.num_trained_tokens) for rollout in rollouts])
        policy_tokens = tokens
        if self.algorithm.high_entropy_share < 1:
            policy_tokens = weights_of([computed(rollout.high_entropy) for rollout in rollouts])
        return LossWeights(len(rollouts), tokens, policy_tokens)

    def _loss_inputs(self, batch: MicroBatch, weights: LossWeights, step: int) -> LossInputs:
        rollouts = _trained_rollouts(batch)
        fire_masks = []
        gap_check_masks = []
        for group in batch:
            for rollout in _trained_rollouts([group]):
                is_fire_token = torch.zeros(rollout.num_trained_tokens)
                is_fire_token[0] = self.rollout_config.first_token_temperature is not None
                fire_masks.append(is_fire_token)
                gap_check_masks.append(
                    1 - is_fire_token if group.step == step else torch.zeros(rollout.num_trained_tokens)
                )
        return LossInputs(
            lengths=[rollout.num_trained_tokens for rollout in rollouts_of(batch)],
            advantages=self._joined(rollout.advantages for rollout in rollouts),
            sampler_logprobs=self._joined(rollout.sampler_logprobs for rollout in rollouts),
            old_logprobs=self._joined_if_computed([rollout.old_logprobs for rollout in rollouts]),
            reference_logprobs=self._joined_if_computed([rollout.reference_logprobs for rollout in rollouts]),
            weights=self._joined(weights.tokens[rollout] for rollout in rollouts),
            policy_weights=self._joined(weights.policy_tokens[rollout] for rollout in rollouts),
            is_fire_token=self._joined(fire_masks),
            gap_check_mask=self._joined(gap_check_masks),
        )

    def _joined(self, tensors: Iterable[Tensor | None]) -> Tensor:
        """End to end, on the device. For a dummy batch the result is empty."""
        parts = [computed(tensor) for tensor in tensors]
        return torch.cat(parts or [torch.zeros(0)]).to(self.world.device)

    def _joined_if_computed(self, tensors: list[Tensor | None]) -> Tensor | None:
        is_computed = bool(tensors) and all(tensor is not None for tensor in tensors)
        return self._joined(tensors) if is_computed else None

    def add_earlier_passes(self, groups: list[Group]) -> None:
        """Count `entropy` and `kl` for the samples that had a pass before the updates. An update counts the others."""
        rollouts = [rollout for rollout in rollouts_of(groups) if rollout.old_logprobs is not None]
        if not rollouts:
            return
        logprobs = torch.cat([computed(rollout.old_logprobs) for rollout in rollouts])
        entropy = torch.cat([computed(rollout.entropy) for rollout in rollouts])
        reference_logprobs = None
        if rollouts[0].reference_logprobs is not None:
            reference_logprobs = torch.cat([computed(rollout.reference_logprobs) for rollout in rollouts])
        for name, value in self._entropy_and_kl(logprobs, entropy, reference_logprobs).items():
            self._sums[name] += float(value)  # every rank has all of these rollouts, so nothing is exchanged

    def _entropy_and_kl(self, logprobs: Tensor, entropy: Tensor, reference: Tensor | None) -> dict[str, Tensor]:
        """Sums that describe the policy as it was at the start of the step."""
        sums = {"measured_tokens": torch.tensor(len(logprobs)), "entropy": entropy.sum()}
        if reference is not None:
            sums["kl"] = estimate_kl(logprobs, reference, self.algorithm.kl_estimator).sum()
        return sums

    def _add_from_all_ranks(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        """Add one update's sums to those of the step, and return them."""
        totals = self.dispatcher.sum({name: float(value) for name, value in sums.items()} | self._logged.take())
        for name, value in totals.items():
            self._sums[name] += value
        return totals

    def take_entropies(self) -> dict[Rollout, Tensor]:
        entropies = self._entropies
        self._entropies = {}
        return entropies

    def take_metrics(self) -> tuple[Record, dict[str, float | None]]:
        """The step's metrics, and the means of what a user's loss has logged. Both then start again."""
        sums = self._sums
        self._sums = defaultdict(float)
        metrics: Record = {"kl": None, "entropy": None, "logprob_gap": None}
        for count, names in _METRICS_BY_COUNT.items():
            metrics |= {name: sums[name] / sums[count] for name in names if name in sums and sums[count]}
        if "importance_square" in sums:  # the effective sample size, as a share of the tokens
            denominator = sums["importance_square"] * sums["tokens"]
            metrics["importance_ess"] = sums["importance_weight"] ** 2 / (denominator or 1)
        return metrics, logged_means(sums)


def _trained_rollouts(groups: Sequence[Group]) -> list[Rollout]:
    """All but the rollout of a dummy batch."""
    return [rollout for rollout in rollouts_of(groups) if rollout.num_trained_tokens]
