"""The Python entry points. Each imports torch only once its input has passed the checks, since that takes seconds.

The manual's reference (docs/api.md) is made from these docstrings.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lightrft_like.config import ConfigLike, load_config
from lightrft_like.config.importing import name_of
from lightrft_like.config.inference import load_inference, prompted_as_trained
from lightrft_like.config.run_folders import BASE_MODEL, model_folder, run_of
from lightrft_like.errors import UserError
from lightrft_like.trainers.plans import Callback, Environment, Rewards, Tools, make_eval_plan, make_plan

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from lightrft_like.evaluation.run import Evaluation
    from lightrft_like.trainers.base_model import ModelInMemory
    from lightrft_like.trainers.setup import Result

    Model: TypeAlias = PreTrainedModel | str | os.PathLike[str]

_GENERATION_SETTINGS = (
    "cache_gb",
    "engine",
    "engine_options",
    "max_new_tokens",
    "memory_fraction",
    "stop",
    "top_k",
    "top_p",
)


def train(
    config: ConfigLike,
    rewards: Rewards = None,
    data: Any = None,
    eval_data: Any = None,
    tools: Tools = None,
    environment: Environment = None,
    *,
    model: "Model | None" = None,
    processing_class: Any = None,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Train by online reinforcement learning (GRPO, PPO and their relatives), or resume that.

    Args:
        config: The path of a YAML file, a dict of sections, or a `Config`.
        rewards: Replaces the configuration's `rewards`. Each entry is a function, a name, or
            `{"name": ..., "weight": ...}`.
        data: Replaces `data.train`. It is a list of rows, a `datasets` object or a path.
        eval_data: Replaces `data.eval`, in the same way.
        tools: Functions that the model may call. They replace `rollout.tools`.
        environment: A class with `reset` and `step`. It replaces `rollout.environment`.
        model: Replaces `model.path`. It is a path, a hub id, or a transformers model. A model is saved as
            `base-model/` in the run's folder and loaded from there, so your object stays as it is.
        processing_class: The tokenizer or processor of a model in memory. Default: that of the folder or hub id
            which the model was loaded from.
        callbacks: Functions that get each logged step's metrics, after those of `run.callbacks`. If one returns a
            true value, the run ends at that step, saved and exported.

    Returns:
        A `Result`, with the run's folder, the trained model's folder and the metrics.

    Raises:
        UserError: The configuration or the data has a mistake.
        TrainingError: The run stopped itself, because going on would have trained on something wrong.
    """
    return run_trainer(
        "train",
        config,
        data,
        eval_data,
        rewards=rewards,
        tools=tools,
        environment=environment,
        model=model,
        processing_class=processing_class,
        callbacks=callbacks,
    )


