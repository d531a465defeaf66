"""Calling users' functions: with the arguments that they name, and whether or not they are async."""

import asyncio
import functools
import inspect
import queue
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One that lasts, since users' clients bind to it; and in a thread, since a notebook runs a loop of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async-calls", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def awaited(results: list[Any], lenient: bool = False) -> list[Any]:
    """Those that are awaitable run together. If `lenient`, an exception is returned as a result."""

    async def gather() -> list[Any]:
        pending = (r if inspect.isawaitable(r) else asyncio.sleep(0, r) for r in results)
        return await asyncio.gather(*pending, return_exceptions=lenient)

    return in_background(gather()).result() if any(map(inspect.isawaitable, results)) else results


class Overdue(Exception):
    """As opposed to a TimeoutError of the function's own."""


class Worker:
    """A thread for one user's object, which may be bound to the thread that made it. A slow call holds up no other
    worker, and one that never returns is left behind."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        threading.Thread(target=self._run, name="call", daemon=True).start()

    def _run(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # a tool may run code that calls sys.exit
                usable = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if usable else RuntimeError(repr(error)))

    def close(self) -> None:
        self._calls.put(None)

    async def within(self, seconds: float, call: Callable[[], Any]) -> Any:
        started: Future[Any] = Future()
        started.set_running_or_notify_cancel()
        self._calls.put((call, started))
        try:
            async with asyncio.timeout(seconds) as clock:
                result = await asyncio.wrap_future(started)
                return await result if inspect.isawaitable(result) else result
        except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop that all calls share
            raise RuntimeError(repr(error)) from None
        except TimeoutError:
            if clock.expired():
                raise Overdue from None
            raise
