from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from weakref import WeakMethod

from .._context import Variable, new_variable
from .._policy._node import Node
from ._bridge import running_loop

#: The leaf whose alarm the running check answers, and the delay that was asked for.
_ringing: Variable[tuple[Node, float] | None] = new_variable("stopwhen_ringing", default=None)


@dataclass
class _Alarm:
    leaf: Node
    after: float
    due: float
    timer: asyncio.Handle


class Alarms:
    """Every request gets its check, and none comes early. `set` is safe from any thread.

    A leaf that answers an alarm by asking for the same delay again is polling. That request takes the place of its last
    such one, or every message would start another endless chain of checks.
    """

    def __init__(self, ring: Callable[[Node], None], loop: asyncio.AbstractEventLoop) -> None:
        # Weak, so that a run which a framework dropped after an error stops polling.
        self._ring: WeakMethod[Callable[[Node], None]] | None = WeakMethod(ring)
        self._loop = loop
        self._pending: dict[object, _Alarm] = {}

    def set(self, leaf: Node, after: float) -> None:
        if after == math.inf:
            return
        due = monotonic() + after
        # Requests for the same millisecond share a check.
        key = (leaf, "poll", after) if _ringing.get() == (leaf, after) else (leaf, due * 1000 // 1)
        if after == 0 or running_loop() is not self._loop:
            # Also wakes a sleeping loop when called from a signal handler.
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._set, key, leaf, after, due)
        else:
            self._set(key, leaf, after, due)

    def _set(self, key: object, leaf: Node, after: float, due: float) -> None:
        if key in self._pending:
            self._pending[key].due = max(due, self._pending[key].due)
        elif self._ring is not None:
            self._pending[key] = _Alarm(leaf, after, due, self._loop.call_later(due - monotonic(), self._due, key))

    def _due(self, key: object) -> None:
        alarm = self._pending.pop(key)
        if monotonic() < alarm.due:  # it was put off, or the loop rounds its timers down as uvloop does
            self._set(key, alarm.leaf, alarm.after, alarm.due)
        elif self._ring is not None and (ring := self._ring()) is not None:
            _ringing.set((alarm.leaf, alarm.after))
            ring(alarm.leaf)

    def cancel(self) -> None:
        self._ring = None
        if running_loop() is self._loop:
            self._clear()
        elif self._pending:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._clear)

    def _clear(self) -> None:
        for alarm in self._pending.values():
            alarm.timer.cancel()
        self._pending.clear()
