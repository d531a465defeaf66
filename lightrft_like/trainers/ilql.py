"""Implicit language Q-learning (ILQL): offline RL from samples that have a reward."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightrft_like.algorithms.ilql import ilql_losses
from lightrft_like.algorithms.shaping import Moments
from lightrft_like.data.encoding.recorded import reward_of
from lightrft_like.data.feed import Feed
from lightrft_like.data.types import Example, Group, Rollout, RowError, select
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.errors import UserError
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.ilql import with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.rewards.loading import Reward
from lightrft_like.runs.files import Record
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers import sampling
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.offline import OfflineTrainer, Sums, mean_of

_LOSSES = ("loss", "q_loss", "value_loss", "cql_loss", "awac_loss")


class IlqlTrainer(OfflineTrainer):
    """With `rewards`, an evaluation samples responses and scores them. Without, it measures the loss."""

    def __init__(self, job: Job, rewards: Sequence[Reward]) -> None:
        super().__init__(job)
        self.config = job.config.ilql
        if rewards:  # only the native engine can add Q values to the logits
            self.experience_maker = sampling.make_experience_maker(job, rewards, engine="native")
        self._local_rewards: list[float] = []  # of this rank's share of the training rows
        self._reward_moments = Moments()

    def check_row(self, role: str, example: Example) -> None:
        if self.experience_maker and role == "eval":
            self.experience_maker.scorer.check_row(example)
            return
        reward = reward_of(example)
        if reward is None and not example.recorded:  # a run's trajectories may hold samples that nothing scored
            raise RowError("it has no 'reward'")
        if reward is not None and role == "train":
            self._local_rewards.append(reward)

    def check_data(self, role: str, validated: ValidatedRows) -> None:
        if role == "train":
            rewards = self.job.world.concatenate(self._local_rewards)
            if len(set(rewards)) < 2:
                raise UserError("data.train: its rewards do not differ, so there is nothing to prefer")
            self._reward_moments = Moments().including(rewards)
        elif self.experience_maker:
            self.experience_maker.scorer.check_columns(validated.columns, role)

    def load_actor(self, models: ModelLoader) -> nn.Module:
        actor = models.actor(self.job.strategy.dtype)
        return with_heads(actor, self.job.pretrained.path, self.config.guidance, learns=True)

    def load(self, models: ModelLoader) -> None:
        super().load(models)
        actor = self.learners["actor"]

        def assign_to_target(name: str, weight: Tensor) -> None:
            actor.assign("target." + name.removeprefix("q."), weight)

        # The target networks are a moving average of the Q heads, whose parameters' names start with "q.".
        self.averages["target"] = MovingAverage(actor, 1 - self.config.target_rate, assign_to_target, "q.")
        if self.experience_maker:
            sampling.start(self.experience_maker, self.job, actor)

    def close(self) -> None:
        if self.experience_maker:
            self.experience_maker.close()

    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        result = super().step(step, feed)
        if step % self.config.target_every == 0:
            self.averages["target"].update()
        return result

    def gather_groups(self, dispatcher: Dispatcher, local_groups: list[Group]) -> list[Group]:
        """Rewards are standardised over the training data, and samples without one are left out."""
        for group in local_groups:
            reward = reward_of(group.example) if group.example else None
            if reward is not None:
                group.rollouts[0].reward = (reward - self._reward_moments.mean) / self._reward_moments.deviation
        return select(dispatcher.share(local_groups), lambda rollout: rollout.reward is not None)

    def forward_backward(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        actor = self.learners["actor"]
        tokens = sum(rollout.num_trained_tokens for rollout in rollouts_of(groups))
        sums: Counter[str] = Counter()
        for batch in dispatcher.batches(actor, groups):
            outputs = actor(batch)
            rewards, is_last = _token_rewards(rollouts_of(batch), like=outputs[0])
            losses = ilql_losses(outputs, rewards, is_last, self.config)
            if torch.is_grad_enabled():
                actor.backward(losses["loss"].sum() / tokens)
            sums.update({name: per_token.sum().item() for name, per_token in losses.items()})
        return dispatcher.sum(dict(sums)) | {"tokens": tokens}

    def metrics(self, sums: Sums) -> Record:
        return {name: mean_of(sums, name, "tokens") for name in _LOSSES}

    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        if self.experience_maker:
            return sampling.evaluate(self.experience_maker, self.job, step, rows, self.last_step)
        return super().evaluate(step, rows)

    def checkpoint_metric(self, evaluation: Record) -> float | None:
        return evaluation["eval/reward"] if self.experience_maker else super().checkpoint_metric(evaluation)


def _token_rewards(rollouts: Sequence[Rollout], like: Tensor) -> tuple[Tensor, Tensor]:
    """Each response's reward at its last token, and a mask of those tokens. Both are [tokens], as `like` is."""
    responses = [rollout for rollout in rollouts if rollout.num_trained_tokens]
    last_tokens = torch.tensor([response.num_trained_tokens for response in responses], dtype=torch.long).cumsum(0) - 1
    rewards = torch.zeros_like(like)
    rewards[last_tokens] = like.new_tensor([response.reward for response in responses])
    is_last = torch.zeros_like(like, dtype=torch.bool)
    is_last[last_tokens] = True
    return rewards, is_last
