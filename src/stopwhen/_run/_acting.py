"""Carry out a policy's actions. The run decides, and a driver or the wire tells the model."""

from __future__ import annotations

import asyncio
import concurrent.futures
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from .._compat import AnyCondition, Message, RequestUsage
from .._ledger._calls import Call
from .._policy._node import Node
from .._policy._notifying import notify
from .._policy._record import StopRecord
from .._policy._reporting import current_span, report
from .._warn import warn
from ._bridge import shared_loop
from ._interrupt import GRACE_SECONDS, Interrupter
from ._lanes import Asks, Lanes, asking

_SECONDS_FOR_CALLBACKS = 5


@dataclass(frozen=True)
class Steering:
    """What to change in one model call. `text` is an instruction for this call alone, and no part of the history."""

    text: str = ""
    #: If so, the model may use no tool but its output tool.
    is_last: bool = False

    def __bool__(self) -> bool:
        return bool(self.text)


@dataclass
class LastCall:
    """A stop that waits for an answer."""

    record: StopRecord
    #: None until a call has been told to answer, and again while a failed one may be retried.
    call: Call | None = None
    has_begun: bool = False
    #: None until it is over.
    is_answered: bool | None = None
    #: When its grace ends, once that has begun.
    deadline: float | None = None
    #: What a hard cap has done to it, for the reason.
    remark: str = ""


