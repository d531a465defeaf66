"""The README.md of an export: what the model was trained from, how, and with what result.

A card gets published, so it holds no secret and no local folder. Whatever a user wrote stands in a code block or a
code span, where Markdown and HTML have no effect.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from lightrft_like.config import Config
from lightrft_like.config.base import shareable
from lightrft_like.config.commands import TrainerConfig
from lightrft_like.config.secrets import hidden
from lightrft_like.errors import masked_url
from lightrft_like.runs.files import Record, read_records
from lightrft_like.runs.report.history import numbers
from lightrft_like.runs.state import holds_run, read_state
from lightrft_like.runs.text import one_line

CARD_FILE = "README.md"
# Listed even where they have their default, because a reader needs them to repeat the run.
_MAIN_SETTINGS = ("optim.learning_rate", "run.seed")
_MAIN_ONLINE_SETTINGS = ("algorithm.name", "rollout.prompts_per_step", "rollout.group_size", "rollout.max_new_tokens")
# These say where and on what hardware a run was, or the card gives them elsewhere.
_LEFT_OUT = ("run.", "strategy.", "model.path", "data.train", "data.eval", "data.mixed")
_FREE_TEXT = ("system_prompt", "instruction", "stop")  # in these, a leading slash does not start a path
_URL = re.compile(r"[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
_ABSOLUTE_FOLDER = re.compile(r"(?<![\w/.<*])(file://|~\w*)?(/[^\s/<>]+)+/")


def model_card(checkpoint: Path, config: TrainerConfig, part: str, is_adapter: bool) -> str:
    """`part` is "actor" or "ema". `is_adapter` says that the folder holds a LoRA adapter and not a whole model."""
    state = read_state(checkpoint)
    method = config.algorithm.name if config.is_online else config.command
    hub_id = _hub_id(config.model.path)
    base = _code_span(hub_id or Path(config.model.path).expanduser().absolute().name)

    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    if hub_id:  # the hub refuses any other value
        header["base_model"] = hub_id
    header["tags"] = ["lightrft-like", method]

    kind = "LoRA adapter" if is_adapter else "model"
    summary = f"This {kind} was trained from {base} by `lightrft-like {config.command}`, up to step {state['step']}."
    if branch := state.get("branch"):
        summary += f" Steps 1 to {branch['step']} come from an earlier run, whose settings and data may have differed."
    if part == "ema":
        summary += " Its weights are a moving average. The figures are those of the weights that were averaged."

    sections = {
        "Data": _data_names(config, state),
        "Settings": _settings(config),
        "Final figures": _final_figures(checkpoint, state["step"]),
    }
    parts = [f"---\n{yaml.safe_dump(header, sort_keys=False)}---", f"# {base} trained with {method}", summary]
    for title, values in sections.items():
        if values:
            parts += [f"## {title}", _code_block(values)]
    return "\n\n".join(parts) + "\n"


def _hub_id(path: str) -> str | None:
    """None for a model in a local folder."""
    try:
        validate_repo_id(path)
    except HFValidationError:
        return None
    return None if Path(path).exists() else path


def _data_names(config: Config, state: Mapping[str, Any]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for role in ("train", "eval", "mixed"):
        if sources := getattr(config.data, role):
            names[role] = [_public(source.model_dump(exclude_none=True)) for source in sources]
        elif role in state["data_fingerprints"]:
            names[role] = "rows that were passed from Python"
    return names


def _settings(config: TrainerConfig) -> dict[str, Any]:
    """The main ones, and those that differ from their field's default."""
    defaults = dict(_dotted(Config.model_validate({"model": {"path": config.model.path}})))
    main = _MAIN_SETTINGS + _MAIN_ONLINE_SETTINGS if config.is_online else _MAIN_SETTINGS
    settings = {}
    for key, value in _dotted(config):
        if key in main or (value != defaults.get(key) and not key.startswith(_LEFT_OUT)):
            settings[key] = _public(value, key.rpartition(".")[2])
    if config.rewards:
        rewards = [reward.model_dump(mode="json", exclude_defaults=True) for reward in config.rewards]
        named = [{"name": reward.name} | fields for reward, fields in zip(config.rewards, rewards, strict=True)]
        settings["rewards"] = _public(shareable(hidden(named)))
    return settings


def _dotted(config: Config) -> Iterator[tuple[str, Any]]:
    """Each section's settings, without those that may hold a secret."""
    tree = shareable(hidden(config.model_dump(mode="json", exclude={"rewards"})))
    for section, settings in tree.items():
        for name, value in settings.items():
            yield f"{section}.{name}", value


def _final_figures(checkpoint: Path, step: int) -> Record:
    """The metrics of `step` and the latest evaluation up to it, if the checkpoint is still in its run's folder."""
    run = checkpoint.absolute().parent.parent
    if checkpoint.absolute().parent.name != "checkpoints" or not holds_run(run):
        return {}
    training: Record = {}
    evaluation: Record = {}
    for record in read_records(run / "metrics.jsonl"):
        if record["step"] > step:
            break
        figures = {name: _rounded(value) for name, value in numbers(record).items() if "second" not in name}
        if record["step"] == step:
            training = {name: value for name, value in figures.items() if not name.startswith("eval/")}
        if held_out := {name: value for name, value in figures.items() if name.startswith("eval/")}:
            evaluation = {"eval/step": record["step"], **held_out}
    return _public(training | evaluation)


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.4g}")


def _public(value: Any, name: str = "") -> Any:
    """The value of the setting `name`, with each absolute path cut down to its last part, and each URL masked."""
    if isinstance(value, Mapping):
        return {_public(key): _public(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~", "../")) and name not in _FREE_TEXT:
        return Path(value).name  # this also covers folders with spaces in their names
    without_logins = _URL.sub(lambda match: masked_url(match[0]), value)
    return _ABSOLUTE_FOLDER.sub("", without_logins)


def _code_block(values: Mapping[str, Any]) -> str:
    """A line for each key. Its fence is longer than any run of backticks inside, so nothing there can close it."""
    lines = [one_line(f"{key}: {json.dumps(value, ensure_ascii=False)}") for key, value in values.items()]
    text = "\n".join(lines)
    fence = "`" * max(3, _longest_backtick_run(text) + 1)
    return f"{fence}yaml\n{text}\n{fence}"


def _code_span(text: str) -> str:
    fence = "`" * (_longest_backtick_run(text) + 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{one_line(text)}{padding}{fence}"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
