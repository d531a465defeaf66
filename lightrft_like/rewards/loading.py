"""From the entries of `rewards`, which are names, settings or functions, to labelled and weighted functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lightrft_like.config import RewardConfig
from lightrft_like.config.importing import import_function, is_import_path, name_of
from lightrft_like.config.rewards import (
    REWARD_KINDS,
    JudgeConfig,
    LocalModelConfig,
    ModelRewardConfig,
    RemoteRewardConfig,
    reward_config,
)
from lightrft_like.config.run_folders import model_folder
from lightrft_like.config.secrets import revealed
from lightrft_like.errors import UserError, suggestion
from lightrft_like.rewards import grading, maths, rules

RewardFunction = Callable[..., Any]
RewardLike = RewardFunction | str | RewardConfig | Mapping[str, Any]
BUILT_IN: dict[str, RewardFunction] = {
    "accuracy": grading.accuracy,
    "math": maths.math,
    "think_format": rules.think_format,
    "exact_match": rules.exact_match,
    "choice": rules.choice,
    "verdict": rules.verdict,
}


@dataclass(frozen=True)
class Reward:
    label: str  # in metrics and trajectories
    function: RewardFunction
    config: RewardConfig


def get(name: str, **settings: Any) -> RewardFunction:
    """A built-in reward, or the function that `module:function` or `file.py:function` names.

    `model`, `judge` and `remote` take their settings here, as in get("model", path=...).
    """
    return resolve({"name": name, **settings})[0].function


def resolve(entries: RewardLike | Sequence[RewardLike], required: bool = True) -> list[Reward]:
    listed: Sequence[Any] = entries if isinstance(entries, list | tuple) else [entries]
    if required and not listed:
        raise UserError(f"rewards: give at least one, such as {', '.join(BUILT_IN)} or file.py:function")
    configs: dict[str, RewardConfig] = {}
    functions: dict[str, RewardFunction] = {}
    for index, entry in enumerate(listed):
        config, function = _read_entry(entry, f"rewards.{index}")
        label = config.label or config.name.rpartition(":")[2].strip("<>")
        while label in configs:
            label = f"{label}_{index + 1}"
        configs[label] = config
        if function is not None:
            functions[label] = function
        elif config.name not in REWARD_KINDS:
            functions[label] = _find_function(config.name)
    # These come last because they import torch, and a misspelt name should be reported at once.
    for label, config in configs.items():
        if label not in functions:
            functions[label] = _make_group_reward(config)
    return [Reward(label, functions[label], config) for label, config in configs.items()]


def _read_entry(entry: RewardLike, key: str) -> tuple[RewardConfig, RewardFunction | None]:
    """Its settings, and its function if that was passed from Python."""
    fields: dict[str, Any] = dict(entry) if isinstance(entry, Mapping | RewardConfig) else {"name": entry}
    function = fields["name"] if callable(fields.get("name")) else None
    made_with = getattr(function, "config", None)
    if isinstance(made_with, RewardConfig):  # it is a result of `get`, and keeps the settings that it got there
        fields = made_with.model_dump() | fields | {"name": made_with.name}
    elif function is not None:
        fields["name"] = name_of(function, BUILT_IN)
    try:
        config = reward_config(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else problem["ctx"]["error"]
        raise UserError(f"{key}.{cause}") from None
    if isinstance(config, LocalModelConfig) and config.path:  # a run's folder stands for its model/
        config = config.model_copy(update={"path": model_folder(config.path, f"{key}.path")})
    if isinstance(config, RemoteRewardConfig):
        revealed(config.url, f"{key}.url")  # refuses a stored, masked URL before any model is loaded
    return config, function


def _find_function(name: str) -> RewardFunction:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not is_import_path(name):
        known = [*BUILT_IN, *REWARD_KINDS]
        options = f"{', '.join(known)}, module:function or file.py:function"
        raise UserError(f"rewards: unknown reward '{name}'; expected {options}.{suggestion(name, known)}")
    return import_function(name, "rewards")


def _make_group_reward(config: RewardConfig) -> RewardFunction:
    if isinstance(config, ModelRewardConfig):
        from lightrft_like.rewards.model import ModelReward

        return ModelReward(config)
    if isinstance(config, JudgeConfig):
        from lightrft_like.rewards.judge import Judge

        return Judge(config)
    from lightrft_like.rewards.remote import RemoteReward

    return RemoteReward(config)
