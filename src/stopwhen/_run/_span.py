"""Say whose work the running code is, and in which role. A context variable carries that into every new task."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextvars import Token
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, TypeAlias

from .._context import Variable, new_variable
from .._ledger._calls import Call
from .._policy._record import StopRecord
from ._bridge import running_loop
from ._interrupt import Interrupted, Interruptible
from ._refusal import refusal_behind
from ._state import Kind, Role
from ._threads import CONTEXT, is_inherited

if TYPE_CHECKING:
    from ._live_run import LiveRun

#: Spans refer to runs weakly, because every task and timer that starts in one keeps it.
_RunRef: TypeAlias = "weakref.ref[LiveRun]"

current: Variable[Span | None] = new_variable("stopwhen_span", default=None)
CONTEXT[current] = None
#: A driver that cannot put a `Span` around its work adds a finder, which gives the runs of the running code.
finders: list[Callable[[], Iterable[LiveRun]]] = []


def runs_around(found: Iterable[LiveRun] | None = None) -> list[LiveRun]:
    """List the runs that the running code works for, innermost first. `found` stands in for the `finders`."""
    span = current.get()
    runs = [run for ref in span.roles if (run := ref())] if span else []
    runs += (run for find in finders for run in find()) if found is None else found
    return runs


def follows_threads() -> bool:
    """Say whether the running code's run follows its work into thread pools."""
    return any(run.follows_threads for run in runs_around())


def role_in(run: LiveRun) -> Role:
    """Give the role that the running code's model calls have in that run."""
    span = current.get()
    return Role.NESTED if span is None else span.roles.get(weakref.ref(run), span.role_in_others)


def cut_behind_thread() -> StopRecord | None:
    """Give the stop whose cut has left the running thread behind, such as a tool's. Its run may have returned."""
    span = current.get() if running_loop() is None else None
    while span is not None and not is_inherited(span):
        if span.cut_by is not None:
            return span.cut_by
        span = span._outer
    return None


def invalidate_checks() -> None:
    """Mark the checks that the running code is part of as void, because a stop has denied them a model call."""
    for check in () if (span := current.get()) is None else span.checks:
        check.is_void = True


def is_in_condition(of: LiveRun | None = None) -> bool:
    """Say whether the running code is part of a condition of that run, or of any."""
    span = current.get()
    return span is not None and (bool(span.asking) if of is None else weakref.ref(of) in span.asking)


@dataclass
class Check:
    """A check on a reply. A check is void once a stop has refused or cut a call in it, even if its code goes on."""

    is_void: bool = False


