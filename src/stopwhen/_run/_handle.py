"""One request's stop button and stop record."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from .._policy._handles import Handled, entered
from .._policy._progress import Progress
from .._policy._record import StopRecord, record_of
from ..conditions import ExternalTermination

_MOST_STOPS = 1000


class RunHandle:
    """A stop button and a stop record for the runs that start inside `with handle:`.

        with RunHandle() as handle:
            await agent.run(task)  # another task or thread may call handle.stop()
        print(handle.last_stop)

    Use one handle for each request, around any integration, AutoGen team or `Run`. The handle follows the context, so
    the tasks that are created in the block belong to it too.
    """

    def __init__(self) -> None:
        self._runs = HandledRuns()

    def __enter__(self) -> RunHandle:
        entered.set((*entered.get(), self._runs))
        return self

    def __exit__(self, *error: object) -> None:
        handles = list(reversed(entered.get()))
        if self._runs in handles:
            handles.remove(self._runs)  # only the innermost entry
            entered.set(tuple(reversed(handles)))

    @property
    def last_stop(self) -> StopRecord | None:
        """Why the latest run was stopped, or None if it was not. A run inside another run does not count."""
        return self._runs.last_stop

    @property
    def stops(self) -> list[StopRecord]:
        """The records of the latest 1,000 stops, oldest first, those of runs inside others included.

        A stop that ends several runs is listed once.
        """
        return self._runs.stops()

    def stop(self, *, after_turn: bool = False) -> None:
        """Stop this handle's runs, those to come included. Safe from any thread.

        Calls in flight are cut where the framework allows that. With `after_turn`, each run first finishes its turn.
        """
        self._runs.press(after_turn=after_turn)

    @contextlib.contextmanager
    def waiting_for_person(self) -> Iterator[None]:
        """Mark a `with` block as your own wait for an answer, which `IdleTermination` then does not count."""
        runs = self._runs.live()
        for run in runs:
            run.note_activity(1, in_parents=False)
        try:
            yield
        finally:
            for run in filter(self._runs.live().__contains__, runs):
                run.note_activity(-1, in_parents=False)

    def progress(self) -> Progress | None:
        """Give the progress of the policy in the run that is going on, or None if no run is."""
        run = self._runs.outermost()
        return None if run is None else run.progress()


class HandledRuns:
    """The side of a `RunHandle` that its runs use. Safe from any thread."""

    def __init__(self) -> None:
        self.block: Any = None
        self.last_stop: StopRecord | None = None
        self._lock = threading.RLock()
        #: Each live run, and whether it started inside another of them.
        self._runs: weakref.WeakKeyDictionary[Handled, bool] = weakref.WeakKeyDictionary()
        #: The stops by their first firing, which the records of all the runs that one stop has ended share.
        self._stops: dict[int, StopRecord] = {}
        self._press: StopRecord | None = None
        self._is_urgent = self._was_heard = False

    def binds_caller(self) -> bool:
        """Say whether the running code's runs are this handle's. A block's handle lets go of them when it ends."""
        return self.block is None or bool(self.block.binds_caller())

    def live(self) -> list[Handled]:
        with self._lock:
            return list(self._runs)

    def outermost(self) -> Handled | None:
        with self._lock:
            return next((run for run, is_inner in self._runs.items() if not is_inner), None)

    def attach(self, run: Handled, *, is_inner: bool | None) -> None:
        """Add a run. A run that cannot tell whether it `is_inner` counts as inner if another run is going on."""
        with self._lock:
            is_alone = self.outermost() is None
            if is_alone and not is_inner:
                self.last_stop = None
            self._runs[run] = not is_alone if is_inner is None else is_inner

    def detach(self, run: Handled) -> None:
        with self._lock:
            self._runs.pop(run, None)

    def record(self, run: Handled) -> None:
        """Record the stop of one of the handle's runs."""
        if run.last_stop is not None:
            self.list_stop(run.last_stop)
        if self.outermost() is run:
            self.last_stop = run.last_stop

    def list_stop(self, record: StopRecord) -> None:
        with self._lock:
            self._stops[id(record.firings[0] if record.firings else record)] = record
            if len(self._stops) > _MOST_STOPS:
                del self._stops[next(iter(self._stops))]

    def stops(self) -> list[StopRecord]:
        with self._lock:
            return list(self._stops.values())

    def press(self, *, after_turn: bool) -> None:
        with self._lock:
            self._is_urgent |= not after_turn
            if self._press is None:
                self._press = record_of(ExternalTermination(), "External termination requested", "ExternalTermination")
        self.wake()

    def wake(self) -> None:
        for run in self.live():
            run.wake()

    def pressed(self, *, within_turn: bool) -> StopRecord | None:
        """Give the record of a press that a run is to act on now."""
        return self._press if self._is_urgent or not within_turn else None

    def is_first_to_hear(self) -> bool:
        """Say True to only one of the runs that a press stops, so that the press is logged once."""
        with self._lock:
            was_heard, self._was_heard = self._was_heard, True
        return not was_heard
