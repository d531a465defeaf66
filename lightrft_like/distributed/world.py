"""This process's rank in the job, collectives on Python objects, and joining the job that torchrun started."""

import atexit
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightrft_like.distributed import stopping, watchdog
from lightrft_like.distributed.stopping import Abandoned, PeerFailed, PeerMonitor, StopRequest, in_thread
from lightrft_like.errors import Interrupted, ReportedError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")
_SILENT_WAIT_SECONDS = 5  # a failed rank logs that it is waiting if the others take longer than this


@dataclass(frozen=True)
class _Failure:
    """What a rank that has failed sends to the next `gather`, in place of a value."""

    exit_status: int


@dataclass(frozen=True)
class World:
    """A set of ranks. All of them must call each method that communicates, in the same order."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - immutable
    stop: StopRequest = field(default_factory=StopRequest)
    group: Any = None  # a gloo group for `gather` only, which thus never pairs up with a model's collective

    @classmethod
    def single(cls) -> "World":
        """This process alone, on the GPU if there is one."""
        return cls(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def subgroup(self, size: int) -> "World":
        """Splits the ranks into groups of `size` consecutive ones, and returns this rank's as a world of its own."""
        group = dist.new_subgroups(size, backend="gloo")[0] if size > 1 else None
        return World(self.rank % size, size, self.device, self.stop, group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Raises PeerFailed if a rank has called `stop_together` instead."""
        values = self._all_gather(value)
        for other in values:
            if isinstance(other, _Failure):
                raise PeerFailed(other.exit_status)
        return values

    def _all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        with watchdog.activity("wait", "a collective"):
            if self.size > 1:
                dist.all_gather_object(values, value, self.group)
        return values

    def stop_together(self, error: BaseException, patient: bool = True) -> bool:
        """Stops the other ranks at their next `gather`, because `error` was raised here. See stopping.py.

        Returns whether they got there. Unless `patient`, it waits only a few seconds for them.
        """
        self.stop.request()
        if self.size == 1 or isinstance(error, PeerFailed | Interrupted):  # all ranks raise these at the same gather
            return True
        answers = in_thread(lambda: self._all_gather(_Failure(_exit_status(error))))
        wait([answers], _SILENT_WAIT_SECONDS)
        if patient and not answers.done():
            log.error("Rank %d has failed (%s), and waits for the others to save.", self.rank, first_line(error))
            wait([answers], stopping.WAIT_FOR_PEERS_SECONDS)
        peers_stopped = answers.done() and answers.exception() is None
        all_failed = peers_stopped and all(isinstance(answer, _Failure) for answer in answers.result())
        if isinstance(error, ReportedError) and not all_failed:  # the rank is worth naming only if some did not fail
            error.args = (f"on rank {self.rank}: {error}",)
        return peers_stopped

    def concatenate(self, values: list[T]) -> list[T]:
        """All ranks' lists as one, in the order of the ranks."""
        return [value for part in self.gather(values) for value in part]

    def sum(self, values: dict[str, float]) -> dict[str, float]:
        """Sums each name over the ranks. A name may be missing on some of them."""
        parts = self.gather(values)
        return {name: sum(part.get(name, 0.0) for part in parts) for name in sorted(set().union(*parts))}

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 while the others wait. All ranks get its result, or raise its UserError."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def raise_if_interrupted(self) -> None:
        """Raises Interrupted on all ranks if any has had a signal, unless this step has already changed weights."""
        if self.stop.weights_changed:
            return
        signal_number = max(self.gather(self.stop.signal))
        if signal_number:
            raise Interrupted(128 + signal_number)

    def unless_stopped(self, work: Callable[[], T], at_once: bool = True) -> T:
        """Runs `work`, which must change no weights. After a signal, drops it and raises Interrupted on all ranks.

        With `at_once`, the signal handler interrupts `work` at any line. Work with collectives cannot allow that, so
        it passes False, and raises Abandoned itself at a point that all its ranks reach.
        """
        result: Any = None
        try:
            self.stop.in_interruptible_work = at_once
            if not (at_once and self.stop.signal):
                result = work()
            # Cleared inside `try` as well, because `except` would not catch a signal that came just before `finally`.
            self.stop.in_interruptible_work = False
        except Abandoned:
            pass
        finally:
            self.stop.in_interruptible_work = False
        self.raise_if_interrupted()
        return result


@contextmanager
def join(timeout_minutes: float) -> Iterator[World]:
    """Joins the job that torchrun started; without torchrun, the job is this process."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # The context gives a notebook its current GPU back afterwards. With the index -1, it does nothing.
        with torch.cuda.device(device if device.type == "cuda" else -1), watchdog.running(rank=0):
            yield World(device=device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = timedelta(minutes=timeout_minutes)
    _start_process_group(device, timeout=timeout)
    world = World(dist.get_rank(), dist.get_world_size(), device, group=_gather_group(dist.group.WORLD, timeout))
    with watchdog.running(world.rank), _reported_once(world):
        yield world


@functools.cache
def _gather_group(default_group: Any, timeout: timedelta) -> Any:
    """Cached for each default group, since a program may destroy that group and start another."""
    return dist.new_group(backend="gloo", timeout=timeout)


@contextmanager
def _reported_once(world: World) -> Iterator[None]:
    """The first rank that failed raises its error, and the others exit silently."""
    monitor = PeerMonitor(world.stop)
    try:
        try:
            yield
        finally:
            monitor.close()
            if world.stop.all_ranks_stopped:
                # A barrier: torchrun kills all ranks once one exits, and rank 0 may still be writing the report.
                wait([in_thread(lambda: world.gather(None))], stopping.WAIT_FOR_PEERS_SECONDS)
    except PeerFailed:
        time.sleep(stopping.GRACE_SECONDS)
        raise
    except Exception as error:
        if not monitor.first_to_fail():
            raise SystemExit(_exit_status(error)) from None
        if not isinstance(error, ReportedError):
            error.add_note(f"This was raised on rank {world.rank} of {world.size}.")
        raise


def _exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, UserError) else 1


def require_process_group(device: torch.device) -> None:
    """FSDP, DeepSpeed and vLLM need a process group even in a single process."""
    _start_process_group(device, store=dist.HashStore(), rank=0, world_size=1)


def _start_process_group(device: torch.device, **options: Any) -> None:
    """The group lasts as long as the process, so that a script can train several times."""
    if dist.is_initialized():
        return
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ.get("WORLD_SIZE", "1")
    if is_one_node and sys.platform == "linux":  # such a job listens on the loopback interface only
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **options)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    _gather_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive, and they need the GIL to free a collective's tensors. If one is still
    # waiting for it when the interpreter ends, the process aborts. This pause lets them finish.
    time.sleep(0.2)
