"""The settings of `eval` and `chat`, and what they take over from a training configuration."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from lightrft_like.config.base import Section
from lightrft_like.config.commands import CommandConfig
from lightrft_like.config.data import DataConfig
from lightrft_like.config.defaults import RESPONSE_TOKENS
from lightrft_like.config.loading import ConfigLike, dotted_fields, load, load_config, read_tree
from lightrft_like.config.rollout import RolloutConfig
from lightrft_like.config.root import Config
from lightrft_like.config.run import RunConfig
from lightrft_like.config.run_folders import model_folder, run_of
from lightrft_like.errors import UserError


class EvalOptions(Section):
    instruction: str | None = "auto"
    """Added to each question. `auto` asks for a boxed answer, unless `rewards` or a system prompt is given."""
    reward: str | None = None
    """The reward that says whether a sample is right. Default: the only one, or the first built-in grader."""
    threshold: float | None = None
    """A sample is right from this value on. Needed if that reward gives values other than 0 and 1."""
    head: str | None = None
    """For a scalar model: the head, or a classifier's label, that is compared with the overall preference."""
    text_pair: bool = False
    """For a classifier: encode prompt and response as a pair of texts, as cross-encoders were trained."""


class Sampling(RolloutConfig):
    group_size: PositiveInt = 1
    """Samples per question."""
    max_new_tokens: PositiveInt = RESPONSE_TOKENS
    """Limit on a response. The default is at most half of the model's context."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. With several samples a question the default is that of training, or 1."""


class Output(RunConfig):
    output_dir: str = "out"
    """Each evaluation gets a new folder under eval/ here. Default with a run's config.yaml: that run's folder."""
    seed: NonNegativeInt = 0
    """The seed of the samples, and of the order of shuffled options."""


_CHAT_SETTINGS: tuple[str, ...] = (
    "model.path",
    "model.processor_kwargs",
    "model.chat_template",
    "model.precision",
    "model.attention",
    "model.adapter",
    "model.load_in_4bit",
    "model.trust_remote_code",
    "data.system_prompt",
    "data.chat_template",
    "data.chat_template_kwargs",
    "data.media.",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.eval_temperature",
    "rollout.top_k",
    "rollout.top_p",
    "rollout.stop",
    "rollout.cache_gb",
    "rollout.memory_fraction",
    "run.seed",
)
# These mean something else in training, so they are not taken over from a training configuration.
_TRAINING_ONLY = ("rollout.group_size", "rollout.temperature", "data.max_eval_rows")
# These describe the model that training starts from. Its result has them built in.
_BASE_MODEL_ONLY = ("model.adapter", "model.chat_template", "model.load_in_4bit")
_PROMPT_SETTINGS = {"system_prompt", "chat_template", "media"}
_TRAINING_SECTIONS = {"algorithm", "optim", "reward_model", "dpo", "ilql"}


class EvalConfig(CommandConfig):
    command = "eval"
    summary = "accuracy, pass@k and majority vote; pair accuracy of a reward model"
    settings = (
        *_CHAT_SETTINGS,
        "eval.",
        "rewards",
        "data.eval",
        "data.columns",
        "data.max_prompt_tokens",
        "data.max_eval_rows",
        "data.drop_invalid",
        "data.reading_rules",
        "data.judge",
        "data.instruction",
        "rollout.engine",
        "rollout.engine_options",
        "rollout.tensor_parallel",
        "rollout.group_size",
        "rollout.tools",
        "rollout.environment",
        "rollout.max_turns",
        "rollout.max_turn_tokens",
        "rollout.timeout_seconds",
        "strategy.max_tokens_per_batch",
        "strategy.timeout_minutes",
        "run.output_dir",
    )

    run: Output = Output()
    """Where the results go, and the seed."""
    rollout: Sampling = Sampling()
    """The engine, and how responses are sampled."""
    eval: EvalOptions = EvalOptions()
    """How questions are asked, and what counts as right."""

    @classmethod
    def inherited_settings(cls, trained: Config, run: Path | None) -> dict[str, Any]:
        """What it takes over from a training configuration, by dotted key. `run` has stored that one, if any has."""
        settings = cls.used_settings(trained.dump_with_secrets(exclude_defaults=True))
        limit_given = "max_new_tokens" in trained.rollout.model_fields_set
        if limit_given and (trained.rewards or trained.rollout.environment):  # even if it is the field's default
            settings["rollout.max_new_tokens"] = trained.rollout.max_new_tokens
        if run and cls.uses("run.output_dir"):
            settings["run.output_dir"] = str(run)
        return settings

    @classmethod
    def used_settings(cls, tree: Mapping[str, Any]) -> dict[str, Any]:
        """Those in the tree that the command uses, by their dotted keys."""
        settings = {}
        for key, _ in dotted_fields(cls):
            *parents, name = key.split(".")
            section = tree
            for parent in parents:
                section = section.get(parent, {})
            if name in section and cls.uses(key):
                settings[key] = section[name]
        return settings


