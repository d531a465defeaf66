"""Errors that are reported in a few lines, without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable
from typing import Any


class UserError(Exception):
    """A mistake in the configuration or the data. The message names the key, file or row."""


class TrainingError(Exception):
    """The run stopped itself, because going on would have trained on something wrong."""


class Exhausted(TrainingError):
    """Dynamic sampling found nothing to learn from. All ranks raise it together, so the run is saved."""


class Interrupted(SystemExit):
    """A signal stopped the run, which has saved its last whole step. The status is the shell's: 128 + signal."""


def require_extra(module: str, key: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{key} needs {module}; in the project's folder, run: pip install '.[{extra}]'")


def import_extra(module: str, key: str, extra: str) -> Any:
    require_extra(module, key, extra)
    return importlib.import_module(module)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
