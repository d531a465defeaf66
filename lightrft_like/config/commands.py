"""A root model for each command that trains: its settings, its checks, its data and the model that it makes.

Other code reads these declarations instead of testing the command's name. They need no torch, so that a mistake shows
at once, and so that a checkpoint can be exported without its trainer.
"""

from typing import ClassVar, Literal, NamedTuple

from lightrft_like.config.algorithm import PRESETS
from lightrft_like.config.root import Config
from lightrft_like.config.run import RunConfig
from lightrft_like.errors import UserError

TrainerName = Literal["train", "sft", "dpo", "reward", "ilql"]
# What a row is read as: a prompt to sample from, a text to imitate, or a pair of replies or of things to score.
Task = Literal["prompts", "supervised", "replies", "scores"]
# What the trained model ends in: the language model's head, a scalar one instead, or Q and V heads beside it.
Head = Literal["lm", "scalar", "q_and_v"]
_CRITIC_SETTINGS = ("model.critic_path", "optim.critic_learning_rate")


class Rates(NamedTuple):
    """Default learning rates."""

    full: float  # when the weights themselves train
    lora: float  # an adapter starts at zero and has few parameters, so it needs about ten times the rate

    def __str__(self) -> str:
        return f"{self.full:g}, or {self.lora:g} with LoRA"


class CommandConfig(Config):
    """A configuration as one command reads it. It keeps every section, since a stored one spells them all out."""

    command: ClassVar[str]
    summary: ClassVar[str]  # for --help
    settings: ClassVar[tuple[str, ...]]  # dotted keys, or their beginnings

    @classmethod
    def uses(cls, key: str) -> bool:
        return key.startswith(cls.settings)

    def refuse_other_commands_settings(self) -> None:
        for key in self.changed_keys():
            if not self.uses(key):
                raise UserError(f"{key} has no effect in `{self.command}`")


class TrainerConfig(CommandConfig):
    task: ClassVar[Task]
    learning_rates: ClassVar[Rates]
    head: ClassVar[Head] = "lm"
    is_online: ClassVar[bool] = False  # it trains on its own samples

    @classmethod
    def uses(cls, key: str) -> bool:
        """A trainer lists only what not all trainers use. So a setting that none of them lists is common to all."""
        is_common = not any(key.startswith(trainer.settings) for trainer in TRAINER_CONFIGS.values())
        return is_common or super().uses(key)

    @property
    def eval_task(self) -> Task:
        return self.task

    @property
    def generates(self) -> bool:
        """Whether it samples responses, for training or for evaluation."""
        return "prompts" in (self.task, self.eval_task)

    @property
    def has_reference(self) -> bool:
        """Whether its loss compares the model with the one that it started from."""
        return False

    @property
    def exports_adapter(self) -> bool:
        """An adapter alone would lack any head that training has added."""
        return self.model.uses_lora and self.head == "lm"

    def check(self, eval_given: bool = False, resuming: bool = False) -> None:
        """Refuse what the command would ignore. `eval_given` says that held-out rows come from Python."""
        evaluates = eval_given or bool(self.data.eval)
        if not evaluates:
            self.refuse_changed(("data.max_eval_rows", "rollout.eval_temperature"), "without data.eval")
        self.refuse_other_commands_settings()
        if self.model.load_in_4bit and self.strategy.shards_weights:
            raise UserError("model.load_in_4bit: 4-bit weights cannot be sharded; use ddp, or zero_stage 1 or 2")
        if not self.data.judge and self.head != "scalar":
            self.refuse_changed(("data.instruction",), "without data.judge")
        if not self.has_reference or self.model.trains_part:
            self.refuse_changed(("strategy.offload_reference",), "without a separate reference model")
        self._check_command(evaluates)
        if not resuming:  # these settings do no harm, so they must not keep a stored run from going on
            self._check_evaluation(evaluates)

    def _check_command(self, evaluates: bool) -> None:
        """The checks across sections that only this command needs."""

    def _check_evaluation(self, evaluates: bool) -> None:
        """Without held-out data, refuse a setting that asks for evaluations. 0 and false ask for none."""
        if evaluates:
            return
        # Only a stored configuration has the sections of all commands. The defaults that it spells out ask for nothing.
        is_stored = self.model_fields_set >= {"reward_model", "dpo", "ilql"}
        for name in ("eval_every", "keep_best"):
            value = getattr(self.run, name)
            is_stored_default = is_stored and value == RunConfig.model_fields[name].default
            if value and name in self.run.model_fields_set and not is_stored_default:
                raise UserError(f"run.{name} has no effect without data.eval")


