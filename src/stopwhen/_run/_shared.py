"""A run that any thread and any event loop may ask at once."""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
import types
from collections.abc import Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from .._compat import AnyCondition
from .._policy._node import Node
from .._warn import warn
from ._bridge import Loop, outcome_of, running_loop, shared_loop
from ._interrupt import GRACE_SECONDS
from ._life_cycle import LifeCycle

_Result = TypeVar("_Result")
_Future = concurrent.futures.Future[tuple[Any, BaseException | None]]

_RETRY_SECONDS = 0.001
#: An event loop that has been silent for this long may be waiting for the thread that waits for it.
_SILENT_SECONDS = 2.0


class SharedRun(LifeCycle):
    """Every step goes through `take`. Plain conditions run in the caller's thread, and the others on the `home` loop.

    Its alarms ring on the shared loop, so that they cut a call which blocks `home`.
    """

    def __init__(self, policy: AnyCondition, home: Loop) -> None:
        super().__init__(policy)
        self._users_loop = home
        self._pinged_at: float | None = None
        self._has_warned = False
        #: Steps that no caller is waiting for.
        self._unattended: set[concurrent.futures.Future[None]] = set()

    def _home(self) -> asyncio.AbstractEventLoop:
        return self._users_loop or shared_loop()

    def _alarm_loop(self) -> asyncio.AbstractEventLoop:
        return shared_loop()

    async def take(self, step: Coroutine[Any, Any, None], loop: Loop) -> None:
        """Run `step` for a caller that is on `loop`, or blocks. It holds the lock between its waits."""
        waiting: _Future | None = None
        try:
            while True:
                while not self._lock.acquire(blocking=loop is None):
                    await asyncio.sleep(_RETRY_SECONDS)
                try:
                    waiting = step.send(None)
                except StopIteration:
                    return
                finally:
                    self._lock.release()
                if loop is not None:
                    await asyncio.shield(asyncio.wrap_future(waiting))
                elif not self._block_on(waiting):
                    break
                waiting = None
        except BaseException:
            self._finish_later(step, waiting)
            raise
        self._finish_later(step, waiting)
        with self._lock:
            self._plan.conclude([])
            self._ask_without_waiting()
        if not self._has_warned:
            self._has_warned = True
            warn(
                "A synchronous call is blocking the event loop of `async with stop_when(...)`, so asynchronous "
                "conditions and Redis are not asked until that loop runs again. Use plain `with` around such code."
            )

    def _between_steps(self) -> AbstractContextManager[object]:
        return self._lock

    def _finish_later(self, step: Coroutine[Any, Any, None], waiting: _Future | None) -> None:
        async def finish(waiting: _Future) -> None:
            await asyncio.wrap_future(waiting)
            await self.take(step, asyncio.get_running_loop())

        step.close() if waiting is None else self._start_at_home(finish(waiting))

    def _start_at_home(self, work: Coroutine[Any, Any, None]) -> None:
        self._unattended.add(future := asyncio.run_coroutine_threadsafe(work, self._home()))
        future.add_done_callback(self._unattended.discard)

    async def close(self, *, failed: bool = False) -> None:
        if self._unattended and not self.closed:
            await self._at_home(self._catch_up(GRACE_SECONDS if failed or self.stopped else _SILENT_SECONDS))
        await super().close(failed=failed)

    async def _catch_up(self, seconds: float) -> None:
        if waiting := [asyncio.wrap_future(future) for future in list(self._unattended)]:
            await asyncio.wait(waiting, timeout=seconds)

    def _block_on(self, waiting: _Future) -> bool:
        """False if it would never end."""
        if running_loop() is self._loop:
            return False
        while self._home_answers():
            if concurrent.futures.wait([waiting], _SILENT_SECONDS / 8).done:
                return True
        return False

    def _home_answers(self) -> bool:
        pinged_at = self._pinged_at
        if pinged_at is None and self._users_loop is not None:
            self._pinged_at = time.monotonic()
            self._users_loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return pinged_at is None or time.monotonic() - pinged_at < _SILENT_SECONDS

    async def _at_home(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        assert self._loop is not None
        waiting = asyncio.run_coroutine_threadsafe(outcome_of(work), self._loop)
        await _hand_over(waiting)
        result: _Result
        result, error = waiting.result()
        if error is not None:
            raise error
        return result

    def _begin_leaf(self, leaf: Node) -> None:
        if leaf.traits.is_remote and self._loop is not None:  # it may subscribe to a server
            self._loop.call_soon_threadsafe(super()._begin_leaf, leaf)
        else:
            super()._begin_leaf(leaf)

    def is_cut(self, *, ask_servers: bool = True) -> bool:
        if self._lock.acquire(blocking=False):
            try:
                super().is_cut(ask_servers=False)
            finally:
                self._lock.release()
        return self._interrupter.interrupted

    def handle_pressed(self) -> None:
        shared_loop().call_soon_threadsafe(self._look)

    def _look(self) -> None:
        """The shared loop serves every run, so it never waits for a condition that holds the lock."""
        if self._lock.acquire(blocking=False):
            try:
                self.is_cut()
            finally:
                self._lock.release()
        else:
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._look)

    def _ring(self, leaf: Node) -> None:
        if self._is_clock(leaf):
            self._look()
        elif not self.closed:
            self._start_at_home(self.take(self._check_on_alarm(leaf), self._loop))

    async def hear_spend(self, loop: Loop) -> None:
        self.collect()
        await self.take(self._hear_spend(), loop)

    async def _hear_spend(self) -> None:
        if self.is_asking:
            self._ask_without_waiting()
        elif self._unheard:
            await self.observe(())
        elif not self.stopped:
            await self._ask([(leaf, ()) for leaf in self._plan.active if leaf.wants_empty_batches], within_turn=False)


@types.coroutine
def _hand_over(waiting: _Future) -> Generator[_Future, None, None]:
    """To `take`, which resumes the step when `waiting` is done."""
    yield waiting