class ChatConfig(EvalConfig):
    command = "chat"
    summary = "talk to a model or to a run's result"
    settings = _CHAT_SETTINGS

    @classmethod
    def inherited_settings(cls, trained: Config, run: Path | None) -> dict[str, Any]:
        settings = super().inherited_settings(trained, run)
        settings.pop("rollout.max_new_tokens", None)  # a conversation is not bound by the task's limit
        return settings


INFERENCE_CONFIGS: dict[str, type[EvalConfig]] = {root.command: root for root in (EvalConfig, ChatConfig)}


@dataclass(frozen=True)
class Inference:
    config: EvalConfig
    as_trained: bool  # its prompts are those of a training configuration
    warnings: list[str]


def load_inference(command: str, source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Inference:
    """Of a training configuration it keeps what the command uses. Any other setting without effect is refused."""
    root = INFERENCE_CONFIGS[command]
    flags = dict(overrides or {})
    warnings: list[str] = []
    tree = source.dump_with_secrets(exclude_unset=True) if isinstance(source, Config) else read_tree(source)
    trained = _training_config(source, tree, flags)
    if trained:
        stored_in = run_of(source) if isinstance(source, str | os.PathLike) else None
        if "model.path" not in flags:
            flags["model.path"] = _intended_model(trained, stored_in, warnings)
        config = load(root, {}, _inherited(root, trained, stored_in, flags["model.path"]) | flags)
    else:
        config = load(root, tree if isinstance(source, Config) else source, flags)
    path = model_folder(config.model.path, "model.path")
    config = config.model_copy(update={"model": config.model.model_copy(update={"path": path})})
    config.refuse_other_commands_settings()

    run = run_of(path)
    if run and _has_newer_checkpoint(run, path):
        warnings.append(f"'{run}' has a checkpoint that is newer than this model; `lightrft-like export` gives it.")
    if run and not trained:
        config = config.model_copy(update={"data": prompted_as_trained(config.data, run)})
    config = config.model_copy(update={"rollout": _with_temperature(config.rollout, trained)})
    return Inference(config, trained is not None, warnings)


def prompted_as_trained(data: DataConfig, run: Path) -> DataConfig:
    """A run's result gets its prompts as that run made them, unless `data` says otherwise."""
    stored = load_config(run / "config.yaml").data
    changed = stored.model_dump(include=_PROMPT_SETTINGS, exclude_defaults=True)
    return data.model_copy(update={name: getattr(stored, name) for name in changed.keys() - data.model_fields_set})


def _training_config(source: ConfigLike, tree: Mapping[str, Any], flags: Mapping[str, Any]) -> Config | None:
    """The source as a configuration for training, if it was written as one."""
    has_training_data = isinstance(tree.get("data"), dict) and tree["data"].get("train")
    if not (has_training_data or _TRAINING_SECTIONS & tree.keys()):
        return None
    names_model = isinstance(tree.get("model"), dict) and "path" in tree["model"]
    if names_model or "model.path" not in flags:
        return load_config(source)
    return load_config(source, {"model.path": flags["model.path"]})


def _has_newer_checkpoint(run: Path, model_path: str) -> bool:
    exported_at = Path(model_path).expanduser().stat().st_mtime
    return any(checkpoint.stat().st_mtime > exported_at for checkpoint in run.glob("checkpoints/step-*"))


def _intended_model(trained: Config, stored_in: Path | None, warnings: list[str]) -> str:
    """A training configuration names the model that it starts from, which is seldom the one in question."""
    if stored_in:
        return str(stored_in)
    start = trained.model.path
    folder = trained.run.output_dir
    if run_of(folder):
        raise UserError(
            f"model.path: say which model you mean: '--model.path {folder}' for the result of this configuration, "
            f"or '--model.path {start}' for the one that it starts from"
        )
    warnings.append(f"'{folder}' holds no run, so this is '{start}', which training starts from; see --model.path.")
    return start


def _inherited(root: type[EvalConfig], trained: Config, stored_in: Path | None, model_path: str) -> dict[str, Any]:
    left_out = set(_TRAINING_ONLY)
    if model_path != trained.model.path:
        left_out.update(_BASE_MODEL_ONLY)
    if not trained.model.adapter:
        left_out.add("model.load_in_4bit")  # it serves only beside an adapter
    return {key: value for key, value in root.inherited_settings(trained, stored_in).items() if key not in left_out}


def _with_temperature(rollout: Sampling, trained: Config | None) -> Sampling:
    """Sets both `temperature` and `eval_temperature` to the one that is in force."""
    if "temperature" in rollout.model_fields_set:
        temperature = rollout.temperature
        if not trained and rollout.eval_temperature not in (0, temperature):
            raise UserError("rollout.eval_temperature has no effect here beside rollout.temperature")
    elif "eval_temperature" in rollout.model_fields_set or rollout.group_size == 1:
        temperature = rollout.eval_temperature
    else:
        temperature = trained.rollout.temperature if trained else 1.0
    if not temperature and rollout.group_size > 1:
        raise UserError("rollout.group_size has no effect at a temperature of 0, where all samples are the same")
    if not (temperature or trained) and rollout.truncates:
        raise UserError("rollout.top_k and top_p have no effect in greedy decoding; set rollout.temperature")
    return rollout.model_copy(update={"temperature": temperature, "eval_temperature": temperature})
