"""Errors that are reported in a few lines, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the configuration or the data. The message names the key, file or row."""


class TrainingError(Exception):
    """The run stopped itself, because going on would have trained on something wrong."""


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
