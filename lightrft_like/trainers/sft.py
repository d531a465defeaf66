"""Supervised fine-tuning: the mean cross-entropy over a step's trained tokens."""

import torch

from lightrft_like.data.types import Group
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Learner
from lightrft_like.trainers.offline import OfflineTrainer, Sums, ratio


def supervise(
    actor: Learner, dispatcher: Dispatcher, groups: list[Group], weight: float = 1.0, aux_coef: float = 0.0
) -> Sums:
    """Add `weight` times the gradient of the mean cross-entropy."""
    tokens, total = sum(rollout.trained for rollout in rollouts_of(groups)), 0.0
    for batch in dispatcher.batches(actor, groups):
        logprobs, _, imbalance = actor(batch, 1.0, aux_coef > 0)
        if torch.is_grad_enabled():
            actor.backward(-weight * logprobs.sum() / tokens + aux_coef * imbalance / len(groups))
        total -= logprobs.sum().item()
    return dispatcher.sum({"loss": total}) | {"tokens": tokens}


class SupervisedTrainer(OfflineTrainer):
    def load(self, models: ModelLoader) -> None:
        strategy = self.job.strategy
        self.learners = {"actor": strategy.learner(models.actor(strategy.dtype), self.job.config.optim)}

    def run(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        return supervise(self.learners["actor"], dispatcher, groups, aux_coef=self.job.config.optim.aux_loss_coef)

    def metrics(self, sums: Sums) -> Record:
        return {"loss": ratio(sums, "loss", "tokens")}
