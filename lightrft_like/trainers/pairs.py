"""The trainers that compare the two sides of a pair: a scalar reward model, and DPO."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from lightrft_like.algorithms.preferences import agreement, bradley_terry, dpo_loss
from lightrft_like.data.types import Group
from lightrft_like.data.validation import Survey
from lightrft_like.errors import UserError
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.models.batching import fed
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.folder import Record
from lightrft_like.trainers.offline import OfflineTrainer, Sums, ratio

Scored = Iterator[tuple[list[Group], Tensor]]  # batches of pairs, each with its scores, [pairs, 2, heads]


class PairTrainer(OfflineTrainer):
    """The loss is summed over the heads, and for each it is the mean over the pairs that have its label."""

    @property
    def heads(self) -> tuple[str, ...]:
        return self.job.config.reward_model.heads

    def check_data(self, role: str, survey: Survey) -> None:
        for head in set(self.heads) - survey.labels:
            raise UserError(f"reward_model.heads: data.{role} has no label '{head}', only {sorted(survey.labels)}")

    @abstractmethod
    def scores(self, dispatcher: Dispatcher, groups: list[Group]) -> Scored: ...

    @abstractmethod
    def losses(self, pairs: list[Group], scores: Tensor, labels: Tensor) -> Tensor:
        """[pairs, heads], like `labels`."""

    def run(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        counts = [sum(head in group.labels for group in groups) for head in self.heads]
        sums: Counter[str] = Counter()
        for pairs, scores in self.scores(dispatcher, groups):
            labels = scores.new_tensor([[p.labels.get(head, -1) for head in self.heads] for p in pairs])
            labels = labels.view(len(pairs), len(self.heads))
            known, decided = labels >= 0, (labels >= 0) & (labels != 0.5)
            losses = self.losses(pairs, scores, labels) * known
            if torch.is_grad_enabled():
                self.learners["actor"].backward((losses / scores.new_tensor(counts).clamp(min=1)).sum())
            leads = (scores[:, 0] - scores[:, 1]) * (2 * labels - 1)
            figures = {"loss": losses, "pairs": known, "decided": decided, "lead": leads * decided}
            for name, values in (figures | {"right": agreement(scores, labels) * decided}).items():
                sums.update(dict(zip((f"{name}/{head}" for head in self.heads), values.sum(0).tolist(), strict=True)))
        tokens = sum(len((r.context or g.prompt).ids) + len(fed(r)) for g in groups for r in g.rollouts)
        return dispatcher.sum(dict(sums)) | {"tokens": tokens}

    def metrics(self, sums: Sums) -> Record:
        def per_head(name: str, count: str) -> dict[str, float]:
            values = {head: ratio(sums, f"{name}/{head}", f"{count}/{head}") for head in self.heads}
            return {head: value for head, value in values.items() if value is not None}

        losses, accuracies, leads = per_head("loss", "pairs"), per_head("right", "decided"), per_head("lead", "decided")
        record = {
            "loss": sum(losses.values()) if losses else None,
            "accuracy": fmean(accuracies.values()) if accuracies else None,
            "lead": fmean(leads.values()) if leads else None,
        }
        return record | {f"accuracy/{head}": value for head, value in accuracies.items() if len(self.heads) > 1}

    def score(self, evaluation: Record) -> float | None:
        return evaluation["eval/accuracy"]


class RewardTrainer(PairTrainer):
    def load(self, models: ModelLoader) -> None:
        config, strategy = self.job.config, self.job.strategy
        self.learners = {"actor": strategy.learner(models.scalar(config.reward_model, strategy.dtype), config.optim)}

    def scores(self, dispatcher: Dispatcher, groups: list[Group]) -> Scored:
        return dispatcher.pair_values(self.learners["actor"], groups, self.learners["actor"], per_token=False)

    def losses(self, pairs: list[Group], scores: Tensor, labels: Tensor) -> Tensor:
        settings = self.job.config.reward_model
        margins = scores.new_tensor([settings.margin + pair.margin for pair in pairs])[:, None]
        return bradley_terry(scores, labels, margins, settings.centring)


class DpoTrainer(PairTrainer):
    """A side's score is its implicit reward: beta times the sum of log(policy / reference)."""

    def load(self, models: ModelLoader) -> None:
        strategy = self.job.strategy
        self.learners = {"actor": strategy.learner(models.actor(strategy.dtype), self.job.config.optim)}
        self.reference = self.load_reference(models)

    def scores(self, dispatcher: Dispatcher, groups: list[Group]) -> Scored:
        actor, reference = self.learners["actor"], self.reference
        # The same batches for both, so that rounding cancels and the first scores are exactly 0.
        with torch.no_grad(), reference.active():
            before = [
                own for _, own in dispatcher.pair_values(reference, groups, lambda b: reference(b)[0], per_token=True)
            ]
        for (pairs, now), then in zip(
            dispatcher.pair_values(actor, groups, lambda b: actor(b)[0], True), before, strict=True
        ):
            yield pairs, self.job.config.dpo.beta * (now - then)[..., None]

    def losses(self, pairs: list[Group], scores: Tensor, labels: Tensor) -> Tensor:
        config = self.job.config.dpo
        lengths = scores.new_tensor([[rollout.trained for rollout in pair.rollouts] for pair in pairs])
        return dpo_loss(scores / config.beta, lengths.view(-1, 2, 1), labels, config)
