"""Calling users' functions: with the arguments that they name, and whether or not they are async."""

import asyncio
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from lightrft_like.distributed import watchdog


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Pass the arguments that the function names, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})


def required_parameters(function: Callable[..., Any]) -> set[str]:
    """The names of those that have no default."""
    return {
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.default is parameter.empty
    }


def for_future(error: BaseException) -> Exception:
    """asyncio cannot pass on StopIteration, and SystemExit or KeyboardInterrupt would end its loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(repr(error))


def watched_call(name: str, call: Callable[[], Any]) -> Any:
    """Call a user's function. The log gives its `name` if it gets stuck, also while its result is awaited."""
    with _watched(name):
        result = call()
    return _watched_result(name, result) if inspect.isawaitable(result) else result


async def _watched_result(name: str, result: Awaitable[Any]) -> Any:
    with _watched(name):
        return await result


@contextmanager
def _watched(name: str) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    with watchdog.activity("main call" if on_main_thread else "call", name):
        try:
            yield
        except SystemExit as error:  # it would end the job or a thread, with nothing saved and nothing said
            raise RuntimeError(repr(error)) from error


def _name_of(call: Any) -> str:
    while isinstance(call, functools.partial):
        call = call.args[0] if call.func is call_with else call.func
    return f"the function '{getattr(call, '__qualname__', type(call).__name__)}'"


class _EventLoop:
    """The event loop for all of the user's async functions.

    It lasts for the whole process, because async clients bind to the loop on which they are first used. It runs in a
    thread, because a notebook's main thread already runs a loop.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._running = False
        self._pending: set[Future[Any]] = set()

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._lock:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            self._pending.add(future)
            future.add_done_callback(self._pending.discard)
            if not self._running:
                self._thread = threading.Thread(target=self._run, args=[self._thread], name="async-calls", daemon=True)
                self._thread.start()
                self._running = True
        return future

    def _run(self, previous: threading.Thread | None) -> None:
        if previous:  # only one thread at a time may run the loop
            previous.join()
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # asyncio passes these on from any task that a user starts
                return self._loop.run_forever()

    def pause(self) -> None:
        """End the thread, unless it has work. The next call starts another, for the same loop."""
        with self._lock:
            if self._thread and self._running and all(future.done() for future in self._pending.copy()):
                self._running = False
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join(timeout=1)  # a call that timed out may still be blocking the loop


_event_loop = _EventLoop()
in_background = _event_loop.submit
pause_event_loop = _event_loop.pause


async def gathered(results: list[Any], lenient: bool = False) -> list[Any]:
    """The list with each awaitable replaced by its result. If `lenient`, an exception is returned as a result."""
    awaitables = [result if inspect.isawaitable(result) else asyncio.sleep(0, result) for result in results]
    return await asyncio.gather(*awaitables, return_exceptions=lenient)


def awaited(results: list[Any], lenient: bool = False) -> list[Any]:
    """As `gathered`, for a caller that is not async."""
    if not any(map(inspect.isawaitable, results)):
        return results
    future = in_background(gathered(results, lenient))
    try:
        return future.result()
    finally:
        future.cancel()  # if a signal has ended the wait


class Overdue(Exception):
    """A call ran past our time limit. A TimeoutError, by contrast, comes from the function itself."""


class Worker:
    """A thread for the calls on one of the user's objects, such as an environment.

    The object may be bound to the thread that made it, as a SQLite connection is. The thread is a daemon, unlike an
    executor's, so a call that never returns does not keep the process alive.
    """

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        threading.Thread(target=self._run, name="call", daemon=True).start()

    def _run(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # a tool may run code that raises anything
                future.set_exception(for_future(error))

    def close(self) -> None:
        self._calls.put(None)

    async def within(self, seconds: float, call: Callable[[], Any]) -> Any:
        """The call's result, awaited if it is async. Raises Overdue if that takes longer than `seconds`."""
        started: Future[Any] = Future()
        started.set_running_or_notify_cancel()  # so that a timeout cannot cancel it under the thread
        self._calls.put((functools.partial(watched_call, _name_of(call), call), started))
        try:
            async with asyncio.timeout(seconds) as clock:
                result = await asyncio.wrap_future(started)
                return await result if inspect.isawaitable(result) else result
        except KeyboardInterrupt as error:  # it would end the loop that all calls share
            raise RuntimeError(repr(error)) from None
        except TimeoutError:
            if clock.expired():
                raise Overdue from None
            raise