def sft(
    config: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    *,
    model: "Model | None" = None,
    processing_class: Any = None,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Fine-tune on conversations, completions or documents, or resume that.

    The arguments, the result and the errors are those of `train`.
    """
    return run_trainer(
        "sft", config, data, eval_data, model=model, processing_class=processing_class, callbacks=callbacks
    )


def dpo(
    config: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    *,
    model: "Model | None" = None,
    processing_class: Any = None,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Train on preference pairs by direct preference optimisation, or resume that.

    The arguments, the result and the errors are those of `train`.
    """
    return run_trainer(
        "dpo", config, data, eval_data, model=model, processing_class=processing_class, callbacks=callbacks
    )


def reward(
    config: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    *,
    model: "Model | None" = None,
    processing_class: Any = None,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Train a scalar reward model on preference pairs, or resume that.

    The arguments, the result and the errors are those of `train`.
    """
    return run_trainer(
        "reward", config, data, eval_data, model=model, processing_class=processing_class, callbacks=callbacks
    )


def ilql(
    config: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    rewards: Rewards = None,
    *,
    model: "Model | None" = None,
    processing_class: Any = None,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """Train by implicit language Q-learning on samples that have a `reward`, or resume that.

    The arguments, the result and the errors are those of `train`. Here `rewards` serve only the evaluations, where
    they score responses that the learned values have guided.
    """
    return run_trainer(
        "ilql",
        config,
        data,
        eval_data,
        rewards=rewards,
        model=model,
        processing_class=processing_class,
        callbacks=callbacks,
    )


def evaluate(
    config: ConfigLike,
    rewards: Rewards = None,
    data: Any = None,
    tools: Tools = None,
    environment: Environment = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: "Model | None" = None,
    processing_class: Any = None,
) -> "Evaluation":
    """Measure a model: its accuracy, pass@k and majority vote, or a reward model's accuracy on pairs.

    Args:
        config: As for `train`. It may be a training run's configuration, whose prompts and rewards are then used.
        rewards: As for `train`.
        data: Replaces `data.eval`. It is a list of rows, a `datasets` object or a path.
        tools: As for `train`.
        environment: As for `train`.
        overrides: Values by dotted key, such as `{"rollout.group_size": 8}`.
        model: Replaces `model.path`. It is a path, a hub id, a run's folder, or a transformers model, of which a
            temporary copy is saved.
        processing_class: As for `train`.

    Returns:
        An `Evaluation`, with the summary and the folder that holds every sample.
    """
    settings, rows = _replacements({"eval": data}, tools, environment)
    with _as_path(model, processing_class) as path:
        if path is not None:
            settings["model.path"] = path
        inference = load_inference("eval", config, {**(overrides or {}), **settings})
        plan = make_eval_plan(inference.config, rows.keys(), rewards, tools, environment)

        from lightrft_like.evaluation import run

        return run.evaluate(inference, plan, rows.get("eval"))


def generate(
    model: "Model",
    prompts: Any,
    temperature: float = 0.0,
    guidance: float | None = None,
    *,
    processing_class: Any = None,
    **rollout: Any,
) -> list[str]:
    """Generate a response to each prompt, in this process.

    Args:
        model: A path, a hub id, a run's folder, or a transformers model, of which a temporary copy is saved. A run's
            result gets its prompts as that run made them.
        prompts: A list of texts or rows, or a `datasets` object.
        temperature: 0 is greedy.
        guidance: For a result of `ilql`: the weight of its values in decoding. Default: the run's `ilql.guidance`.
        processing_class: As for `train`.
        **rollout: The settings `max_new_tokens`, `top_k`, `top_p`, `stop`, `engine`, `engine_options`, `cache_gb` and
            `memory_fraction` of the section `rollout`.

    Returns:
        The responses' texts, in the order of the prompts.
    """
    if isinstance(prompts, str | os.PathLike):
        raise UserError("generate: give a list of prompts or rows")
    with _as_path(model, processing_class) as path:
        sections = {"model": {"path": path and model_folder(path, "generate")}}
        config = load_config(sections | {"rollout": rollout | {"eval_temperature": temperature}})
        unused = [name for name in rollout if name not in _GENERATION_SETTINGS]
        if unused:
            raise UserError(f"generate: {unused[0]} has no effect here; it takes {', '.join(_GENERATION_SETTINGS)}")
        if run := run_of(config.model.path):
            config = config.model_copy(update={"data": prompted_as_trained(config.data, run)})

        from lightrft_like.evaluation import generation

        return generation.generate(config, prompts, guidance)


def run_trainer(
    command: str,
    source: ConfigLike,
    data: Any = None,
    eval_data: Any = None,
    *,
    rewards: Rewards = None,
    tools: Tools = None,
    environment: Environment = None,
    model: "Model | None" = None,
    processing_class: Any = None,
    callbacks: Sequence[Callback] = (),
) -> "Result":
    """What `train`, `sft`, `dpo`, `reward` and `ilql` do, and the commands of those names."""
    settings, rows = _replacements({"train": data, "eval": eval_data}, tools, environment)
    in_memory = _in_memory(model, processing_class)
    if in_memory:
        output_dir = load_config(source, settings | {"model.path": BASE_MODEL}).run.output_dir
        settings["model.path"] = Path(output_dir).expanduser() / BASE_MODEL
    elif model is not None:
        settings["model.path"] = model
    plan = make_plan(command, load_config(source, settings), rows.keys(), rewards, tools, environment, callbacks)

    from lightrft_like.trainers import setup

    return setup.run(replace(plan, model_in_memory=in_memory), rows.get("train"), rows.get("eval"))


def _replacements(
    data_by_role: Mapping[str, Any], tools: Tools, environment: Environment
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings, so that the stored configuration names what was really used; and, by role, the rows in memory."""
    settings: dict[str, Any] = {}
    rows = {}
    for role, data in data_by_role.items():
        if isinstance(data, str | os.PathLike):
            settings[f"data.{role}"] = os.fspath(data)
        elif data is not None:
            settings[f"data.{role}"] = None
            rows[role] = data
    if tools:
        settings["rollout.tools"] = [name_of(tool) for tool in tools]
    if environment:
        settings["rollout.environment"] = name_of(environment)
    return settings, rows


def _in_memory(model: Any, processing_class: Any) -> "ModelInMemory | None":
    """None if `model` is a path or a hub id, or is not given."""
    if model is None or isinstance(model, str | os.PathLike):
        if processing_class is not None:
            raise UserError("processing_class has no effect without a model in memory; a folder has its own tokenizer")
        return None

    from lightrft_like.trainers.base_model import ModelInMemory

    return ModelInMemory(model, processing_class)


@contextmanager
def _as_path(model: Any, processing_class: Any) -> Iterator[str | None]:
    """Where `model` can be loaded from. A model in memory is saved to a temporary folder for as long as this lasts."""
    in_memory = _in_memory(model, processing_class)
    if in_memory is None:
        yield None if model is None else os.fspath(model)
        return
    with tempfile.TemporaryDirectory(prefix="model-in-memory-") as folder:
        in_memory.save(Path(folder))
        yield folder
