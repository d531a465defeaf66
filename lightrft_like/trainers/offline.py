"""What the trainers without a rollout share: a step is one pass over its rows, and one update."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.data.feed import Feed, batches_of
from lightrft_like.data.types import Group
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.runs.folder import Record
from lightrft_like.trainers.job import Job, Trainer

Sums = Mapping[str, float]


def ratio(sums: Sums, name: str, count: str) -> float | None:
    return sums.get(name, 0.0) / sums[count] if sums.get(count) else None


class OfflineTrainer(Trainer):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.rows_per_step = job.config.data.rows_per_step

    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        job, optim = self.job, self.job.config.optim
        rate = optim.learning_rate * rate_factor(step, job.last_step, optim)
        with job.phase("data"):
            groups = feed.take(self.rows_per_step)
        with job.phase("update"):
            dispatcher = Dispatcher(job.strategy, job.train)
            sums = self.run(dispatcher, self.shared(dispatcher, groups))
            norm = self.learners["actor"].step(rate) if sums["tokens"] else 0.0
        totals = {"grad_norm": norm, "learning_rate": rate, "completion_tokens": sums["tokens"]}
        return self.metrics(sums) | totals, []

    @torch.no_grad()
    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        job, size, dispatcher = self.job, self.rows_per_step, Dispatcher(self.job.strategy, self.job.eval)
        sums: Counter[str] = Counter()
        for groups in batches_of(job.eval, rows, size, job.world):
            sums.update(self.run(dispatcher, self.shared(dispatcher, groups)))
        return {f"eval/{name}": value for name, value in self.metrics(sums).items()}

    def shared(self, dispatcher: Dispatcher, own: list[Group]) -> list[Group]:
        return dispatcher.share(own)

    def score(self, evaluation: Record) -> float | None:
        return None if evaluation["eval/loss"] is None else -evaluation["eval/loss"]

    @abstractmethod
    def run(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        """Pass over all ranks' groups, with the backward pass if gradients are on. The sums include `tokens`."""

    @abstractmethod
    def metrics(self, sums: Sums) -> Record:
        """From the sums of one or more passes. They include `loss`."""
