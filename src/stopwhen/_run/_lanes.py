"""Ask a policy during one run: claim it, feed it, act on it in mid-turn, and leave it reset."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .._compat import AnyCondition, Message
from .._context import Variable, new_variable
from .._policy._chunks import checks_chunks
from .._policy._claim import Claim
from .._policy._last_stop import current_task
from .._policy._node import Node
from .._policy._progress import Progress
from .._policy._record import ALREADY_TERMINATED, StopRecord, Verdict, resolved
from .._policy._reporting import as_a_part
from .._policy._saved import SavedNode
from .._policy._saving import restore
from ._alarms import Alarms
from ._bridge import on_shared_loop, running_loop
from ._handle import RunHandle
from ._interrupt import GRACE_SECONDS, Interrupter, Interruptible
from ._refusal import Refusal, refusal_behind
from ._resetting import reset_in_time

_Result = TypeVar("_Result")
Asks = Sequence[tuple[Node, Sequence[Message]]]

#: The runs whose conditions the running code is part of. Weak, because timers and tasks keep their context.
asking: Variable[tuple[weakref.ref[Lanes], ...]] = new_variable("stopwhen_asking", default=())
_MOST_UNHEARD = 10_000
_LEAVING = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


class Lanes:
    """Conditions sit in two lanes. Those with `mid_turn` see events as they happen, the others whole turns.

    A stop that messages cause is gentle: no model call starts. One that a deadline, a button, an alarm or a veto causes
    is a cut: nothing starts, and what is in flight is cancelled. A condition's error is a cut too.
    """

    def __init__(self, policy: AnyCondition, *, copies: bool, on_cut: Callable[[], None] | None) -> None:
        self._claim = Claim(policy, current_task(), self._is_current, is_team=not copies)
        self._plan = self._claim.plan
        self._on_cut = on_cut
        self.last_stop: StopRecord | None = None
        #: What a condition raised.
        self.error: BaseException | None = None
        #: The latest one of a call in its work.
        self.refusal: Refusal | None = None
        self.closed = False
        #: Whether a condition might fire on a tool request. No built-in does.
        self.may_veto = any(map(_may_veto, self._plan.leaves))
        self.limits_spend = any(leaf.traits.limits_spend for leaf in self._plan.leaves)
        self._listeners = [
            leaf for leaf in self._plan.leaves if leaf.traits.watches_activity or checks_chunks(leaf.condition)
        ]
        self.is_cut_by_stream = False
        self._runs_users_code = any(
            not leaf.has_stock_rule or leaf.traits.calls_users_code for leaf in self._plan.leaves
        )
        #: Usage that the mid-turn lane has yet to see, and usage that only its built-in spend conditions have seen.
        self._unheard: deque[Message] = deque()
        self._half_heard: deque[Message] = deque(maxlen=_MOST_UNHEARD)
        #: Those of the leaves that have been asked, while users' plain code has yet to return.
        self._answers: list[tuple[Node, Verdict]] = []
        self._interrupter = Interrupter()
        #: None in a blocking run, which has no alarms.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._alarms: Alarms | None = None
        self._cutters = [leaf for leaf in self._plan.leaves if leaf.traits.cuts and leaf.mid_turn]
        self._handles: tuple[RunHandle, ...] = ()
        self._fired_by_alarm: set[Node] = set()
        #: Per-turn leaves that a `then` or `times` started in this turn. They begin with the next.
        self._held: set[Node] = set()
        self._locks: dict[Node, asyncio.Lock] = {}
        self._checks: set[asyncio.Future[None]] = set()
        #: The checks that are being awaited, each with its end.
        self._waits: dict[Interruptible, asyncio.Future[None]] = {}

    def _is_current(self) -> bool:
        """Whether the running code is part of this run's work."""
        return self.is_asking

    @property
    def stopped(self) -> bool:
        """After a condition's error too, when there is no `last_stop`."""
        return self.last_stop is not None or self.error is not None

    @property
    def was_terminated(self) -> bool:
        """Whether the policy had fired before the run began, as with a limit of 0."""
        return self._plan.root.record is ALREADY_TERMINATED

    @property
    def is_asking(self) -> bool:
        """Whether the running code is part of one of its conditions."""
        return weakref.ref(self) in asking.get()

    def progress(self) -> Progress:
        return self._plan.progress()

    async def observe(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Show events to the mid-turn lane. With `may_veto` they announce work, and a stop that they cause is a cut."""
        if may_veto and (self._unheard or self._half_heard):  # apart, because a spent budget is no veto
            await self.observe(())
        had_stopped = self.stopped
        leaves = [leaf for leaf in self._listening() if leaf.mid_turn]
        if may_veto and had_stopped:  # a spent budget lets the tools run, but must not silence what forbids them
            vetoes = [leaf for leaf in self._plan.decisive() if _may_veto(leaf) and leaf.record is None]
            leaves = [*leaves, *vetoes]
        await self._ask(self._with_usage([(leaf, events) for leaf in leaves]), within_turn=True)
        if may_veto and (any(leaf.record for leaf in vetoes) if had_stopped else self.stopped):
            self.cut()

    async def end_turn(
        self, batch: Sequence[Message], unobserved: Sequence[Message], own: Mapping[Node, Sequence[Message]] = {}
    ) -> None:
        """Show a whole turn to the per-turn lane, and what it has not seen yet to the mid-turn lane.

        Some leaves may have batches of their `own`.
        """
        held, self._held = self._held, set()
        leaves = (leaf for leaf in self._listening() if leaf not in held)
        asks = [(leaf, own.get(leaf, unobserved if leaf.mid_turn else batch)) for leaf in leaves]
        await self._ask(self._with_usage(asks), within_turn=False)

    def _listening(self) -> list[Node]:
        """The leaves that get the next messages."""
        return self._plan.active

    def _with_usage(self, asks: Asks) -> Asks:
        if not (self._unheard or self._half_heard):
            return asks
        old, new = drained(self._half_heard), drained(self._unheard)
        # A user's condition that keeps accounts still gets every call, unless it could answer with one of its own.
        if self.stopped and (
            self._interrupter.interrupted or any(n.traits.limits_spend and n.record for n in self._plan.leaves)
        ):
            asked = {leaf for leaf, _ in asks}
            others = (leaf for leaf in self._plan.decisive() if _may_veto(leaf) and leaf not in asked)
            asks = [*asks, *((leaf, ()) for leaf in others if leaf.record is None)]
        return [
            (leaf, [*(() if _needs_no_wait(leaf) else old), *new, *batch] if leaf.mid_turn else batch)
            for leaf, batch in asks
        ]

    def listeners(self, source: str) -> list[Node]:
        """The leaves that get a stream which begins now. After a gentle stop, they may still cut it."""
        if not self._listeners:
            return []
        asked = self._plan.decisive(so_far=True) if self.stopped else self._plan.active
        return [leaf for leaf in self._listeners if leaf in asked and leaf.admits(source)]

    def fire_in_stream(self, leaf: Node, record: StopRecord) -> None:
        with self._between_steps():
            self._plan.conclude([(leaf, record)])
            self._take_stock()
            self.is_cut_by_stream = self.stopped
            self._cut_if_stopped(leaf)

    def fail_in_stream(self, error: Exception) -> None:
        self.is_cut_by_stream = True
        self._fail(error)

    def _between_steps(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def stir_own(self, waits: int = 0) -> None:
        for leaf in self._listeners:
            if leaf.traits.watches_activity:
                leaf.condition.note_activity(waits)

    async def go_on_from(self, saved: Sequence[SavedNode]) -> None:
        """Take over an earlier run's state, just after the start."""
        restore(self._plan, saved)
        self._take_stock()
        for leaf in self._cutters:
            self._cut_if_stopped(leaf)
        await self.observe(())

    def cut(self) -> None:
        """Safe from any thread."""
        if not self._interrupter.interrupted:
            self._interrupter.interrupt()
            if self._on_cut is not None:
                at_once = self._loop is None or self._loop is running_loop() or self._loop.is_closed()
                self._on_cut() if at_once else self._loop.call_soon_threadsafe(self._on_cut)  # type: ignore[union-attr]

    def is_cut(self, *, ask_servers: bool = True) -> bool:
        """Whether nothing may start. An alarm may not have rung yet, and a blocking run has none, so this looks."""
        if self.closed or self._interrupter.interrupted:
            return self._interrupter.interrupted
        self._heed_handles(within_turn=True)
        for leaf in self._cutters:
            if (
                leaf.has_stock_rule
                and leaf.begun
                and (not leaf.traits.is_remote or (ask_servers and self._loop is None))
            ):
                leaf.state.within_turn = True
                record = leaf.judge(())
                if record is not None and not isinstance(record, StopRecord):
                    record = on_shared_loop(resolved(record))
                if record is not None:
                    if leaf.record is None:
                        self._plan.conclude([(leaf, record)])
                        self._take_stock()
                    self._cut_if_stopped(leaf)
        return self._interrupter.interrupted

    def handle_pressed(self) -> None:
        """Safe from any thread."""
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.is_cut)

    async def _start_clocks(self) -> None:
        plan = self._plan
        plan.start()
        resetting = plan.resetting()
        self._begin(
            leaf for leaf in plan.leaves if leaf not in resetting or (leaf.traits.cuts and not leaf.state.resets)
        )
        if resetting and not self.stopped:
            await self._ask([(leaf, ()) for leaf in self._cutters if leaf in plan.active], within_turn=True)
            try:
                await plan.finish_resets(self._wait)
            except BaseException as error:
                self._fail(error)
            if not self._interrupter.interrupted:
                plan.note_terminated(resetting)
                self._begin(resetting)
        if not self.was_terminated:
            await self.observe(())

    def _begin(self, leaves: Iterable[Node]) -> None:
        if self.was_terminated:
            if self.last_stop is None:
                self._stop_with(record := self._plan.stop_before_start())
                self.report_stop(record)
            return
        for leaf in leaves:
            if leaf.mid_turn and self._loop is not None:
                self._alarms = self._alarms or Alarms(self._ring, self._alarm_loop())
                leaf.state.waker = functools.partial(self._alarms.set, leaf)
            self._begin_leaf(leaf)

    def _alarm_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def _begin_leaf(self, leaf: Node) -> None:
        if leaf.traits.follows_runs:
            leaf.condition.start_run()

    async def _wind_up(self) -> None:
        self._silence()
        try:
            if self._checks:
                await asyncio.wait(self._checks)
            if self._waits:
                await self._at_home(self._end_waits())
            for leaf in self._plan.leaves:
                if leaf.traits.follows_runs:
                    ending = leaf.condition.end_run()
                    await (self._at_home(ending) if leaf.traits.is_remote else ending)
        finally:
            nodes: list[Node] = self._plan.nodes
            custom = [node for node in nodes if node.has_users_reset and node.is_reset_by_plan]
            try:
                await reset_in_time(custom, self._is_overdue, self._at_home)
            finally:
                # Last, because the wait above looks at deadlines and buttons.
                self._plan.reset(node for node in nodes if node not in custom)
                self.release()

    async def _end_waits(self) -> None:
        """A background job may be in a check. A charge gets a moment to land, and the job goes on either way."""
        if self._waits:
            await asyncio.wait(self._waits.values(), timeout=GRACE_SECONDS)
        if self._waits:
            for block in self._waits:
                block._cancel_soon()
            await asyncio.wait(self._waits.values(), timeout=GRACE_SECONDS)

    def _is_overdue(self) -> bool:
        """For a run that has ended, whose record must not change."""
        clocks = filter(self._is_clock, self._cutters)
        return (
            self._interrupter.interrupted
            or any(handle._verdict(within_turn=False) for handle in self._handles)
            or any(leaf.judge(()) for leaf in clocks)
        )

    def release(self) -> None:
        """Let go of the policy without waiting for anything. Closing a run does this."""
        self._silence()
        self._claim.release()
        for handle in self._handles:
            handle._detach(self)
        self._handles, self._on_cut = (), None

    def _silence(self) -> None:
        self.closed = True
        if self._alarms is not None:
            self._alarms.cancel()
        for check in self._checks:
            check.cancel()

    async def _ask(self, asks: Asks, *, within_turn: bool) -> None:
        if self.closed:  # work that has outlived the run
            return
        answers: list[tuple[Node, Verdict]] = []
        try:
            token = None
            if self._runs_users_code:  # it may call a model, which a limit that this very batch has reached must refuse
                token, self._answers = asking.set((*asking.get(), weakref.ref(self))), answers
                asks = sorted(asks, key=lambda ask: not _needs_no_wait(ask[0]))
            try:
                for leaf, batch in asks if self.error is None else ():
                    if not (batch or leaf.wants_empty_batches or not leaf.mid_turn):
                        continue
                    if leaf.state.resets and (self.stopped or self._interrupter.interrupted):
                        continue  # a run that is ending does not wait for a reset
                    verdict = self._judge(leaf, batch, within_turn)
                    if verdict is not None:
                        answers.append((leaf, verdict))
            except BaseException:
                self._plan.abandon(answers)
                self._take_stock()
                raise
            finally:
                if token is not None:
                    asking.reset(token)
                    self._answers = []
            if self._plan.shares:
                answers += self._plan.unread_receipts()
            if answers:
                await self._conclude(answers, within_turn)
        except BaseException as error:
            self._fail(error)
        if self._handles:
            self._heed_handles(within_turn=within_turn)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, _LEAVING):
            raise error
        if refusal_behind(error, self.refusal) is None:  # a condition's own call, which the stop refused
            self.error = self.error or error
            self.cut()

    def _judge(self, leaf: Node, batch: Sequence[Message], within_turn: bool) -> Verdict:
        lock = self._locks.get(leaf)
        if lock is not None:
            return self._judge_in_turn(leaf, batch, within_turn, lock)
        leaf.begun, leaf.state.within_turn = True, within_turn
        verdict = leaf.judge(batch)
        # Reading an account is safe at any time, and a blocking run has a lock of its own.
        if verdict is None or isinstance(verdict, StopRecord) or leaf.share is not None or self._loop is None:
            return verdict
        # Parallel branches and alarms must not enter one condition twice at once.
        lock = self._locks[leaf] = asyncio.Lock()
        return _holding(lock, verdict)

    async def _judge_in_turn(
        self, leaf: Node, batch: Sequence[Message], within_turn: bool, lock: asyncio.Lock
    ) -> StopRecord | None:
        async with lock:
            if leaf.record is not None:
                return None
            leaf.begun, leaf.state.within_turn = True, within_turn
            return await resolved(leaf.judge(batch))

    async def _conclude(self, answers: list[tuple[Node, Verdict]], within_turn: bool) -> None:
        waiting_to_begin = {leaf for leaf in self._plan.active if not leaf.begun}
        try:
            await resolved(self._plan.conclude(answers, self._wait))
        finally:
            self._take_stock()
        if within_turn:
            started = {leaf for leaf in self._plan.active if not leaf.begun} - waiting_to_begin
            self._held.update(leaf for leaf in started if not leaf.mid_turn)
            for leaf, _ in answers:
                if leaf.traits.cuts:
                    self._cut_if_stopped(leaf)
        if not self.stopped:
            await self._plan.finish_resets(self._wait)

    async def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        """Await users' code until it ends or the run is cut."""

        async def until_cut() -> None:
            block = self._interrupter.block()
            if self._loop is not None:
                self._waits[block] = self._loop.create_future()
            try:
                with asking.holding((*asking.get(), weakref.ref(self))), block, as_a_part():
                    await work
            finally:
                if block in self._waits:
                    self._waits.pop(block).set_result(None)

        await self._at_home(until_cut())

    async def _at_home(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Await it where the run's asynchronous conditions live."""
        if self._loop is None:
            return on_shared_loop(work, lambda: self.is_cut(ask_servers=False))
        return await work

    def _ask_without_waiting(self) -> None:
        """Only the built-in spend conditions, and a remote account as it was last known."""
        events = drained(self._unheard)
        self._half_heard += events
        try:
            if self.is_asking:
                fired = [answer for answer in self._answers if isinstance(answer[1], StopRecord)]
                self._answers[:] = [answer for answer in self._answers if not isinstance(answer[1], StopRecord)]
                self._plan.conclude(fired)
            for leaf in self._listening():
                if _needs_no_wait(leaf):
                    record = leaf.judge_offline(events)
                    if isinstance(record, StopRecord) and leaf.record is None and not self.stopped:
                        self._plan.conclude([(leaf, record)])
            self._take_stock()
        except Exception as error:
            self._fail(error)

    def _take_stock(self) -> None:
        if self.last_stop is None and (record := self._plan.root.record) is not None:
            self._stop_for(record)
        if self.last_stop is None:
            for leaf in self._plan.active:
                if not leaf.begun and leaf.wants_empty_batches and leaf.state.waker is not None:
                    leaf.state.waker(0)
        else:
            for leaf in [leaf for leaf in self._fired_by_alarm if leaf.condition in self.last_stop]:
                self._cut_if_stopped(leaf)

    def _stop_for(self, record: StopRecord) -> None:
        """Its own policy has fired."""
        self._stop_with(record)
        self._publish(record)
        self.report_stop(record)

    def report_stop(self, record: StopRecord) -> None:
        """By the run that it comes from, and by none of those that it ends too."""

    def _publish(self, record: StopRecord) -> None:
        root = self._plan.root
        if root.record is not None and record.firings:
            root.state.outcome.stop = record
            if root.children:
                root.publish(record)

    def _stop_with(self, record: StopRecord) -> None:
        if self.last_stop is None:
            self.last_stop = record
            for handle in self._handles:
                handle._record(self)

    def _heed_handles(self, *, within_turn: bool) -> None:
        for handle in self._handles:
            handle._bear_on(self, within_turn=within_turn)

    def _cut_if_stopped(self, fired: Node) -> None:
        """After a gentle stop, a deadline still cuts whatever is finishing."""
        if fired.record is not None:
            self._fired_by_alarm.add(fired)
            if self.last_stop is not None:
                self.cut()

    @staticmethod
    def _is_clock(leaf: Node) -> bool:
        """A deadline or a button that can be read at once."""
        return leaf.traits.cuts and leaf.has_stock_rule and leaf.begun and not leaf.traits.is_remote

    def _ring(self, leaf: Node) -> None:
        if self._is_clock(leaf):
            self.is_cut()  # no task, so that many runs on one deadline are all cut in one step of the loop
            return
        check = asyncio.ensure_future(self._check_on_alarm(leaf))
        self._checks.add(check)
        check.add_done_callback(self._checks.discard)

    async def _check_on_alarm(self, leaf: Node) -> None:
        if leaf.record is None and (leaf in self._plan.active or (self.last_stop is not None and leaf.begun)):
            await self._ask([(leaf, ())], within_turn=True)
        self._cut_if_stopped(leaf)


async def _holding(lock: asyncio.Lock, verdict: Awaitable[StopRecord | None]) -> StopRecord | None:
    async with lock:
        return await verdict


def drained(queue: deque[_Result]) -> list[_Result]:
    """Other threads may add to it, and take from it."""
    taken = []
    while queue:
        try:
            taken.append(queue.popleft())
        except IndexError:
            break
    return taken


def _needs_no_wait(leaf: Node) -> bool:
    return leaf.traits.limits_spend and leaf.mid_turn and leaf.has_stock_rule


def _may_veto(leaf: Node) -> bool:
    """None of our own mid-turn rules does. A `FunctionalTermination` may be given `mid_turn`."""
    return leaf.mid_turn and not (leaf.has_stock_rule and getattr(type(leaf.condition), "mid_turn", False))
