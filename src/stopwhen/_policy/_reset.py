"""`reset()` that works with or without `await`.

A reset either runs whole at once, or is not begun and becomes a `Reset`. That runs when it is awaited, or else in the
background on asyncio, and in any case before the condition's next check.
"""

from __future__ import annotations

import asyncio
import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from types import CodeType
from typing import Any

import anyio

from .._warn import warn

_background: set[asyncio.Task[None]] = set()


class Reset(Coroutine[Any, Any, None]):
    """What `reset()` returns: a coroutine that nobody has to await. It stays in `pending` until it has succeeded."""

    _running: anyio.Event | None = None
    _driver: Coroutine[Any, Any, None] | None = None

    def __init__(
        self, work: Callable[[], object] | None = None, pending: list[Reset] | None = None, *, tried: bool = False
    ) -> None:
        self._work, self._pending, self._tried = work, pending, tried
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
        with contextlib.suppress(Exception):  # the next check retries it, and raises
            await self._finish()

    async def _finish(self) -> None:
        while self._running is not None:
            await self._running.wait()
        if self._work is None:
            return
        self._tried = True
        running = self._running = anyio.Event()
        try:
            if inspect.isawaitable(rest := self._work()):
                await rest
            self._work = None
            if self._pending is not None and self in self._pending:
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

    def __getstate__(self) -> dict[str, Any]:
        return {"_work": self._work, "_pending": self._pending, "_tried": True}

    def __del__(self) -> None:
        if self._work is not None and not self._tried and not isinstance(self, _Several):
            warn("An asynchronous reset() never ran: the condition was not checked again. Use `await reset()`.")


class _Several(Reset):
    """Waits for other resets, each of which speaks for itself if it never runs."""


async def finish(resets: Iterable[Reset]) -> None:
    """Every one gets its turn, and then the first error is raised."""
    errors = []
    for reset in list(resets):
        try:
            await reset
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def all_of(resets: Iterable[Reset], pending: list[Reset] | None = None) -> Reset:
    unfinished = [reset for reset in resets if not reset.done]
    return _Several(functools.partial(finish, unfinished), pending) if unfinished else Reset()


def start(reset: Callable[[], Any], pending: list[Reset], *, may_wait: bool) -> Reset:
    """Run a `reset` written by a user or by AutoGen, unless it `may_wait`."""
    if may_wait:
        return Reset(reset, pending)
    result = reset()
    if isinstance(result, Reset):
        return all_of([result], pending)
    if inspect.iscoroutine(result) and not awaits_more_than_super(result.cr_code):
        with contextlib.suppress(StopIteration):
            result.send(None)
            result.close()  # a plain `reset` above it returned something to await after all
            return Reset(reset, pending)
    elif inspect.isawaitable(result):
        attempts: list[Awaitable[Any]] = [result]
        return Reset(lambda: attempts.pop() if attempts else reset(), pending)
    return Reset()


@functools.lru_cache(maxsize=256)
def awaits_more_than_super(code: CodeType) -> bool:
    """Whether a coroutine has any `await` but `await super().reset()`.

    Only its code can say. A trial run would open its timeouts in the wrong task, or have to be run again.
    """
    steps = " ".join(
        step.argval if step.argval in ("super", "reset") else step.opname
        for step in dis.get_instructions(code)
        if step.opname != "PRECALL"
    )
    others = re.sub(r"super (CALL\w*|LOAD_DEREF LOAD_\w+) reset CALL\w* GET_AWAITABLE", "", steps)
    return "GET_AWAITABLE" in others or "GET_ANEXT" in others
