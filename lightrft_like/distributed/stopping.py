"""Ending a job early: on a signal or a failure, all ranks stop together, and one of them reports it."""

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
_POLL_SECONDS = 0.25
# How long a rank that has failed waits for the others. If it left them in a model's collective, they never come.
WAIT_FOR_PEERS_SECONDS = 120.0
MEETING_SECONDS = WAIT_FOR_PEERS_SECONDS  # ALIAS
GRACE_SECONDS = 3.0  # for the first rank that failed to report it, before the launcher sees an exit and kills it
_jobs = itertools.count()


class Abandoned(BaseException):
    """Thrown into work that may be dropped, such as a rollout. No `except Exception` in a reward can swallow it."""


class PeerFailed(SystemExit):
    """Another rank has failed, and will report why."""


def in_thread(work: Callable[[], T]) -> Future[T]:
    """For a collective that may never return, since the other ranks may be unable to join it."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="stopping", daemon=True).start()
    return outcome


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self.listening = False
        self.at_once = False  # the main thread is in work that may be dropped
        self.weights_changed = False  # weights have changed in this step, so it has to finish before they are saved
        self.all_ranks_stopped = False  # all ranks have stopped at the same point, so they can still call collectives

    deferred = property(lambda s: s.weights_changed, lambda s, v: setattr(s, "weights_changed", v))  # ALIAS
    together = property(lambda s: s.all_ranks_stopped, lambda s, v: setattr(s, "all_ranks_stopped", v))  # ALIAS

    def request(self) -> None:
        """As a signal would, this makes every rank drop its sampling and scoring."""
        self.signal = self.signal or signal.SIGTERM

    @contextmanager
    def listen(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        self.listening = True
        try:
            yield
        finally:
            self.listening = False
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = number
        if self.at_once:
            self.at_once = False
            raise Abandoned


class Watch:
    """A side channel through the launcher's store, which works while a rank is busy or stuck in a collective."""

    def __init__(self, stop: StopRequest) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        prefix = f"lightrft_like/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_jobs)}"
        self._store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=60)))
        self._stop, self._closed = stop, threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def first_to_fail(self) -> bool:
        try:
            first = self._store.add("failures", 1) == 1
        except dist.DistError:
            return True
        if not first:
            time.sleep(GRACE_SECONDS)
        return first

    def _run(self) -> None:
        try:
            while not self._store.add("failures", 0):
                if self._stop.signal:
                    self._store.set("stop", "")
                elif self._stop.listening and self._store.check(["stop"]):
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                if self._closed.wait(_POLL_SECONDS):
                    return
            farewell = ""
        except dist.DistError:  # a killed torchrun leaves its ranks behind, and they would keep the folder locked
            farewell = "error: the launcher has gone, so this rank stops\n"
        if not self._closed.wait(GRACE_SECONDS):
            os.write(2, farewell.encode())
            os._exit(1)
