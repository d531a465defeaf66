"""Sphinx's settings, and the two reference pages that are made from the source.

The tables of settings are added to configuration.md when the manual is built. The reference of the Python API is part
of api.md, so that it can be read without building; `python docs/conf.py` writes it anew.
"""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import lightrft_like
from lightrft_like.config import Config, RewardConfig, ServerConfig, Source, dotted_fields
from lightrft_like.config.defaults import described_defaults
from lightrft_like.config.describing import allowed_values, default_value, meaning
from lightrft_like.config.inference import EvalOptions
from lightrft_like.config.rewards import REWARD_KINDS
from lightrft_like.config.sweep import SweepSection

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS))

project = html_title = "lightrft_like"
release = lightrft_like.__version__
extensions = ["myst_parser", "plain_markdown"]
myst_heading_anchors = 3
html_theme = "furo"
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_show_copyright = False

_GENERATED_FROM_HERE = "<!-- `python docs/conf.py` writes the rest of this page from the docstrings. -->\n"
_TRAINERS = ("train", "sft", "dpo", "reward", "ilql")
_API = (*_TRAINERS, "evaluate", "generate", "load_config", "Config", "rewards.get", "UserError", "TrainingError")
_DOCSTRING_SECTION = re.compile(r"^(Args|Returns|Raises):\n((?: .*\n?)+)", re.MULTILINE)


def settings_table(title, fields):
    lines = [f"## {title}", "", "| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
    for key, field in fields:
        default = "required" if field.is_required() else f"`{default_value(field)}`"
        cells = [f"`{key}`", described_defaults().get(key, default), allowed_values(field), meaning(field)]
        lines.append(table_row(cells))
    return "\n".join(lines)


def table_row(cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def reward_tables():
    tables = [settings_table("An entry of `rewards`", dotted_fields(RewardConfig))]
    for name, kind in REWARD_KINDS.items():
        further = [(key, field) for key, field in dotted_fields(kind) if key not in RewardConfig.model_fields]
        tables.append(settings_table(f"Further keys of the reward `{name}`", further))
    return tables


def reference():
    """A table for each section of the configuration."""
    sections = {name: field.annotation for name, field in Config.model_fields.items()}
    sections |= {"eval": EvalOptions, "sweep": SweepSection, "server": ServerConfig}
    tables = []
    for name, section in sections.items():
        if name == "rewards":
            tables += reward_tables()
        else:
            tables.append(settings_table(f"`{name}`", dotted_fields(section, f"{name}.")))
        if name == "data":
            tables.append(settings_table("A source of data", dotted_fields(Source)))
    return "\n\n".join(tables)


def signature(name, function):
    """Without annotations, since the table of arguments says in words what each takes."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    line = f"lightrft_like.{name}{inspect.Signature(parameters)}"
    return "```text\n" + textwrap.fill(line, 88, subsequent_indent="    ") + "\n```"


def docstring_section(match):
    """An `Args:`, `Returns:` or `Raises:` block of a docstring, as Markdown."""
    title = match[1]
    items = [" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(match[2]).strip())]
    if title == "Returns":
        return f"**Returns:** {' '.join(items)}\n"
    header = "| Argument | Meaning |" if title == "Args" else "| Raises | When |"
    rows = [table_row([f"`{name}`", text]) for name, text in (item.split(": ", 1) for item in items)]
    return "\n".join([header, "|---|---|", *rows]) + "\n"


def api_entry(name):
    member = lightrft_like
    for part in name.split("."):
        member = getattr(member, part)
    parts = [f"## `{name}`"]
    if inspect.isfunction(member):
        parts.append(signature(name, member))
    parts.append(_DOCSTRING_SECTION.sub(docstring_section, inspect.getdoc(member)).strip())
    return "\n\n".join(parts)


def with_api_reference(page):
    introduction = page.partition(_GENERATED_FROM_HERE)[0]
    return introduction + _GENERATED_FROM_HERE + "\n" + "\n\n".join(map(api_entry, _API)) + "\n"


def setup(app):
    def add_reference(_, page, source):
        if page == "configuration":
            source[0] += "\n" + reference()
        elif page == "api":
            source[0] = with_api_reference(source[0])

    app.connect("source-read", add_reference)


if __name__ == "__main__":
    api_page = DOCS / "api.md"
    api_page.write_text(with_api_reference(api_page.read_text(encoding="utf-8")), encoding="utf-8")
