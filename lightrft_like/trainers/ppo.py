"""Online RL. `PPOTrainer.step` is the algorithm, for PPO, GRPO and every other preset."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lightrft_like.algorithms.kl import KLController
from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.algorithms.shaping import Moments
from lightrft_like.data.feed import Feed
from lightrft_like.data.types import Example, Group, select
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.experience.advantages import AdvantageEstimator
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.logged import logged_means
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.experience.pass_rates import PassRates
from lightrft_like.experience.replay_buffer import ReplayBuffer
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.rewards.loading import Reward
from lightrft_like.runs.checkpoints import read_experience
from lightrft_like.runs.files import Record
from lightrft_like.runs.trajectories import keeps_step
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers import sampling, summaries, trajectories
from lightrft_like.trainers.job import Job, Trainer
from lightrft_like.trainers.sampling import Experience, SampleQuota
from lightrft_like.trainers.sft import supervise
from lightrft_like.trainers.updates import Updater

log = logging.getLogger(__name__)


class PPOTrainer(Trainer):
    experience_maker: ExperienceMaker

    def __init__(
        self, job: Job, rewards: Sequence[Reward], tools: Sequence[Callable[..., Any]], environment: Any
    ) -> None:
        super().__init__(job)
        config = job.config
        self.algorithm = config.algorithm
        self.optim = config.optim
        self.rollout_config = config.rollout
        self.rows_per_step = config.rollout.prompts_per_step
        self.algorithm.check_user_functions()

        self.experience_maker = sampling.make_experience_maker(job, rewards, tools, environment)
        self.advantage_estimator = AdvantageEstimator(self.algorithm, self.rollout_config.max_new_tokens)
        self.replay_buffer = ReplayBuffer(self.algorithm, self.optim, config.run.seed)
        self.kl_controller = KLController(self.algorithm)
        self.dispatcher = Dispatcher(job.strategy, job.train)
        gap_causes = self.experience_maker.engine.logprob_gap_causes
        self.updater = Updater(
            self.algorithm, self.rollout_config, self.optim.aux_loss_coef, self.dispatcher, gap_causes
        )
        self.reward_watch = summaries.RewardWatch()
        by_pass_rate = config.rollout.prompt_choice == "pass_rate"
        self.pass_rates = PassRates(config.rollout.pass_reward) if by_pass_rate else None

        self.mixed: Feed | None = None  # the supervised rows of data.mixed
        self._mixed_position = 0
        self._sft_losses: list[float] = []  # of this step's updates
        self._steps_in_pass: int | None = None  # see `_estimate_last_step`
        if job.eval and any(reward.config.is_pairwise for reward in rewards):
            log.warning("Evaluation has one sample a prompt, so it leaves the pairwise judge out.")
        if config.rollout.truncates:
            log.warning("With top_k or top_p, samples come from a narrower distribution than the one being trained.")

    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        experience = self.make_experience(step, feed)  # generate and reward
        groups = experience.groups + self.replay_buffer.sample(step)

        with self.job.timer.phase("score"):  # the scoring passes: log-probs and values, not rewards
            self.compute_logprobs_and_values(groups)
            self.compute_advantages(step, groups, experience)
            to_train = self.advantage_estimator.trainable(groups)
            self.measure_skipped_samples(groups, to_train)

        with self.job.timer.phase("update"):
            for minibatch in self.replay_buffer.minibatches(to_train, step):
                self.update(step, minibatch)

        metrics = self.take_metrics(step, groups, experience)
        self.complete_trajectories(experience, to_train)
        self.kl_controller.update(metrics["kl"], len(rollouts_of(groups)), step)
        self.refresh_reference(step)
        self.replay_buffer.add(groups, experience.queued, step)
        if self.pass_rates:
            self.pass_rates.update(experience.sampled)
        return metrics, experience.trajectories

    def make_experience(self, step: int, feed: Feed) -> Experience:
        """The step's new groups, scored, on every rank. Only dynamic sampling takes more than one round."""
        if self.replay_buffer.queued:
            return Experience.from_queue(self.replay_buffer.queued)
        job = self.job
        quota = SampleQuota(self.algorithm, self.rollout_config)
        lines: list[Record] = []
        while quota.wants_round(feed):
            with job.timer.phase("data"):
                local_groups = quota.take_prompts(feed, self.pass_rates.chance if self.pass_rates else None)
            logged = job.world.gather(self.experience_maker.make(local_groups, step, self.last_step))
            if keeps_step(job.config, step, self.last_step):
                lines += trajectories.lines(step, local_groups, job.pretrained.tokenizer)
            quota.add(self.dispatcher.share(local_groups), logged)

        batch, *queued = quota.batches(step, feed)
        self.reward_watch.check(quota.sampled)
        if self.algorithm.dynamic_sampling and feed.one_pass:
            self._estimate_last_step(step + len(queued), feed)
        return Experience(batch.groups, batch.metrics, queued, quota.sampled, lines)

    def compute_logprobs_and_values(self, groups: list[Group]) -> None:
        """The forward passes without a gradient: of the reference, the actor and the critic."""
        reference = self.reference
        if reference:
            temperature = self.rollout_config.temperature
            results = self.dispatcher.forward(reference, groups, lambda batch: reference(batch, temperature)[0])
            for rollout, logprobs in results.items():
                rollout.reference_logprobs = logprobs
        # With a single update, that update's own forward pass gives the old log-probs, which saves a pass.
        several_updates = self.optim.updates_per_step * self.optim.epochs_per_step > 1
        if several_updates or self.advantage_estimator.needs_actor_pass:
            self._compute_old_logprobs(groups)
        if "critic" in self.learners:
            critic = self.learners["critic"]
            for rollout, values in self.dispatcher.forward(critic, groups, critic).items():
                rollout.values = values

    def _compute_old_logprobs(self, groups: list[Group]) -> None:
        actor = self.learners["actor"]

        def logprobs_and_entropy(batch: list[Group]) -> torch.Tensor:
            logprobs, entropy, _ = actor(batch, self.rollout_config.temperature)
            return torch.stack([logprobs, entropy], 1)

        for rollout, both in self.dispatcher.forward(actor, groups, logprobs_and_entropy).items():
            rollout.old_logprobs, rollout.entropy = both.unbind(1)

    def compute_advantages(self, step: int, groups: list[Group], experience: Experience) -> None:
        progress = (step - 1) / max(1, self.last_step - 1)
        self.advantage_estimator.track_rewards(experience.groups)
        self.advantage_estimator.compute(groups, self.kl_controller.coef, progress)

    def measure_skipped_samples(self, groups: list[Group], to_train: list[Group]) -> None:
        """Runs a no-grad pass on samples that the update skips, for the entropy and KL metrics."""
        in_an_update = set(rollouts_of(self.updater.with_gradient(to_train, self.kl_controller.coef)))
        skipped = select(groups, lambda rollout: rollout not in in_an_update and rollout.entropy is None)
        if skipped:
            self._compute_old_logprobs(skipped)
        self.updater.add_earlier_passes(groups)

    def update(self, step: int, minibatch: list[Group]) -> None:
        """One optimizer step of the critic, if there is one, and of the actor."""
        if "critic" in self.learners:
            critic_rate = self.optim.critic_learning_rate * rate_factor(step, self.last_step, self.optim)
            self.updater.update_critic(self.learners["critic"], minibatch, critic_rate)
        actor_rate = self._actor_rate(step)
        if self.mixed and actor_rate is not None:
            self._add_sft_gradient(self.mixed)
        self.updater.update_actor(self.learners["actor"], minibatch, step, actor_rate, self.kl_controller.coef)

    def _actor_rate(self, step: int) -> float | None:
        """The learning rate. It is None while only the critic trains."""
        if not self.algorithm.trains_actor(step):
            return None
        return self.optim.learning_rate * rate_factor(step, self.last_step, self.optim)

    def _add_sft_gradient(self, mixed: Feed) -> None:
        """The gradient stays in the actor, and the next update applies it together with its own."""
        dispatcher = Dispatcher(self.job.strategy, self.job.mixed)
        mixed.position = self._mixed_position
        groups = dispatcher.share(mixed.take(self.job.config.data.rows_per_step))
        self._mixed_position = mixed.position
        sums = supervise(self.learners["actor"], dispatcher, groups, self.algorithm.sft_coef)
        self._sft_losses.append(sums["loss"] / max(1, sums["tokens"]))

    def refresh_reference(self, step: int) -> None:
        if "reference" in self.averages and step % self.algorithm.reference_refresh_every == 0:
            self.averages["reference"].update()

    def take_metrics(self, step: int, groups: list[Group], experience: Experience) -> Record:
        update_metrics, logged_by_loss = self.updater.take_metrics()
        metrics = experience.metrics | update_metrics
        metrics["kl_coef"] = self.kl_controller.coef
        metrics["learning_rate"] = self._actor_rate(step) or 0.0
        if self._sft_losses:
            metrics["sft_loss"] = fmean(self._sft_losses)
            self._sft_losses.clear()
        if self.job.config.has_stale_samples and groups:
            metrics["staleness"] = fmean(step - group.step for group in groups)
        summaries.add_logged(metrics, logged_means(self.advantage_estimator.logged.take()), "advantage")
        summaries.add_logged(metrics, logged_by_loss, "loss")
        return metrics

    def complete_trajectories(self, experience: Experience, to_train: list[Group]) -> None:
        """Their lines were begun after sampling. Entropies and advantages are only known now."""
        local_entropies = self.updater.take_entropies()
        if self.job.config.run.save_trajectories:
            for rollout, entropy in self.dispatcher.gather(experience.sampled, local_entropies).items():
                rollout.entropy = entropy
            trajectories.add_entropy_and_advantages(experience.trajectories, experience.sampled, to_train)

    def _estimate_last_step(self, supplied_steps: int, feed: Feed) -> None:
        """Dynamic sampling draws an unknown number of rows a step, so the length of one pass is a running estimate.

        The rows drawn so far were enough for `supplied_steps` steps. After the last row the estimate is exact.
        """
        if feed.position <= feed.order.size:  # a run that once had run.max_steps may be past its first pass
            self._steps_in_pass = math.ceil(supplied_steps * feed.order.size / feed.position)
            self.last_step = self._steps_in_pass

    # The rest is what the loop calls before the first step, and between steps.

    def check_row(self, role: str, example: Example) -> None:
        if role != "mixed":
            self.experience_maker.scorer.check_row(example)

    def check_data(self, role: str, validated: ValidatedRows) -> None:
        if role == "mixed":
            self.mixed = Feed(self.job.mixed, validated, self.job.world, self.job.config.run.seed)
        else:
            self.experience_maker.scorer.check_columns(validated.columns, role)

    def load(self, models: ModelLoader) -> None:
        super().load(models)
        actor = self.learners["actor"]
        strategy = self.job.strategy
        if self.algorithm.has_critic:
            self.learners["critic"] = strategy.learner(models.critic(strategy.dtype), self.optim)
        if self.algorithm.needs_reference:
            self.reference = self.load_reference(models)
            if self.algorithm.reference_refresh_every:
                decay = 1 - self.algorithm.reference_mix
                self.averages["reference"] = MovingAverage(actor, decay, self.reference.assign)
        sampling.start(self.experience_maker, self.job, actor)

    def close(self) -> None:
        self.experience_maker.close()
        if self.mixed:
            self.mixed.close()

    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        return sampling.evaluate(self.experience_maker, self.job, step, rows, self.last_step)

    def checkpoint_metric(self, evaluation: Record) -> float | None:
        return evaluation["eval/reward"]

    @property
    def state(self) -> dict[str, Any]:
        return {
            "kl_coef": self.kl_controller.coef,
            "unscored_steps": self.reward_watch.unscored_steps,
            "constant_steps": self.reward_watch.constant_steps,
            "reward_moments": self.advantage_estimator.reward_moments,
            "mixed_position": self._mixed_position,
            "steps_in_pass": self._steps_in_pass,
        }

    @state.setter
    def state(self, stored: dict[str, Any]) -> None:
        if not stored:  # the base class sets it to nothing before the parts exist
            return
        self.kl_controller.coef = stored["kl_coef"]
        self.reward_watch = summaries.RewardWatch(stored["unscored_steps"], stored["constant_steps"])
        self.advantage_estimator.reward_moments = Moments(*stored["reward_moments"])
        self._mixed_position = stored["mixed_position"]
        self._steps_in_pass = stored.get("steps_in_pass")

    @property
    def _keeps_experience(self) -> bool:
        return self.job.config.has_stale_samples or self.pass_rates is not None

    def experience(self) -> Any:
        if not self._keeps_experience:
            return None
        pass_rates = list(self.pass_rates.by_row.items()) if self.pass_rates else []
        return self.replay_buffer.to_json() | {"pass_rates": pass_rates}

    def restore(self, checkpoint: Path) -> None:
        if self._keeps_experience:
            stored = read_experience(checkpoint)
            self.replay_buffer.load_json(stored)
            if self.pass_rates:
                self.pass_rates.by_row = dict(stored["pass_rates"])
        if self._steps_in_pass and not self.job.config.run.max_steps:
            self.last_step = self._steps_in_pass
