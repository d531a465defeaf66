"""The `lightrft-like` command. A tool is imported only once its input has passed, since torch takes seconds."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from pydantic.fields import FieldInfo

import lightrft_like
from lightrft_like.api import run_trainer
from lightrft_like.config import Config, ConfigLike, ServeConfig, dotted_fields, load_config
from lightrft_like.config.base import Section
from lightrft_like.config.commands import TRAINER_CONFIGS, likely_command
from lightrft_like.config.help import settings_help
from lightrft_like.config.inference import ChatConfig, EvalConfig, load_inference
from lightrft_like.config.loading import load
from lightrft_like.config.parsing import parse_yaml
from lightrft_like.config.run_folders import run_of
from lightrft_like.config.secrets import handed_over
from lightrft_like.config.sweep import SweepConfig
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.rewards.loading import resolve
from lightrft_like.runs.text import printable
from lightrft_like.tools.terminal import summary_lines
from lightrft_like.trainers.plans import make_plan

Overrides = dict[str, Any]  # by dotted key
_DOCTOR_PROMPTS = 4
_MAX_HELP_WIDTH = 120


def _train(args: argparse.Namespace, overrides: Overrides) -> None:
    run_trainer(args.command, load_config(args.config or {}, handed_over() | overrides))


def _eval(args: argparse.Namespace, overrides: Overrides) -> None:
    result = lightrft_like.evaluate(args.config or {}, overrides=overrides)
    if os.environ.get("RANK", "0") == "0":
        print(*summary_lines(result.summary), printable(f"\nThe results are in {result.output_dir}."), sep="\n")


def _chat(args: argparse.Namespace, overrides: Overrides) -> None:
    run = run_of(overrides["model.path"]) if overrides.get("model.path") else None
    stored_config: ConfigLike = run / "config.yaml" if run else {}
    inference = load_inference("chat", args.config or stored_config, overrides)

    from lightrft_like.tools.chat import chat

    chat(inference)


def _doctor(args: argparse.Namespace, overrides: Overrides) -> None:
    plan = None  # without a job, it only shows what is installed
    if args.config or overrides or args.trainer or args.ranks or args.prompts is not None:
        config = load_config(args.config or {}, overrides)
        plan = make_plan(args.trainer or likely_command(config), config)

    from lightrft_like.tools.doctor import doctor

    doctor(plan, not args.trainer, args.ranks, _DOCTOR_PROMPTS if args.prompts is None else args.prompts)


def _sweep(args: argparse.Namespace, overrides: Overrides) -> None:
    config = load(SweepConfig, args.config or {}, overrides)

    from lightrft_like.tools.sweep import sweep

    sweep(config)


def _serve(args: argparse.Namespace, overrides: Overrides) -> None:
    config = load(ServeConfig, args.config or {}, overrides)
    rewards = resolve(config.rewards)

    from lightrft_like.tools.serve import serve

    serve(config, rewards)


def _report(args: argparse.Namespace) -> None:
    from lightrft_like.tools.report import report

    print(printable(str(report(args.runs, args.output))))


def _export(args: argparse.Namespace) -> None:
    from lightrft_like.tools.export import export

    export(
        args.checkpoint, args.output, args.best, args.ema, not args.no_merge, args.base, args.dtype, args.push_to_hub
    )


class _Command(NamedTuple):
    """One that takes --config and dotted settings."""

    run: Callable[[argparse.Namespace, Overrides], None]
    root: type[Section]
    summary: str
    usage: str = ""  # of its further arguments
    positional_key: str | None = None  # the setting whose value may stand without its flag


_COMMANDS = {name: _Command(_train, root, root.summary) for name, root in TRAINER_CONFIGS.items()} | {
    "doctor": _Command(
        _doctor,
        Config,
        "show what is installed, and check a job before it runs",
        usage="[--command NAME] [--ranks N] [--prompts N] ",
    ),
    "eval": _Command(_eval, EvalConfig, EvalConfig.summary),
    "chat": _Command(_chat, ChatConfig, ChatConfig.summary, usage="MODEL_OR_RUN ", positional_key="model.path"),
    "sweep": _Command(_sweep, SweepConfig, "search over settings"),
    "serve-reward": _Command(_serve, ServeConfig, "serve rewards over HTTP"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a run stopped itself, 2 for a mistake in its input, and 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser(argv[0] if argv else None)
    args, setting_words = parser.parse_known_args(argv)
    try:
        if command := _COMMANDS.get(args.command):
            fields = dict(dotted_fields(command.root))
            command.run(args, _overrides(setting_words, fields, command.positional_key))
        else:
            args.run(parser.parse_args(argv))  # it takes no settings, so any further word is a mistake
    except (UserError, TrainingError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser(chosen_command: str | None) -> argparse.ArgumentParser:
    """Only the chosen command gets its list of settings, since only its --help can be shown."""
    parser = argparse.ArgumentParser(prog="lightrft-like", description=lightrft_like.__doc__)
    parser.add_argument("--version", action="version", version=lightrft_like.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    help_width = min(shutil.get_terminal_size().columns, _MAX_HELP_WIDTH)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage=f"%(prog)s {command.usage}[--config FILE] [--section.key VALUE ...]",
            epilog=settings_help(command.root, help_width) if name == chosen_command else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.add_argument("--config", metavar="FILE", help="a YAML file; flags override it")
    _add_doctor_arguments(subparsers.choices["doctor"])
    _add_report_arguments(
        subparsers.add_parser("report", help="write one page of curves and samples for one or several runs")
    )
    _add_export_arguments(subparsers.add_parser("export", help="turn a checkpoint into a transformers folder"))
    return parser


def _add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes the settings of the job's own command; see `lightrft-like train --help`, for example."
    parser.add_argument(
        "--command", dest="trainer", choices=TRAINER_CONFIGS, help="default: what the settings and the data suggest"
    )
    parser.add_argument("--ranks", type=_count, metavar="N", help="for the memory estimate; default: the GPUs here")
    parser.add_argument(
        "--prompts", type=_count, metavar="N", help=f"to sample from (default: {_DOCTOR_PROMPTS}); 0 loads no weights"
    )


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_report)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--output", type=Path, metavar="FILE", help="where the page goes")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_export)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its latest")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--best", action="store_true", help="the run's checkpoint with the best evaluation")
    parser.add_argument("--ema", action="store_true", help="the moving average of the weights")
    parser.add_argument("--no-merge", action="store_true", help="the LoRA adapter alone")
    parser.add_argument("--base", metavar="MODEL", help="where model.path is now, if it has moved")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the exported weights (default: fp32)"
    )
    parser.add_argument("--push-to-hub", metavar="ID", help="also upload the folder to this repository of the Hub")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not '{text}'")
    return int(text)


def _overrides(arguments: list[str], fields: Mapping[str, FieldInfo], positional_key: str | None) -> Overrides:
    """Read `--section.key VALUE` and `--section.key=VALUE`. A word without a flag is the value of `positional_key`."""
    overrides: Overrides = {}
    words = iter(arguments)
    for word in words:
        if not word.startswith("--"):
            if positional_key is None or positional_key in overrides:
                is_file = Path(word).suffix and os.path.exists(word)  # as when the shell has expanded a glob
                hint = ", and a glob goes in quotes" if is_file else ""
                raise UserError(f"unexpected argument '{word}'; settings are given as --section.key VALUE{hint}")
            word = f"--{positional_key}={word}"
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
    return parse_yaml(text, f"--{key}")
