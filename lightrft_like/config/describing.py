"""Settings in words, for --help and for the manual's reference."""

import json
import types
import typing
from collections.abc import Sequence
from typing import Any

import annotated_types
from pydantic import JsonValue
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from lightrft_like.config.secrets import SecretUrl

_TYPE_NAMES: dict[Any, str] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "true or false",
    dict: "mapping",
    types.NoneType: "null",
    SecretUrl: "URL",
    JsonValue: "any value",
    Any: "any value",
}
# For each kind of bound: its attribute, and its sign.
_BOUNDS = {
    annotated_types.Gt: ("gt", ">"),
    annotated_types.Ge: ("ge", "≥"),
    annotated_types.Lt: ("lt", "<"),
    annotated_types.Le: ("le", "≤"),
}


def allowed_values(field: FieldInfo) -> str:
    """Such as "integer ≥ 1, ≤ 3". Values that are meant literally stand in backticks."""
    return _type_in_words(field.annotation, field.metadata)


def default_value(field: FieldInfo) -> str:
    """As it would be written in YAML."""
    return json.dumps(to_jsonable_python(field.default))


def meaning(field: FieldInfo) -> str:
    """The field's docstring, on one line."""
    return " ".join((field.description or "").split())


def _type_in_words(kind: Any, constraints: Sequence[Any] = ()) -> str:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is typing.Annotated:
        # A `Field(...)` holds its constraints in its metadata.
        inner = [constraint for item in arguments[1:] for constraint in getattr(item, "metadata", [item])]
        return _type_in_words(arguments[0], inner)
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (typing.Union, types.UnionType):
        options = (_type_in_words(option, () if option is types.NoneType else constraints) for option in arguments)
        return " or ".join(options)
    if origin is tuple and arguments[-1] is not ...:
        return f"{len(arguments)} numbers"
    if origin is tuple:
        has_fixed_items = typing.get_origin(arguments[0]) is typing.Literal
        return f"list of {_type_in_words(arguments[0])}" if has_fixed_items else "list"
    return _TYPE_NAMES[origin or kind] + ",".join(_bounds_in_words(constraints))


def _bounds_in_words(constraints: Sequence[Any]) -> list[str]:
    bounds = []
    for constraint in constraints:
        if type(constraint) in _BOUNDS:
            attribute, sign = _BOUNDS[type(constraint)]
            bounds.append(f" {sign} {getattr(constraint, attribute)}")
    return bounds
