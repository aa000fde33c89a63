"""Whose work the running code is. A context variable carries that into every task that the work starts."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Iterable
from contextvars import Token
from types import TracebackType
from typing import TYPE_CHECKING

from .._context import Variable, new_variable
from .._ledger._calls import Call
from ._handle import entered
from ._interrupt import Interrupted, Interruptible
from ._refusal import refusal_behind

if TYPE_CHECKING:
    from ._life_cycle import LifeCycle

#: The run that the running code works for, and the model call that it is making, if any.
current: Variable[Span | None] = new_variable("stopwhen_span", default=None)
#: For drivers that cannot put a `Span` around their work: each gives its runs that the running code is part of.
finders: list[Callable[[], Iterable[LifeCycle]]] = []


def runs_around(found: Iterable[LifeCycle] | None = None) -> list[LifeCycle]:
    """The runs that the running code works for, without those further out. `found` stands in for the `finders`."""
    span = current.get()
    runs = [run for ref in span._runs if (run := ref())] if span else []
    runs += (run for find in finders for run in find()) if found is None else found
    return runs


class Span:
    """A `with` block of a run's work. A run that starts in it is inside that run.

    If it can be cut, entering or leaving it raises `Interrupted` once the run is. So does leaving it with a model call
    that the run's stop refused, however that was wrapped. It may be entered again, as for each read of a stream.
    """

    def __init__(self, run: LifeCycle, *, cuttable: bool, is_model_call: bool = False, wide: bool = False) -> None:
        # Weak, because every task that starts in the block keeps it.
        self._run = weakref.ref(run)
        # A driver that cannot await may launch the work just before the run starts.
        self._handles = run._handles if run._has_started else entered.get()
        self._cuttable, self._is_model_call, self._is_wide = cuttable, is_model_call, wide
        self._block: Interruptible | None = None
        self._outer: Span | None = None
        self._token: Token[Span | None] | None = None
        self._joined: Span | None = None
        #: Its run, and those of the spans around it. Two policies on one agent both enter a span for each tool.
        self._runs: list[weakref.ref[LifeCycle]] = []
        #: Whether a driver further in may take this call for the one that it sees.
        self._is_free = False
        self._calling_task: asyncio.Task[object] | None = None
        self.started = self.is_tool = False
        self.call: Call | None = None
        #: Whose work it is, if that is known before the response, and whether the driver will report what was said.
        self.source: str | None = None
        self.narrates = True
        #: While it says so, a cut leaves the work alone.
        self.is_spared: Callable[[], bool] = bool

    def __enter__(self) -> Span:
        run = self._run()
        assert run is not None
        if self._cuttable and (run.is_cut() or (self.is_tool and run.is_hurried)) and not self.is_spared():
            raise self._interrupted(run)
        self.started, outer = True, current.get()
        if self._is_model_call:
            call = outer.call if outer is not None and outer._is_free else None
            if outer and call and not call.reported_to and (call.serial > run._ledger.serial or not outer._is_wide):
                self.call, self._joined, outer._is_free = self.call or call, outer, False
            self.call, self._is_free = self.call or Call(), True
        self._outer, self._runs = outer, [self._run]
        if outer is not None:
            self._runs += [ref for ref in outer._runs if (other := ref()) and other is not run and not other.closed]
        self._token = current.set(self)
        if self._cuttable and run._loop is not None:
            for_tools = run._tool_interrupter if self.is_tool else None
            self._block = run._interrupter.block(for_tools, self.is_spared).__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        token, self._token = self._token, None
        # Only in its own context or a copy of that. An abandoned span is closed wherever the collector runs.
        if current.get() is self or (token is not None and current.reset(token)):
            current.set(self._outer)
        if self._joined is not None and kind is not None:  # a retry is the same call to the driver further out
            self._joined._is_free = True
        block, self._block, self._outer, self._joined, self._is_free = self._block, None, None, None, False
        if block is not None and block.__exit__(kind, error, traceback):
            raise self._interrupted(self._run()) from None
        if self.is_tool and (run := self._run()) is not None:
            run.stir()
        if isinstance(error, Exception) and not isinstance(error, Interrupted):
            run = self._run()
            if run is not None and run.is_ending and (refusal := refusal_behind(error, run.refusal)):
                raise refusal from None
            if run is not None and self._is_model_call and run.is_last(self.call) and run.has_refused(error):
                raise self._interrupted(run) from error

    def leave(self) -> None:
        """Also out of turn, as two generators do that take turns in one context."""
        inner = current.get()
        while inner is not None and inner._outer is not self:
            inner = inner._outer
        if inner is None:
            self.__exit__(None, None, None)
        else:
            inner._outer, self._outer, self._token = self._outer, None, None

    def stop_cutting(self) -> None:
        """For the rest of the block, because another task has taken over the waiting. That task may call this."""
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(None, None, None)

    def expect_call(self, task: asyncio.Task[object] | None, source: str) -> Call:
        """For a driver that cannot put a span around a model call: `task`, which is in this one, makes it next."""
        self.call, self._calling_task, self.source = Call(), task, source
        return self.call

    def open_call(self, loop: asyncio.AbstractEventLoop | None) -> Call | None:
        """The call that the running code is making for a driver, which has yet to report it."""
        if self.call is None or self.call.reported_to:
            return None
        is_its_task = self._calling_task is None or (loop is not None and asyncio.current_task() is self._calling_task)
        return self.call if is_its_task else None

    def _interrupted(self, run: LifeCycle | None) -> Interrupted:
        error = Interrupted(str(run and run.reason_to_end))
        error.started, error.last_stop = self.started, run.reason_to_end if run else None
        return error
