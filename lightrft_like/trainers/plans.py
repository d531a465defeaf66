"""A checked configuration, with the user's functions imported. Nothing here imports torch, so mistakes show at once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightrft_like.config import Config, DataConfig, RolloutConfig
from lightrft_like.config.commands import TrainerConfig
from lightrft_like.config.defaults import with_defaults
from lightrft_like.config.importing import import_function
from lightrft_like.config.inference import EvalConfig
from lightrft_like.config.resuming import given_keys, with_earlier_defaults
from lightrft_like.config.rewards import LocalModelConfig
from lightrft_like.config.run_folders import model_folder, refuse_own_result
from lightrft_like.data.files.names import check_name
from lightrft_like.errors import UserError
from lightrft_like.rewards.loading import Reward, RewardLike, resolve
from lightrft_like.runs.state import earlier_run, with_branch_defaults

if TYPE_CHECKING:
    from lightrft_like.trainers.base_model import ModelInMemory

Rewards = RewardLike | Sequence[RewardLike] | None
Tools = Sequence[Callable[..., Any]] | None
Environment = Callable[[], Any] | None
Callback = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Plan:
    config: TrainerConfig
    rewards: Sequence[Reward]
    tools: Sequence[Callable[..., Any]]
    environment: Environment
    callbacks: Sequence[Callback]
    given_keys: frozenset[str]  # the settings that the user chose when the run began
    model_in_memory: "ModelInMemory | None" = None  # to be saved at config.model.path


@dataclass(frozen=True)
class EvalPlan:
    config: EvalConfig
    rewards: Sequence[Reward]
    tools: Sequence[Callable[..., Any]]
    environment: Environment


def make_plan(
    command: str,
    config: Config,
    roles_in_memory: Collection[str] = (),
    rewards: Rewards = None,
    tools: Tools = None,
    environment: Environment = None,
    callbacks: Sequence[Callback] = (),
) -> Plan:
    """`roles_in_memory` says which of "train" and "eval" come from Python. Functions replace the configuration's."""
    config = _with_model_folders(config)
    user_keys = given_keys(config)
    earlier = earlier_run(Path(config.run.output_dir).expanduser())
    if earlier and earlier.command not in (None, command):
        earlier = None  # the folder is refused when the job starts
    if earlier:
        user_keys = earlier.given
        config = with_earlier_defaults(config, command, earlier.config, earlier.given)
    elif config.run.init_from:
        config = with_branch_defaults(config, command)
    config = with_defaults(config, command)

    eval_given = "eval" in roles_in_memory
    if rewards is None:  # check before the rewards are made, since a reward model would import torch
        config.check(eval_given, resuming=earlier is not None)
    _check_sources(config.data, "train", roles_in_memory)
    tools, environment = _episode_functions(config.rollout, tools, environment)
    all_callbacks = _callbacks(config.run.callbacks, callbacks)
    needs_rewards = config.is_online and environment is None
    resolved = resolve(config.rewards if rewards is None else rewards, needs_rewards)
    config = config.model_copy(update={"rewards": tuple(reward.config for reward in resolved)})
    if rewards is not None:
        config.check(eval_given, resuming=earlier is not None)
    for index, reward in enumerate(config.rewards):
        if isinstance(reward, LocalModelConfig) and reward.path:
            refuse_own_result(reward.path, f"rewards.{index}.path", config.run.output_dir)
    return Plan(config, resolved, tools, environment, all_callbacks, user_keys)


def make_eval_plan(
    config: EvalConfig, roles_in_memory: Collection[str], rewards: Rewards, tools: Tools, environment: Environment
) -> EvalPlan:
    _check_sources(config.data, "eval", roles_in_memory)
    tools, environment = _episode_functions(config.rollout, tools, environment)
    resolved = resolve(config.rewards if rewards is None else rewards, required=False)
    config = config.model_copy(update={"rewards": tuple(reward.config for reward in resolved)})
    return EvalPlan(config, resolved, tools, environment)


def _with_model_folders(config: Config) -> Config:
    """A run's folder becomes its model/, so that the stored configuration names the weights themselves."""
    folders = {}
    for name in ("path", "critic_path"):
        path = getattr(config.model, name)
        if path is not None:
            refuse_own_result(path, f"model.{name}", config.run.output_dir)
            folders[name] = model_folder(path, f"model.{name}")
    return config.model_copy(update={"model": config.model.model_copy(update=folders)})


def _check_sources(data: DataConfig, required_role: str, roles_in_memory: Collection[str]) -> None:
    if required_role not in roles_in_memory and not getattr(data, required_role):
        raise UserError(f"data.{required_role} is required")
    for role in ("train", "eval", "mixed"):
        for source in getattr(data, role):
            check_name(source, role)


def _episode_functions(
    rollout: RolloutConfig, tools: Tools, environment: Environment
) -> tuple[Sequence[Callable[..., Any]], Environment]:
    """The tools and the environment that were passed from Python, or else those that the settings name."""
    if not tools:
        tools = [import_function(name, "rollout.tools") for name in rollout.tools]
    if environment is None and rollout.environment:
        environment = import_function(rollout.environment, "rollout.environment")
    return tools, environment


def _callbacks(names: Sequence[str], functions: Sequence[Callback]) -> tuple[Callback, ...]:
    if not isinstance(functions, Sequence) or not all(map(callable, functions)):
        raise UserError("callbacks: give a list of functions, each of which takes a step's metrics")
    return (*(import_function(name, "run.callbacks") for name in names), *functions)
