"""Supervised fine-tuning: the mean cross-entropy over a step's trained tokens."""

import torch

from lightrft_like.data.types import Group
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.models.batching import rollouts_of
from lightrft_like.runs.files import Record
from lightrft_like.strategies import Learner
from lightrft_like.trainers.offline import OfflineTrainer, Sums, mean_of


def supervise(
    actor: Learner, dispatcher: Dispatcher, groups: list[Group], weight: float = 1.0, aux_coef: float = 0.0
) -> Sums:
    """Add `weight` times the gradient of the mean cross-entropy. `aux_coef` weighs the experts' load-balancing loss."""
    tokens = sum(rollout.num_trained_tokens for rollout in rollouts_of(groups))  # of all ranks and micro-batches
    summed_loss = 0.0
    for batch in dispatcher.batches(actor, groups):
        logprobs, _, aux_loss = actor(batch, 1.0, aux_coef > 0)
        if torch.is_grad_enabled():
            actor.backward(-weight * logprobs.sum() / tokens + aux_coef * aux_loss / len(groups))
        summed_loss -= logprobs.sum().item()
    return dispatcher.sum({"loss": summed_loss}) | {"tokens": tokens}


class SftTrainer(OfflineTrainer):
    def forward_backward(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        return supervise(self.learners["actor"], dispatcher, groups, aux_coef=self.optim.aux_loss_coef)

    def metrics(self, sums: Sums) -> Record:
        return {"loss": mean_of(sums, "loss", "tokens")}
