from __future__ import annotations

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable
from weakref import WeakMethod

from ..base._nodes import Leaf

_SLACK_SECONDS = 0.001


class Alarms:
    """At most one pending alarm for each leaf. `set` is safe from any thread."""

    def __init__(self, ring: Callable[[Leaf], None]) -> None:
        # Weak, so that a run which a framework dropped after an error stops polling.
        self._ring: WeakMethod[Callable[[Leaf], None]] | None = WeakMethod(ring)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._timers: dict[Leaf, tuple[float, asyncio.TimerHandle]] = {}

    def set(self, leaf: Leaf, after: float) -> None:
        if after == 0 or threading.get_ident() != self._thread:
            # Also wakes a sleeping loop when called from a signal handler.
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._set, leaf, after)
        else:
            self._set(leaf, after)

    def _set(self, leaf: Leaf, after: float) -> None:
        if self._ring is None or after == math.inf:
            return
        when = self._loop.time() + after
        timer = self._timers.get(leaf)
        if timer is not None:
            if timer[0] <= when + _SLACK_SECONDS:
                return
            timer[1].cancel()
        self._timers[leaf] = when, self._loop.call_at(when, self._due, leaf)

    def _due(self, leaf: Leaf) -> None:
        del self._timers[leaf]
        ring = None if self._ring is None else self._ring()
        if ring is not None:
            ring(leaf)

    def cancel(self) -> None:
        self._ring = None
        for _, timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
