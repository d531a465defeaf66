"""YAML files, dicts and dotted overrides -> Config."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from lightrft_like.config import escapes
from lightrft_like.config.algorithm import PRESETS, AlgorithmConfig
from lightrft_like.config.base import Section
from lightrft_like.config.defaults import outdated_optim_defaults
from lightrft_like.config.parsing import MAX_CHARACTERS, parse_yaml, plain
from lightrft_like.config.root import Config
from lightrft_like.config.run import RunConfig
from lightrft_like.config.run_folders import GIVEN_KEYS_COMMENT, run_of
from lightrft_like.config.secrets import hidden
from lightrft_like.errors import UserError, suggestion

log = logging.getLogger(__name__)
Root = TypeVar("Root", bound=Section)
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
# Every release stores these keys, and nobody writes them all by hand. So they tell a section that is spelled out.
_STORED_ALGORITHM_KEYS = {"name", "advantage", "loss", "clip", "std_epsilon", "quantiles", "kl_horizon", "gamma"}
_STORED_OPTIM_KEYS = {"learning_rate", "critic_learning_rate", "updates_per_step", "aux_loss_coef", "ema_decay"}


def load_config(source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read and validate a configuration.

    Args:
        source: The path of a YAML file, a dict of sections, or a `Config`.
        overrides: Values by dotted key, such as `{"optim.learning_rate": 2e-6}`. They win over those in `source`.

    Returns:
        A `Config`, which every function that trains or evaluates takes.

    Raises:
        UserError: A key is unknown, or a value is not allowed. The message names the key.
    """
    return load(Config, source, overrides)


