"""Take a run's steps one at a time. A step is a coroutine that asks conditions or changes the run's state.

An asynchronous run takes every step on its own event loop, and needs no lock. A synchronous run and a `stop_when` block
take each step in whichever thread or loop the caller is on, under one lock.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from .._warn import warn
from ._bridge import Loop, depth_here, outcome_of, running_loop, shared_loop
from ._interrupt import CLEANUP_SECONDS

_Result = TypeVar("_Result")
_Future = concurrent.futures.Future[tuple[Any, BaseException | None]]

_RETRY_SECONDS = 0.001
#: An event loop that has been silent for this long may be waiting for the thread that waits for it.
_SILENT_SECONDS = 2.0


class LoopStepper:
    """Takes every step on the event loop on which the run was created."""

    lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def __init__(self) -> None:
        self.loop: Loop = running_loop()
        self._unattended: set[asyncio.Future[None]] = set()

    def home(self) -> asyncio.AbstractEventLoop:
        """Give the loop on which asynchronous conditions run."""
        if self.loop is None:
            raise RuntimeError("A run needs asyncio. On trio, await the policy yourself after each step.")
        return self.loop

    timer_loop = home

    async def at_home(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return await work

    def call_at_home(self, function: Callable[[], object]) -> None:
        """Call a function on the home loop: at once if that is where the caller is."""
        if self.loop is None or self.loop is running_loop() or self.loop.is_closed():
            function()
        else:
            self.loop.call_soon_threadsafe(function)

    def when_free(self, function: Callable[[], object], *, retry: bool = False) -> None:
        """Call a function that changes the run. On one loop, no other thread can be taking a step."""
        function()

    def start_unattended(self, step: Coroutine[Any, Any, None]) -> None:
        """Take a step that no caller waits for."""
        self._unattended.add(task := asyncio.ensure_future(step))
        task.add_done_callback(self._unattended.discard)

    async def catch_up(self, *, is_ending: bool) -> None:
        pass

    async def end_unattended(self) -> None:
        for task in self._unattended:
            task.cancel()
        if self._unattended:
            await asyncio.wait(self._unattended)


class SharedStepper:
    """Takes each step in its caller's thread, and hands only the waits for asynchronous code to the home loop.

    The home loop is `users_loop`, or else the process's shared loop. Timers always ring on the shared loop, so that
    they can cut a call which blocks the user's loop.
    """

    #: Its own callers block, or are on any loop.
    loop: Loop = None

    def __init__(self, users_loop: Loop, on_blocked_home: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self._users_loop, self._on_blocked_home, self._depth = users_loop, on_blocked_home, depth_here()
        self._pinged_at: float | None = None
        self._has_warned = False
        self._unattended: set[concurrent.futures.Future[Any]] = set()

    def home(self) -> asyncio.AbstractEventLoop:
        return self._users_loop or self.timer_loop()

    def timer_loop(self) -> asyncio.AbstractEventLoop:
        return shared_loop(self._depth)

    async def take(self, step: Coroutine[Any, Any, _Result], loop: Loop) -> _Result:
        """Take a step for a caller that is on `loop`, or blocks. The lock is held between the step's waits."""
        waiting: _Future | None = None
        try:
            while True:
                while not self.lock.acquire(timeout=_SILENT_SECONDS if loop is None else 0):
                    if loop is not None:
                        await asyncio.sleep(_RETRY_SECONDS)
                try:
                    waiting = step.send(None)
                except StopIteration as done:
                    result: _Result = done.value
                    return result
                finally:
                    self.lock.release()
                if loop is not None:
                    await asyncio.shield(asyncio.wrap_future(waiting))
                elif not self._block_on(waiting):
                    break
                waiting = None
        except BaseException:
            self._finish_later(step, waiting)
            raise
        self._finish_later(step, waiting)
        self._go_on_without_home()
        return None  # type: ignore[return-value]  # only a block has a loop of the user's, and its steps give nothing

    def _block_on(self, waiting: _Future) -> bool:
        """Wait for the home loop's answer. Gives False if that would never come."""
        if running_loop() is self.home():
            return False
        while self._is_home_alive():
            if concurrent.futures.wait([waiting], _SILENT_SECONDS / 8).done:
                return True
        return False

    def _is_home_alive(self) -> bool:
        """Ping the user's loop, and say whether it has been answering in time."""
        pinged_at = self._pinged_at
        if pinged_at is None and self._users_loop is not None:
            self._pinged_at = time.monotonic()
            self._users_loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return pinged_at is None or time.monotonic() - pinged_at < _SILENT_SECONDS

    def _go_on_without_home(self) -> None:
        with self.lock:
            self._on_blocked_home()
        if not self._has_warned:
            self._has_warned = True
            warn(
                "A synchronous call is blocking the event loop of `async with stop_when(...)`, so asynchronous "
                "conditions and Redis are not asked until that loop runs again. Use plain `with` around such code."
            )

    def _finish_later(self, step: Coroutine[Any, Any, Any], waiting: _Future | None) -> None:
        """Hand the rest of a step to the home loop, because the step's caller cannot wait for it."""

        async def finish(waiting: _Future) -> None:
            await asyncio.wrap_future(waiting)
            await self.take(step, asyncio.get_running_loop())

        step.close() if waiting is None else self._start_at_home(finish(waiting))

    async def at_home(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Await `work` on the home loop. Only a step that `take` is running may call this."""
        waiting = asyncio.run_coroutine_threadsafe(outcome_of(work), self.home())
        await _hand_over(waiting)
        result: _Result
        result, error = waiting.result()
        if error is not None:
            raise error
        return result

    def call_at_home(self, function: Callable[[], object]) -> None:
        self.home().call_soon_threadsafe(function)

    def when_free(self, function: Callable[[], object], *, retry: bool = False) -> None:
        """Call a function that changes the run, unless another thread is taking a step.

        The shared loop serves every run, so it never waits for the lock. With `retry` it tries again a moment later.
        """
        if self.lock.acquire(blocking=False):
            try:
                function()
            finally:
                self.lock.release()
        elif retry:
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, lambda: self.when_free(function, retry=True))

    def start_unattended(self, step: Coroutine[Any, Any, None]) -> None:
        self._start_at_home(self.take(step, self.home()))

    def _start_at_home(self, work: Coroutine[Any, Any, None]) -> None:
        self._unattended.add(future := asyncio.run_coroutine_threadsafe(work, self.home()))
        future.add_done_callback(self._unattended.discard)

    async def catch_up(self, *, is_ending: bool) -> None:
        """Give the steps that no caller waits for a moment to end."""
        if self._unattended:
            await self.at_home(self._wait_for_unattended(CLEANUP_SECONDS if is_ending else _SILENT_SECONDS))

    async def _wait_for_unattended(self, seconds: float) -> None:
        if waiting := [asyncio.wrap_future(future) for future in list(self._unattended)]:
            await asyncio.wait(waiting, timeout=seconds)

    async def end_unattended(self) -> None:
        pass


Stepper = LoopStepper | SharedStepper


@types.coroutine
def _hand_over(waiting: _Future) -> Generator[_Future, None, None]:
    """Yield to `take`, which resumes the step when `waiting` is done."""
    yield waiting
