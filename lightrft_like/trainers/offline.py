"""What the trainers without a rollout share: a step is one pass over its rows, and one update."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.data.feed import Feed, batches_of
from lightrft_like.data.types import Group
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.runs.files import Record
from lightrft_like.trainers.job import Job, Trainer

Sums = Mapping[str, float]  # over all ranks; means are taken last, so that they do not depend on the batches


def mean_of(sums: Sums, name: str, count: str) -> float | None:
    """The sum `name` divided by the sum `count`; None if nothing was counted."""
    return sums.get(name, 0.0) / sums[count] if sums.get(count) else None


class OfflineTrainer(Trainer):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.optim = job.config.optim
        self.rows_per_step = job.config.data.rows_per_step

    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        learning_rate = self.optim.learning_rate * rate_factor(step, self.last_step, self.optim)
        with self.job.timer.phase("data"):
            local_groups = feed.take(self.rows_per_step)
        with self.job.timer.phase("update"):
            dispatcher = Dispatcher(self.job.strategy, self.job.train)
            sums = self.forward_backward(dispatcher, self.gather_groups(dispatcher, local_groups))
            grad_norm = self.learners["actor"].step(learning_rate) if sums["tokens"] else 0.0
        totals = {"grad_norm": grad_norm, "learning_rate": learning_rate, "completion_tokens": sums["tokens"]}
        return self.metrics(sums) | totals, []

    @torch.no_grad()
    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        dispatcher = Dispatcher(self.job.strategy, self.job.eval)
        sums: Counter[str] = Counter()
        for local_groups in batches_of(self.job.eval, rows, self.rows_per_step, self.job.world):
            sums.update(self.forward_backward(dispatcher, self.gather_groups(dispatcher, local_groups)))
        return {f"eval/{name}": value for name, value in self.metrics(sums).items()}

    def checkpoint_metric(self, evaluation: Record) -> float | None:
        return None if evaluation["eval/loss"] is None else -evaluation["eval/loss"]

    def gather_groups(self, dispatcher: Dispatcher, local_groups: list[Group]) -> list[Group]:
        """The groups of all ranks, from those that this rank has read."""
        return dispatcher.share(local_groups)

    @abstractmethod
    def forward_backward(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        """Pass over all ranks' groups, with the backward pass if gradients are on. The sums include `tokens`."""

    @abstractmethod
    def metrics(self, sums: Sums) -> Record:
        """From the sums of one or more passes. They include `loss`."""
