"""Names and functions -> named, weighted rewards."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lightrft_like.config import RewardConfig
from lightrft_like.config.importing import import_function, is_import_path, name_of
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
# These import torch, so they are imported when they are named, and after all other names have passed.
_CONFIGURED = {"model": "model:ModelReward", "judge": "judge:Judge", "remote": "remote:RemoteReward"}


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


def _function(config: RewardConfig) -> RewardFunction:
    name = config.name
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not is_import_path(name):
        known = [*BUILT_IN, *_CONFIGURED]
        options = f"{', '.join(known)}, module:function or file.py:function"
        raise UserError(f"rewards: unknown reward '{name}'; expected {options}.{suggestion(name, known)}")
    return import_function(name, "rewards")


def resolve(entries: RewardLike | Sequence[RewardLike], required: bool = True) -> list[Reward]:
    if required and isinstance(entries, list | tuple) and not entries:
        raise UserError(f"rewards: give at least one, such as {', '.join(BUILT_IN)} or file.py:function")
    named: dict[str, tuple[RewardFunction | None, RewardConfig]] = {}
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        fields = dict(entry) if isinstance(entry, Mapping | RewardConfig) else {"name": entry}
        function = fields.get("name")
        if isinstance(own := getattr(function, "config", None), RewardConfig):  # one that `get` has made
            fields = own.model_dump() | fields | {"name": own.name}
        elif callable(function):
            fields["name"] = name_of(function, BUILT_IN)
        try:
            config = RewardConfig(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else problem["ctx"]["error"]
            raise UserError(f"rewards.{len(named)}.{cause}") from None
        revealed(config.url, f"rewards.{len(named)}.url")  # refuses a stored, masked one before any model is loaded
        label = config.label or config.name.rpartition(":")[2].strip("<>")
        while label in named:
            label = f"{label}_{len(named) + 1}"
        if not callable(function):
            function = None if config.name in _CONFIGURED else _function(config)
        named[label] = function, config
    return [
        Reward(label, _configured(config) if own is None else own, config) for label, (own, config) in named.items()
    ]


def _configured(config: RewardConfig) -> RewardFunction:
    return pkgutil.resolve_name(f"lightrft_like.rewards.{_CONFIGURED[config.name]}")(config)
