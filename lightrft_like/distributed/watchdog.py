"""The rank's side of the watchdog, a small process that names a stuck reward, tool or phase in the log.

The watchdog also kills the rank if a user's function keeps it from obeying a signal. It is in watchdog_process.py.

The rank writes these messages to the watchdog's standard input, as one JSON list per line:

- ["begin", id, kind, name] and ["end", id], around each `activity`.
- ["heartbeat", place], every second, with the line that the main thread is at. They stop while the GIL is held.

The numbers of the signals that the rank gets go through a second pipe.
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
_activity_ids = itertools.count()
_current: "_Connection | None" = None


class _Connection:
    """Starts the watchdog process, and a thread that sends it heartbeats."""

    def __init__(self, rank: int) -> None:
        read_end, self.signal_pipe = os.pipe()
        os.set_blocking(self.signal_pipe, False)
        arguments = json.dumps([os.getpid(), rank, read_end, asdict(LIMITS)])
        # -I and -S leave out the site packages, so that it starts in milliseconds.
        command = [sys.executable, "-I", "-S", watchdog_process.__file__, arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[read_end])
        os.close(read_end)
        self._closed = threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, args=[threading.get_ident()], name="heartbeat", daemon=True
        )
        self._heartbeat_thread.start()

    def send(self, *message: Any) -> None:
        """One short write to a pipe is atomic, so threads need no lock."""
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # a call that timed out may end after the watchdog has closed
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def _send_heartbeats(self, thread: int) -> None:
        while not self._closed.wait(LIMITS.heartbeat):
            self.send("heartbeat", _current_line(thread))

    def close(self) -> None:
        self._closed.set()
        self._heartbeat_thread.join()
        self._process.kill()
        self._process.communicate()
        os.close(self.signal_pipe)


def _current_line(thread: int) -> str:
    frame = sys._current_frames()[thread]
    return f"{frame.f_code.co_filename[-200:]}:{frame.f_lineno}, in {frame.f_code.co_name}"


@contextmanager
def running(rank: int) -> Iterator[None]:
    """Has a watchdog watch this process inside the block."""
    global _current
    outer = _current
    connection = _Connection(rank)
    with ExitStack() as cleanup:
        cleanup.callback(connection.close)
        if threading.current_thread() is threading.main_thread():
            # Python's C handler writes each signal's number there, and needs no GIL for that.
            previous_fd = signal.set_wakeup_fd(connection.signal_pipe)
            cleanup.callback(signal.set_wakeup_fd, previous_fd)
        _current = connection
        try:
            with activity("phase", "reading or writing files"):  # covers whatever has no phase of its own
                yield
        finally:
            _current = outer


@contextmanager
def activity(kind: Literal["phase", "call", "main call", "wait"], name: str) -> Iterator[None]:
    """Tells the watchdog what the rank is doing inside the block. `Activity` in watchdog_process.py has the kinds.

    The start and the end of any activity count as progress of the phases around it.
    """
    connection = _current
    activity_id = next(_activity_ids)
    if connection:
        connection.send("begin", activity_id, kind, name[:200])
    try:
        yield
    finally:
        if connection:
            connection.send("end", activity_id)


def _detach_forked_child() -> None:
    """A reward may fork workers, and a SIGTERM to one of them must not count as a signal to the rank."""
    global _current
    if _current:
        _current = None
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_detach_forked_child)
