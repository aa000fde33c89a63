"""The timers of one run: those that its conditions ask for with `check_again`, and the end of a grace."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from weakref import WeakMethod

from .._context import Variable, new_variable
from .._policy._node import Node
from ._bridge import Loop, running_loop

#: The leaf whose alarm the running check answers, and the delay that was asked for.
_ringing: Variable[tuple[int, float] | None] = new_variable("stopwhen_ringing", default=None)


@dataclass
class _Alarm:
    leaf: Node | None
    after: float
    due: float
    timer: asyncio.Handle
    #: The context is kept off the timer. A loop may hold a cancelled timer until it is due, and with it the whole run.
    context: contextvars.Context


class Alarms:
    """Rings a run's timers, so that every request for a check gets one, and none comes early.

    A leaf that answers an alarm by asking for the same delay again is polling. That request takes the place of its last
    such one, or every message would start another endless chain of checks.
    """

    def __init__(self, ring: Callable[[Node | None], None], find_loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        # Weak, so that a run which a framework dropped after an error stops polling.
        self._ring: WeakMethod[Callable[[Node | None], None]] | None = WeakMethod(ring)
        self._find_loop = find_loop
        self._loop: Loop = None
        self._pending: dict[object, _Alarm] = {}
        self._fixed_time: float | None = None

    def set(self, leaf: Node | None, after: float) -> None:
        """Ring for `leaf` in so many seconds. None stands for the run itself. Safe from any thread."""
        if after == math.inf or self._ring is None:
            return
        loop = self._loop = self._loop or self._find_loop()
        due = monotonic() + after
        # Requests for the same millisecond share a check.
        key = (leaf, "poll", after) if _ringing.get() == (id(leaf), after) else (leaf, due * 1000 // 1)
        if after == 0 or running_loop() is not loop:
            # This also wakes a sleeping loop when it is called from a signal handler.
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._set, key, leaf, after, due)
        else:
            self._set(key, leaf, after, due)

    def set_at(self, time: float) -> None:
        """Ring for the run at that time of the monotonic clock, however often this is asked for."""
        if time != self._fixed_time:
            self._fixed_time = time
            self.set(None, max(0, time - monotonic()))

    def _set(self, key: object, leaf: Node | None, after: float, due: float) -> None:
        if key in self._pending:
            self._pending[key].due = max(due, self._pending[key].due)
        elif self._ring is not None:
            loop = asyncio.get_running_loop()
            timer = loop.call_later(due - monotonic(), self._due, key, context=contextvars.Context())
            self._pending[key] = _Alarm(leaf, after, due, timer, contextvars.copy_context())
            if self._ring is None:  # another thread has just cancelled them all
                self._clear()

    def _due(self, key: object) -> None:
        alarm = self._pending.pop(key)
        if monotonic() < alarm.due:  # it was put off, or the loop rounds its timers down as uvloop does
            alarm.context.run(self._set, key, alarm.leaf, alarm.after, alarm.due)
        elif self._ring is not None and (ring := self._ring()) is not None:
            alarm.context.run(_ringing.set, (id(alarm.leaf), alarm.after))
            alarm.context.run(ring, alarm.leaf)

    def cancel(self) -> None:
        self._ring = None
        if self._loop is None or running_loop() is self._loop:
            self._clear()
        elif self._pending:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._clear)

    def _clear(self) -> None:
        for alarm in self._pending.values():
            alarm.timer.cancel()
        self._pending.clear()
