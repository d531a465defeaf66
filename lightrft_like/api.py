"""The Python entry points. The trainers, and torch with them, are imported once the input has passed."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightrft_like.config import ConfigLike, load_config
from lightrft_like.config.importing import name_of
from lightrft_like.config.inference import load_inference, prompted_as_trained, run_of
from lightrft_like.errors import UserError
from lightrft_like.trainers.plans import Callback, Environment, Rewards, Tools, make_plan

if TYPE_CHECKING:
    from lightrft_like.evaluation.run import Evaluation
    from lightrft_like.trainers.setup import Result

_GENERATION_SETTINGS = {
    *("max_new_tokens", "top_k", "top_p", "stop"),
    *("engine", "engine_options", "cache_gb", "memory_fraction"),
}


def train(
    config: ConfigLike,
    rewards: Rewards = None,
    data: Any = None,
    eval_data: Any = None,
    tools: Tools = None,
    environment: Environment = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Run online RL, or resume it.

    `rewards` replaces the configuration's list; an entry is a function, a name, or {"name": ..., "weight": ...}.
    `data` and `eval_data` replace its sources; each is a list of rows, a `datasets` object or a path.
    `tools` and `environment` replace rollout.tools and rollout.environment.
    """
    return _run("train", config, data, eval_data, rewards, tools, environment, callbacks=callbacks)


def sft(config: ConfigLike, data: Any = None, eval_data: Any = None, *, callbacks: Sequence[Callback] = ()) -> "Result":
    """Run supervised fine-tuning, or resume it. The arguments are those of `train`."""
    return _run("sft", config, data, eval_data, callbacks=callbacks)


def dpo(config: ConfigLike, data: Any = None, eval_data: Any = None, *, callbacks: Sequence[Callback] = ()) -> "Result":
    """Train on preference pairs by DPO, or resume that."""
    return _run("dpo", config, data, eval_data, callbacks=callbacks)


def reward(
    config: ConfigLike, data: Any = None, eval_data: Any = None, *, callbacks: Sequence[Callback] = ()
) -> "Result":
    """Train a scalar reward model on preference pairs, or resume that."""
    return _run("reward", config, data, eval_data, callbacks=callbacks)


def ilql(
    config: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    rewards: Rewards = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Learn from samples that have a `reward`, or resume that. `rewards` score guided samples in evaluations."""
    return _run("ilql", config, data, eval_data, rewards, callbacks=callbacks)


def evaluate(
    config: ConfigLike,
    rewards: Rewards = None,
    data: Any = None,
    tools: Tools = None,
    environment: Environment = None,
    overrides: Mapping[str, Any] | None = None,
) -> "Evaluation":
    """Measure a model on `data`, or on data.eval. The arguments are those of `train`.

    `config` may be that of a training run; `overrides` are dotted settings, such as {"rollout.group_size": 8}.
    """
    replaced, objects = _replacements({"eval": data}, tools, environment)
    inference = load_inference("eval", config, {**(overrides or {}), **replaced})
    plan = make_plan("eval", inference.config, list(objects), rewards, tools, environment)
    return pkgutil.resolve_name("lightrft_like.evaluation.run:evaluate")(inference, plan, objects.get("eval"))


def generate(
    model: str | os.PathLike[str], prompts: Any, temperature: float = 0.0, guidance: float | None = None, **rollout: Any
) -> list[str]:
    """A response to each prompt or row. `rollout` holds the settings of that section which concern sampling.

    A result of `ilql` is guided by its values. A run's model/ folder gets its prompts as that run made them.
    """
    if isinstance(prompts, str | os.PathLike):
        raise UserError("generate: give a list of prompts or rows")
    config = load_config({"model": {"path": model}, "rollout": rollout | {"eval_temperature": temperature}})
    for name in rollout.keys() - _GENERATION_SETTINGS:
        raise UserError(f"generate: {name} has no effect here; it takes {', '.join(sorted(_GENERATION_SETTINGS))}")
    if run := run_of(model):
        config = config.model_copy(update={"data": prompted_as_trained(config.data, run)})
    return pkgutil.resolve_name("lightrft_like.evaluation.generation:generate")(config, prompts, guidance)


def _run(
    command: str,
    config: ConfigLike,
    data: Any,
    eval_data: Any,
    rewards: Rewards = None,
    tools: Tools = None,
    environment: Environment = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    replaced, objects = _replacements({"train": data, "eval": eval_data}, tools, environment)
    plan = make_plan(command, load_config(config, replaced), list(objects), rewards, tools, environment, callbacks)
    return pkgutil.resolve_name("lightrft_like.trainers.setup:run")(plan, objects.get("train"), objects.get("eval"))


def _replacements(
    data: Mapping[str, Any], tools: Tools, environment: Environment
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings, so that the stored configuration names what was really used; and, by role, data that has no path."""
    given = {role: rows for role, rows in data.items() if rows is not None}
    paths = {role: os.fspath(rows) for role, rows in given.items() if isinstance(rows, str | os.PathLike)}
    settings: dict[str, Any] = {f"data.{role}": paths.get(role) for role in given}
    if tools:
        settings["rollout.tools"] = [name_of(tool) for tool in tools]
    if environment:
        settings["rollout.environment"] = name_of(environment)
    return settings, {role: rows for role, rows in given.items() if role not in paths}
