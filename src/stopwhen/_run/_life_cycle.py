"""The one life cycle of a run: its start and end, its calls, and its place inside other runs."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any, TypeVar

from .._compat import AnyCondition, Message, ModelUsageEvent, RequestUsage
from .._ledger._calls import Call, call_behind
from .._ledger._ledger import Ledger
from ._bridge import inline
from ._handle import entered
from ._interrupt import Interrupted, Interruptible
from ._lanes import Lanes, asking
from ._responses import usage_event

_Result = TypeVar("_Result")

#: The run that the running code works for, and the model call that it is making, if any.
_current: ContextVar[Span | None] = ContextVar("stopwhen_span", default=None)


class Span:
    """A `with` block of a run's work. A run that starts in it is inside that run.

    If it can be cut, entering or leaving it raises `Interrupted` once the run is. It may be entered again, as for each
    read of a stream.
    """

    def __init__(self, run: LifeCycle, *, cuttable: bool, is_model_call: bool = False, wide: bool = False) -> None:
        # Weak, because every task that starts in the block keeps it.
        self._run = weakref.ref(run)
        # A driver that cannot await may launch the work just before the run starts.
        self._handles = run._handles if run._has_started else entered.get()
        self._cuttable, self._is_model_call, self._is_wide = cuttable, is_model_call, wide
        self._block: Interruptible | None = None
        self._outer: Span | None = None
        self._joined: Span | None = None
        #: Its run, and those of the spans around it. Two policies on one agent both enter a span for each tool.
        self._runs: list[weakref.ref[LifeCycle]] = []
        #: Whether a driver further in may take this call for the one that it sees.
        self._is_free = False
        self.started = False
        self.call: Call | None = None

    def __enter__(self) -> Span:
        run = self._run()
        assert run is not None
        if self._cuttable and run.is_cut():
            raise self._interrupted(run)
        self.started, outer = True, _current.get()
        if self._is_model_call:
            call = outer.call if outer is not None and outer._is_free else None
            if outer and call and not call.counted_by and (call.serial > run._ledger.serial or not outer._is_wide):
                self.call, self._joined, outer._is_free = self.call or call, outer, False
            self.call, self._is_free = self.call or Call(), True
        self._outer, self._runs = outer, [self._run]
        if outer is not None:
            self._runs += [ref for ref in outer._runs if (other := ref()) and other is not run and not other.closed]
        _current.set(self)
        if self._cuttable and run._loop is not None:
            self._block = run._interrupter.block().__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _current.set(self._outer)
        if self._joined is not None and kind is not None:  # a retry is the same call to the driver further out
            self._joined._is_free = True
        block, self._block, self._outer, self._joined, self._is_free = self._block, None, None, None, False
        if block is not None and block.__exit__(kind, error, traceback):
            raise self._interrupted(self._run()) from None

    def stop_cutting(self) -> None:
        """For the rest of the block, because another task has taken over the waiting. That task may call this."""
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(None, None, None)

    def _interrupted(self, run: LifeCycle | None) -> Interrupted:
        error = Interrupted(str(run and run.last_stop))
        error.started = self.started
        return error


class LifeCycle(Lanes):
    """A run under `policy`, or with `copies` under a copy of it. `on_cut` is for work that no `Span` can hold."""

    def __init__(self, policy: AnyCondition, *, copies: bool = True, on_cut: Callable[[], None] | None = None) -> None:
        super().__init__(policy, copies=copies, on_cut=on_cut)
        self._ledger = Ledger(self._plan.shares, of_a_run=True)
        self._outers: list[LifeCycle] = []
        self._lock = threading.RLock()
        self._has_started = self._fired_on_spend = False

    @property
    def usage(self) -> RequestUsage:
        """Of every call so far, those of the runs inside included."""
        return RequestUsage(self._ledger.usage.prompt_tokens, self._ledger.usage.completion_tokens)

    async def start(self, *, blocking: bool = False, inside: Iterable[LifeCycle] = ()) -> None:
        """Start the clocks. The policy may fire at once. Every step of a `blocking` run goes through `wait`.

        It is also `inside` those runs, whose drivers cannot put a `Span` around their work.
        """
        try:
            self._loop = None if blocking else _running_loop()
            span = _current.get()
            self._outers = list(filter(None, [*(ref() for ref in (span._runs if span else ())), *inside]))
            self._outers = self._outer_runs()  # all of them, since it may outlive the nearest
            self._handles, self._has_started = tuple(dict.fromkeys(entered.get())), True
            for handle in self._handles:
                handle._attach(self, is_inner=span is not None and handle in span._handles)
            await self._start_clocks()
        except BaseException:
            await self.close(failed=True)
            raise

    async def close(self, *, failed: bool = False) -> None:
        """Reset the policy and let go of it. Unless the run has `failed` in another way, raise a condition's error."""
        if self.closed:
            return
        if failed:
            self._interrupter.interrupt()  # a slow reset is not waited for
        try:
            await self._wind_up()
        finally:
            self._ledger.is_running, self._outers = False, []
        if self.error is not None and not failed:
            raise self.error

    def wait(self, step: Coroutine[Any, Any, _Result]) -> _Result:
        """Take a step of a blocking run, from any thread. No call is cut there: stops take effect between calls."""
        with self._lock:
            token = asking.set((*asking.get(), self))  # a plain condition may start a run of its own
            try:
                return inline(step)
            finally:
                asking.reset(token)

    def model_call(self, *, cuttable: bool = True, wide: bool = False) -> Span:
        """Its `call` is the one that a driver further out has opened, or else a new one.

        A `wide` block holds users' hooks too. A run created in it, such as a summariser, makes calls of its own.
        """
        return Span(self, cuttable=cuttable, is_model_call=True, wide=wide)

    def work(self, *, cuttable: bool = True) -> Span:
        return Span(self, cuttable=cuttable)

    async def may_call_model(self, *, within_turn: bool = True) -> bool:
        """Ask this run, and the spend conditions of the runs around it."""
        if not self.stopped:
            await self._ask(
                [(leaf, ()) for leaf in self._plan.active if leaf.wants_empty_batches], within_turn=within_turn
            )
        await self.heed_outer_runs()
        return not (self.stopped or self.closed)

    async def heed_outer_runs(self) -> None:
        """Stop if a spend condition of a run around this one has fired."""
        for outer in self._outer_runs():
            if not self.stopped:
                await self._tell(outer, ())
                if outer.last_stop is not None and outer.is_spent():
                    self._fired_on_spend = True
                    self._stop_with(outer.last_stop)

    def call_behind(self, message: object, *, made_inside: bool = True) -> Call:
        """The call that a message tells of, for a driver that did not see it made.

        It is a new one, unless a run inside this one has settled it, or without `made_inside` any run that has gone on
        beside this one.
        """
        call, ledger = call_behind(message), self._ledger
        if call is None or ledger in call.reported_to:
            return Call()
        is_recent = call.serial > ledger.serial or any(other.is_running for other in call.counted_by)
        return call if ledger in call.counted_by or (is_recent and not made_inside) else Call()

    async def settle(self, message: Message, call: Call) -> Message:
        """Enter the usage on `message` in this run and those around it, once each, and charge their accounts.

        Gives the message for this run's mid-turn lane: without its usage if that lane has had it already.
        """
        call.attach(message)
        call.reported_to.add(self._ledger)
        is_new = self._ledger not in call.counted_by
        outer_runs = [run for run in self._outer_runs() if run._ledger not in call.counted_by]
        for run in [self, *outer_runs] if is_new and not self.closed else outer_runs:
            try:
                run._ledger.enter(message, call)
            except Exception as error:
                run._fail(error)
                self._fail(error)
        if outer_runs:
            event = _as_event(message)
            call.attach(event)
            for run in outer_runs:
                await self._tell(run, [event])
        return message if is_new else without_usage(message)

    def _outer_runs(self) -> list[LifeCycle]:
        """Without those that this one has outlived."""
        runs = [self]
        for run in runs:
            runs.extend(outer for outer in run._outers if outer not in runs)
        return [run for run in runs[1:] if not run.closed]

    async def _tell(self, outer: LifeCycle, events: Sequence[Message]) -> None:
        had_stopped, had_failed = outer.stopped, outer.error is not None
        leaves = [leaf for leaf in outer._plan.active if leaf.mid_turn and (events or leaf.meters)]
        if not outer._may_be_awaited_from(self):
            try:
                outer._ask_without_waiting(events)
            except Exception as error:
                outer._fail(error)
        elif outer._loop is None:
            outer.wait(outer._ask([(leaf, events) for leaf in leaves], within_turn=True))
        else:
            await outer._ask([(leaf, events) for leaf in leaves], within_turn=True)
        outer._fired_on_spend |= bool(events) and outer.stopped and not had_stopped
        if outer.error is not None and not had_failed:  # it cannot count this run's calls, so they must end
            self._fail(outer.error)

    def is_spent(self) -> bool:
        """Whether spend is what stopped it."""
        stop = self.last_stop
        return stop is not None and (
            self._fired_on_spend or any(leaf.meters and leaf.condition in stop for leaf in self._plan.leaves)
        )


def without_usage(message: Message) -> Message:
    return message if message.models_usage is None else message.model_copy(update={"models_usage": None})


def _as_event(message: Message) -> Message:
    if isinstance(message, ModelUsageEvent) or message.models_usage is None:
        return message
    return usage_event(message.source, message.models_usage, getattr(message, "metadata", {}).get("model"))


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError("A run needs asyncio. On trio, await the policy yourself after each step.") from None
