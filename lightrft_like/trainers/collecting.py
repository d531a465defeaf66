"""Sampling and scoring, for training and for evaluation."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from statistics import fmean
from typing import Any

from lightrft_like.data.feed import Feed, batches_of
from lightrft_like.data.types import Group, Prompt
from lightrft_like.distributed import stopping
from lightrft_like.distributed.stopping import in_thread
from lightrft_like.engines.factory import make_engine
from lightrft_like.errors import Exhausted
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.episodes import Stage
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.experience.replay_buffer import Batch
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.loading import Reward
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Runner
from lightrft_like.trainers import summaries, trajectories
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
        self.job, config = job, job.config
        self.scorer, self.dispatcher = Scorer(rewards, environment is not None), Dispatcher(job.strategy, job.train)
        stage = None
        if config.rollout.has_episodes:
            stage = Stage(config.rollout, job.train.encoder, tools, environment, job.train.limit)
            job.train.tools = job.eval.tools = stage.tools.descriptions
        rollout = config.rollout.model_copy(update={"engine": "native"}) if job.command == "ilql" else config.rollout
        self.engine = make_engine(rollout, job.pretrained, job.strategy, job.train.limit, config.model.load_in_4bit)
        self.maker = ExperienceMaker(config.rollout, self.engine, job.pretrained, config.run.seed, stage)

    def start(self, actor: Runner) -> None:
        self.actor = actor
        self.scorer.load(self.job.world, self.job.config.data.media, self.job.pretrained.tokenizer)
        self.engine.start()

    def close(self) -> None:
        self.engine.close()
        self.scorer.close()

    def _scored(self, groups: list[Group], sample: Callable[[list[Group]], None], step: int) -> Logged:
        job = self.job
        with job.phase("sample"), self.engine.awake(self.actor):
            job.world.unless_stopped(partial(self._sample, sample, groups), self.engine.alone)
        with job.phase("reward"):
            return job.world.unless_stopped(lambda: self.scorer.score(groups, step, job.last_step))

    def _sample(self, sample: Callable[[list[Group]], None], groups: list[Group]) -> None:
        """Ranks that share an engine wait for each other in `collect`, so one that fails has to tell them there."""
        if self.engine.alone:
            return sample(groups)
        try:
            sample(groups)
        except Exception:
            self.job.world.stop.request()
            wait([in_thread(self.engine.collect)], stopping.MEETING_SECONDS)  # it raises Abandoned on all of them
            raise
        self.engine.collect()  # meets a rank that has failed after its last sample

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
            logged += job.world.gather(self._scored(own, partial(self.maker.sample, step=step), step))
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
        job, scored, logged = self.job, [], []
        for groups in batches_of(job.eval, rows, _EVAL_ROWS_PER_RANK * job.world.size, job.world):
            logged.append(self._scored(groups, self.maker.sample_once, step))
            for rollout in rollouts_of(groups):
                rollout.context = None
            scored += [Group(Prompt([]), group.rollouts, group.row) for group in groups]
        everyone = sorted(job.world.concatenate(scored), key=lambda group: group.row)
        record = summaries.of_samples(everyone, job.world.concatenate(logged))
        record |= {"count": len(everyone), "dropped_rows": len(rows) - len(everyone)}
        return {f"eval/{name}": value for name, value in record.items()}
