"""Tell the outside what a run's policy has decided: `last_stop`, the log, and the callbacks of `notify`."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal

from .._policy._notifying import notify
from .._policy._record import StopRecord
from .._policy._reporting import current_span, report
from ._evaluator import Evaluator
from ._interrupt import CLEANUP_SECONDS
from ._meter import Meter
from ._state import RunState
from ._stepping import Stepper

_SECONDS_FOR_CALLBACKS = 5


class Announcer:
    """Publishes a run's decisions. Only the run whose policy fired logs a stop, not the inner runs that it ends."""

    def __init__(self, state: RunState, evaluator: Evaluator, meter: Meter, stepper: Stepper) -> None:
        self._state, self._evaluator, self._meter, self._stepper = state, evaluator, meter, stepper
        self._trace_span = current_span()
        self._has_logged_wrap_up = self._owes_log = False
        self._announced: StopRecord | None = None
        self._callbacks: list[concurrent.futures.Future[None]] = []

    def announce_stop(self) -> bool:
        """Publish the stop if it is new or has been corrected, and say whether it is."""
        state = self._state
        if state.has_wrapped_up and not self._has_logged_wrap_up and state.record is not None:
            self._has_logged_wrap_up = True
            self._report("wrap_up", state.record)
        stop, earlier = state.last_stop, self._announced
        if stop is None or stop is earlier:
            return False
        self._announced = stop
        if self._evaluator.has_caused(stop):
            root = self._evaluator.plan.root
            root.state.outcome.stop = stop
            if root.children:
                root.publish(stop)
            if earlier is None:
                self.log_stop()
        return True

    def log_stop(self) -> None:
        """Log the stop, or after a wrap-up leave that to the end, when it is known whether the answer came."""
        self._owes_log = self._state.has_wrapped_up
        if not self._owes_log:
            self._report("stop", self._state.last_stop)

    def _report(self, event: Literal["stop", "nudge", "wrap_up"], record: StopRecord | None) -> None:
        if record is not None:
            report(event, record, self._meter.usage, self._trace_span)

    def announce_actions(self, in_condition: Callable[[], AbstractContextManager[object]]) -> None:
        """Log the nudges that have fired, and call the callbacks that are due."""
        actions = self._evaluator.plan.actions
        for action in actions:
            while action.unreported:
                self._report("nudge", action.unreported.pop(0))
        if any(action.due and action.traits.callback for action in actions):
            with in_condition():  # a callback's model calls are no turns of the run
                started = [asyncio.run_coroutine_threadsafe(rest, self._stepper.home()) for rest in notify(actions)]
            self._callbacks = [callback for callback in (*self._callbacks, *started) if not callback.done()]

    async def finish(self) -> None:
        """Log a stop that was put off, and wait for the callbacks. A callback that takes too long goes on by itself."""
        if self._owes_log:
            self._report("stop", self._state.last_stop)
        if self._callbacks:
            await self._stepper.at_home(self._wait_for_callbacks())

    async def _wait_for_callbacks(self) -> None:
        seconds = CLEANUP_SECONDS if self._state.is_cut else _SECONDS_FOR_CALLBACKS
        await asyncio.wait([asyncio.wrap_future(callback) for callback in self._callbacks], timeout=seconds)
