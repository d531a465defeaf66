"""Offline RL from samples that have a reward."""

from collections import Counter
from collections.abc import Sequence

import torch

from lightrft_like.algorithms.ilql import ilql_losses
from lightrft_like.algorithms.shaping import Moments
from lightrft_like.data.encoding.recorded import reward_of
from lightrft_like.data.feed import Feed
from lightrft_like.data.types import Example, Group, RowError
from lightrft_like.data.validation import Survey
from lightrft_like.errors import UserError
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.minibatches import select
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.ilql import with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.rewards.loading import Reward
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers.collecting import Collector
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.offline import OfflineTrainer, Sums, ratio

_LOSSES = ("loss", "q_loss", "value_loss", "cql_loss", "awac_loss")


class IlqlTrainer(OfflineTrainer):
    def __init__(self, job: Job, rewards: Sequence[Reward]) -> None:
        super().__init__(job)
        self.settings, self.collector = job.config.ilql, Collector(job, rewards) if rewards else None
        job.train.one_sequence = job.eval.one_sequence = True
        self._rewards: list[float] = []  # of this rank's share of the training rows

    def check_row(self, role: str, example: Example) -> None:
        if self.collector and role == "eval":
            self.collector.scorer.check_row(example)
        elif (reward := reward_of(example)) is None and not example.recorded:
            raise RowError("it has no 'reward'")
        elif reward is not None and role == "train":
            self._rewards.append(reward)

    def check_data(self, role: str, survey: Survey) -> None:
        if role == "train":
            if len(set(rewards := self.job.world.concatenate(self._rewards))) < 2:
                raise UserError("data.train: its rewards do not differ, so there is nothing to prefer")
            self.moments = Moments().including(rewards)
        elif self.collector:
            self.collector.scorer.check_columns(survey.columns, role)

    def load(self, models: ModelLoader) -> None:
        strategy = self.job.strategy
        model = with_heads(models.actor(strategy.dtype), self.job.pretrained.path, self.settings.guidance, learns=True)
        actor = strategy.learner(model, self.job.config.optim)
        self.learners = {"actor": actor}
        self.averages["target"] = MovingAverage(
            actor, 1 - self.settings.target_rate, lambda name, whole: actor.assign(f"target{name[1:]}", whole), "q."
        )
        if self.collector:
            self.collector.start(actor)

    def close(self) -> None:
        if self.collector:
            self.collector.close()

    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        result = super().step(step, feed)
        if step % self.settings.target_every == 0:
            self.averages["target"].update()
        return result

    def shared(self, dispatcher: Dispatcher, own: list[Group]) -> list[Group]:
        """Rewards are standardised over the training data."""
        for group in own:
            if group.example and (reward := reward_of(group.example)) is not None:
                group.rollouts[0].reward = (reward - self.moments.mean) / self.moments.deviation
        return select(dispatcher.share(own), lambda rollout: rollout.reward is not None)

    def run(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        actor, tokens = self.learners["actor"], sum(rollout.trained for rollout in rollouts_of(groups))
        sums: Counter[str] = Counter()
        for batch in dispatcher.batches(actor, groups):
            outputs, rollouts = actor(batch), [rollout for rollout in rollouts_of(batch) if rollout.trained]
            ends = torch.tensor([rollout.trained for rollout in rollouts], dtype=torch.long).cumsum(0) - 1
            rewards, last = torch.zeros_like(outputs[0]), torch.zeros_like(outputs[0], dtype=torch.bool)
            rewards[ends], last[ends] = rewards.new_tensor([rollout.reward for rollout in rollouts]), True
            losses = ilql_losses(outputs, rewards, last, self.settings)
            if torch.is_grad_enabled():
                actor.backward(losses["loss"].sum() / tokens)
            sums.update({name: own.sum().item() for name, own in losses.items()})
        return dispatcher.sum(dict(sums)) | {"tokens": tokens}

    def metrics(self, sums: Sums) -> Record:
        return {name: ratio(sums, name, "tokens") for name in _LOSSES}

    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        return self.collector.evaluate(step, rows) if self.collector else super().evaluate(step, rows)

    def score(self, evaluation: Record) -> float | None:
        return evaluation["eval/reward"] if self.collector else super().score(evaluation)
