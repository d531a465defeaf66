"""Online RL for every preset: sample, score, assign credit, update."""

import logging
from collections.abc import Sequence
from functools import partial

from lightrft_like.algorithms.kl import next_kl_coef
from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.data.survey import Survey
from lightrft_like.data.types import Example, Group, Prompt
from lightrft_like.engines.choice import make_engine
from lightrft_like.experience.buffer import ReplayBuffer
from lightrft_like.experience.credit import assign_credit
from lightrft_like.experience.dealer import Dealer
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.rewards.loading import Reward
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import Runner
from lightrft_like.trainers import summaries
from lightrft_like.trainers.job import Job, Trainer
from lightrft_like.trainers.updates import Updater

log = logging.getLogger(__name__)
_EVAL_ROWS_PER_RANK = 64  # at a time, which bounds the media in memory


class OnlineTrainer(Trainer):
    def __init__(self, job: Job, rewards: Sequence[Reward]) -> None:
        super().__init__(job)
        config = job.config
        self.algorithm, self.optim, self.rollout = config.algorithm, config.optim, config.rollout
        self.rows_per_step = config.rollout.prompts_per_step
        self.scorer = Scorer(rewards)
        self.engine = make_engine(
            config.rollout, job.pretrained, job.strategy, job.train.limit, config.model.load_in_4bit
        )
        self.maker = ExperienceMaker(config.rollout, self.engine, job.pretrained, config.run.seed)
        self.dealer = Dealer(job.strategy, job.train)
        self.updater = Updater(
            config.algorithm, config.rollout, config.optim.aux_loss_coef, self.dealer, self.engine.suspects
        )
        self.state = {"kl_coef": config.algorithm.kl_coef, "unscored_steps": 0, "constant_steps": {}}
        if config.rollout.truncates:
            log.warning("With top_k or top_p, samples come from a narrower distribution than the one being trained.")

    def check_row(self, example: Example) -> None:
        self.scorer.check_row(example)

    def check_data(self, role: str, survey: Survey) -> None:
        self.scorer.check_columns(survey.columns, role)

    def load(self, models: ModelLoader) -> None:
        strategy = self.job.strategy
        self.learners = {"actor": strategy.learner(models.actor(strategy.dtype), self.optim)}
        if self.algorithm.has_critic:
            self.learners["critic"] = strategy.learner(models.critic(strategy.dtype), self.optim)
        self.reference = self.load_reference(models) if self.algorithm.kl_coef else None
        self.scorer.load(self.job.world, self.job.config.data.media, self.job.pretrained.tokenizer)
        self.engine.start()

    def close(self) -> None:
        self.engine.close()
        self.scorer.close()

    def step(self, step: int, groups: list[Group]) -> tuple[Record, list[Record]]:
        job, kl_coef = self.job, self.state["kl_coef"]
        with job.phase("sample"), self.engine.awake(self.learners["actor"]):
            job.world.unless_stopped(lambda: self.maker.sample(groups, step), self.engine.alone)
        with job.phase("reward"):
            logged = job.world.gather(self._reward(groups, step))
        everyone = self.dealer.share(groups)
        record = summaries.of_samples(everyone, logged)
        summaries.watch_rewards(everyone, self.state)
        with job.phase("score"):
            self._annotate(everyone)
            assign_credit(everyone, self.algorithm, kl_coef)
        with job.phase("update"):
            record |= self._update(step, ReplayBuffer(everyone), kl_coef)
        if record["kl"] is not None and step > self.algorithm.critic_warmup_steps:
            self.state["kl_coef"] = next_kl_coef(kl_coef, record["kl"], len(rollouts_of(everyone)), self.algorithm)
        return record, summaries.trajectories(step, groups)

    def _reward(self, groups: list[Group], step: int) -> dict[str, list[float]]:
        return self.job.world.unless_stopped(lambda: self.scorer.score(groups, step, self.job.last_step))

    def _annotate(self, groups: list[Group]) -> None:
        def logprobs(name: str, model: Runner) -> None:
            self.dealer.annotate(name, model, groups, lambda batch: model(batch, self.rollout.temperature)[0])

        if self.reference:
            logprobs("reference_logprobs", self.reference)
        # With a single update, the update's own forward pass gives the old log-probs, unless credit needs them first.
        several = self.optim.updates_per_step * self.optim.epochs_per_step > 1
        if several or (self.reference and self.algorithm.kl_in == "reward"):
            logprobs("old_logprobs", self.learners["actor"])
        if critic := self.learners.get("critic"):
            self.dealer.annotate("values", critic, groups, critic)

    def _update(self, step: int, buffer: ReplayBuffer, kl_coef: float) -> Record:
        optim, updater = self.optim, self.updater
        factor = rate_factor(step, self.job.last_step, optim)
        rate = optim.learning_rate * factor if step > self.algorithm.critic_warmup_steps else None
        seed = self.job.config.run.seed, step
        for minibatch in buffer.minibatches(optim.updates_per_step, optim.epochs_per_step, seed):
            if critic := self.learners.get("critic"):
                updater.update_critic(critic, minibatch, optim.critic_learning_rate * factor)
            updater.update_actor(self.learners["actor"], minibatch, rate, kl_coef)
        return {**updater.take_metrics(), "kl_coef": kl_coef, "learning_rate": rate or 0.0}

    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        job, scored, logged = self.job, [], []
        size = _EVAL_ROWS_PER_RANK * job.world.size
        for groups, _ in job.groups(job.eval, (rows[start : start + size] for start in range(0, len(rows), size))):
            with self.engine.awake(self.learners["actor"]):
                job.world.unless_stopped(partial(self.maker.sample_once, groups), self.engine.alone)
            logged.append(self._reward(groups, step))
            scored += [Group(Prompt([]), group.rollouts, group.row) for group in groups]
        everyone = sorted(job.world.concatenate(scored), key=lambda group: group.row)
        record = summaries.of_samples(everyone, job.world.concatenate(logged)) | {
            "count": len(everyone),
            "dropped_rows": len(rows) - len(everyone),
        }
        return {f"eval/{name}": value for name, value in record.items()}

    def score(self, evaluation: Record) -> float | None:
        return evaluation["eval/reward"]
