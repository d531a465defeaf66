"""The terminal: a live progress bar, and a line per step that also reads well in a log file."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean

import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from lightrft_like.runs.files import Record
from lightrft_like.runs.text import one_line, printable

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# The metrics of a step's line, with their formats. They are chosen to fit in 100 columns.
_ONLINE_METRICS = {
    "reward": "reward {:.3g}",
    "completion_length": "length {:.0f}",
    "truncated": "truncated {:.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.2g}",
    "grad_norm": "grad {:.2g}",
}
_OFFLINE_METRICS = {"loss": "loss {:.4g}", "accuracy": "accuracy {:.3g}", "grad_norm": "grad {:.3g}"}
_EVAL_METRICS = {name: name + " {:.4g}" for name in ("eval/reward", "eval/loss", "eval/accuracy")}

_STEPS_BETWEEN_SAMPLES = 20
_SAMPLE_CHARACTERS = 84  # of the prompt, and of the response
_TIMED_STEPS = 20  # the time left is estimated from this many of the latest steps


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            _console.print(f"warning: {message}", style="yellow")
        else:
            _console.print(message)


@contextmanager
def messages_shown(shown: bool) -> Iterator[None]:
    """Send this package's log to the terminal, and hide transformers' progress bars. Errors are always shown."""
    logger = logging.getLogger("lightrft_like")
    # A program that has set up logging gets the messages there.
    handler = logging.NullHandler() if logging.getLogger().handlers else _TerminalHandler()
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
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self.bar = Progress(*columns, console=_console, transient=True, disable=not (shown and _console.is_terminal))
        self._task = self.bar.add_task("", total=last_step, completed=step)
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._next_sample_step = 0

    def show(self, record: Record, last_step: int) -> None:
        """Show a line of metrics.jsonl. `last_step` may change in a run whose steps use a varying number of rows."""
        if not self.shown:
            return
        step = record["step"]
        prefix = f"step {step}/{last_step}"
        if "step_seconds" in record:  # the evaluation before the first step has no training metrics
            self._step_seconds.append(record["step_seconds"])
            seconds_left = (last_step - step) * fmean(self._step_seconds)
            speed = f"{record['tokens_per_second']:.0f} tokens/s"
            self.bar.update(self._task, total=last_step, completed=step, description=speed)
            if "completion_length" in record:
                parts = _formatted(record, _ONLINE_METRICS)  # no room for the speed, which comes with the samples
            else:
                parts = [*_formatted(record, _OFFLINE_METRICS), speed]
            _console.print("  ".join([prefix, *parts, f"{_duration(seconds_left)} left"]))
        if evaluation := _formatted(record, _EVAL_METRICS):
            _console.print("  ".join([prefix, *evaluation]))

    def show_sample(self, record: Record, trajectories: Sequence[Record]) -> None:
        """Now and then, show the speed of an online step, and the first of its samples if it has recorded any."""
        if not self.shown or "completion_length" not in record or record["step"] < self._next_sample_step:
            return
        self._next_sample_step = (record["step"] // _STEPS_BETWEEN_SAMPLES + 1) * _STEPS_BETWEEN_SAMPLES
        _console.print(f"  speed:     {record['tokens_per_second']:.0f} tokens/s")
        if trajectories:
            sample = trajectories[0]
            reward = "none" if sample["reward"] is None else f"{sample['reward']:.3g}"
            _console.print(f"  prompt:    {_excerpt(sample['prompt'], head=0)}")  # its start is often a system prompt
            _console.print(f"  response:  {_excerpt(sample['completion'], head=_SAMPLE_CHARACTERS // 2)}")
            _console.print(f"  its score: {reward}")


def _formatted(record: Record, formats: Mapping[str, str]) -> list[str]:
    return [form.format(record[name]) for name, form in formats.items() if record.get(name) is not None]


def _duration(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 2:
        return f"{seconds:.0f}s"
    return f"{minutes:.0f}m" if minutes < 120 else f"{minutes / 60:.1f}h"


def _excerpt(text: str, head: int) -> str:
    """On one line, so that a sample cannot pass for a line of the log. A long text keeps its `head` and its end."""
    line = one_line(text)
    if len(line) <= _SAMPLE_CHARACTERS:
        return line
    return f"{line[:head]}...{line[head - _SAMPLE_CHARACTERS :]}"
