"""The terminal: a live bar, and a line per step that also reads well in a log file."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SHOWN = ("reward", "loss", "kl", "eval/reward", "eval/loss", "eval/accuracy")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        _console.print(f"{'warning: ' * warning}{record.getMessage()}", style="yellow" if warning else None)


@contextmanager
def messages_shown(shown: bool) -> Iterator[None]:
    logger = logging.getLogger("lightrft_like")
    # A program that has set up logging gets the messages there.
    handler = logging.NullHandler() if logging.getLogger().handlers else _Handler()
    with ExitStack() as cleanup:
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO if shown else logging.ERROR)
        cleanup.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        if transformers.logging.is_progress_bar_enabled():
            cleanup.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        yield


class Display:
    def __init__(self, step: int, last_step: int, shown: bool) -> None:
        self.shown = shown
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=_console, transient=True, disable=not (shown and _console.is_terminal))
        self._task = self.bar.add_task("", total=last_step, completed=step)
        self._seconds: deque[float] = deque(maxlen=20)

    def show(self, record: Mapping[str, Any], last_step: int) -> None:
        """`last_step` may change in a run whose steps use a varying number of rows."""
        parts = [f"{name} {record[name]:.4g}" for name in _SHOWN if record.get(name) is not None]
        if "step_seconds" in record:
            self._seconds.append(record["step_seconds"])
            left = (last_step - record["step"]) * sum(self._seconds) / len(self._seconds)
            parts += [f"{record['tokens_per_second']:.0f} tokens/s", f"{timedelta(seconds=round(left))} left"]
        self.bar.update(self._task, total=last_step, completed=record["step"], description="  ".join(parts))
        if self.shown:
            _console.print(f"step {record['step']}/{last_step}  {'  '.join(parts)}")
