"""YAML text and Python dicts -> plain trees of settings, of a limited size."""

import os
from collections.abc import Mapping
from typing import Any

import yaml

from lightrft_like.errors import UserError

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, which is the limit for settings"


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """`origin` is the file or the flag, for messages."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{origin}: it has more than {MAX_CHARACTERS:,} characters, which is the limit for settings")
    try:
        # The nodes are measured first, since building them already expands merge keys (`<<: *name`).
        _check_size(yaml.compose(text, yaml.SafeLoader), origin)
        return _copy(yaml.load(text, _UniqueKeyLoader))
    except RecursionError:
        raise UserError(f"{origin}: {_TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{origin}: {_syntax_fault(error)}") from None
    except (yaml.YAMLError, ValueError) as error:  # ValueError is for a date such as 2025-13-01
        raise UserError(f"{origin}: {error}") from None


def _syntax_fault(error: yaml.MarkedYAMLError) -> str:
    """Without the line itself, which PyYAML would quote, since it may hold a password."""
    mark = error.problem_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    fault = ", ".join(filter(None, (error.context, error.problem)))
    hint = ". Put text with backslashes in single quotes." if "double-quoted scalar" in fault else ""
    return place + fault + hint


def plain(value: Any, origin: str) -> Any:
    """A copy made of dicts and lists, with paths as strings."""
    _check_size(value, origin)
    return _copy(value)


def _copy(value: Any) -> Any:
    """What aliases share is copied too, so that an override changes one place only."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_size(tree: Any, origin: str) -> None:
    """A part that is shared counts each time that it is used."""
    values = 0
    characters = 0
    pending = [(tree, 0)]
    while pending:
        value, depth = pending.pop()
        children = _children(value)
        text = value.value if isinstance(value, yaml.ScalarNode) else value
        values += len(children)
        characters += len(text) if isinstance(text, str) else 0
        if depth > MAX_DEPTH:
            raise UserError(f"{origin}: {_TOO_DEEP}")
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise UserError(
                f"{origin}: with its aliases written out, it is above the limit for settings, "
                f"which is {MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters"
            )
        pending += [(child, depth + 1) for child in children]


def _children(value: Any) -> list[Any]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    if isinstance(value, yaml.SequenceNode):
        return value.value
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a whole section without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1}: '{key.value}' is given twice")
                seen.add(key.value)
        return node
