"""The whole configuration, and the checks that span sections."""

from typing import Any

from lightrft_like.config.algorithm import PRESETS, AlgorithmConfig
from lightrft_like.config.base import Section
from lightrft_like.config.data import DataConfig
from lightrft_like.config.model import ModelConfig
from lightrft_like.config.optim import OptimConfig
from lightrft_like.config.preferences import DpoConfig, IlqlConfig, RewardModelConfig
from lightrft_like.config.rewards import Rewards
from lightrft_like.config.rollout import RolloutConfig
from lightrft_like.config.run import RunConfig
from lightrft_like.config.strategy import StrategyConfig
from lightrft_like.errors import UserError

_CRITIC_KEYS = ("model.critic_path", "optim.critic_learning_rate")
_ONLINE = ("rewards", "algorithm.", "rollout.", "optim.updates_per_step", "optim.epochs_per_step", *_CRITIC_KEYS,
           "run.save_trajectories", "data.mixed")  # fmt: skip
_SAMPLING = ("max_new_tokens", "top_k", "top_p", "stop", "eval_temperature", "cache_gb", "memory_fraction")
UNUSED_BY = {
    "train": ("reward_model.", "dpo.", "ilql.", "data.min_reward"),
    "sft": (*_ONLINE, "reward_model.", "dpo.", "ilql."),
    "dpo": (*_ONLINE, "reward_model.", "ilql.", "optim.aux_loss_coef", "data.min_reward"),
    "reward": (*_ONLINE, "dpo.", "ilql.", "optim.aux_loss_coef", "data.min_reward", "data.judge"),
    "ilql": (
        *(key for key in _ONLINE if key not in ("rewards", "rollout.")),
        *(f"rollout.{name}" for name in RolloutConfig.model_fields if name not in _SAMPLING),
        *("reward_model.", "dpo.", "optim.aux_loss_coef", "optim.ema_decay", "data.min_reward", "data.judge"),
    ),
}


class Config(Section):
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: Rewards = ()
    """Summed. Each is a built-in name, module:function, file.py:function, or {name, weight}."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    dpo: DpoConfig = DpoConfig()
    ilql: IlqlConfig = IlqlConfig()
    optim: OptimConfig = OptimConfig()
    strategy: StrategyConfig = StrategyConfig()
    run: RunConfig = RunConfig()

    def check_for(self, command: str, eval_given: bool = False, resuming: bool = False) -> None:
        """Refuse what `command` would ignore. `eval_given` says that held-out rows come from Python."""
        evaluates = eval_given or bool(self.data.eval)
        if not evaluates:
            self.refuse_changed(("data.max_eval_rows", "rollout.eval_temperature"), "without data.eval")
        self.refuse_changed(UNUSED_BY[command], f"in `{command}`")
        if self.model.load_in_4bit and self.strategy.shards_weights:
            raise UserError("model.load_in_4bit: 4-bit weights cannot be sharded; use ddp, or zero_stage 1 or 2")
        if not (self.data.judge or command == "reward"):
            self.refuse_changed(("data.instruction",), "without data.judge")
        if not self.needs_reference(command) or self.model.trains_part:
            self.refuse_changed(("strategy.offload_reference",), "without a separate reference model")
        if command == "ilql" and not self.rewards:
            self.refuse_changed(("rollout.",), "in `ilql` without rewards")
        elif command == "ilql" and not evaluates:
            raise UserError("rewards have no effect in `ilql` without data.eval, on whose prompts they score samples")
        if command == "train":
            self._check_online()
        if not resuming:  # these settings do no harm, so they must not keep a stored run from going on
            self._check_evaluation(command, evaluates)

    def _check_evaluation(self, command: str, evaluates: bool) -> None:
        if not evaluates:
            self._refuse_wish_to_evaluate()
        if command == "ilql" and self.rollout.eval_temperature == 0:
            reason = "in `ilql`, whose evaluation is greedy; set rollout.eval_temperature"
            self.refuse_changed(("rollout.top_k", "rollout.top_p"), reason)

    def _refuse_wish_to_evaluate(self) -> None:
        """`eval_every: 0` and `keep_best: false` ask for nothing, so they may stand."""
        # Only a stored configuration has the sections of all commands. Defaults that it spells out are no wish.
        is_stored = self.model_fields_set >= {"reward_model", "dpo", "ilql"}
        for name in ("eval_every", "keep_best"):
            value = getattr(self.run, name)
            spelled_out_default = is_stored and value == RunConfig.model_fields[name].default
            if value and name in self.run.model_fields_set and not spelled_out_default:
                raise UserError(f"run.{name} has no effect without data.eval")

    def _check_online(self) -> None:
        algorithm, rollout = self.algorithm, self.rollout
        if not algorithm.has_critic:
            self.refuse_changed(_CRITIC_KEYS, "without a critic")
        if not self.data.mixed:
            self.refuse_changed(("data.rows_per_step", "algorithm.sft_coef"), "in `train` without data.mixed")
        elif not algorithm.sft_coef:
            raise UserError("data.mixed has no effect without algorithm.sft_coef")
        if rollout.group_size == 1:
            for reason in algorithm.needs_groups() + ["a pairwise judge"] * any(r.is_pairwise for r in self.rewards):
                raise UserError(f"rollout.group_size: {reason} needs at least 2 samples per prompt")
        samples = rollout.prompts_per_step * rollout.group_size
        if self.optim.updates_per_step > samples:
            raise UserError(f"optim.updates_per_step: a step has only {samples} samples")
        if rollout.prompt_choice == "pass_rate" and not self.run.max_steps:
            raise UserError("rollout.prompt_choice has no effect in a single pass over the data; set run.max_steps")
        if self.optim.updates_per_step * self.optim.epochs_per_step == 1:
            try:
                reason = "with one update a step, where the ratio is 1; raise optim.updates_per_step"
                algorithm.refuse_unused(
                    ["clip", "clip_high", "dual_clip", "drift_coef", "value_clip"], reason, PRESETS[algorithm.name]
                )
            except ValueError as error:
                raise UserError(f"algorithm.{error}") from None
        if self.has_stale_samples and algorithm.correction == "none" and algorithm.loss != "likelihood":
            raise UserError("algorithm.correction: samples from earlier weights need one, or the gradient is biased")

    @property
    def has_stale_samples(self) -> bool:
        return self.algorithm.replay_groups > 0 or self.rollout.sync_every > 1

    def needs_reference(self, command: str) -> bool:
        return command == "dpo" or (command == "train" and self.algorithm.kl_coef > 0)

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        old, new = (_flatten(config.model_dump(mode="json")) for config in (other, self))
        return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}

    def refuse_changed(self, prefixes: tuple[str, ...], reason: str) -> None:
        for key in self.differences(type(self)(model=ModelConfig(path=self.model.path))):
            if key.startswith(prefixes):
                raise UserError(f"{key} has no effect {reason}")


def _flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        value = dict(enumerate(value)) if prefix + str(key) == "rewards" else value
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
