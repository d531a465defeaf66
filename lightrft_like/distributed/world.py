"""This process's place in the job."""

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
from lightrft_like.distributed.stopping import Abandoned, PeerFailed, StopRequest, Watch, in_thread
from lightrft_like.errors import Interrupted, ReportedError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")
_QUIET_SECONDS = 5  # a rank that has failed says so if the others take longer than this to stop


@dataclass(frozen=True)
class _Failure:
    """What a rank that has failed sends to the next `gather`, in place of a value."""

    exit_status: int


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - immutable
    stop: StopRequest = field(default_factory=StopRequest)
    group: Any = None  # for `gather` alone, so that it is never matched with a model's collective

    @classmethod
    def single(cls) -> "World":
        """This process alone, on the GPU if there is one."""
        return cls(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def subgroup(self, size: int) -> "World":
        """This rank and its neighbours, as a world of their own."""
        group = dist.new_subgroups(size, backend="gloo")[0] if size > 1 else None
        return World(self.rank % size, size, self.device, self.stop, group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Raises PeerFailed if a rank has called `stop_together` instead."""
        values = self._exchange(value)
        for other in values:
            if isinstance(other, _Failure):
                raise PeerFailed(other.exit_status)
        return values

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.size
        with watchdog.activity("wait", "a collective"):
            if self.size > 1:
                dist.all_gather_object(values, value, self.group)
        return values

    def stop_together(self, error: BaseException, patient: bool = True) -> bool:
        """Stop the other ranks at their next `gather`, because `error` was raised here. Returns whether they came."""
        self.stop.request()
        if self.size == 1 or isinstance(error, PeerFailed | Interrupted):  # all ranks raise these at the same gather
            return True
        answers = in_thread(lambda: self._exchange(_Failure(_exit_status(error))))
        if not wait([answers], _QUIET_SECONDS).done and patient:
            log.error("Rank %d has failed (%s), and waits for the others to save.", self.rank, first_line(error))
            wait([answers], stopping.WAIT_FOR_PEERS_SECONDS)
        came = answers.done() and answers.exception() is None
        all_failed = came and all(isinstance(answer, _Failure) for answer in answers.result())
        if isinstance(error, ReportedError) and not all_failed:
            error.args = (f"on rank {self.rank}: {error}",)
        return came

    def concatenate(self, values: list[T]) -> list[T]:
        return [value for part in self.gather(values) for value in part]

    def sum(self, values: dict[str, float]) -> dict[str, float]:
        """A name may be missing on some ranks."""
        parts = self.gather(values)
        return {name: sum(part.get(name, 0.0) for part in parts) for name in sorted(set().union(*parts))}

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait; all get its result, or its refusal."""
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
        """Raises Interrupted on all ranks if any has had a signal, unless the step is too far on to be dropped."""
        if not self.stop.weights_changed and (number := max(self.gather(self.stop.signal))):
            raise Interrupted(128 + number)

    poll = raise_if_interrupted  # ALIAS

    def unless_stopped(self, work: Callable[[], T], at_once: bool = True) -> T:
        """Run `work`, which changes no weights, and drop it on a signal: at once, or, if it has collectives, when it
        raises Abandoned itself."""
        result: Any = None
        try:
            self.stop.at_once = at_once
            if not (at_once and self.stop.signal):
                result = work()
            self.stop.at_once = False
        except Abandoned:
            pass
        finally:
            self.stop.at_once = False
        self.raise_if_interrupted()
        return result


@contextmanager
def join(timeout_minutes: float) -> Iterator[World]:
    """Join the job that torchrun started; without torchrun, the job is this process."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # A notebook gets its own current GPU back. A negative index selects none.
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
    """One for each default group, since a program may destroy that and start another."""
    return dist.new_group(backend="gloo", timeout=timeout)


@contextmanager
def _reported_once(world: World) -> Iterator[None]:
    """The first rank that failed raises its error, and the others exit without a word."""
    watch = Watch(world.stop)
    try:
        try:
            yield
        finally:
            watch.close()
            if world.stop.all_ranks_stopped:  # the launcher kills all ranks once one exits, and rank 0 still writes the report
                wait([in_thread(lambda: world.gather(None))], stopping.WAIT_FOR_PEERS_SECONDS)
    except PeerFailed:
        time.sleep(stopping.GRACE_SECONDS)
        raise
    except Exception as error:
        if not watch.first_to_fail():
            raise SystemExit(_exit_status(error)) from None
        if not isinstance(error, ReportedError):
            error.add_note(f"This was raised on rank {world.rank} of {world.size}.")
        raise


def _exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, UserError) else 1


def require_process_group(device: torch.device) -> None:
    """The sharding back ends need one even in a single process."""
    _start_process_group(device, store=dist.HashStore(), rank=0, world_size=1)


def _start_process_group(device: torch.device, **options: Any) -> None:
    """It lasts as long as the process, so that a script can train several times."""
    if not dist.is_initialized():
        if os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ.get("WORLD_SIZE", "1") and sys.platform == "linux":
            for library in ("GLOO", "NCCL"):  # a job on one node listens on no other interface
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **options)
        atexit.register(_leave)


def _leave() -> None:
    _gather_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    # A mesh keeps gloo's threads alive. If one still waits for the GIL to free a collective's tensors when the
    # interpreter ends, the process aborts.
    time.sleep(0.2)