def load(root: type[Root], source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Root:
    origin = f"{source}: " if isinstance(source, str | os.PathLike) else ""
    original = read_tree(source)
    tree = plain(original, "the configuration")  # a copy, which the overrides change
    overrides = overrides or {}
    if "algorithm.name" in overrides:
        _drop_preset_values(tree)
    for key, value in overrides.items():
        _assign(tree, key, plain(value, key))
    # A run's own record must open, whatever it was trained with.
    is_record = isinstance(source, Config) or _is_in_run_folder(source) or _spells_out_optim(original)
    _refuse_lost_backslashes(overrides, tree, origin="")
    if not is_record:
        _refuse_lost_backslashes(tree, tree, origin)
    config = _validated(root, tree, origin)
    if overrides and isinstance(config, Config) and _spells_out_optim(original):
        chosen_keys = {*overrides, *_recorded_given_keys(source)}
        for name in _outdated_defaults(original, config):
            if not chosen_keys & {"optim", f"optim.{name}"}:
                del tree["optim"][name]
        return _validated(root, tree, origin)
    return config


def _validated(root: type[Root], tree: Mapping[str, Any], origin: str) -> Root:
    try:
        return root.model_validate({key: value for key, value in tree.items() if value is not None})
    except ValidationError as error:
        raise UserError("\n".join(origin + _explain(root, problem) for problem in error.errors())) from None


def _drop_preset_values(tree: dict[str, Any]) -> None:
    """A stored configuration spells its preset out, and those values would win over a new preset's."""
    section = tree.get("algorithm")
    if not isinstance(section, dict):
        return
    preset = AlgorithmConfig().model_dump(mode="json") | PRESETS.get(str(section.get("name")), {})
    if section.keys() >= _STORED_ALGORITHM_KEYS:
        tree["algorithm"] = {key: value for key, value in section.items() if preset.get(key) != value}


def _spells_out_optim(tree: Mapping[str, Any]) -> bool:
    section = tree.get("optim")
    return isinstance(section, dict) and section.keys() >= _STORED_OPTIM_KEYS


def _outdated_defaults(stored_tree: Mapping[str, Any], changed: Config) -> set[str]:
    """A stored configuration also spells out defaults that follow from settings which an override may have changed."""
    try:
        stored = _validated(Config, stored_tree, "")
    except UserError:  # it needs its overrides to be valid, so no run has stored it
        return set()
    return outdated_optim_defaults(stored, changed)


def _recorded_given_keys(source: ConfigLike) -> list[str]:
    """The keys that a run's user set, as a comment in its config.yaml lists them. The first release wrote none."""
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        for line in Path(source).read_text(encoding="utf-8", errors="replace").splitlines():
            if line.startswith(GIVEN_KEYS_COMMENT):
                return line.removeprefix(GIVEN_KEYS_COMMENT).split(", ")
    return []


def read_tree(source: ConfigLike) -> dict[str, Any]:
    """The settings as plain dicts and lists, not yet validated."""
    if isinstance(source, Config):
        # Keys that the user left open stay open, for config/defaults.py.
        tree = source.dump_with_secrets(exclude_unset=True)
        # The algorithm is spelled out, as `load` expects of a preset.
        # It is copied and not dumped, since a dump keeps only the name of a function that was passed from Python.
        tree["algorithm"] = plain(dict(source.algorithm), "algorithm")
        if "loss" in tree.get("dpo", {}):
            tree["dpo"]["loss"] = source.dpo.loss  # for the same reason
        return tree
    return plain(source, "the configuration") if isinstance(source, Mapping) else _read(Path(source))


def dotted_fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each setting, with its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from dotted_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            tree = parse_yaml(file.read(MAX_CHARACTERS + 1), str(path))
    except OSError as error:
        raise UserError(f"{path}: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: expected sections such as 'model:' and 'data:'")
    return tree


def _is_in_run_folder(source: ConfigLike) -> bool:
    return isinstance(source, str | os.PathLike) and run_of(source) is not None


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a tree of settings, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(item, f"{key}.{name}".removeprefix("."))


def _refuse_lost_backslashes(settings: Mapping[str, Any], whole_tree: Mapping[str, Any], origin: str) -> None:
    for key, text in _texts(settings):
        match = escapes.IN_SETTINGS.search(text)
        if match is None:
            continue
        problem = f"{origin}{key}: it holds {escapes.describe(match)}."
        if text not in _texts_of_earlier_run(whole_tree):
            raise UserError(f"{problem} Use single quotes in YAML, or r'...' in Python, or double the backslash.")
        log.warning("%s It stays, since the run began with it.", problem)


def _texts_of_earlier_run(tree: Mapping[str, Any]) -> set[str]:
    """The strings in the configuration of the run that these settings would resume."""
    output_dir = dict(_texts(tree)).get("run.output_dir", RunConfig().output_dir)
    run = run_of(output_dir)
    return {text for _, text in _texts(_read(run / "config.yaml"))} if run else set()


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    section = tree
    if len(parents) > 1 and parents[0] == "rewards" and isinstance(tree.get("rewards"), list):
        section = _reward_entry(tree["rewards"], parents[1], key)
        parents = parents[2:]
    for parent in parents:
        child = section.get(parent) or {}
        if parent == "algorithm" and isinstance(child, str):  # short for {name: ...}
            child = {"name": child}
        if not isinstance(child, dict):
            raise UserError(f"{key}: '{parent}' is not a section")
        section[parent] = child
        section = child
    section[leaf] = value


def _reward_entry(entries: list[Any], number: str, key: str) -> dict[str, Any]:
    if not number.isdecimal() or int(number) >= len(entries):
        raise UserError(f"{key}: there are {len(entries)} rewards, counted from 0")
    index = int(number)
    if isinstance(entries[index], str):  # short for {name: ...}
        entries[index] = {"name": entries[index]}
    return entries[index]


def _explain(root: type[Section], problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        known = [name for name, _ in dotted_fields(root)] + list(root.model_fields)
        return f"unknown key '{key}'.{suggestion(key, known)}"
    if problem["type"] == "missing":
        return f"{'model.path' if key == 'model' else key} is required"
    if problem["type"] == "value_error":
        return f"{key}.{problem['ctx']['error']}".removeprefix(".")
    return f"{key}: {problem['msg']} (got {hidden(problem['input'], key)!r:.200})"
