"""Supervised fine-tuning: the mean cross-entropy over a step's trained tokens."""

from collections.abc import Sequence

import torch

from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.data.types import Group
from lightrft_like.experience.dealer import Dealer
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.folder import Record
from lightrft_like.trainers.job import Job, Trainer


class SupervisedTrainer(Trainer):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.rows_per_step = job.config.data.rows_per_step

    def load(self, models: ModelLoader) -> None:
        strategy = self.job.strategy
        self.learners = {"actor": strategy.learner(models.actor(strategy.dtype), self.job.config.optim)}

    def step(self, step: int, groups: list[Group]) -> tuple[Record, list[Record]]:
        job, optim = self.job, self.job.config.optim
        rate = optim.learning_rate * rate_factor(step, job.last_step, optim)
        with job.phase("update"):
            total, tokens = self._pass(Dealer(job.strategy, job.train), groups)
            norm = self.learners["actor"].step(rate) if tokens else 0.0
        loss = total / tokens if tokens else None
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, "completion_tokens": tokens}, []

    @torch.no_grad()
    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        job, size = self.job, self.rows_per_step
        batches = job.groups(job.eval, (rows[start : start + size] for start in range(0, len(rows), size)))
        totals, counts = zip(
            *(self._pass(Dealer(job.strategy, job.eval), groups) for groups, _ in batches), strict=True
        )
        return {"eval/loss": sum(totals) / sum(counts) if sum(counts) else None}

    def score(self, evaluation: Record) -> float | None:
        return None if evaluation["eval/loss"] is None else -evaluation["eval/loss"]

    def _pass(self, dealer: Dealer, own: list[Group]) -> tuple[float, int]:
        """The summed cross-entropy and the token count of all ranks."""
        actor, groups = self.learners["actor"], dealer.share(own)
        tokens, aux_coef = sum(rollout.trained for rollout in rollouts_of(groups)), self.job.config.optim.aux_loss_coef
        total = 0.0
        for batch in dealer.batches(actor, groups):
            logprobs, _, imbalance = actor(batch, 1.0, aux_coef > 0)
            if torch.is_grad_enabled():
                actor.backward(-logprobs.sum() / tokens + aux_coef * imbalance / len(groups))
            total -= logprobs.sum().item()
        return dealer.sum({"loss": total})["loss"], tokens
