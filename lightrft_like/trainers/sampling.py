"""How a trainer uses the experience maker: setting it up, how many prompts a step samples, and evaluation."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from lightrft_like.config import AlgorithmConfig, RolloutConfig
from lightrft_like.data.feed import Feed, batches_of
from lightrft_like.data.types import Group, Prompt
from lightrft_like.engines.factory import make_engine
from lightrft_like.errors import Exhausted
from lightrft_like.experience.episodes import EpisodeRunner
from lightrft_like.experience.maker import ExperienceMaker, Logged
from lightrft_like.experience.replay_buffer import StepBatch, reusable_copy
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.loading import Reward
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.files import Record
from lightrft_like.strategies import Runner
from lightrft_like.trainers import summaries
from lightrft_like.trainers.job import Job

log = logging.getLogger(__name__)
_EVAL_ROWS_PER_RANK = 64  # at a time, which bounds the media in memory


@dataclass(frozen=True)
class Experience:
    """What sampling gives a step. All but the trajectories are the same on every rank."""

    groups: list[Group]  # the new groups that this step trains on
    metrics: Record  # of their rewards, lengths and so on
    queued: list[StepBatch]  # under rollout.sync_every: the batches of the steps that follow
    sampled: list[Group] = field(default_factory=list)  # all that this step sampled, including what it does not use
    trajectories: list[Record] = field(default_factory=list)  # the lines for the groups that this rank sampled

    @classmethod
    def from_queue(cls, batches: Sequence[StepBatch]) -> "Experience":
        """For a step whose groups were sampled by an earlier one."""
        batch, *queued = batches
        return cls([reusable_copy(group) for group in batch.groups], batch.metrics, queued)


class SampleQuota:
    """Counts a step's groups towards the number that it needs, and says how many more prompts to sample.

    One round of sampling is enough, except under dynamic sampling (DAPO), where a group whose rewards are all equal
    does not count. With rollout.sync_every, one step samples for all steps up to the next weight sync.
    """

    def __init__(self, algorithm: AlgorithmConfig, rollout_config: RolloutConfig) -> None:
        self.dynamic = algorithm.dynamic_sampling
        self.max_rounds = 1 + algorithm.max_refills if self.dynamic else 1
        self.rollout_config = rollout_config
        self.wanted = rollout_config.prompts_per_step * rollout_config.sync_every
        self.sampled: list[Group] = []
        self.useful: list[Group] = []
        self._logged: list[Logged] = []
        self._rounds = 0
        self._prompts_taken = 0

    def wants_round(self, feed: Feed) -> bool:
        if self._rounds == 0:
            return True
        return self._rounds < self.max_rounds and len(self.useful) < self.wanted and not feed.pass_ended

    def take_prompts(self, feed: Feed, chance: Callable[[int], float] | None) -> list[Group]:
        """This rank's share of the next round: enough for the missing groups, if as many are useful as so far."""
        missing = self.wanted - len(self.useful)
        count = min(self.wanted, math.ceil(missing * max(1, len(self.sampled)) / max(1, len(self.useful))))
        groups = feed.take(count, chance)
        for group in groups:
            group.slot += self._prompts_taken  # slots go on from those of the earlier rounds
        self._prompts_taken += count
        return groups

    def add(self, groups: list[Group], logged: list[Logged]) -> None:
        """Count a round's scored groups, from all ranks."""
        self._rounds += 1
        self._logged += logged
        self.sampled += groups
        self.useful += [group for group in groups if not self.dynamic or summaries.rewards_differ(group)]

    def batches(self, step: int, feed: Feed) -> list[StepBatch]:
        """One for each step up to the next weight sync."""
        # The last step of a single pass makes do with the rows that are left, unless it is the only step.
        if self.dynamic and not (feed.pass_ended and step > 1):
            self._check_useful_groups()
        steps = self.rollout_config.sync_every
        kept = self.useful[: self.wanted]
        unused = [group for group in self.sampled if group not in kept]
        # Dynamic sampling shares what it has found evenly among the steps. Otherwise each step takes a full batch.
        total = len(kept) if self.dynamic else self.wanted
        bounds = [math.ceil(total * index / steps) for index in range(steps + 1)]
        batches = []
        for index in range(steps):
            groups = kept[bounds[index] : bounds[index + 1]]
            # The metrics cover the unused groups too. Without them they would say little about the model.
            described = groups + unused[index::steps]
            metrics = summaries.of_samples(described, self._logged)
            if self.dynamic:
                metrics |= {"groups_sampled": len(described), "groups_kept": len(groups)}
            batches.append(StepBatch(groups, metrics))
        return batches

    def _check_useful_groups(self) -> None:
        useful = len(self.useful)
        sampled = len(self.sampled)
        if useful == 0:
            rewards = [rollout.reward for rollout in rollouts_of(self.sampled) if rollout.reward is not None]
            mean = f"{fmean(rewards):.3g} on average" if rewards else "none was scored"
            raise Exhausted(
                f"dynamic sampling gives up: in each of {sampled} groups all rewards were equal ({mean}). The "
                "prompts are too easy or too hard for the model, or the reward is constant. The run is saved; "
                "`lightrft-like export` gives its model, and it goes on with a larger algorithm.max_refills."
            )
        if useful < self.wanted:
            log.warning("Only %d of %d groups had rewards that differ; %d were wanted.", useful, sampled, self.wanted)


def make_experience_maker(
    job: Job,
    rewards: Sequence[Reward],
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[[], Any] | None = None,
    engine: str | None = None,
) -> ExperienceMaker:
    """`engine` takes the place of rollout.engine."""
    config = job.config
    rollout_config = config.rollout.model_copy(update={"engine": engine}) if engine else config.rollout
    scorer = Scorer(rewards, environment is not None)
    episodes = None
    if rollout_config.has_episodes:
        episodes = EpisodeRunner(rollout_config, job.train.encoder, tools, environment, job.train.limit)
        job.train.tools = job.eval.tools = episodes.tools.descriptions  # the chat template lists them in each prompt
    sampler = make_engine(rollout_config, job.pretrained, job.strategy, job.train.limit, config.model.load_in_4bit)
    return ExperienceMaker(
        rollout_config, sampler, job.pretrained.chat, config.run.seed, job.world, scorer, episodes, job.timer.phase
    )


def start(maker: ExperienceMaker, job: Job, actor: Runner) -> None:
    """Load the reward models, and then start the engine in the memory that is left."""
    maker.scorer.load(job.world, job.config.data.media, job.pretrained.tokenizer)
    maker.start(actor)


def evaluate(maker: ExperienceMaker, job: Job, step: int, rows: Sequence[int], last_step: int) -> Record:
    """The metrics of one response to each of these held-out rows."""
    scored = []
    logged = []
    for groups in batches_of(job.eval, rows, _EVAL_ROWS_PER_RANK * job.world.size, job.world):
        logged.append(maker.make_for_eval(groups, step=step, last_step=last_step))
        # The metrics need no prompt, and its media would fill the memory.
        for rollout in rollouts_of(groups):
            rollout.context = None
        scored += [Group(Prompt([]), group.rollouts, group.row) for group in groups]
    all_groups = sorted(job.world.concatenate(scored), key=lambda group: group.row)
    record = summaries.of_samples(all_groups, job.world.concatenate(logged))
    record |= {"count": len(all_groups), "dropped_rows": len(rows) - len(all_groups)}
    return {f"eval/{name}": value for name, value in record.items()}
