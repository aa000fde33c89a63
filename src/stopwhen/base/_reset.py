"""`reset()` that works with or without `await`.

Whatever can be done at once is done at once. What must wait becomes a `Reset`, which runs when it is awaited, or else
in the background on asyncio, and in any case before the condition's next check.
"""

from __future__ import annotations

import asyncio
import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from contextvars import ContextVar
from typing import Any

import anyio

from .._warn import warn

_background: set[asyncio.Task[None]] = set()

#: True while `start` drives a user's `async def reset` by hand.
_driving: ContextVar[bool] = ContextVar("stopwhen_driving_reset", default=False)
_PAUSED = object()


class Reset(Coroutine[Any, Any, None]):
    """What `reset()` returns: a coroutine that nobody has to await."""

    def __init__(self, work: Callable[[], Awaitable[Any]] | None = None, pending: list[Reset] | None = None) -> None:
        self._work = work
        self._pending = pending
        self._running: anyio.Event | None = None
        self._driver: Coroutine[Any, Any, None] | None = None
        self._tried = False
        if pending is not None:
            pending.append(self)
            with contextlib.suppress(RuntimeError):
                asyncio.get_running_loop().call_soon(self._start_unless_awaited)

    @property
    def done(self) -> bool:
        return self._work is None

    def _start_unless_awaited(self) -> None:
        if not self._tried:
            task = asyncio.ensure_future(self._finish_quietly())
            _background.add(task)
            task.add_done_callback(_background.discard)

    async def _finish_quietly(self) -> None:
        _driving.set(False)
        with contextlib.suppress(Exception):  # it stays pending, so the next check retries it and raises
            await self._finish()

    async def _finish(self) -> None:
        if self._work is not None and _driving.get():
            await _pause()
        while self._running is not None:
            await self._running.wait()
        if self._work is None:
            return
        self._tried = True
        running = self._running = anyio.Event()
        try:
            await self._work()
            self._work = None
            if self._pending is not None:
                self._pending.remove(self)
        finally:
            self._running = None
            running.set()

    def __await__(self) -> Generator[Any, None, None]:
        return self._finish().__await__()

    def _driven(self) -> Coroutine[Any, Any, None]:
        if self._driver is None:
            self._driver = self._finish()
        return self._driver

    def send(self, value: Any) -> Any:
        return self._driven().send(value)

    def throw(self, *error: Any) -> Any:
        return self._driven().throw(*error)

    def close(self) -> None:
        if self._driver is not None:
            self._driver.close()

    def __del__(self) -> None:
        if self._work is not None and not self._tried and not isinstance(self, _Several):
            warn("An asynchronous reset() never ran: the condition was not checked again. Use `await reset()`.")


class _Several(Reset):
    """Waits for other resets, each of which speaks for itself if it never runs."""


async def finish(resets: Iterable[Reset]) -> None:
    for reset in list(resets):
        await reset


def all_of(resets: Iterable[Reset], pending: list[Reset] | None = None) -> Reset:
    unfinished = [reset for reset in resets if not reset.done]
    return _Several(functools.partial(finish, unfinished), pending) if unfinished else Reset()


def start(reset: Callable[..., Any], condition: Any, pending: list[Reset]) -> Reset:
    """Run a `reset` written by a user or by AutoGen, as far as it goes without waiting."""
    again = functools.partial(reset, condition)
    if inspect.iscoroutinefunction(reset) and _may_wait(getattr(reset, "__code__", None)):
        # Half-running it here would open its timeouts and cancel scopes in a task that may never resume it.
        return Reset(again, pending)
    result = again()
    if isinstance(result, Reset):
        return all_of([result], pending)
    if inspect.iscoroutine(result) and not _may_wait(result.cr_code):
        token = _driving.set(True)
        try:
            result = _resumed(result, result.send(None))
        except StopIteration:
            return Reset()
        finally:
            _driving.reset(token)
    elif not inspect.isawaitable(result):
        return Reset()
    attempts = [result]
    return Reset(lambda: attempts.pop() if attempts else again(), pending)


@functools.lru_cache(maxsize=256)
def _may_wait(code: types.CodeType | None) -> bool:
    """Whether a coroutine awaits anything but other resets, such as `super().reset()`."""
    if code is None:
        return True
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("GET_AWAITABLE", "GET_AITER"):
            call = instructions[max(0, index - 3) : index]
            if not any(step.argval == "reset" for step in call):
                return True
    return False


@types.coroutine
def _pause() -> Generator[Any, None, None]:
    """Hand a driven reset back to `start` before any real waiting begins."""
    yield _PAUSED


@types.coroutine
def _resumed(coroutine: Coroutine[Any, Any, Any], yielded: Any) -> Generator[Any, Any, None]:
    """Go on with a coroutine that has already yielded once."""
    with contextlib.suppress(StopIteration):
        while True:
            try:
                sent = None if yielded is _PAUSED else (yield yielded)
            except BaseException as error:
                yielded = coroutine.throw(error)
            else:
                yielded = coroutine.send(sent)
