"""The format of a configuration file: all sections, whichever command reads it.

What each command makes of them is declared by its subclass, in commands.py and inference.py.
"""

from typing import Any

from lightrft_like.config.algorithm import AlgorithmConfig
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


class Config(Section):
    """All settings, validated and frozen. Each section is an attribute, as in `config.optim.learning_rate`.

    Make one with `load_config`, which also makes a changed copy of one.
    """

    model: ModelConfig
    """The model, and which of its weights train."""
    data: DataConfig = DataConfig()
    """Where the rows come from, and how they become prompts."""
    rewards: Rewards = ()
    """Summed. Each is a built-in name, module:function, file.py:function, or {name, weight}."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    """Advantages, the policy loss and the KL penalty."""
    rollout: RolloutConfig = RolloutConfig()
    """The engine, and how responses are sampled."""
    reward_model: RewardModelConfig = RewardModelConfig()
    """The heads and the loss of a scalar reward model."""
    dpo: DpoConfig = DpoConfig()
    """The loss of direct preference optimisation."""
    ilql: IlqlConfig = IlqlConfig()
    """The losses and the target networks of implicit language Q-learning."""
    optim: OptimConfig = OptimConfig()
    """The optimizer and its learning rate schedule."""
    strategy: StrategyConfig = StrategyConfig()
    """How models and batches are spread over the ranks."""
    run: RunConfig = RunConfig()
    """The output folder, and what is written to it."""

    @property
    def has_stale_samples(self) -> bool:
        """Whether a step may train on samples that earlier weights have generated."""
        return self.algorithm.replay_groups > 0 or self.rollout.sync_every > 1

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        """For each dotted key at which the two differ: the value in `other`, and the value here."""
        old = _flatten(other.model_dump(mode="json"))
        new = _flatten(self.model_dump(mode="json"))
        return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}

    def changed_keys(self) -> list[str]:
        """The dotted keys whose values are not the fields' defaults."""
        defaults = type(self)(model=ModelConfig(path=self.model.path))
        return list(self.differences(defaults))

    def refuse_changed(self, prefixes: tuple[str, ...], reason: str) -> None:
        """Raise if a key that starts with one of the prefixes is not at its default."""
        for key in self.changed_keys():
            if key.startswith(prefixes):
                raise UserError(f"{key} has no effect {reason}")


def _flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key. Rewards are numbered, as in `rewards.0.weight`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key == "rewards":
            value = dict(enumerate(value))
        if isinstance(value, dict):
            flat |= _flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat
