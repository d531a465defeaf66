"""The `lightrft-like` command."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml
from pydantic.fields import FieldInfo

import lightrft_like
from lightrft_like.config import Config, ServeConfig, dotted_fields
from lightrft_like.config.base import Section
from lightrft_like.config.loading import load
from lightrft_like.config.root import UNUSED_BY
from lightrft_like.config.sweep import SweepConfig
from lightrft_like.errors import TrainingError, UserError


def _serve(config: ServeConfig) -> None:
    from lightrft_like.tools.serve import serve

    serve(config)


def _sweep(config: SweepConfig) -> None:
    from lightrft_like.tools.sweep import sweep

    sweep(config)


# Those that take --config and dotted settings.
_COMMANDS: dict[str, tuple[Callable[[Any], object], type[Section], str]] = {
    "train": (lightrft_like.train, Config, "online reinforcement learning (GRPO, PPO and their relatives)"),
    "sft": (lightrft_like.sft, Config, "supervised fine-tuning"),
    "dpo": (lightrft_like.dpo, Config, "direct preference optimisation"),
    "reward": (lightrft_like.reward, Config, "train a scalar reward model"),
    "ilql": (lightrft_like.ilql, Config, "offline reinforcement learning from scored samples"),
    "sweep": (_sweep, SweepConfig, "search over settings"),
    "serve-reward": (_serve, ServeConfig, "serve rewards over HTTP"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments, flags = _parser().parse_known_args(argv)
    try:
        if arguments.command in _COMMANDS:
            run, root, _ = _COMMANDS[arguments.command]
            run(load(root, arguments.config or {}, _overrides(flags, dict(dotted_fields(root)))))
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
    for name, (_, root, summary) in _COMMANDS.items():
        settings = "\n".join(
            f"  --{key}{'' if field.is_required() else f' (default: {field.default})'}\n      {field.description}"
            for key, field in dotted_fields(root)
            if not key.startswith(UNUSED_BY.get(name, ()))
        )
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


def _overrides(flags: list[str], fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    overrides = {}
    words = iter(flags)
    for word in words:
        if not word.startswith("--"):
            raise UserError(f"unexpected argument '{word}'; settings are given as --section.key VALUE")
        key, equals, inline = word[2:].partition("=")
        text = inline if equals else next(words, None)
        if text is None or (not equals and text.startswith("--")):
            raise UserError(f"--{key} needs a value")
        if key in overrides and key in fields and _is_list(fields[key]):
            raise UserError(f'--{key} is given twice; give a list, as in --{key} \'["a", "b"]\'')
        overrides[key] = _value(key, text, fields.get(key))
    return overrides


def _is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is tuple


def _value(key: str, text: str, field: FieldInfo | None) -> Any:
    """Free text stays as typed (YAML would read '####' as a comment); lists, mappings and numbers are YAML."""
    if text == "null":
        return None
    if field and (field.annotation in (str, str | None) or (_is_list(field) and text[:1] not in "[{")):
        return text
    if key == "rollout.stop" and not re.match(r"""\[\s*["'\]]""", text):  # [END] is a stop string, not a list
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"--{key}: {error}") from None
