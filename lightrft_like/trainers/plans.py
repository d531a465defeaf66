"""Which trainer a command gets, and with what functions. Nothing here imports torch, so mistakes show at once."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightrft_like.config import Config
from lightrft_like.config.defaults import with_defaults
from lightrft_like.config.importing import import_function
from lightrft_like.config.resuming import given_keys, with_earlier_defaults
from lightrft_like.data.files.names import check_name
from lightrft_like.errors import UserError
from lightrft_like.rewards.loading import Reward, RewardLike, resolve
from lightrft_like.runs.state import earlier_run

if TYPE_CHECKING:
    from lightrft_like.trainers.job import Job, Trainer

TRAINERS = {
    "train": "ppo:OnlineTrainer",
    "sft": "sft:SupervisedTrainer",
    "dpo": "pairs:DpoTrainer",
    "reward": "pairs:RewardTrainer",
    "ilql": "ilql:IlqlTrainer",
}
Rewards = RewardLike | Sequence[RewardLike] | None
Tools = Sequence[Callable[..., Any]] | None
Environment = Callable[[], Any] | None
Callback = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Plan:
    command: str
    config: Config
    rewards: Sequence[Reward]
    tools: Sequence[Callable[..., Any]]
    environment: Environment
    given_keys: frozenset[str]  # the settings that the user chose when the run began
    callbacks: Sequence[Callback] = ()

    def trainer(self, job: "Job") -> "Trainer":
        arguments = {"train": (self.rewards, self.tools, self.environment), "ilql": (self.rewards,)}
        kind = pkgutil.resolve_name(f"lightrft_like.trainers.{TRAINERS[self.command]}")
        return kind(job, *arguments.get(self.command, ()))


def likely_command(config: Config) -> str:
    """The trainer that a configuration was written for, as far as its settings tell."""
    defaults = Config(model=config.model)
    changed = {name for name, section in config if section != getattr(defaults, name)}
    signs = {"ilql": {"ilql"}, "dpo": {"dpo"}, "reward": {"reward_model"}, "train": {"rewards", "rollout", "algorithm"}}
    plain = "reward" if config.data.instruction and not config.data.judge else "sft"
    return next((command for command, sections in signs.items() if sections & changed), plain)


def make_plan(
    command: str,
    config: Config,
    given: Sequence[str] = (),
    rewards: Rewards = None,
    tools: Tools = None,
    environment: Environment = None,
    callbacks: Sequence[Callback] = (),
) -> Plan:
    """`given` are the roles whose rows come from Python; the other arguments replace the configuration's."""
    chosen = given_keys(config)
    earlier = earlier_run(Path(config.run.output_dir).expanduser()) if command in TRAINERS else None
    if earlier and earlier.command not in (None, command):
        earlier = None  # the folder is refused when the job starts
    if earlier:
        chosen = earlier.given
        config = with_earlier_defaults(config, command, earlier.config, earlier.given)
    config = with_defaults(config, command)
    if rewards is None and command in TRAINERS:  # before the rewards are made, as a model's would import torch
        config.check_for(command, "eval" in given, resuming=earlier is not None)
    role = "eval" if command == "eval" else "train"
    if role not in given and not getattr(config.data, role):
        raise UserError(f"data.{role} is required")
    for role in ("train", "eval", "mixed"):
        for source in getattr(config.data, role):
            check_name(source, role)
    tools = tools or [import_function(name, "rollout.tools") for name in config.rollout.tools]
    if environment is None and config.rollout.environment:
        environment = import_function(config.rollout.environment, "rollout.environment")
    functions = resolve(config.rewards if rewards is None else rewards, command == "train" and environment is None)
    config = config.model_copy(update={"rewards": tuple(reward.config for reward in functions)})
    if rewards is not None and command in TRAINERS:
        config.check_for(command, "eval" in given, resuming=earlier is not None)
    named = [import_function(name, "run.callbacks") for name in getattr(config.run, "callbacks", ())]  # HOOK
    return Plan(command, config, functions, tools, environment, chosen, (*named, *callbacks))
