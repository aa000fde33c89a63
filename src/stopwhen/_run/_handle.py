from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._context import Variable, new_variable
from .._policy._progress import Progress
from .._policy._record import StopRecord, record_of
from .._policy._reporting import observers
from .._policy._styles import rule_of
from ..conditions import ExternalTermination

if TYPE_CHECKING:
    from ._lanes import Lanes
    from ._responses import Audience

entered: Variable[tuple[RunHandle, ...]] = new_variable("stopwhen_handles", default=())
_MOST_STOPS = 1000


class RunHandle:
    """One request's stop button and stop record, for the runs that start inside `with handle:`.

    It follows the context, so tasks that are created in the block belong to it too.
    """

    #: Who is told what the runs inside have said.
    _audience: Audience | None = None

    def __init__(self) -> None:
        self._button = ExternalTermination()
        self._lock = threading.RLock()
        #: Each live run, and whether it started inside another of them.
        self._runs: weakref.WeakKeyDictionary[Lanes, bool] = weakref.WeakKeyDictionary()
        self._last_stop: StopRecord | None = None
        #: By their first firing, which the records of all the runs that one stop has ended share.
        self._stops: dict[int, StopRecord] = {}
        self._pressed: StopRecord | None = None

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

    @property
    def stops(self) -> list[StopRecord]:
        """Every stop so far, those of sub-agents included, oldest first. One that ends several runs is there once."""
        with self._lock:
            return list(self._stops.values())

    def _list(self, record: StopRecord) -> None:
        with self._lock:
            self._stops[id(record.firings[0] if record.firings else record)] = record
            if len(self._stops) > _MOST_STOPS:
                del self._stops[next(iter(self._stops))]

    def stop(self, *, after_turn: bool = False) -> None:
        """Stop this handle's runs, those to come included. Safe from any thread."""
        self._button.set(after_turn=after_turn)
        self._wake_runs()

    @contextlib.contextmanager
    def waiting_for_person(self) -> Iterator[None]:
        """Around your own wait for an answer, which is then no idling to this handle's runs."""
        with self._lock:
            runs = list(self._runs)
        for run in runs:
            run.stir_own(1)
        try:
            yield
        finally:
            for run in runs:
                if not run.closed:
                    run.stir_own(-1)

    def _wake_runs(self) -> None:
        with self._lock:
            runs = list(self._runs)
        for run in runs:
            run.handle_pressed()

    def progress(self) -> Progress | None:
        """The progress of the policy in the run that is going on, if there is one."""
        run = self._first_run()
        return None if run is None else run.progress()

    def _first_run(self) -> Lanes | None:
        with self._lock:
            return next((run for run, is_inner in self._runs.items() if not is_inner), None)

    def _attach(self, run: Lanes, *, is_inner: bool) -> None:
        with self._lock:
            if not is_inner and self._first_run() is None:
                self._last_stop = None
            self._runs[run] = is_inner

    def _detach(self, run: Lanes) -> None:
        with self._lock:
            self._runs.pop(run, None)

    def _record(self, run: Lanes) -> None:
        if run.last_stop is not None:
            self._list(run.last_stop)
        if self._first_run() is run:
            self._last_stop = run.last_stop

    def _bear_on(self, run: Lanes, *, within_turn: bool) -> None:
        record = self._verdict(within_turn=within_turn)
        if record is not None:
            if run.last_stop is None:
                with self._lock:
                    is_first, self._pressed = self._pressed is None, self._pressed or record
                run._stop_with(self._pressed)
                if is_first:
                    run.report_stop(record)
            if within_turn:
                run.cut()

    def _verdict(self, *, within_turn: bool) -> StopRecord | None:
        self._button._stopwhen.within_turn = within_turn
        reason = rule_of(self._button)(())
        return record_of(self._button, reason, "ExternalTermination") if isinstance(reason, str) else None


def _list_direct_stop(record: StopRecord) -> None:
    for handle in entered.get():
        handle._list(record)


observers.append(_list_direct_stop)