class OnlineTrainerConfig(TrainerConfig):
    command = "train"
    summary = "online reinforcement learning (GRPO, PPO and their relatives)"
    settings = (
        "rewards",
        "algorithm.",
        "rollout.",
        "data.mixed",
        "data.judge",
        "optim.updates_per_step",
        "optim.epochs_per_step",
        "optim.aux_loss_coef",
        "optim.ema_decay",
        "run.save_trajectories",
        *_CRITIC_SETTINGS,
    )
    task = "prompts"
    learning_rates = Rates(full=1e-6, lora=1e-5)
    is_online = True

    @property
    def has_reference(self) -> bool:
        return self.algorithm.needs_reference

    def _check_command(self, evaluates: bool) -> None:
        algorithm = self.algorithm
        if not algorithm.has_critic:
            self.refuse_changed(_CRITIC_SETTINGS, "without a critic")
        if not self.data.mixed:
            self.refuse_changed(("data.rows_per_step", "algorithm.sft_coef"), "in `train` without data.mixed")
        elif not algorithm.sft_coef:
            raise UserError("data.mixed has no effect without algorithm.sft_coef")
        self._check_group_size()
        self._check_updates()
        if self.rollout.prompt_choice == "pass_rate" and not self.run.max_steps:
            raise UserError("rollout.prompt_choice has no effect in a single pass over the data; set run.max_steps")
        if self.has_stale_samples and algorithm.correction == "none" and algorithm.loss != "likelihood":
            raise UserError("algorithm.correction: samples from earlier weights need one, or the gradient is biased")

    def _check_group_size(self) -> None:
        reasons = list(self.algorithm.needs_groups())
        if any(reward.is_pairwise for reward in self.rewards):
            reasons.append("a pairwise judge")
        if reasons and self.rollout.group_size == 1:
            raise UserError(f"rollout.group_size: {reasons[0]} needs at least 2 samples per prompt")

    def _check_updates(self) -> None:
        samples = self.rollout.prompts_per_step * self.rollout.group_size
        if self.optim.updates_per_step > samples:
            raise UserError(f"optim.updates_per_step: a step has only {samples} samples")
        if self.optim.updates_per_step * self.optim.epochs_per_step > 1:
            return
        try:
            self.algorithm.refuse_unused(
                ["clip", "clip_high", "dual_clip", "drift_coef", "value_clip"],
                "with one update a step, where the ratio is 1; raise optim.updates_per_step",
                PRESETS[self.algorithm.name],
            )
        except ValueError as error:
            raise UserError(f"algorithm.{error}") from None


class SftTrainerConfig(TrainerConfig):
    command = "sft"
    summary = "supervised fine-tuning"
    settings = ("data.min_reward", "data.judge", "optim.aux_loss_coef", "optim.ema_decay")
    task = "supervised"
    learning_rates = Rates(full=2e-5, lora=2e-4)


class DpoTrainerConfig(TrainerConfig):
    command = "dpo"
    summary = "direct preference optimisation"
    settings = ("dpo.", "data.judge", "optim.ema_decay")
    task = "replies"
    learning_rates = Rates(full=1e-6, lora=1e-5)

    @property
    def has_reference(self) -> bool:
        return True

    def _check_command(self, evaluates: bool) -> None:
        self.dpo.user_loss()  # a mistake in its name or its parameters shows before any model is loaded


class RewardTrainerConfig(TrainerConfig):
    command = "reward"
    summary = "train a scalar reward model"
    settings = ("reward_model.", "optim.ema_decay")
    task = "scores"
    learning_rates = Rates(full=2e-5, lora=2e-4)
    head = "scalar"


class IlqlTrainerConfig(TrainerConfig):
    command = "ilql"
    summary = "offline reinforcement learning from scored samples"
    settings = (
        "ilql.",
        # With rewards, an evaluation samples responses and scores them.
        "rewards",
        "rollout.max_new_tokens",
        "rollout.top_k",
        "rollout.top_p",
        "rollout.stop",
        "rollout.eval_temperature",
        "rollout.cache_gb",
        "rollout.memory_fraction",
    )
    task = "supervised"
    learning_rates = Rates(full=5e-5, lora=2e-4)
    head = "q_and_v"

    @property
    def eval_task(self) -> Task:
        return "prompts" if self.rewards else self.task

    def _check_command(self, evaluates: bool) -> None:
        if not self.rewards:
            self.refuse_changed(("rollout.",), "in `ilql` without rewards")
        elif not evaluates:
            raise UserError("rewards have no effect in `ilql` without data.eval, on whose prompts they score samples")

    def _check_evaluation(self, evaluates: bool) -> None:
        super()._check_evaluation(evaluates)
        if self.rollout.eval_temperature == 0:
            reason = "in `ilql`, whose evaluation is greedy; set rollout.eval_temperature"
            self.refuse_changed(("rollout.top_k", "rollout.top_p"), reason)


TRAINER_CONFIGS: dict[str, type[TrainerConfig]] = {
    root.command: root
    for root in (OnlineTrainerConfig, SftTrainerConfig, DpoTrainerConfig, RewardTrainerConfig, IlqlTrainerConfig)
}


def for_command(config: Config, command: str) -> TrainerConfig:
    """The same settings, as that command reads them. They are not checked, so that any stored run opens."""
    return TRAINER_CONFIGS[command].model_construct(set(config.model_fields_set), **dict(config))


def likely_command(config: Config) -> str:
    """The trainer that a configuration was written for, as far as its sections tell."""
    changed = {key.partition(".")[0] for key in config.changed_keys()}
    for section, command in (("ilql", "ilql"), ("dpo", "dpo"), ("reward_model", "reward")):
        if section in changed:
            return command
    if changed & {"rewards", "rollout", "algorithm"}:
        return "train"
    return "reward" if config.data.instruction and not config.data.judge else "sft"
