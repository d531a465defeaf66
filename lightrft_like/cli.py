"""The `lightrft-like` command."""

import argparse
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from pydantic.fields import FieldInfo

import lightrft_like
from lightrft_like.config import Config, ServeConfig, dotted_fields, load_config
from lightrft_like.config.base import Section
from lightrft_like.config.defaults import described_defaults
from lightrft_like.config.inference import EvalConfig, load_inference, run_of, unused_by
from lightrft_like.config.loading import load
from lightrft_like.config.parsing import parse_yaml
from lightrft_like.config.root import UNUSED_BY
from lightrft_like.config.secrets import handed_over
from lightrft_like.config.sweep import SweepConfig
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.rewards.loading import resolve
from lightrft_like.tools.terminal import printable, summary_lines
from lightrft_like.trainers.plans import TRAINERS, likely_command, make_plan

Flags = dict[str, Any]


def _tool(name: str) -> Callable[..., Any]:
    """Imported once its input has passed, since that takes seconds."""
    return pkgutil.resolve_name(f"lightrft_like.tools.{name}:{name}")


def _train(given: argparse.Namespace, flags: Flags) -> None:
    getattr(lightrft_like, given.command)(load_config(given.config or {}, handed_over() | flags))


def _eval(given: argparse.Namespace, flags: Flags) -> None:
    result = lightrft_like.evaluate(given.config or {}, overrides=flags)
    if os.environ.get("RANK", "0") == "0":
        print(*summary_lines(result.summary), printable(f"\nThe results are in {result.output_dir}."), sep="\n")


def _chat(given: argparse.Namespace, flags: Flags) -> None:
    run = run_of(flags["model.path"]) if flags.get("model.path") else None
    inference = load_inference("chat", given.config or (run / "config.yaml" if run else {}), flags)
    _tool("chat")(inference)


def _doctor(given: argparse.Namespace, flags: Flags) -> None:
    plan = None
    if given.config or flags or given.trainer or given.ranks or given.prompts is not None:
        config = load_config(given.config or {}, flags)
        plan = make_plan(given.trainer or likely_command(config), config)
    _tool("doctor")(plan, not given.trainer, given.ranks, 4 if given.prompts is None else given.prompts)


def _sweep(given: argparse.Namespace, flags: Flags) -> None:
    config = load(SweepConfig, given.config or {}, flags)
    _tool("sweep")(config)


def _serve(given: argparse.Namespace, flags: Flags) -> None:
    config = load(ServeConfig, given.config or {}, flags)
    rewards = resolve(config.rewards)
    _tool("serve")(config, rewards)


# Those that take --config and dotted settings.
_COMMANDS: dict[str, tuple[Callable[[argparse.Namespace, Flags], None], type[Section], str]] = {
    "train": (_train, Config, "online reinforcement learning (GRPO, PPO and their relatives)"),
    "sft": (_train, Config, "supervised fine-tuning"),
    "dpo": (_train, Config, "direct preference optimisation"),
    "reward": (_train, Config, "train a scalar reward model"),
    "ilql": (_train, Config, "offline reinforcement learning from scored samples"),
    "doctor": (_doctor, Config, "show what is installed, and check a job before it runs"),
    "eval": (_eval, EvalConfig, "accuracy, pass@k and majority vote; pair accuracy of a reward model"),
    "chat": (_chat, EvalConfig, "talk to a model or to a run's result"),
    "sweep": (_sweep, SweepConfig, "search over settings"),
    "serve-reward": (_serve, ServeConfig, "serve rewards over HTTP"),
}
_USAGE = {"chat": "MODEL_OR_RUN ", "doctor": "[--command NAME] [--ranks N] [--prompts N] "}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    given, words = parser.parse_known_args(argv)
    try:
        if given.command in _COMMANDS:
            run, root, _ = _COMMANDS[given.command]
            run(given, _overrides(words, dict(dotted_fields(root)), "model.path" if given.command == "chat" else None))
        elif (given := parser.parse_args(argv)).command == "report":
            print(printable(str(_tool("report")(given.runs, given.output))))
        else:
            # HOOK: dtype=given.dtype, push_to_hub=given.push_to_hub
            _tool("export")(given.checkpoint, given.output, given.best, given.ema, not given.no_merge, given.base)
    except (UserError, TrainingError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not '{text}'")
    return int(text)


def _setting_help(key: str, field: FieldInfo, default: Any) -> str:
    shown = "" if field.is_required() else f" (default: {default})"
    return f"  --{key}{shown}\n      {field.description}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightrft-like", description=lightrft_like.__doc__)
    parser.add_argument("--version", action="version", version=lightrft_like.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    unused = UNUSED_BY | {name: unused_by(name) for name in ("eval", "chat")}
    for name, (_, root, summary) in _COMMANDS.items():
        defaults = described_defaults(name)
        settings = "\n".join(
            _setting_help(key, field, defaults.get(key, field.default))
            for key, field in dotted_fields(root)
            if not key.startswith(unused.get(name, ()))
        )
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"%(prog)s {_USAGE.get(name, '')}[--config FILE] [--section.key VALUE ...]",
            epilog="settings: those of the job's own command" if name == "doctor" else f"settings:\n{settings}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("--config", metavar="FILE", help="a YAML file; flags override it")
    doctor = commands.choices["doctor"]
    doctor.add_argument("--command", dest="trainer", choices=TRAINERS, help="default: told by the settings and data")
    doctor.add_argument("--ranks", type=_count, metavar="N", help="for the memory estimate; default: the GPUs here")
    doctor.add_argument("--prompts", type=_count, metavar="N", help="to sample from (default: 4); 0 loads no weights")
    report = commands.add_parser("report", help="write one page of curves and samples for one or several runs")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    report.add_argument("--output", type=Path, metavar="FILE", help="where the page goes")
    export = commands.add_parser("export", help="turn a checkpoint into a transformers folder")
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its latest")
    export.add_argument("output", type=Path, help="a new folder")
    export.add_argument("--best", action="store_true", help="the run's checkpoint with the best evaluation")
    export.add_argument("--ema", action="store_true", help="the moving average of the weights")
    export.add_argument("--no-merge", action="store_true", help="the LoRA adapter alone")
    export.add_argument("--base", metavar="MODEL", help="where model.path is now, if it has moved")
    export.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the exported weights")
    export.add_argument("--push-to-hub", metavar="ID", help="also upload the folder to this repository of the Hub")
    return parser


def _overrides(flags: list[str], fields: Mapping[str, FieldInfo], bare: str | None) -> Flags:
    """A word without a flag is the value of the setting `bare`."""
    overrides: Flags = {}
    words = iter(flags)
    for word in words:
        if not word.startswith("--"):
            if bare is None or bare in overrides:
                hint = ", and a glob goes in quotes" if Path(word).suffix and os.path.exists(word) else ""
                raise UserError(f"unexpected argument '{word}'; settings are given as --section.key VALUE{hint}")
            word = f"--{bare}={word}"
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
