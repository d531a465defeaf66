"""Ending a job early: after a signal or a failure, all ranks stop together, and one of them reports why.

A checkpoint is written by all ranks, so they have to stop at the same point. They agree on it in `World.gather`.

After a signal (SIGTERM or Ctrl-C) to any rank:

1. The handler notes it in `StopRequest.signal`, and `PeerMonitor` passes it on to the other ranks.
2. Work that changes no weights, such as sampling and scoring, is dropped by raising `Abandoned` in it.
3. `World.raise_if_interrupted` raises `Interrupted` on all ranks, and the training loop saves the last whole step.
   If the step has already changed the weights, it is finished first.

After an exception on one rank:

1. The training loop calls `World.stop_together`, which makes the other ranks drop their work as after a signal.
2. The failed rank sends a failure marker to their next `World.gather`, which raises `PeerFailed` there.
3. All ranks save, unless one has weights that belong to no whole step.
4. The first rank that failed reports its error. The others exit silently (`_reported_once` in world.py).

A rank that is stuck in a model's collective never reaches step 2. Its `PeerMonitor` ends it after step 4.
"""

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
# How long a failed rank waits for the others. If it has left them in a model's collective, they never come.
WAIT_FOR_PEERS_SECONDS = 120.0
# How long the other ranks delay their exit. torchrun kills all ranks once one exits, and the error must be printed.
GRACE_SECONDS = 3.0
_job_numbers = itertools.count()  # a script may run several jobs, and each needs its own keys in the store


class Abandoned(BaseException):
    """Raised in work that may be dropped, such as a rollout. A reward's `except Exception` cannot swallow it."""


class PeerFailed(SystemExit):
    """Another rank has failed, and will report why."""


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Runs a collective that the other ranks may never join, so that the caller can wait with a timeout.

    It uses a daemon thread, since an executor's thread would keep the process from exiting.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="stopping", daemon=True).start()
    return outcome


class StopRequest:
    """This rank's state in the protocol above."""

    def __init__(self) -> None:
        self.signal = 0  # the number of the signal that asked this rank to stop, or 0
        self.listening = False  # our signal handlers are installed
        self.in_interruptible_work = False  # a signal raises `Abandoned` in the main thread at once
        self.weights_changed = False  # the step has updated weights, so it has to finish before they can be saved
        self.all_ranks_stopped = False  # they have stopped at the same point, so they can still call collectives

    def request(self) -> None:
        """As a signal would, this makes every rank drop its sampling and scoring."""
        self.signal = self.signal or signal.SIGTERM

    @contextmanager
    def listen(self) -> Iterator[None]:
        """Handles SIGINT and SIGTERM inside the block. Python allows that only on the main thread."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        self.listening = True
        try:
            yield
        finally:
            self.listening = False
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = number
        if self.in_interruptible_work:
            self.in_interruptible_work = False
            raise Abandoned


class PeerMonitor:
    """A thread that passes signals and failures between the ranks, through torchrun's key-value store.

    Unlike a collective, that works while the main thread is busy or stuck.
    """

    def __init__(self, stop: StopRequest) -> None:
        address = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        prefix = f"lightrft_like/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_job_numbers)}"
        self._store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=60)))
        self._stop = stop
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def first_to_fail(self) -> bool:
        """Records that this rank has failed. A rank that is not the first waits, so that the first can report."""
        try:
            is_first = self._store.add("failures", 1) == 1
        except dist.DistError:  # without the store, a repeated report is better than none
            return True
        if not is_first:
            time.sleep(GRACE_SECONDS)
        return is_first

    def _run(self) -> None:
        last_words = ""
        try:
            while not self._some_rank_failed():
                self._relay_signal()
                if self._closed.wait(_POLL_SECONDS):
                    return
        except dist.DistError:  # a killed torchrun leaves its ranks behind, and they would keep the folder locked
            last_words = "error: the launcher has gone, so this rank stops\n"
        # The job cannot go on. If the main thread does not leave it soon, it is stuck, and the process is ended.
        if not self._closed.wait(GRACE_SECONDS):
            os.write(2, last_words.encode())
            os._exit(1)

    def _some_rank_failed(self) -> bool:
        return self._store.add("failures", 0) > 0  # adding 0 reads the counter, where `get` would wait for the key

    def _relay_signal(self) -> None:
        """Publishes this rank's signal, or turns another rank's into a SIGTERM for our main thread."""
        if self._stop.signal:
            self._store.set("stop", "")
        elif self._stop.listening and self._store.check(["stop"]):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
