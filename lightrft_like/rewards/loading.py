"""Names and functions -> named, weighted rewards."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from lightrft_like.config import RewardConfig
from lightrft_like.errors import UserError, suggestion
from lightrft_like.rewards import maths, rules

RewardFunction = Callable[..., Any]
RewardLike = RewardFunction | str | RewardConfig | Mapping[str, Any]
BUILT_IN: dict[str, RewardFunction] = {
    "math": maths.math,
    "think_format": rules.think_format,
    "exact_match": rules.exact_match,
    "choice": rules.choice,
}


@dataclass(frozen=True)
class Reward:
    label: str  # in metrics and trajectories
    function: RewardFunction
    config: RewardConfig


def get(name: str) -> RewardFunction:
    """A built-in reward, or the function that `module:function` or `file.py:function` names."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    location, colon, attribute = name.rpartition(":")
    if not colon or not (location.endswith(".py") or location.partition(".")[0].isidentifier()):
        options = f"{', '.join(BUILT_IN)}, module:function or file.py:function"
        raise UserError(f"rewards: unknown reward '{name}'; expected {options}.{suggestion(name, BUILT_IN)}")
    module = _import_file(Path(location).expanduser()) if location.endswith(".py") else _import_module(location)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"rewards: '{location}' has no function '{attribute}'.{suggestion(attribute, vars(module))}")
    return function


def resolve(entries: RewardLike | Sequence[RewardLike]) -> list[Reward]:
    rewards: list[Reward] = []
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        fields = dict(entry) if isinstance(entry, Mapping | RewardConfig) else {"name": entry}
        function = fields.get("name")
        if callable(function):
            fields["name"] = _name_of(function)
        try:
            config = RewardConfig(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"rewards.{len(rewards)}.{problem['loc'][0]}: {problem['msg']}") from None
        label = config.name.rpartition(":")[2].strip("<>")
        if any(reward.label == label for reward in rewards):
            label = f"{label}_{len(rewards) + 1}"
        rewards.append(Reward(label, function if callable(function) else get(config.name), config))
    if not rewards:
        raise UserError(f"rewards: give at least one, such as {', '.join(BUILT_IN)} or file.py:function")
    return rewards


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return name if BUILT_IN.get(name) is function else f"{function.__module__}:{name}"


def _import_module(name: str) -> ModuleType:
    _search_in(Path.cwd())  # `python -m` looks there, and a console script does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the user's module exists, and one of its own imports failed
        raise UserError(f"rewards: there is no module '{name}'") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"rewards: the file '{path}' does not exist")
    name = f"{path.stem}_{zlib.crc32(bytes(path.resolve()) + path.read_bytes()):x}"
    if name not in sys.modules:  # several rewards from one file share its state, such as a loaded model
        _search_in(path.resolve().parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
