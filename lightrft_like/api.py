"""The Python entry points. The trainers, and torch with them, are imported once the input has passed."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightrft_like.config import Config, ConfigLike, load_config
from lightrft_like.config.importing import import_function, name_of
from lightrft_like.errors import UserError
from lightrft_like.rewards.loading import RewardLike, resolve

if TYPE_CHECKING:
    from lightrft_like.trainers.setup import Result


def train(
    config: ConfigLike,
    rewards: RewardLike | Sequence[RewardLike] | None = None,
    data: Any = None,
    eval_data: Any = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment: Callable[[], Any] | None = None,
) -> "Result":
    """Run online RL, or resume it.

    `rewards` replaces the configuration's list; an entry is a function, a name, or {"name": ..., "weight": ...}.
    `data` and `eval_data` replace its sources; each is a list of rows, a `datasets` object or a path.
    `tools` and `environment` replace rollout.tools and rollout.environment.
    """
    names = {
        "rollout.tools": [name_of(tool) for tool in tools or ()],
        "rollout.environment": environment and name_of(environment),
    }
    settings, data, eval_data = _with_data(config, data, eval_data, {key: name for key, name in names.items() if name})
    tools = tools or [import_function(name, "rollout.tools") for name in settings.rollout.tools]
    if environment is None and settings.rollout.environment:
        environment = import_function(settings.rollout.environment, "rollout.environment")
    functions = resolve(settings.rewards if rewards is None else rewards, required=environment is None)
    settings = settings.model_copy(update={"rewards": tuple(reward.config for reward in functions)})
    settings.check_for("train", eval_data is not None)

    from lightrft_like.trainers.ppo import OnlineTrainer
    from lightrft_like.trainers.setup import run

    return run(lambda job: OnlineTrainer(job, functions, tools, environment), settings, "train", data, eval_data)


def sft(config: ConfigLike, data: Any = None, eval_data: Any = None) -> "Result":
    """Run supervised fine-tuning, or resume it. The arguments are those of `train`."""
    return _offline("sft", "sft:SupervisedTrainer", config, data, eval_data)


def dpo(config: ConfigLike, data: Any = None, eval_data: Any = None) -> "Result":
    """Train on preference pairs by DPO, or resume that."""
    return _offline("dpo", "pairs:DpoTrainer", config, data, eval_data)


def reward(config: ConfigLike, data: Any = None, eval_data: Any = None) -> "Result":
    """Train a scalar reward model on preference pairs, or resume that."""
    return _offline("reward", "pairs:RewardTrainer", config, data, eval_data)


def ilql(
    config: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    rewards: RewardLike | Sequence[RewardLike] | None = None,
) -> "Result":
    """Learn from samples that have a `reward`, or resume that. `rewards` score guided samples in evaluations."""
    settings, data, eval_data = _with_data(config, data, eval_data)
    functions = resolve(settings.rewards if rewards is None else rewards, required=False)
    settings = settings.model_copy(update={"rewards": tuple(reward.config for reward in functions)})
    settings.check_for("ilql", eval_data is not None)

    from lightrft_like.trainers.ilql import IlqlTrainer
    from lightrft_like.trainers.setup import run

    return run(lambda job: IlqlTrainer(job, functions), settings, "ilql", data, eval_data)


def generate(
    model: str | os.PathLike[str], prompts: Any, temperature: float = 0.0, guidance: float | None = None, **rollout: Any
) -> list[str]:
    """A response to each prompt or row; `rollout` is that section. A result of `ilql` is guided by its values.

    A run's model/ folder gets its prompts as that run made them.
    """
    tree: dict[str, Any] = {"model": {"path": model}, "rollout": rollout | {"eval_temperature": temperature}}
    if (stored := Path(model).absolute().parent / "config.yaml").is_file() and stored.with_name(
        "metrics.jsonl"
    ).is_file():
        tree["data"] = load_config(stored).data.model_dump(include={"system_prompt", "chat_template", "media"})
    if isinstance(prompts, str | os.PathLike):
        raise UserError("generate: give a list of prompts or rows")
    return pkgutil.resolve_name("lightrft_like.trainers.generation:generate")(load_config(tree), prompts, guidance)


def _offline(command: str, trainer: str, config: ConfigLike, data: Any, eval_data: Any) -> "Result":
    settings, data, eval_data = _with_data(config, data, eval_data)
    settings.check_for(command, eval_data is not None)

    from lightrft_like.trainers.setup import run

    return run(pkgutil.resolve_name(f"lightrft_like.trainers.{trainer}"), settings, command, data, eval_data)


def _with_data(config: ConfigLike, data: Any, eval_data: Any, overrides: Any = ()) -> tuple[Config, Any, Any]:
    """A path goes into the configuration, so that the stored one names the data that was really used."""
    given = {"data.train": data, "data.eval": eval_data}
    paths = {key: os.fspath(value) for key, value in given.items() if isinstance(value, str | os.PathLike)}
    sources = {key: paths.get(key) for key, value in given.items() if value is not None}
    settings = load_config(config, sources | dict(overrides))
    data, eval_data = (None if key in paths else value for key, value in given.items())
    return settings, data, eval_data
