"""The one life cycle of a run: its start and end, its calls, and its place inside other runs."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from .._compat import AnyCondition, Message, RequestUsage
from .._ledger._calls import Call, Flight, call_behind
from .._ledger._ledger import Ledger, written
from .._policy._chunks import Kind
from .._policy._record import StopRecord
from .._unique import unique_id
from ._bridge import Loop, inline, running_loop, shared_loop
from ._caps import Caps, ToolCap, admit_tool
from ._handle import entered
from ._lanes import asking, drained
from ._refusal import refusal
from ._responses import Audience, as_usage_event, without_usage
from ._span import Span, current, runs_around
from ._steered import Steered
from ._streams import Stream

_Result = TypeVar("_Result")
_NOT_ON_THE_WIRE = (
    "did not see a call in HTTP, as with a model in this process or STOPWHEN_PATCH=0, so it acts after the call that "
    "passes it. Set the model's own output limit, or leave out hard=True."
)


class LifeCycle(Steered):
    """A run under `policy`, or with `copies` under a copy of it. `on_cut` is for work that no `Span` can hold."""

    #: Starts to watch HTTP, and says whether that is allowed. The layer above provides it.
    watch_wire: ClassVar[Callable[[], bool]]
    #: False where the user reports each call.
    may_be_metered = True
    is_paused = False

    def __init__(self, policy: AnyCondition, *, copies: bool = True, on_cut: Callable[[], None] | None = None) -> None:
        super().__init__(policy, copies=copies, on_cut=on_cut)
        self._ledger = Ledger(self._plan.shares, of_a_run=True)
        self.caps = Caps(self._plan)
        #: If its driver wants them, the usage events of its calls, until that takes them.
        self.unnoted: deque[Message] | None = None
        self._outers: list[LifeCycle] = []
        self._lock, self._entering = threading.RLock(), threading.RLock()
        self._has_started = self._fired_on_spend = False
        #: Whether the wire counts the calls of its work.
        self.is_metered = self.has_warned_of_wire = False
        #: Its calls that the wire has not counted yet, and of those, the ones that are over.
        self.flights: set[Flight] = set()
        self.landed: deque[Flight] = deque()
        #: Who made the latest call. Those of its tools count as its own.
        self.speaker = "assistant"
        #: The `stop_when` blocks around it.
        self.audience: Sequence[Audience] = ()
        #: What they know its conversation by.
        self.conversation = unique_id()

    def _is_current(self) -> bool:
        return self.is_asking or any(run is self or self in run._outers for run in runs_around())

    @property
    def usage(self) -> RequestUsage:
        """Of every call so far, those of the runs inside included."""
        return RequestUsage(self._ledger.usage.prompt_tokens, self._ledger.usage.completion_tokens)

    async def start(self, *, blocking: bool = False, inside: Iterable[LifeCycle] | None = None) -> None:
        """Start the clocks. The policy may fire at once. Every step of a `blocking` run goes through `wait`.

        It is also `inside` those runs of its own framework, whose driver cannot put a `Span` around their work.
        """
        try:
            self._loop = None if blocking else self._home()
            needs_wire = self.may_be_metered and (self.limits_spend or bool(self._listeners) or self._plan.steers)
            self.is_metered = self.is_metered or (needs_wire and LifeCycle.watch_wire())
            span = current.get()
            self._outers = runs_around(inside)
            self._outers = self.outer_runs()  # all of them, since it may outlive the nearest
            self._handles, self._has_started = tuple(dict.fromkeys(entered.get())), True
            self.audience = [handle._audience for handle in self._handles if handle._audience and not asking.get()]
            for handle in self._handles:
                handle._attach(self, is_inner=span is not None and handle in span._handles)
            await self._start_clocks()
            self.may_wrap_up = self.steers_itself or self.is_metered or (not self.may_answer and self.may_be_metered)
            if not self.may_wrap_up:
                self.cannot_steer("nothing can change this run's model calls. Use stop_when, with patching allowed.")
        except BaseException:
            await self.close(failed=True)
            raise

    def _home(self) -> asyncio.AbstractEventLoop:
        if (loop := running_loop()) is None:
            raise RuntimeError("A run needs asyncio. On trio, await the policy yourself after each step.")
        return loop

    async def close(self, *, failed: bool = False) -> None:
        """Reset the policy and let go of it. Unless the run has `failed` in another way, raise a condition's error."""
        if self.closed:
            return
        if failed:
            self._interrupter.interrupt()  # a slow reset is not waited for
        try:
            try:
                self.collect()
                for flight in list(self.flights):
                    flight.enter_so_far(self)
                if (self._unheard or self._half_heard) and (self.last_stop is not None or not failed):
                    await self.observe(())
                if self.is_wrapping_up and not self.is_paused and (self.may_answer or self.owes_answer):
                    self.conclude_wrap_up(is_answered=False)
            finally:
                await self._wind_up()
        finally:
            self._ledger.is_running, self._outers, self.audience = False, [], ()
        if self.error is not None and not failed:
            raise self.error

    def wait(self, step: Coroutine[Any, Any, _Result]) -> _Result:
        """Take a step of a blocking run, from any thread. No call is cut there: stops take effect between calls."""
        with self._lock:
            return inline(step)

    def model_call(
        self, source: str | None = None, *, cuttable: bool = True, wide: bool = False, narrates: bool = True
    ) -> Span:
        """Its `call` is the one that a driver further out has opened, or else a new one.

        A `wide` block holds users' hooks too. A run created in it, such as a summariser, makes calls of its own.
        Unless it `narrates`, the driver reports only the usage.
        """
        span = Span(self, cuttable=cuttable, is_model_call=True, wide=wide)
        span.source, span.narrates = source, narrates
        return span

    def work(self, *, cuttable: bool = True, is_tool: bool = False) -> Span:
        """A tool is also cut where a deadline or a veto has left time for a last call."""
        span = Span(self, cuttable=cuttable)
        span.is_tool = is_tool
        return span

    async def may_call_model(self, *, within_turn: bool = True) -> bool:
        """Ask this run, and the spend conditions of the runs around it."""
        self.collect()
        if self._unheard:
            await self.observe(())
        if not self.stopped:
            await self._ask(
                [(leaf, ()) for leaf in self._plan.active if leaf.wants_empty_batches], within_turn=within_turn
            )
        await self.heed_outer_runs()
        return not (self.stopped or self.closed)

    def may_start_tool(
        self,
        name: str,
        source: str | None = None,
        key: Hashable = None,
        *,
        is_resumed: bool = False,
        heard_by: Sequence[LifeCycle] | None = (),
    ) -> bool:
        """Ask once for each call, as it starts. If it may not, answer it with `NOT_RUN`.

        A call that `is_resumed` keeps the place that it was given under the same `key` before the pause. Its result is
        `heard_by` the blocks and those outer runs. None stands for no other run, as when the blocks have been asked.
        """
        if self.is_hurried or self.has_begun_last_call:
            return False
        caps = self._tool_caps(name, source, () if heard_by is None else (*self.audience, *heard_by))
        return not caps or admit_tool(caps, key, is_resumed=is_resumed)

    def end_at_tool_cap(self, name: str, source: str | None = None) -> None:
        """For a driver that can run all of a response's calls or none, when there was no room for that one."""
        for cap in self._tool_caps(name, source, self.audience):
            if cap.is_full:
                cap.end("The last response's calls would not all fit, so none was run.")

    def warn_at_tool_cap(self, name: str, source: str, kind: str) -> None:
        """For a driver that has to start a call of that kind, though there was no room for it."""
        for cap in self._tool_caps(name, source, self.audience):
            if cap.is_full:
                cap.warn_once(kind, f"cannot refuse {kind}, so the run ends once this response's calls have run.")

    def _tool_caps(self, name: str, source: str | None, hearers: Sequence[object]) -> list[ToolCap]:
        runs = (self, *(run for run in self._outers if run in hearers))
        return [cap for run in runs for cap in run.caps.on_tool(name, source or self.speaker)]

    @property
    def watches_streams(self) -> bool:
        return any(run._listeners for run in (self, *self._outers))

    def add_chunk(self, call: Call | None, text: str, kind: Kind = "text", source: str | None = None) -> None:
        """Report a piece of a reply, before the user sees it. Raises `Interrupted` if it ends the run."""
        if call is None or call.was_tried or not text:  # the wire sees more of it
            return
        streams = call.stream = call.stream or {}
        if self not in streams:  # two policies on one agent both report it, and each run must hear it once
            runs = [run for run in (self, *self._outers) if run not in streams]
            streams.update(dict.fromkeys(runs))
            streams[self] = Stream(() if asking.get() else runs, source or self.speaker)
        if (stream := streams[self]) is None:
            return
        stream.hear(kind, text)
        if (stopped := stream.stopped) is not None:
            self.heed(stopped)
            self.refusal = stopped.refusal = refusal(stopped.last_stop, started=True)
            raise self.refusal

    def stir(self, waits: int = 0) -> None:
        """Something has happened that no message tells of yet, such as the end of one of several tools."""
        for run in (self, *self._outers):
            run.stir_own(waits)

    @contextlib.contextmanager
    def waiting_for_person(self) -> Iterator[None]:
        self.stir(1)
        try:
            yield
        finally:
            self.stir(-1)

    async def heed_outer_runs(self) -> None:
        """Stop if a spend condition of a run around this one has fired."""
        for outer in self.outer_runs() if self._outers else ():
            if not self.stopped:
                await outer.hear_spend(self._loop)
                self.heed(outer)

    def heed(self, outer: LifeCycle) -> None:
        if outer.is_spent():
            self._fired_on_spend = True
            if outer.error is not None:  # it cannot count this run's calls, so they must end
                self._fail(outer.error)
            elif outer.last_stop is not None:
                self._stop_with(outer.last_stop)
        elif outer.bars_others() and outer.last_call is not None and not self._is_spared_by(outer):
            self._fired_on_spend = True
            self._stop_with(outer.last_call.record.replace(instruction=None))

    def _is_spared_by(self, outer: LifeCycle) -> bool:
        """Whether the answer that `outer` waits for is this run's to give, alone or beside another policy."""
        span = current.get()
        return outer in self.answers_for() or (span is not None and outer.is_last(span.call))

    def bars_others(self) -> bool:
        """Whether it owes an answer, and lets no other call start inside it."""
        if not self.owes_answer or self.last_call is None or self._is_served():
            return False
        return self.is_hurried or self.last_call.has_begun or self._is_about_spend(self.last_call.record)

    def _is_about_spend(self, stop: StopRecord) -> bool:
        return any(leaf.traits.limits_spend and leaf.condition in stop for leaf in self._plan.leaves)

    def is_spent(self) -> bool:
        """Whether it has stopped in a way that lets no call start inside it."""
        stop = self.last_stop
        if not self.stopped or self._is_served():
            return False
        return self._fired_on_spend or self.is_cut_by_stream or (stop is not None and self._is_about_spend(stop))

    def call_behind(
        self, message: object, usage: RequestUsage | None, *, made_inside: bool = True, on_wire: bool = True
    ) -> Call:
        """The call that a message with that usage tells of, for a driver that did not see it made.

        It is a new one, unless the wire has seen it, or a run inside this one has settled it, or without `made_inside`
        any run that has gone on beside this one.
        """
        call, ledger = call_behind(message), self._ledger
        if call is not None and ledger not in call.reported_to:
            is_recent = call.serial > ledger.serial or any(other.is_running for other in call.counted_by)
            if ledger in call.counted_by or (is_recent and not made_inside):
                return call
        return (self.seen_on_wire(usage) if on_wire else None) or Call()

    def seen_on_wire(self, usage: RequestUsage | None, since: Call | None = None) -> Call | None:
        """A call with those figures that the wire has counted, and no driver of this run has reported."""
        for run in (self, *self._outers):
            run.collect()
            if call := run._ledger.metered_call(usage, self._ledger, (since or self._ledger).serial):
                return call
        return None

    async def settle(self, message: Message, call: Call) -> Message:
        """Enter the usage on `message` in this run and those around it. Gives the message for the mid-turn lane."""
        self.enter_reported(message, call)
        await self.tell_outer_runs()
        return without_usage(message)

    def enter_reported(self, message: Message, call: Call) -> None:
        self.speaker = message.source
        call.attach(message)
        call.reported_to.add(self._ledger)
        if call.flight is not None:  # the wire's figures win
            call.become(call.flight.reported(message))
        elif not call.counted_by and (seen := self.seen_on_wire(message.models_usage, since=call)):
            seen.reported_to.add(self._ledger)  # it was made outside the driver's span, as in another task
            call.become(seen)
        self.collect()
        event = None
        for run in (self, *self._outers):
            if call.is_free:
                call.counted_by.add(run._ledger)
            elif run._ledger not in call.counted_by:
                run.enter(event := event or as_usage_event(message, call), call)
                for cap in () if call.was_tried else run.caps.on_spend(message.source):
                    cap.warn_once("wire", _NOT_ON_THE_WIRE)

    async def tell_outer_runs(self) -> None:
        for outer in self._outers:
            if outer.has_news:
                await outer.hear_spend(self._loop)
            if outer.error is not None and not outer.closed:
                self.heed(outer)

    async def share(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Tell the blocks around it what `observe` is told."""
        for block in self.audience:
            await block.hear_events(events, self.conversation, self._loop, may_veto=may_veto)

    async def share_turn(self, batch: Sequence[Message], unobserved: Sequence[Message]) -> None:
        for block in self.audience:
            await block.hear_turn(batch, unobserved, self.conversation, self._loop)

    def enter(self, event: Message, call: Call, *, is_unclaimed: bool = False) -> None:
        """Count a call once, and charge the accounts. The mid-turn lane gets `event` at its next check.

        Safe from any thread. If the call `is_unclaimed` by a driver, a message may yet tell of it.
        """
        with self._entering:
            if not (self.closed or self._ledger in call.counted_by):
                for cap in self.caps.on_spend(event.source):
                    cap.count(event)
                self._unheard.append(event)
                if self.unnoted is not None:
                    self.unnoted.append(event)
                if is_unclaimed:
                    self._ledger.metered.append(call)
                try:
                    self._ledger.enter(event, call)
                except Exception as error:
                    self._fired_on_spend = True
                    self._fail(error)

    @property
    def has_accounts(self) -> bool:
        return bool(self._ledger.shares)

    def charge_the_rest(self, charged: Message, final: Message, paid: set[Hashable]) -> None:
        """For a call that has outlived the run. `paid` has the accounts that another run has seen to."""
        for pending in self._ledger.charge_difference(charged, final, paid):
            loop = shared_loop() if self._loop is None or self._loop.is_closed() else self._loop
            asyncio.run_coroutine_threadsafe(written(pending), loop)

    @property
    def has_news(self) -> bool:
        """Whether it has counted a call that its conditions have not seen."""
        return bool(self._unheard)

    def collect(self) -> None:
        """Count the calls that ended where they could not be, such as a stream that was dropped."""
        for flight in drained(self.landed) if self.landed else ():
            flight.enter()

    async def hear_spend(self, loop: Loop) -> None:
        """Ask about spend, for work inside this run that is on `loop`, or blocks."""
        self.collect()
        had_stopped, has_news = self.stopped, self.has_news
        # One of its own conditions would wait for itself, and another loop may be what it is waiting for.
        if self.is_asking or loop is not self._loop:
            self._ask_without_waiting()
        else:
            step = self.observe(()) if has_news else self._ask_meters()
            self.wait(step) if loop is None else await step
        self._fired_on_spend |= has_news and self.stopped and not had_stopped

    def hurry(self) -> None:
        super().hurry()
        for flight in list(self.flights):
            flight.hurry()

    def heed_caps(self, *, is_final: bool = True) -> None:
        """A hard cap has no room. Without waiting, since the call may be one that the run's loop waits for."""
        with self._between_steps():
            self.collect()
            self._ask_without_waiting()
            if is_final and self.owes_answer:
                self.end_wrap_up(is_answered=False)
            self._fired_on_spend |= self.stopped

    async def _ask_meters(self) -> None:
        await self._ask(
            [(leaf, ()) for leaf in self._plan.active if leaf.mid_turn and leaf.traits.limits_spend], within_turn=True
        )

    def outer_runs(self) -> list[LifeCycle]:
        """Without those that this one has outlived."""
        runs = [self]
        for run in runs:
            runs.extend(outer for outer in run._outers if outer not in runs)
        return [run for run in runs[1:] if not run.closed]
