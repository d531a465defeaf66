"""Symbolic comparisons, in worker processes and within a time limit, because one can run for ever."""

import atexit
import json
import os
import queue
import select
import subprocess
import sys
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

Pair = tuple[str, str]  # a key and an answer

# All checks get the first of these CPU times before any gets the next, so slow answers cannot starve quick ones.
ROUND_SECONDS = (0.1, 1.0, 5.0)
# A batch may take this long, and the first round's time for each of its checks.
BATCH_SECONDS = 20.0
# A worker stops a check by itself. It is killed only if it is stuck in native code for this much longer.
_GRACE_SECONDS = 5.0
_CACHE_SIZE = 100_000
_WORKERS = max(1, min(4, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


class _Worker:
    """A plain subprocess, which imports nothing but SymPy and math-verify.

    Pools such as pebble's are built on multiprocessing. Its `spawn` and `forkserver` import the user's script again,
    which would start a second training run unless it has a `__main__` guard, and `fork` is unsafe once CUDA is in use.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if not self._read(timeout=None):
                raise RuntimeError("the math checker did not start; its error is above")
        return self._process

    def check(self, pair: Pair, seconds: float, deadline: float) -> bool | None:
        """`seconds` is CPU time, and `deadline` is on the monotonic clock. None if either is reached."""
        process = self.start()
        print(json.dumps([*pair, seconds]), file=process.stdin, flush=True)
        timeout = min(seconds + _GRACE_SECONDS, deadline - time.monotonic())
        if reply := self._read(max(0, timeout)):
            return json.loads(reply)
        self.stop()
        return None

    def _read(self, timeout: float | None) -> str:
        assert self._process and self._process.stdout
        ready, _, _ = select.select([self._process.stdout], [], [], timeout)
        return self._process.stdout.readline() if ready else ""

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()  # last in, first out: a worker that is already running is preferred
for _ in range(_WORKERS):
    _idle.put(_Worker())
_cache: dict[Pair, bool] = {}


def equivalent(pairs: Collection[Pair]) -> dict[Pair, bool | None]:
    """Whether each pair is mathematically equal. None where the time ran out."""
    verdicts = {pair: _cache.get(pair) for pair in pairs}
    pending = sorted((pair for pair in verdicts if verdicts[pair] is None), key=lambda pair: len(pair[1]))
    if not pending:
        return verdicts
    _start_one_worker()  # before the clock, since importing SymPy from a network disk can take long
    deadline = time.monotonic() + BATCH_SECONDS + ROUND_SECONDS[0] * len(pending)
    # Each thread drives one worker. A further worker is worth its start only if there are many checks.
    with ThreadPoolExecutor(min(_WORKERS, 1 + len(pending) // 16)) as threads:
        for seconds in ROUND_SECONDS:
            verdicts |= zip(pending, threads.map(partial(_check, seconds, deadline), pending), strict=True)
            pending = [pair for pair in pending if verdicts[pair] is None]
    if len(_cache) > _CACHE_SIZE:
        _cache.clear()
    _cache.update({pair: verdict for pair, verdict in verdicts.items() if verdict is not None})
    return verdicts


def _start_one_worker() -> None:
    worker = _idle.get()
    try:
        worker.start()
    finally:
        _idle.put(worker)


def _check(seconds: float, deadline: float, pair: Pair) -> bool | None:
    worker = _idle.get()
    try:
        return worker.check(pair, seconds, deadline) if time.monotonic() < deadline else None
    finally:
        _idle.put(worker)
