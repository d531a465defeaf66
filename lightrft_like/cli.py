"""The `lightrft-like` command."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

import lightrft_like
from lightrft_like.config import Config, dotted_fields, load_config
from lightrft_like.errors import TrainingError, UserError

_TRAINERS: dict[str, tuple[Callable[[Config], object], str]] = {
    "train": (lightrft_like.train, "online reinforcement learning (GRPO, PPO)"),
    "sft": (lightrft_like.sft, "supervised fine-tuning"),
}
_FIELDS = dict(dotted_fields())


def main(argv: Sequence[str] | None = None) -> int:
    arguments, flags = _parser().parse_known_args(argv)
    try:
        if arguments.command in _TRAINERS:
            _TRAINERS[arguments.command][0](load_config(arguments.config or {}, _overrides(flags)))
        else:
            _export(_parser().parse_args(argv))
    except (UserError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    return 0


def _export(given: argparse.Namespace) -> None:
    from lightrft_like.tools.export import export

    export(given.checkpoint, given.output, given.best, given.ema, not given.no_merge, given.base)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightrft-like", description=lightrft_like.__doc__)
    parser.add_argument("--version", action="version", version=lightrft_like.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    settings = "\n".join(
        f"  --{key}{'' if field.is_required() else f' (default: {field.default})'}\n      {field.description}"
        for key, field in _FIELDS.items()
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
    export = commands.add_parser("export", help="turn a checkpoint into a transformers folder")
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its latest")
    export.add_argument("output", type=Path, help="a new folder")
    export.add_argument("--best", action="store_true", help="the run's checkpoint with the best evaluation")
    export.add_argument("--ema", action="store_true", help="the moving average of the weights")
    export.add_argument("--no-merge", action="store_true", help="the LoRA adapter alone")
    export.add_argument("--base", metavar="MODEL", help="where model.path is now, if it has moved")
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
        if key in overrides and key in _FIELDS and _FIELDS[key].default == ():
            raise UserError(f'--{key} is given twice; give a list, as in --{key} \'["a", "b"]\'')
        overrides[key] = _value(key, text)
    return overrides


def _value(key: str, text: str) -> Any:
    """Free text stays as typed (YAML would read '####' as a comment); lists, mappings and numbers are YAML."""
    field = _FIELDS.get(key)
    if text == "null":
        return None
    if field and (field.annotation in (str, str | None) or (field.default == () and text[:1] not in "[{")):
        return text
    if key == "rollout.stop" and not re.match(r"""\[\s*["'\]]""", text):  # [END] is a stop string, not a list
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"--{key}: {error}") from None
