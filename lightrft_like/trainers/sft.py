"""Supervised fine-tuning: the mean cross-entropy over a step's trained tokens."""

from collections.abc import Sequence

import torch

from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.data.types import Group, Prompt
from lightrft_like.experience.dealer import Dealer
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import load_actor
from lightrft_like.runs.folder import Record
from lightrft_like.trainers.job import Job, Trainer


class SupervisedTrainer(Trainer):
    headline = "eval/loss"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.rows_per_step = job.config.data.rows_per_step

    def load(self, samples: Sequence[Prompt]) -> None:
        job = self.job
        actor = load_actor(job.config.model, job.pretrained, samples, job.world.device)
        self.learners = {"actor": job.strategy.learner(actor, job.config.optim)}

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

    def _pass(self, dealer: Dealer, own: list[Group]) -> tuple[float, int]:
        """The summed loss and the token count of all ranks."""
        actor, groups = self.learners["actor"], dealer.share(own)
        tokens = sum(rollout.trained for rollout in rollouts_of(groups))
        total = 0.0
        for batch in dealer.batches(actor, groups):
            loss = -actor(batch)[0].sum()
            if torch.is_grad_enabled():
                actor.backward(loss / tokens)
            total += loss.item()
        return dealer.world.sum({"loss": total})["loss"], tokens
