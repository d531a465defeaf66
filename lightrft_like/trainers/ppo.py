"""Online RL for every preset: sample, score, assign credit, update."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lightrft_like.algorithms.kl import next_kl_coef
from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.algorithms.shaping import Moments
from lightrft_like.data.feed import Feed
from lightrft_like.data.types import Example, Group
from lightrft_like.data.validation import Survey
from lightrft_like.experience.advantages import Credit, mark_high_entropy
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.minibatches import minibatches, select
from lightrft_like.experience.replay_buffer import Memory, afresh
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.rewards.loading import Reward
from lightrft_like.runs.checkpoints import read_experience
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import MovingAverage, Runner
from lightrft_like.trainers import summaries, trajectories
from lightrft_like.trainers.collecting import Collector
from lightrft_like.trainers.job import Job, Trainer
from lightrft_like.trainers.sft import supervise
from lightrft_like.trainers.updates import Updater

log = logging.getLogger(__name__)


class OnlineTrainer(Trainer):
    def __init__(
        self, job: Job, rewards: Sequence[Reward], tools: Sequence[Callable[..., Any]], environment: Any
    ) -> None:
        super().__init__(job)
        config = job.config
        self.algorithm, self.optim, self.rollout = config.algorithm, config.optim, config.rollout
        self.rows_per_step = config.rollout.prompts_per_step
        self.collector, self.memory = Collector(job, rewards, tools, environment), Memory()
        self.dispatcher, self.credit = (
            self.collector.dispatcher,
            Credit(config.algorithm, config.rollout.max_new_tokens),
        )
        suspects = self.collector.engine.suspects
        self.updater = Updater(config.algorithm, config.rollout, config.optim.aux_loss_coef, self.dispatcher, suspects)
        self.mixed: Feed | None = None
        self.state = {"kl_coef": config.algorithm.kl_coef, "unscored_steps": 0, "constant_steps": {}}
        self.state |= {"reward_moments": Moments(), "mixed_position": 0, "steps_in_pass": None}
        self.several = config.optim.updates_per_step * config.optim.epochs_per_step > 1
        if job.eval and any(reward.config.is_pairwise for reward in rewards):
            log.warning("Evaluation has one sample a prompt, so it leaves the pairwise judge out.")
        if config.rollout.truncates:
            log.warning("With top_k or top_p, samples come from a narrower distribution than the one being trained.")

    def check_row(self, role: str, example: Example) -> None:
        if role != "mixed":
            self.collector.scorer.check_row(example)

    def check_data(self, role: str, survey: Survey) -> None:
        if role == "mixed":
            self.mixed = Feed(self.job.mixed, survey, self.job.world, self.job.config.run.seed)
        else:
            self.collector.scorer.check_columns(survey.columns, role)

    def load(self, models: ModelLoader) -> None:
        strategy, algorithm = self.job.strategy, self.algorithm
        self.learners = {"actor": (actor := strategy.learner(models.actor(strategy.dtype), self.optim))}
        if algorithm.has_critic:
            self.learners["critic"] = strategy.learner(models.critic(strategy.dtype), self.optim)
        self.reference = self.load_reference(models) if algorithm.kl_coef else None
        if self.reference and algorithm.reference_refresh_every:
            self.averages["reference"] = MovingAverage(actor, 1 - algorithm.reference_mix, self.reference.assign)
        self.collector.start(actor)

    def close(self) -> None:
        self.collector.close()
        if self.mixed:
            self.mixed.close()

    def experience(self) -> Any:
        return (
            self.memory.to_json() if self.job.config.has_stale_samples or self.rollout.prompt_choice != "all" else None
        )

    def restore(self, checkpoint: Path) -> None:
        if self.experience() is not None:
            self.memory = Memory.from_json(read_experience(checkpoint))
        if not self.job.config.run.max_steps:
            self.job.last_step = self.state.get("steps_in_pass") or self.job.last_step

    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        job, algorithm, memory, state = self.job, self.algorithm, self.memory, self.state
        batches, sampled, lines = memory.waiting, list[Group](), list[Record]()
        if not batches:
            chance = memory.chance if self.rollout.prompt_choice == "pass_rate" else None
            batches, sampled, lines = self.collector.collect(step, feed, chance)
            summaries.watch_rewards(sampled, state)
            if algorithm.dynamic_sampling and feed.one_pass:
                self._fit_steps_to_pass(step + len(batches) - 1, feed)
        new = batches[0].groups if sampled else list(map(afresh, batches[0].groups))
        groups = new + memory.recall(algorithm, (job.config.run.seed, step))
        state["reward_moments"] = moments = Moments(*state["reward_moments"]).including(self.credit.penalised(new))
        with job.phase("score"):
            self._annotate(groups)
            self.credit.assign(groups, state["kl_coef"], moments, (step - 1) / max(1, job.last_step - 1))
            trained = self.credit.trainable(groups)
            self._measure_skipped(groups, trained)
        with job.phase("update"):
            record = batches[0].record | self._update(step, trained)
        entropies = self.updater.take_entropies()
        if job.config.run.save_trajectories:
            self.dispatcher.pool("entropy", sampled, entropies)
            trajectories.add_credit(lines, sampled, trained)
        if job.config.has_stale_samples and groups:
            record["staleness"] = fmean(step - group.step for group in groups)
        if record["kl"] is not None and step > algorithm.critic_warmup_steps:
            state["kl_coef"] = next_kl_coef(state["kl_coef"], record["kl"], len(rollouts_of(groups)), algorithm)
        if "reference" in self.averages and step % algorithm.reference_refresh_every == 0:
            self.averages["reference"].update()
        memory.waiting = batches[1:]
        memory.remember(groups, step, algorithm)
        if self.rollout.prompt_choice == "pass_rate":
            memory.note_passes(sampled, self.rollout.pass_reward)
        return record, lines

    def _fit_steps_to_pass(self, supplied_steps: int, feed: Feed) -> None:
        """Dynamic sampling draws an unknown number of rows a step, so the length of one pass is a running estimate.

        The rows drawn so far have made `supplied_steps` steps. After the last row the estimate is exact.
        """
        if feed.position <= feed.order.size:  # a run that once had run.max_steps may be past its first pass
            steps = math.ceil(supplied_steps * feed.order.size / feed.position)
            self.job.last_step = self.state["steps_in_pass"] = steps

    def _store_pass(self, names: list[str], model: Runner, groups: list[Group]) -> None:
        """Store the model's log-probs, and with a second name its entropies, in the samples."""
        temperature = self.rollout.temperature
        self.dispatcher.annotate(names, model, groups, lambda b: torch.stack(model(b, temperature)[: len(names)], 1))

    def _measure_skipped(self, groups: list[Group], trained: list[Group]) -> None:
        """So that `entropy` and `kl` describe all samples, those that no pass covers get one without a gradient."""
        updated = set(rollouts_of(self.updater.with_gradient(trained, self.state["kl_coef"])))
        if skipped := select(groups, lambda rollout: rollout not in updated and "entropy" not in rollout.arrays):
            self._store_pass(["old_logprobs", "entropy"], self.learners["actor"], skipped)
        self.updater.count_measured(groups)

    def _annotate(self, groups: list[Group]) -> None:
        if self.reference:
            self._store_pass(["reference_logprobs"], self.reference, groups)
        # With a single update, the update's own forward pass gives the old log-probs, unless credit needs them first.
        if (
            self.several
            or self.algorithm.high_entropy_share < 1
            or (self.reference and self.algorithm.kl_in == "reward")
        ):
            self._store_pass(["old_logprobs", "entropy"], self.learners["actor"], groups)
        if critic := self.learners.get("critic"):
            self.dispatcher.annotate(["values"], critic, groups, lambda batch: critic(batch)[:, None])

    def _update(self, step: int, groups: list[Group]) -> Record:
        optim, updater, kl_coef = self.optim, self.updater, self.state["kl_coef"]
        factor = rate_factor(step, self.job.last_step, optim)
        rate = optim.learning_rate * factor if step > self.algorithm.critic_warmup_steps else None
        if self.algorithm.high_entropy_share < 1:
            mark_high_entropy(groups, self.algorithm.high_entropy_share)
        seed, mixed = (self.job.config.run.seed, step), []
        for minibatch in minibatches(groups, optim.updates_per_step, optim.epochs_per_step, seed):
            if critic := self.learners.get("critic"):
                updater.update_critic(critic, minibatch, optim.critic_learning_rate * factor)
            if self.mixed and rate is not None:
                mixed.append(self._mix_in(self.mixed))
            updater.update_actor(self.learners["actor"], minibatch, step, rate, kl_coef)
        record = {**updater.take_metrics(), "kl_coef": kl_coef, "learning_rate": rate or 0.0}
        return record | ({"sft_loss": fmean(mixed)} if mixed else {})

    def _mix_in(self, feed: Feed) -> float:
        job, dispatcher = self.job, Dispatcher(self.job.strategy, self.job.mixed)
        feed.position = self.state["mixed_position"]
        groups = dispatcher.share(feed.take(job.config.data.rows_per_step))
        self.state["mixed_position"] = feed.position
        sums = supervise(self.learners["actor"], dispatcher, groups, self.algorithm.sft_coef)
        return sums["loss"] / max(1, sums["tokens"])

    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        return self.collector.evaluate(step, rows)

    def score(self, evaluation: Record) -> float | None:
        return evaluation["eval/reward"]
