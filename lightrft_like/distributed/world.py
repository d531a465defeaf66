"""This process's place in the job."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightrft_like.distributed.stopping import Abandoned, StopRequest, Watch
from lightrft_like.errors import Interrupted, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - immutable
    stop: StopRequest = field(default_factory=StopRequest)
    group: Any = None  # of a team; None for the whole job

    @classmethod
    def single(cls) -> "World":
        """This process alone, on the GPU if there is one."""
        return cls(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def team(self, size: int) -> "World":
        """This rank and its neighbours, as a world of their own."""
        group = dist.new_subgroups(size, backend="gloo")[0] if size > 1 else None
        return World(self.rank % size, size, self.device, self.stop, group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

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

    def poll(self) -> None:
        """Raises Interrupted on all ranks if any has had a signal, unless the step is too far on to be dropped."""
        if not self.stop.deferred and (number := max(self.gather(self.stop.signal))):
            raise Interrupted(128 + number)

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
        self.poll()
        return result


@contextmanager
def join(timeout_minutes: float) -> Iterator[World]:
    """Join the job that torchrun started; without torchrun, the job is this process."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device=device)
        return
    _start_process_group(device, timeout=timedelta(minutes=timeout_minutes))
    world = World(dist.get_rank(), dist.get_world_size(), device)
    watch = Watch(world.stop)
    try:
        yield world
    except Exception as error:
        watch.close()
        if watch.first_to_fail():
            raise
        raise SystemExit(2 if isinstance(error, UserError) else 1) from None
    finally:
        watch.close()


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
    if dist.is_initialized():
        dist.destroy_process_group()
    # A mesh keeps gloo's threads alive. If one still waits for the GIL to free a collective's tensors when the
    # interpreter ends, the process aborts.
    time.sleep(0.2)
