"""The list of settings in a command's --help."""

import textwrap
from collections.abc import Mapping

from pydantic.fields import FieldInfo

from lightrft_like.config.base import Section
from lightrft_like.config.commands import CommandConfig, TrainerConfig
from lightrft_like.config.defaults import described_defaults
from lightrft_like.config.describing import allowed_values, default_value, meaning
from lightrft_like.config.loading import dotted_fields


def settings_help(root: type[Section], width: int) -> str:
    """The settings that a command uses, by section, each with its allowed values, its default and its meaning."""
    defaults = described_defaults(root.command) if issubclass(root, TrainerConfig) else {}
    fields = dict(dotted_fields(root))
    if issubclass(root, CommandConfig):
        fields = {key: field for key, field in fields.items() if root.uses(key)}

    paragraphs = []
    for section, section_field in root.model_fields.items():
        keys = [key for key in fields if key.partition(".")[0] == section]
        if keys:
            is_one_setting = keys == [section]  # its meaning then stands below its flag
            title = f"{section}:" if is_one_setting else f"{section}: {meaning(section_field)}"
            lines = [_setting_help(key, fields[key], defaults, width) for key in keys]
            paragraphs.append("\n".join([title.rstrip(), *lines]))
    return "\n\n".join(paragraphs)


def _setting_help(key: str, field: FieldInfo, defaults: Mapping[str, str], width: int) -> str:
    default = "required"
    if not field.is_required():
        default = "default: " + defaults.get(key, default_value(field).strip('"'))
    values = allowed_values(field).replace("`, `", " | ").replace("`", "")
    flag = textwrap.fill(f"--{key} <{values}>  ({default})", width, initial_indent="  ", subsequent_indent="    ")
    return flag + "\n" + textwrap.fill(meaning(field), width, initial_indent=" " * 8, subsequent_indent=" " * 8)
