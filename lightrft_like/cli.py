"""The `lightrft-like` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

import yaml

import lightrft_like
from lightrft_like.config import Config, dotted_fields, load_config
from lightrft_like.errors import TrainingError, UserError

_TRAINERS: dict[str, tuple[Callable[[Config], object], str]] = {
    "train": (lightrft_like.train, "online reinforcement learning (GRPO, PPO)"),
    "sft": (lightrft_like.sft, "supervised fine-tuning"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments, flags = _parser().parse_known_args(argv)
    try:
        _TRAINERS[arguments.command][0](load_config(arguments.config or {}, _overrides(flags)))
    except (UserError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightrft-like", description=lightrft_like.__doc__)
    parser.add_argument("--version", action="version", version=lightrft_like.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    settings = "\n".join(
        f"  --{key}{'' if field.is_required() else f' (default: {field.default})'}\n      {field.description}"
        for key, field in dotted_fields()
    )
    for name, (_, summary) in _TRAINERS.items():
        command = commands.add_parser(
            name,
            help=summary,
            usage="%(prog)s [--config FILE] [--section.key VALUE ...]",
            epilog=f"settings:\n{settings}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("--config", metavar="FILE", help="a YAML file; flags override it")
    return parser


def _overrides(flags: list[str]) -> dict[str, Any]:
    overrides = {}
    words = iter(flags)
    for word in words:
        if not word.startswith("--"):
            raise UserError(f"unexpected argument '{word}'; settings are given as --section.key VALUE")
        key, equals, inline = word[2:].partition("=")
        text = inline if equals else next(words, None)
        if text is None or (not equals and text.startswith("--")):
            raise UserError(f"--{key} needs a value")
        overrides[key] = _value(key, text)
    return overrides


def _value(key: str, text: str) -> Any:
    """Free text stays as typed (YAML would read '####' as a comment); lists, mappings and numbers are YAML."""
    field = dict(dotted_fields()).get(key)
    if text == "null":
        return None
    if field and (field.annotation in (str, str | None) or (field.default == () and text[:1] not in "[{")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"--{key}: {error}") from None
