"""How a trainer uses the experience maker."""

from collections.abc import Callable, Sequence
from typing import Any

from lightrft_like.data.feed import batches_of
from lightrft_like.data.types import Group, Prompt
from lightrft_like.engines.factory import make_engine
from lightrft_like.experience.episodes import EpisodeRunner
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.loading import Reward
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Runner
from lightrft_like.trainers import summaries
from lightrft_like.trainers.job import Job

_EVAL_ROWS_PER_RANK = 64  # at a time, which bounds the media in memory


def make_experience_maker(
    job: Job,
    rewards: Sequence[Reward],
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[[], Any] | None = None,
    engine: str | None = None,
) -> ExperienceMaker:
    """`engine` takes the place of rollout.engine."""
    config = job.config
    rollout = config.rollout.model_copy(update={"engine": engine}) if engine else config.rollout
    scorer = Scorer(rewards, environment is not None)
    episodes = None
    if rollout.has_episodes:
        episodes = EpisodeRunner(rollout, job.train.encoder, tools, environment, job.train.limit)
        job.train.tools = job.eval.tools = episodes.tools.descriptions  # the chat template lists them in each prompt
    sampler = make_engine(rollout, job.pretrained, job.strategy, job.train.limit, config.model.load_in_4bit)
    return ExperienceMaker(
        rollout, sampler, job.pretrained.chat, config.run.seed, job.world, scorer, episodes, job.phase
    )


def start(maker: ExperienceMaker, job: Job, actor: Runner) -> None:
    """Load the reward models, and then start the engine in the memory that is left."""
    maker.scorer.load(job.world, job.config.data.media, job.pretrained.tokenizer)
    maker.start(actor)


def evaluate(maker: ExperienceMaker, job: Job, step: int, rows: Sequence[int]) -> Record:
    """The metrics of one response to each of these held-out rows."""
    scored = []
    logged = []
    for groups in batches_of(job.eval, rows, _EVAL_ROWS_PER_RANK * job.world.size, job.world):
        logged.append(maker.make_for_eval(groups, step=step, last_step=job.last_step))
        # The metrics need no prompt, and its media would fill the memory.
        for rollout in rollouts_of(groups):
            rollout.context = None
        scored += [Group(Prompt([]), group.rollouts, group.row) for group in groups]
    all_groups = sorted(job.world.concatenate(scored), key=lambda group: group.row)
    record = summaries.of_samples(all_groups, job.world.concatenate(logged))
    record |= {"count": len(all_groups), "dropped_rows": len(rows) - len(all_groups)}
    return {f"eval/{name}": value for name, value in record.items()}
