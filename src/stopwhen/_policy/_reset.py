"""`reset()` works with or without `await`.

A plain `reset` runs at once. An `async def reset` becomes a `Reset` in its condition's list of pending resets, and runs
when it is awaited, or else before the condition's next check.

Firing resets nothing: a team, a run or the user calls `reset()`. That goes to `_styles.reset_condition`, which undoes
the latch and has `begin` run the method as it was written. A composite's method is `Plan.reset`, which does the same
for each leaf.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, TypeAlias

import anyio

#: What a built-in's `reset` returns, which is None. To a type checker it is Any, because callers may await it.
Done: TypeAlias = Any


class Reset(Coroutine[Any, Any, None]):
    """What `reset()` returns: a coroutine that nobody has to await. It stays in `pending` until it has succeeded."""

    _running: anyio.Event | None = None
    _coroutine: Coroutine[Any, Any, None] | None = None

    def __init__(self, work: Callable[[], object] | None = None, pending: list[Reset] | None = None) -> None:
        self._work, self._pending = work, pending
        if pending is not None:
            pending.append(self)

    @property
    def is_done(self) -> bool:
        return self._work is None

    async def _finish(self) -> None:
        while self._running is not None:  # another task has begun it
            await self._running.wait()
        if self._work is None:
            return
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

    # `asyncio.run` and `create_task` drive a coroutine through these three.

    def send(self, value: Any) -> Any:
        self._coroutine = self._coroutine or self._finish()
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._coroutine = self._coroutine or self._finish()
        return self._coroutine.throw(*error)

    def close(self) -> None:
        if self._coroutine is not None:
            self._coroutine.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"_work": self._work, "_pending": self._pending}


def begin(reset: Callable[[], object], pending: list[Reset], *, is_async: bool) -> Reset:
    """Run a plain `reset` now, or add an asynchronous one to `pending`. Gives what is left to wait for."""
    if is_async:
        return Reset(reset, pending)
    earlier = len(pending)
    rest = reset()
    if isinstance(rest, Reset):
        if not rest.is_done and rest not in pending:
            Reset(functools.partial(finish, [rest]), pending)
    elif inspect.isawaitable(rest):
        first_attempt = [rest]  # a coroutine cannot be awaited again after an error
        Reset(lambda: first_attempt.pop() if first_attempt else reset(), pending)
    return all_of(pending[earlier:])  # with what a `super().reset()` in it has left


def all_of(resets: Iterable[Reset]) -> Reset:
    """Give one `Reset` that waits for all of these."""
    unfinished = [reset for reset in resets if not reset.is_done]
    return Reset(functools.partial(finish, unfinished) if unfinished else None)


async def finish(resets: Iterable[Reset]) -> None:
    """Await every reset, and then raise the first error, so that one faulty condition leaves no other fired."""
    errors = []
    for reset in list(resets):
        try:
            await reset
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
