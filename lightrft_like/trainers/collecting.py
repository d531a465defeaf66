"""Sampling and scoring, for training and for evaluation."""

import logging
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from lightrft_like.data.feed import Feed
from lightrft_like.data.types import Group
from lightrft_like.errors import Exhausted
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.replay_buffer import Batch
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.loading import Reward
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Runner
from lightrft_like.trainers import sampling, summaries, trajectories
from lightrft_like.trainers.job import Job

log = logging.getLogger(__name__)
_EVAL_ROWS_PER_RANK = 64  # at a time, which bounds the media in memory
Logged = dict[str, list[float]]


class Collector:
    def __init__(
        self,
        job: Job,
        rewards: Sequence[Reward],
        tools: Sequence[Callable[..., Any]] = (),
        environment: Callable[[], Any] | None = None,
    ) -> None:
        self.job = job
        self.maker = sampling.make_experience_maker(
            job, rewards, tools, environment, "native" if job.command == "ilql" else None
        )
        self.scorer, self.engine = self.maker.scorer, self.maker.engine
        self.dispatcher = Dispatcher(job.strategy, job.train)

    def start(self, actor: Runner) -> None:
        self.actor = actor
        sampling.start(self.maker, self.job, actor)

    def close(self) -> None:
        self.maker.close()

    def collect(
        self, step: int, feed: Feed, chance: Callable[[int], float] | None
    ) -> tuple[list[Batch], list[Group], list[Record]]:
        """A batch for each step until the next sync; all groups that were sampled; and this rank's trajectories."""
        job, algorithm, rollout = self.job, self.job.config.algorithm, self.job.config.rollout
        wanted = rollout.prompts_per_step * rollout.sync_every
        sampled, useful, logged, lines, first_slot = list[Group](), list[Group](), [], [], 0
        for _ in range(1 + algorithm.max_refills * algorithm.dynamic_sampling):
            # Enough for the missing groups, if as many of these are useful as have been so far.
            count = min(wanted, -(-(wanted - len(useful)) * max(1, len(sampled)) // max(1, len(useful))))
            with job.phase("data"):
                own = feed.take(count, chance)
            for group in own:
                group.slot += first_slot
            first_slot += count
            logged += job.world.gather(self.maker.make(own, step, job.last_step))
            if trajectories.are_kept(job, step):
                lines += trajectories.lines(step, own, job.pretrained.tokenizer)
            sampled += self.dispatcher.share(own)
            useful = [group for group in sampled if summaries.group_differs(group) or not algorithm.dynamic_sampling]
            if len(useful) >= wanted or feed.pass_ended:
                break
        # The last step of a single pass makes do with the rows that are left, unless it is the only step.
        if algorithm.dynamic_sampling and not (feed.pass_ended and step > 1):
            self._check_yield(sampled, len(useful), wanted)
        return self._batches(sampled, useful[:wanted], logged), sampled, lines

    def _batches(self, sampled: list[Group], kept: list[Group], logged: list[Logged]) -> list[Batch]:
        """The metrics cover the groups that were put aside too, or they would say little about the model."""
        config, batches = self.job.config, []
        count, size = config.rollout.sync_every, config.rollout.prompts_per_step
        size = size if not config.algorithm.dynamic_sampling else -(-len(kept) // count)
        spare = [group for group in sampled if group not in kept]
        for index in range(count):
            groups = kept[index * size : (index + 1) * size]
            record = summaries.of_samples(groups + spare[index::count], logged)
            if config.algorithm.dynamic_sampling:
                record |= {"groups_sampled": len(groups + spare[index::count]), "groups_kept": len(groups)}
            batches.append(Batch(groups, record))
        return batches

    def _check_yield(self, sampled: list[Group], useful: int, wanted: int) -> None:
        if not useful:
            rewards = [rollout.reward for rollout in rollouts_of(sampled) if rollout.reward is not None]
            mean = f"{fmean(rewards):.3g} on average" if rewards else "none was scored"
            raise Exhausted(
                f"dynamic sampling gives up: in each of {len(sampled)} groups all rewards were equal ({mean}). The "
                "prompts are too easy or too hard for the model, or the reward is constant. The run is saved; "
                "`lightrft-like export` gives its model, and it goes on with a larger algorithm.max_refills."
            )
        if useful < wanted:
            log.warning("Only %d of %d groups had rewards that differ; %d were wanted.", useful, len(sampled), wanted)

    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        return sampling.evaluate(self.maker, self.job, step, rows)
