"""YAML files, dicts and dotted overrides -> Config."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from lightrft_like.config import escapes
from lightrft_like.config.algorithm import PRESETS, AlgorithmConfig
from lightrft_like.config.base import Section
from lightrft_like.config.parsing import MAX_CHARACTERS, parse_yaml, plain
from lightrft_like.config.root import Config
from lightrft_like.config.secrets import hidden
from lightrft_like.errors import UserError, suggestion

Root = TypeVar("Root", bound=Section)
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Config:
    return load(Config, source, overrides)


def load(root: type[Root], source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Root:
    tree, origin = read_tree(source), f"{source}: " if isinstance(source, str | os.PathLike) else ""
    if "algorithm.name" in (overrides or {}) and isinstance(old := tree.get("algorithm"), dict):
        # A stored configuration spells its preset out, and those fields would override the new preset's.
        preset = {**AlgorithmConfig().model_dump(), **PRESETS.get(str(old.get("name")), {})}
        if old.keys() >= preset.keys():
            tree["algorithm"] = {key: value for key, value in old.items() if preset.get(key) != value}
    for key, value in (overrides or {}).items():
        _assign(tree, key, plain(value, key))
        _refuse_lost_backslashes(value, key, "")
    if not _is_stored(source):  # a run's own record must open, whatever it was trained with
        _refuse_lost_backslashes(tree, "", origin)
    try:
        return root.model_validate({key: value for key, value in tree.items() if value is not None})
    except ValidationError as error:
        raise UserError("\n".join(origin + _explain(root, problem) for problem in error.errors())) from None


def read_tree(source: ConfigLike) -> dict[str, Any]:
    if isinstance(source, Config):
        # Keys that the user left open stay open, for config/defaults.py.
        tree = source.dump_with_secrets(exclude_unset=True)
        # The algorithm is spelled out, as `load` expects of a preset.
        return tree | {"algorithm": source.algorithm.model_dump(mode="json")}
    return plain(source, "the configuration") if isinstance(source, Mapping) else _read(Path(source))


def dotted_fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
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


def _is_stored(source: ConfigLike) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    return path.name == "config.yaml" and path.with_name("metrics.jsonl").is_file()


def _refuse_lost_backslashes(value: Any, key: str, origin: str) -> None:
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _refuse_lost_backslashes(item, f"{key}.{name}".removeprefix("."), origin)
    elif isinstance(value, str) and (match := escapes.IN_SETTINGS.search(value)):
        raise UserError(
            f"{origin}{key}: it holds {escapes.describe(match)}. "
            "Use single quotes in YAML, or r'...' in Python, or double the backslash."
        )


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    if parents[:1] == ["rewards"] and len(parents) > 1 and isinstance(entries := tree.get("rewards"), list):
        if not (parents[1].isdecimal() and (index := int(parents[1])) < len(entries)):
            raise UserError(f"{key}: there are {len(entries)} rewards, counted from 0")
        entries[index] = tree = {"name": entries[index]} if isinstance(entries[index], str) else entries[index]
        parents = parents[2:]
    for parent in parents:
        child = tree.get(parent) or {}
        if parent == "algorithm" and isinstance(child, str):
            child = {"name": child}
        if not isinstance(child, dict):
            raise UserError(f"{key}: '{parent}' is not a section")
        tree[parent] = tree = child
    tree[leaf] = value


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