class Span:
    """A `with` block of a run's work. A run that starts in the block is inside that run.

    Model calls in the span have `role`, or with None the role of the span around it. A span may be entered again, as
    for each read of a stream. It raises `Interrupted`:

    - on entering or leaving, if the span is `cuttable` and the run is cut;
    - in place of an error that wraps the run's refusal;
    - at the end of a check whose own code has swallowed a refusal.
    """

    def __init__(
        self, run: LiveRun, role: Role | None, *, cuttable: bool, is_tool: bool = False, is_condition: bool = False
    ) -> None:
        self._run, self._role, self._cuttable, self._is_condition = weakref.ref(run), role, cuttable, is_condition
        #: A tool is also cut where a deadline or a veto has left time only for a last call.
        self.is_tool = is_tool
        #: While this says so, a cut leaves the work alone.
        self.is_spared: Callable[[], bool] = bool
        self.handles = run.handles_so_far()
        self.started = False
        #: The stop that has cut its work.
        self.cut_by: StopRecord | None = None

        #: The role of this work in its run and in those of the spans around it, and in runs further out.
        self.roles: dict[_RunRef, Role] = {}
        self.role_in_others = Role.NESTED
        #: The runs whose conditions this work is part of.
        self.asking: tuple[_RunRef, ...] = ()
        #: The checks that it is part of, the innermost last.
        self.checks: tuple[Check, ...] = ()

        #: The model call that is made in it, whose it is, and whether the driver will report what was said.
        self.call: Call | None = None
        self.source: str | None = None
        self.narrates = True

        self._block: Interruptible | None = None
        self._outer: Span | None = None
        self._token: Token[Span | None] | None = None

    @property
    def run(self) -> LiveRun | None:
        return self._run()

    def __enter__(self) -> Span:
        run = self._run()
        assert run is not None
        if self._cuttable and (run.check_cut() or (self.is_tool and run.state.is_urgent)) and not self.is_spared():
            raise self._interrupted()
        self.started, self._outer = True, current.get()
        self._take_roles(run, self._outer)
        self._token = current.set(self)
        if self._cuttable and run.loop is not None:
            self._block = run.canceller.block(is_tool=self.is_tool, is_spared=self.is_spared).__enter__()
        return self

    def _take_roles(self, run: LiveRun, outer: Span | None) -> None:
        """State the span's role in its run and in the blocks that the run answers for. CHECK holds in every run."""
        around = {} if outer is None else outer.roles
        is_check = self._role is Role.CHECK
        self.role_in_others = Role.CHECK if is_check else Role.NESTED if outer is None else outer.role_in_others
        self.asking, self.checks = ((), ()) if outer is None else (outer.asking, outer.checks)
        if is_check:
            self.checks = (Check(),) if self._is_condition else (*self.checks, Check())
        roles = self.roles = {self._run: self._role or around.get(self._run, Role.NESTED)}
        for ref, role in around.items():
            if ref is not self._run and (other := ref()) is not None and not other.state.is_closed:
                is_answered = role is not Role.CHECK and other in run.steerer.answered_blocks
                roles[ref] = (self._role or role) if is_check or is_answered else role
        if self._is_condition:
            self.asking += (self._run,)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        token, self._token = self._token, None
        # Only in its own context or a copy of that. An abandoned span is closed wherever the collector runs.
        if current.get() is self or (token is not None and current.reset(token)):
            current.set(self._outer)
        block, self._block, self._outer = self._block, None, None
        run = self._run()
        if run is not None and run.watches_http and run.kind is Kind.DRIVER and not self._is_condition:
            self.cut_by = run.reason_to_end if run.state.is_cut or (self.is_tool and run.state.is_urgent) else None
        if block is not None and block.__exit__(kind, error, traceback):
            raise self._interrupted() from None
        if run is None:
            return
        if self.is_tool:
            run.note_activity()
        is_wrapped = isinstance(error, Exception) and not isinstance(error, Interrupted) and not self._is_condition
        if is_wrapped and error and run.is_ending and (refusal := refusal_behind(error, run.refusal)):
            raise refusal from None
        is_check = self._role is Role.CHECK and not self._is_condition
        if is_check and isinstance(error, Exception | None) and self.checks[-1].is_void and run.is_ending:
            raise run.refuse(started=True) from None

    def restate(self, role: Role) -> None:
        """Give the rest of the span's work another role, as when the reply has come that its hooks will check."""
        self._role = role
        if self._token is not None and (run := self._run()) is not None:
            self._take_roles(run, self._outer)

    def leave(self) -> None:
        """Leave the span, also out of turn, as two generators do that take turns in one context."""
        inner = current.get()
        while inner is not None and inner._outer is not self:
            inner = inner._outer
        if inner is None:
            self.__exit__(None, None, None)
        else:
            inner._outer, self._outer, self._token = self._outer, None, None

    def stop_cutting(self) -> None:
        """Leave the rest of the block uncut, because another task has taken over the waiting."""
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(None, None, None)

    def open_call(self) -> Call | None:
        """Give the call that the running code is making for a driver, which has yet to report it."""
        return None if self.call is None or self.call.reported_to else self.call

    def _interrupted(self) -> Interrupted:
        run = self._run()
        reason = None if run is None else run.reason_to_end
        error = Interrupted(str(reason))
        error.started, error.last_stop = self.started, reason
        return error


class ModelCall(Span):
    """The span of one model call. Its `call` is the one that a driver further out has opened, or else a new one.

    A span in the role HOOK holds users' hooks too, so a run that is created in it, such as a summariser, makes calls of
    its own. If a wrap-up's last call fails, the span raises `Interrupted` in place of that error.
    """

    def __init__(self, run: LiveRun, role: Role | None, source: str | None, *, cuttable: bool, narrates: bool) -> None:
        super().__init__(run, role, cuttable=cuttable)
        self.source, self.narrates = source, narrates
        #: Whether a driver further in may take this call for the one that it sees, and the span whose call this took.
        self._is_free = False
        self._joined: ModelCall | None = None

    def __enter__(self) -> ModelCall:
        super().__enter__()
        outer, run = self._outer, self._run()
        if isinstance(outer, ModelCall) and outer._is_free and outer.call and not outer.call.reported_to and run:
            is_a_hooks_run = outer._role is Role.HOOK and outer.call.serial < run.meter.ledger.serial
            if not is_a_hooks_run:
                self.call, self._joined, outer._is_free = self.call or outer.call, outer, False
        self.call, self._is_free = self.call or Call(), True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._joined is not None and kind is not None:  # a retry is the same call to the driver further out
            self._joined._is_free = True
        self._joined, self._is_free = None, False
        super().__exit__(kind, error, traceback)
        run, has_failed = self._run(), isinstance(error, Exception) and not isinstance(error, Interrupted)
        if has_failed and run is not None and run.steerer.is_last(self.call) and run.has_refused(error):
            raise self._interrupted() from error


class Relay(Span):
    """A span for a context that the run shares with its caller, such as the task that reads the run's stream.

    A relay changes nothing for the code in it, except while it stands for one of the run's own spans.
    """

    def __init__(self, run: LiveRun) -> None:
        super().__init__(run, None, cuttable=False)
        self._outer, self._blank = current.get(), Span(run, None, cuttable=False)
        self.stand_for(None)

    def stand_for(self, span: Span | None) -> None:
        """Give the code in the relay that span's roles and call, or with None those that it had before."""
        model = span or self._outer or self._blank
        vars(self).update(vars(model), _outer=self._outer, _block=None, _token=None)
