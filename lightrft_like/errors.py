"""Errors that are reported in a few lines, without a traceback."""

import difflib
import importlib.util
import re
from collections.abc import Iterable
from typing import Any

MASK = "**********"  # as pydantic shows a secret
_URLS = re.compile(r"(?<=[a-zA-Z0-9])://\S*[^\s'\"`,.:;)\]}]")  # without the punctuation that follows one


def masked_url(url: str) -> str:
    """Without its login and its query. It need not be valid, since a password may hold any character."""
    scheme, slashes, rest = url.partition("://")
    if not slashes:
        scheme, rest = "", url
    login, at, location = rest.rpartition("@")
    if re.search("[?#]", login):  # either the password holds a '?', or the query holds an '@'
        return f"{scheme}{slashes}{MASK}"
    location = re.sub("([?#]).+", rf"\1{MASK}", location, flags=re.DOTALL)
    return f"{scheme}{slashes}{MASK if at else ''}{at}{location}"


class ReportedError(Exception):
    """Its message may quote the user's input, so any URL in it loses its login and its query."""

    def __init__(self, message: str = "") -> None:
        super().__init__(_URLS.sub(lambda url: masked_url(url[0]), str(message)))


class UserError(ReportedError):
    """A mistake in the configuration or the data. The message names the key, file or row."""


class TrainingError(ReportedError):
    """The run stopped itself, because going on would have trained on something wrong."""


class Exhausted(TrainingError):
    """Dynamic sampling found nothing to learn from."""


class Interrupted(SystemExit):
    """A signal stopped the run, which has saved its last whole step. The status is the shell's: 128 + signal."""


def require_extra(module: str, key: str, extra: str) -> None:
    """`key` is the setting that needs the module, and `extra` is the optional dependency group that installs it."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{key} needs {module}; in the project's folder, run: pip install '.[{extra}]'")


def import_extra(module: str, key: str, extra: str) -> Any:
    require_extra(module, key, extra)
    return importlib.import_module(module)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, if a known word is close to this one."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
