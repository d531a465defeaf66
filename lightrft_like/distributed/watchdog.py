"""Telling a small process what this rank is doing, so that it can name a stuck reward, tool or phase in the log.

That process also kills the rank if a user's function keeps it from obeying a signal. See watchdog_process.py.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any, Literal

from lightrft_like.distributed import watchdog_process

LIMITS = watchdog_process.Limits()
_numbers = itertools.count()
_current: "_Connection | None" = None


class _Connection:
    def __init__(self, rank: int) -> None:
        signals, self.signal_pipe = os.pipe()
        os.set_blocking(self.signal_pipe, False)
        arguments = json.dumps([os.getpid(), rank, signals, asdict(LIMITS)])
        command = [sys.executable, "-I", "-S", watchdog_process.__file__, arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[signals])
        os.close(signals)
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, args=[threading.get_ident()], name="heartbeat", daemon=True)
        self._heart.start()

    def send(self, *message: Any) -> None:
        """One short write to a pipe is atomic, so threads need no lock."""
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # a call that was left behind may end after the watchdog has
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def _beat(self, thread: int) -> None:
        while not self._closed.wait(LIMITS.heartbeat):
            self.send("heartbeat", _place_of(thread))

    def close(self) -> None:
        self._closed.set()
        self._heart.join()
        self._process.kill()
        self._process.communicate()
        os.close(self.signal_pipe)


def _place_of(thread: int) -> str:
    frame = sys._current_frames()[thread]
    return f"{frame.f_code.co_filename[-200:]}:{frame.f_lineno}, in {frame.f_code.co_name}"


@contextmanager
def running(rank: int) -> Iterator[None]:
    global _current
    outer, connection = _current, _Connection(rank)
    with ExitStack() as cleanup:
        cleanup.callback(connection.close)
        if threading.current_thread() is threading.main_thread():
            # Python's C handler writes each signal's number there, and needs no GIL for that.
            cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(connection.signal_pipe))
        _current = connection
        try:
            with activity("phase", "reading or writing files"):  # all that has no phase of its own
                yield
        finally:
            _current = outer


@contextmanager
def activity(kind: Literal["phase", "call", "main call", "wait"], name: str) -> Iterator[None]:
    """The start and the end of any activity count as progress of the phases around it."""
    connection, number = _current, next(_numbers)
    if connection:
        connection.send("begin", number, kind, name[:200])
    try:
        yield
    finally:
        if connection:
            connection.send("end", number)


def _detach_forked_child() -> None:
    """A reward may fork workers, and a SIGTERM for one of those is none for the rank."""
    global _current
    if _current:
        _current = None
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_detach_forked_child)
