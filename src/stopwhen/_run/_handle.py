from __future__ import annotations

import threading
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING

from .._policy._progress import Progress
from .._policy._record import StopRecord
from ..conditions import ExternalTermination

if TYPE_CHECKING:
    from ._policy_run import PolicyRun

entered: ContextVar[tuple[RunHandle, ...]] = ContextVar("stopwhen_handles", default=())


class RunHandle:
    """One request's stop button and stop record, for the runs that start inside `with handle:`.

    It follows the context, so tasks that are created in the block belong to it too.
    """

    def __init__(self) -> None:
        self._button = ExternalTermination()
        self._lock = threading.RLock()
        self._runs: list[weakref.ref[PolicyRun]] = []
        self._last_stop: StopRecord | None = None

    def __enter__(self) -> RunHandle:
        entered.set((*entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        handles = list(reversed(entered.get()))
        if self in handles:
            handles.remove(self)  # only the innermost entry
        entered.set(tuple(reversed(handles)))

    @property
    def last_stop(self) -> StopRecord | None:
        """Why the latest run was stopped, or None if it was not. A run inside another does not count."""
        return self._last_stop

    def stop(self, *, after_turn: bool = False) -> None:
        """Stop this handle's runs, those to come included. Safe from any thread."""
        self._button.set(after_turn=after_turn)
        for run in self._live_runs():
            run.handle_pressed()

    def progress(self) -> Progress | None:
        """The progress of the policy in the run that is going on, if there is one."""
        runs = self._live_runs()
        return runs[0].plan.progress() if runs else None

    def _live_runs(self) -> list[PolicyRun]:
        with self._lock:
            return [run for reference in self._runs if (run := reference()) is not None]

    def _attach(self, run: PolicyRun) -> None:
        with self._lock:
            self._runs = [weakref.ref(other) for other in (*self._live_runs(), run)]
            if len(self._runs) == 1:
                self._last_stop = None

    def _detach(self, run: PolicyRun) -> None:
        with self._lock:
            self._runs = [weakref.ref(other) for other in self._live_runs() if other is not run]

    def _record(self, run: PolicyRun) -> None:
        if self._live_runs()[:1] == [run]:
            self._last_stop = run.stop

    def _verdict(self, *, within_turn: bool) -> StopRecord | None:
        self._button._stopwhen.within_turn = within_turn
        return self._button._stopwhen_rule(())