class Acting(Lanes):
    def __init__(self, policy: AnyCondition, *, copies: bool, on_cut: Callable[[], None] | None) -> None:
        super().__init__(policy, copies=copies, on_cut=on_cut)
        self.last_call: LastCall | None = None
        #: False while a stop is the run's starting point, and where nobody can tell the model.
        self.may_wrap_up = False
        #: Cuts the tools alone, so that a last call can follow.
        self._tool_interrupter = Interrupter()
        self._has_warned_of_steering = self._is_starting = False
        self._trace_span = current_span()
        self._reports_at_end = False
        self._callbacks: list[concurrent.futures.Future[None]] = []

    @property
    def usage(self) -> RequestUsage:
        raise NotImplementedError

    def report_stop(self, record: StopRecord) -> None:
        """Whether a last call has given the answer is known only at the end."""
        self._reports_at_end = self.last_call is not None
        if not self._reports_at_end:
            report("stop", record, self.usage, self._trace_span)

    @property
    def owes_answer(self) -> bool:
        """Whether its policy has fired, and its last call is yet to come or to end."""
        return self.last_call is not None and not self.stopped

    @property
    def has_notes(self) -> bool:
        return any(action.due and action.traits.note for action in self._plan.actions)

    def may_yet_wrap_up(self, leaf: Node) -> bool:
        is_early = self.may_wrap_up and self.last_call is None and not self.stopped
        return is_early and bool(self._plan.wrap_ups) and self._plan.wrap_up_over(leaf) is not None

    def end_wrap_up(self, *, is_answered: bool) -> None:
        """Stop now. What was taken for an answer may prove to be none, and the other way round."""
        if self.last_call is not None and not self.closed:
            self.last_call.is_answered = is_answered
            with self._between_steps():
                self._take_stock()
            self.revise(is_answered)

    def revise(self, wrapped_up: bool) -> None:
        if self.last_stop is not None and self.last_stop.wrapped_up is not wrapped_up:
            record, self.last_stop = self.last_stop.replace(wrapped_up=wrapped_up), None
            self._stop_with(record)
            self._publish(record)

    def hurry(self) -> None:
        """Cut the tools, and let none start."""
        self._tool_interrupter.interrupt()

    @property
    def is_hurried(self) -> bool:
        return self._tool_interrupter.interrupted

    @property
    def cancels_work(self) -> bool:
        """Whether its policy has cut or hurried it. A run that fails in another way is interrupted too."""
        return (self.stopped and self._interrupter.interrupted) or self.is_hurried

    async def observe(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        if may_veto and self._plan.wrap_ups and (self._unheard or self._half_heard):
            await super().observe(())
        was_owing = self.owes_answer
        await super().observe(events, may_veto=may_veto)
        if may_veto and self.owes_answer and not was_owing:
            self.hurry()

    def fire_in_stream(self, leaf: Node, record: StopRecord) -> None:
        """No framework can go on from half a reply."""
        super().fire_in_stream(leaf, record)
        if self.owes_answer and self._plan.wrap_up_over(leaf) and leaf in self._plan.decisive(so_far=True):
            self.end_wrap_up(is_answered=False)
            self.is_cut_by_stream = True
            self.cut()

    def _stop_for(self, record: StopRecord) -> None:
        if record.instruction is None:
            super()._stop_for(record)
        elif not self.may_wrap_up or (self.last_call is not None and self.last_call.is_answered is not None):
            remark = "" if self.last_call is None else self.last_call.remark
            reason = f"{record.reason.removesuffix('.')}. {remark}" if remark else record.reason
            super()._stop_for(record.replace(reason=reason, instruction=None))
        else:
            if self.last_call is None:
                self.last_call = LastCall(record)
                report("wrap_up", record, self.usage, self._trace_span)
            for leaf in [leaf for leaf in self._fired_by_alarm if leaf.condition in record]:
                self._cut_if_stopped(leaf)

    def _cut_if_stopped(self, fired: Node) -> None:
        last = self.last_call
        node = self._plan.wrap_up_over(fired) if last is not None and fired.record is not None else None
        if last is None or node is None or (self.stopped and not last.has_begun):
            super()._cut_if_stopped(fired)
        elif last.deadline is None:
            grace = node.traits.grace or 0
            last.deadline = monotonic() + grace
            self.hurry()
            if self._alarms is not None:
                self._alarms.set(fired, grace)
        elif monotonic() >= last.deadline and not self._interrupter.interrupted:
            self.cut() if self.stopped else self._run_out_of_grace()

    def _run_out_of_grace(self) -> None:
        assert self.last_call is not None
        self.last_call.has_begun = False
        self.end_wrap_up(is_answered=False)
        self.cut()

    async def _start_clocks(self) -> None:
        """Callbacks wait, since a state that is resumed next may say that they have been called."""
        self._is_starting = True
        await super()._start_clocks()
        self._is_starting = False

    async def _ask(self, asks: Asks, *, within_turn: bool) -> None:
        await super()._ask(asks, within_turn=within_turn)
        if self._plan.actions:
            self._notify()

    def _take_stock(self) -> None:
        super()._take_stock()
        self._notify()

    def _notify(self) -> None:
        if self._is_starting:
            return
        for action in self._plan.actions:
            while action.unreported:
                report("nudge", action.unreported.pop(0), self.usage, self._trace_span)
        if any(action.due and not action.traits.note for action in self._plan.actions):
            with asking.holding((*asking.get(), weakref.ref(self))):  # its model calls are no turns of the run
                loop = self._loop or shared_loop()
                started = [asyncio.run_coroutine_threadsafe(rest, loop) for rest in notify(self._plan.actions)]
                self._callbacks = [callback for callback in (*self._callbacks, *started) if not callback.done()]

    async def _wind_up(self) -> None:
        try:
            self._notify()
            if self._reports_at_end and self.last_stop is not None:
                report("stop", self.last_stop, self.usage, self._trace_span)
            if self._callbacks:
                await self._at_home(self._wait_for_callbacks())
        finally:
            await super()._wind_up()

    async def _wait_for_callbacks(self) -> None:
        """One that takes longer goes on by itself."""
        seconds = GRACE_SECONDS if self._interrupter.interrupted else _SECONDS_FOR_CALLBACKS
        await asyncio.wait([asyncio.wrap_future(callback) for callback in self._callbacks], timeout=seconds)

    def cannot_steer(self, why: str) -> None:
        if self._plan.steers and not self._has_warned_of_steering:
            self._has_warned_of_steering = True
            warn(f"A wrap_up() is a plain stop here, and a nudge() does nothing, because {why}")
