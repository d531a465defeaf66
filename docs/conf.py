"""Sphinx's settings. The configuration reference is written here, from the sections themselves."""

import json
import types
import typing

import annotated_types
from pydantic import JsonValue
from pydantic_core import to_jsonable_python

import lightrft_like
from lightrft_like.config import Config, RewardConfig, ServerConfig, Source, dotted_fields
from lightrft_like.config.base import Section
from lightrft_like.config.defaults import described_defaults
from lightrft_like.config.inference import EvalOptions
from lightrft_like.config.secrets import SecretUrl
from lightrft_like.config.sweep import SweepSection

project = html_title = "lightrft_like"
release = lightrft_like.__version__
extensions = ["myst_parser"]
myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 3
html_theme = "furo"
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_show_copyright = False

_BOUNDS = {annotated_types.Gt: ">", annotated_types.Ge: "≥", annotated_types.Lt: "<", annotated_types.Le: "≤"}
_NAMES = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "true or false",
    dict: "mapping",
    types.NoneType: "null",
    SecretUrl: "URL",
}


def accepted(kind, constraints=()):
    """A type, in words."""
    if kind is JsonValue or kind is typing.Any:
        return "any value"
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return accepted(arguments[0], [own for item in arguments[1:] for own in getattr(item, "metadata", [item])])
    if origin is typing.Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(accepted(own, () if own is types.NoneType else constraints) for own in arguments)
    if origin is tuple:
        return "list" if arguments[-1] is ... else f"{len(arguments)} numbers"
    bounds = [f" {_BOUNDS[type(c)]} {getattr(c, type(c).__name__.lower())}" for c in constraints if type(c) in _BOUNDS]
    return _NAMES[origin or kind] + ",".join(bounds)


def table(title, section, prefix):
    lines = [f"## {title}", "", "| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
    for key, field in dotted_fields(section, prefix):
        default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
        default = described_defaults().get(key, default)
        meaning = " ".join(field.description.split()).replace("|", "\\|")
        lines.append(f"| `{key}` | {default} | {accepted(field.annotation, field.metadata)} | {meaning} |")
    return "\n".join(lines)


def reference():
    tables = []
    for name, field in Config.model_fields.items():
        if name == "rewards":
            tables.append(table("An entry of `rewards`", RewardConfig, ""))
        else:
            assert issubclass(field.annotation, Section)
            tables.append(table(f"`{name}`", field.annotation, f"{name}."))
        if name == "data":
            tables.append(table("A source of data", Source, ""))
    others = {"eval": EvalOptions, "sweep": SweepSection, "server": ServerConfig}
    return "\n\n".join(tables + [table(f"`{name}`", section, f"{name}.") for name, section in others.items()])


def setup(app):
    def add_reference(_, page, source):
        if page == "configuration":
            source[0] += "\n" + reference()

    app.connect("source-read", add_reference)
