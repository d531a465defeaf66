"""The settings of `eval` and `chat`, and what they take over from a training configuration."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from lightrft_like.config.base import Section
from lightrft_like.config.data import DataConfig
from lightrft_like.config.defaults import RESPONSE_TOKENS
from lightrft_like.config.loading import ConfigLike, dotted_fields, load, load_config, read_tree
from lightrft_like.config.rollout import RolloutConfig
from lightrft_like.config.root import Config
from lightrft_like.config.run import RunConfig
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
    """Of the samples, and of the order of shuffled options."""


class EvalConfig(Config):
    run: Output = Output()
    rollout: Sampling = Sampling()
    eval: EvalOptions = EvalOptions()


_CHAT = (
    *(f"model.{name}" for name in ("path", "processor_kwargs", "chat_template", "precision", "attention", "adapter")),
    *("model.load_in_4bit", "model.trust_remote_code", "data.system_prompt", "data.chat_template", "data.media."),
    *(f"rollout.{name}" for name in ("max_new_tokens", "temperature", "eval_temperature", "top_k", "top_p", "stop")),
    *("rollout.cache_gb", "rollout.memory_fraction", "run.seed"),
)
_EVAL = (
    *(f"data.{name}" for name in ("eval", "columns", "max_", "drop_invalid", "judge", "instruction")),
    *(f"rollout.{name}" for name in ("engine", "tensor_parallel", "group_size", "tools", "environment", "max_turn")),
    *("rollout.timeout_seconds", "strategy.max_tokens_per_batch", "strategy.timeout_minutes"),
    *("rewards", "run.output_dir", "eval.", *_CHAT),
)
USED_BY = {"eval": _EVAL, "chat": _CHAT}
_OF_TRAINING = ("rollout.group_size", "rollout.temperature", "data.max_eval_rows")  # they mean something else there
_IN_RESULT = ("model.adapter", "model.chat_template", "model.load_in_4bit")
_PROMPTING = {"system_prompt", "chat_template", "media"}
_TRAINING_SECTIONS = {"algorithm", "optim", "reward_model", "dpo", "ilql"}


@dataclass(frozen=True)
class Inference:
    config: EvalConfig
    as_trained: bool  # its prompts are those of a training configuration
    warnings: list[str]


def run_of(path: str | os.PathLike[str]) -> Path | None:
    """The run whose folder, result or config.yaml this is."""
    given = Path(path).expanduser()
    inside = given.name == "config.yaml" or (given / "config.json").is_file()
    run = Path(os.path.normpath(given / "..")) if inside else given
    return run if all((run / name).is_file() for name in ("config.yaml", "metrics.jsonl")) else None


def load_inference(command: str, source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Inference:
    """Of a training configuration it keeps what the command uses. Any other setting without effect is refused."""
    flags, warnings = dict(overrides or {}), list[str]()
    tree = source.dump_with_secrets(exclude_unset=True) if isinstance(source, Config) else read_tree(source)
    stored = run_of(source) if isinstance(source, str | os.PathLike) else None
    trained = None
    if _TRAINING_SECTIONS & tree.keys() or (isinstance(tree.get("data"), dict) and tree["data"].get("train")):
        named = isinstance(tree.get("model"), dict) and "path" in tree["model"]
        trained = load_config(source, {} if named else {k: v for k, v in flags.items() if k == "model.path"})
        if "model.path" not in flags:
            flags["model.path"] = _meant(trained, stored, warnings)
        inherited = _inherited(command, trained, flags["model.path"] != trained.model.path)
        source, flags = (
            {},
            inherited | ({"run.output_dir": str(stored)} if stored and command == "eval" else {}) | flags,
        )
    given = load(EvalConfig, tree if isinstance(source, Config) else source, flags)
    config = given.model_copy(update={"model": given.model.model_copy(update={"path": _weights(given.model.path)})})
    config.refuse_changed(unused_by(command), f"in `{command}`")
    if run := run_of(config.model.path):
        written = Path(config.model.path).expanduser().stat().st_mtime
        if any(checkpoint.stat().st_mtime > written for checkpoint in run.glob("checkpoints/step-*")):
            warnings.append(f"'{run}' has a checkpoint that is newer than this model; `lightrft-like export` gives it.")
        if not trained:
            config = config.model_copy(update={"data": prompted_as_trained(config.data, run)})
    return Inference(config.model_copy(update={"rollout": _sampling(config, trained)}), trained is not None, warnings)


def prompted_as_trained(data: DataConfig, run: Path) -> DataConfig:
    """A run's result gets its prompts as that run made them, unless `data` says otherwise."""
    stored = load_config(run / "config.yaml").data
    changed = stored.model_dump(include=_PROMPTING, exclude_defaults=True)
    return data.model_copy(update={name: getattr(stored, name) for name in changed.keys() - data.model_fields_set})


def unused_by(command: str) -> tuple[str, ...]:
    return tuple(key for key, _ in dotted_fields(EvalConfig) if not key.startswith(USED_BY[command]))


def _meant(trained: Config, stored: Path | None, warnings: list[str]) -> str:
    """A training configuration names the model that it starts from, which is seldom the one in question."""
    if stored:
        return str(stored)
    start, folder = trained.model.path, trained.run.output_dir
    if run_of(folder):
        raise UserError(
            f"model.path: say which model you mean: '--model.path {folder}' for the result of this configuration, "
            f"or '--model.path {start}' for the one that it starts from"
        )
    warnings.append(f"'{folder}' holds no run, so this is '{start}', which training starts from; see --model.path.")
    return start


def _weights(path: str) -> str:
    """A run's folder stands for its result."""
    folder = Path(path).expanduser()
    if run_of(folder) != folder:
        return path
    if not (folder / "model").is_dir():
        raise UserError(f"model.path: the run '{path}' has no result yet; `lightrft-like export` gives its checkpoint")
    return str(folder / "model")


def _inherited(command: str, trained: Config, other_model: bool) -> dict[str, Any]:
    changed = trained.dump_with_secrets(exclude_defaults=True)
    limit_given = "max_new_tokens" in trained.rollout.model_fields_set
    if command == "eval" and limit_given and (trained.rewards or trained.rollout.environment):
        changed.setdefault("rollout", {})["max_new_tokens"] = trained.rollout.max_new_tokens
    left = (*_OF_TRAINING, *_IN_RESULT * other_model, *("rollout.max_new_tokens",) * (command == "chat"))
    left += ("model.load_in_4bit",) * (not trained.model.adapter)  # it serves only beside an adapter
    return {key: value for key, value in used_settings(command, changed).items() if key not in left}


def used_settings(command: str, tree: Mapping[str, Any]) -> dict[str, Any]:
    """Those in the tree that the command uses, by their dotted keys."""
    values = {}
    for key, _ in dotted_fields(EvalConfig):
        *sections, name = key.split(".")
        owner = reduce(lambda parent, child: parent.get(child, {}), sections, tree)
        if name in owner and key.startswith(USED_BY[command]):
            values[key] = owner[name]
    return values


def _sampling(config: EvalConfig, trained: Config | None) -> Sampling:
    """Afterwards `eval_temperature` is the one in force."""
    rollout = config.rollout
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
