"""One run of one policy: claim it, feed it, act on it in mid-turn, and leave it reset."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any

from .._compat import AnyCondition, Message
from .._policy._composite import plan_of
from .._policy._condition import already_in_run
from .._policy._nodes import Leaf
from .._policy._record import ALREADY_TERMINATED, StopRecord, Verdict, resolved
from .._policy._state import state_of
from ._alarms import Alarms
from ._bridge import on_shared_loop
from ._handle import entered
from ._interrupt import Interrupter
from ._resetting import reset_in_time

_claim_lock = threading.Lock()


class PolicyRun:
    """Conditions sit in two lanes. Those with `mid_turn` see events as they happen, the others whole turns.

    A stop that messages cause is gentle: the caller starts no model call. One that a deadline, a button or an alarm
    causes also interrupts.
    """

    def __init__(
        self,
        policy: AnyCondition,
        on_interrupt: Callable[[], None] | None = None,
        *,
        original: AnyCondition | None = None,
        blocking: bool = False,
    ) -> None:
        """`original` is what `policy` was copied from for this run. A `blocking` run has no alarms."""
        self.plan = plan_of(policy)
        self.stop: StopRecord | None = None
        #: What a condition raised. It ends the run as a cut does, and whoever drives the run raises it.
        self.error: BaseException | None = None
        self.interrupter = Interrupter()
        self.acts_in_mid_turn = any(leaf.mid_turn for leaf in self.plan.leaves)
        #: Whether a condition might fire on a tool request. No built-in does.
        self.may_veto = any(map(_may_veto, self.plan.leaves))
        self._on_interrupt, self._original = on_interrupt, original
        self._loop = None if blocking else _running_loop()
        self._cutters = [leaf for leaf in self.plan.leaves if leaf.cuts and leaf.mid_turn]
        self._handles = tuple(dict.fromkeys(entered.get()))
        self._ended = False
        self._alarms: Alarms | None = None
        self._fired_by_alarm: set[Leaf] = set()
        #: Per-turn leaves that a `then` or `times` started in this turn. They begin with the next.
        self._held: set[Leaf] = set()
        self._locks: dict[Leaf, asyncio.Lock] = {}
        self._checks: set[asyncio.Future[None]] = set()
        self._states = [state_of(node.condition) for node in self.plan.nodes]
        with _claim_lock:
            for node, state in zip(self.plan.nodes, self._states, strict=True):
                if state.in_run:
                    raise already_in_run(node.condition)
            for state in self._states:
                state.in_run = True
        for handle in self._handles:
            handle._attach(self)

    async def start(self) -> None:
        """Start the clocks. The policy may fire at once."""
        self.plan.start()
        resetting = [leaf for leaf in self.plan.leaves if leaf.state.resets]
        self._begin(leaf for leaf in self.plan.leaves if not leaf.state.resets)
        if resetting and self.stop is None:
            await self._ask([(leaf, ()) for leaf in self._cutters if leaf in self.plan.active], within_turn=True)
            with self._keeping_errors():
                await self.plan.finish_resets(self._wait)
            if not self.interrupter.interrupted:
                self.plan.note_terminated(resetting)
                self._begin(resetting)
        if self.plan.root.record is not ALREADY_TERMINATED:
            await self.observe(())

    def _begin(self, leaves: Iterable[Leaf]) -> None:
        if self.plan.root.record is ALREADY_TERMINATED:
            self._stop_with(self.plan.stop_before_start())
            return
        for leaf in leaves:
            if leaf.mid_turn and self._loop is not None:
                self._alarms = self._alarms or Alarms(self._ring)
                leaf.state.waker = functools.partial(self._alarms.set, leaf)
            leaf.begin_run(is_copy=self._original is not None)

    async def observe(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Show events to the mid-turn lane. An empty batch asks whether the next step may start.

        With `may_veto`, the events announce work, and a stop that they cause interrupts so that it never starts.
        """
        had_stopped = self.stop is not None
        leaves = [leaf for leaf in self.plan.active if leaf.mid_turn]
        # A spent budget lets the tools run, but must not silence the condition that forbids them.
        late = [leaf for leaf in self.plan.decisive() if _may_veto(leaf)] if may_veto and had_stopped else []
        late = [leaf for leaf in late if leaf.record is None and leaf not in leaves]
        await self._ask([(leaf, events) for leaf in (*leaves, *late)], within_turn=True)
        if may_veto and (any(leaf.record for leaf in late) if had_stopped else self.stop is not None):
            self._interrupt()

    async def between_turns(self) -> None:
        """Ask whether the next turn may start."""
        await self._ask([(leaf, ()) for leaf in self.plan.active if leaf.wants_empty_batches], within_turn=False)

    def is_interrupted(self, *, ask_servers: bool = True) -> bool:
        """Whether nothing may start. An alarm may not have rung yet, and a blocking run has none, so this looks."""
        if self._ended:
            return self.interrupter.interrupted
        self._heed_handles(within_turn=True)
        for leaf in self._cutters:
            may_ask = not leaf.is_remote or (ask_servers and self._loop is None)
            if leaf.has_stock_rule and leaf.begun and may_ask and not self.interrupter.interrupted:
                record = self._judge(leaf, (), True)
                if record is not None and not isinstance(record, StopRecord):
                    record = on_shared_loop(resolved(record))
                if isinstance(record, StopRecord):
                    if leaf.record is None:
                        self.plan.conclude([(leaf, record)])
                        self._take_stock()
                    self._cut_if_stopped(leaf)
        return self.interrupter.interrupted

    def _cut_if_stopped(self, fired: Leaf) -> None:
        """After a gentle stop, a deadline still cuts whatever is finishing."""
        if fired.record is not None:
            self._fired_by_alarm.add(fired)
            if self.stop is not None:
                self._interrupt()

    async def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        """Await users' code until it ends or the run is interrupted."""

        async def until_interrupted() -> None:
            with self.interrupter.block():
                await work

        if self._loop is None:
            on_shared_loop(until_interrupted(), lambda: self.is_interrupted(ask_servers=False))
        else:
            await until_interrupted()

    def handle_pressed(self) -> None:
        """Safe from any thread."""
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.is_interrupted)

    def _heed_handles(self, *, within_turn: bool) -> None:
        for handle in self._handles:
            record = handle._verdict(within_turn=within_turn)
            if record is not None:
                self._stop_with(record)
                if within_turn:
                    self._interrupt()

    def _stop_with(self, record: StopRecord) -> None:
        if self.stop is None:
            self.stop = record
            for handle in self._handles:
                handle._record(self)

    async def end_turn(self, batch: Sequence[Message], unobserved: Sequence[Message]) -> None:
        """Show a whole turn to the per-turn lane, and what it has not seen yet to the mid-turn lane."""
        held, self._held = self._held, set()
        asks = [(leaf, unobserved if leaf.mid_turn else batch) for leaf in self.plan.active if leaf not in held]
        await self._ask(asks, within_turn=False)

    async def close(self, *, hurry: bool = False) -> None:
        """Reset the policy and let go of it. With `hurry`, a slow `reset` is not waited for long."""
        stock = [leaf for leaf in self.plan.leaves if leaf.has_stock_reset]
        try:
            self._silence()
            if hurry:
                self.interrupter.interrupt()
            if self._checks:
                await asyncio.wait(self._checks)
            for leaf in self.plan.leaves:
                ending = leaf.end_run(is_copy=self._original is not None)
                on_shared_loop(ending) if leaf.is_remote and self._loop is None else await ending
        finally:
            try:
                custom = [leaf for leaf in self.plan.leaves if not leaf.has_stock_reset]
                await reset_in_time(custom, self._is_overdue, blocking=self._loop is None)
            finally:
                self.plan.reset(stock)  # last, because the wait above looks at deadlines and buttons
                self.release()

    def _is_overdue(self) -> bool:
        """For a run that has ended, whose record must not change."""
        clocks = (leaf for leaf in self._cutters if leaf.has_stock_rule and leaf.begun and not leaf.is_remote)
        return (
            self.interrupter.interrupted
            or any(handle._verdict(within_turn=False) for handle in self._handles)
            or any(leaf.judge(()) for leaf in clocks)
        )

    def release(self) -> None:
        self._silence()
        for state in self._states:
            state.in_run = state.within_turn = False
            state.waker = None
        for handle in self._handles:
            handle._detach(self)
        self._states, self._handles = [], ()

    def _silence(self) -> None:
        self._ended = True
        if self._alarms is not None:
            self._alarms.cancel()
        for check in self._checks:
            check.cancel()

    async def _ask(self, asks: Sequence[tuple[Leaf, Sequence[Message]]], *, within_turn: bool) -> None:
        if self.error is not None:
            asks = [(leaf, batch) for leaf, batch in asks if leaf.keeps_counting and batch]
        answers: list[tuple[Leaf, Verdict]] = []
        with self._keeping_errors():
            try:
                for leaf, batch in asks:
                    if (leaf.mid_turn and not batch and not leaf.wants_empty_batches) or self._is_unready(leaf):
                        continue
                    verdict = self._judge(leaf, batch, within_turn)
                    if verdict is not None:
                        answers.append((leaf, verdict))
            except BaseException:
                self.plan.abandon(answers)
                self._take_stock()
                raise
            if answers:
                await self._conclude(answers, within_turn)
        if self._handles:
            self._heed_handles(within_turn=within_turn)

    def _is_unready(self, leaf: Leaf) -> bool:
        """A run that is ending does not wait for a reset."""
        return bool(leaf.state.resets) and (self.stop is not None or self.interrupter.interrupted)

    async def _conclude(self, answers: list[tuple[Leaf, Verdict]], within_turn: bool) -> None:
        waiting_to_begin = {leaf for leaf in self.plan.active if not leaf.begun}
        try:
            await resolved(self.plan.conclude(answers, self._wait))
        finally:
            self._take_stock()
        if within_turn:
            started = {leaf for leaf in self.plan.active if not leaf.begun} - waiting_to_begin
            self._held.update(leaf for leaf in started if not leaf.mid_turn)
            for leaf, _ in answers:
                if leaf.cuts:
                    self._cut_if_stopped(leaf)
        if self.stop is None:
            await self.plan.finish_resets(self._wait)

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            self.error = self.error or error
            self._interrupt()

    def _judge(self, leaf: Leaf, batch: Sequence[Message], within_turn: bool) -> Verdict:
        lock = self._locks.get(leaf)
        if lock is not None:
            return self._judge_in_turn(leaf, batch, within_turn, lock)
        leaf.begun, leaf.state.within_turn = True, within_turn
        verdict = _judged_on_loop(leaf, batch) if leaf.is_remote and self._loop is None else leaf.judge(batch)
        if verdict is None or isinstance(verdict, StopRecord):
            return verdict
        if leaf.keeps_counting or self._loop is None:  # a charge must never queue, and a blocking run has its own lock
            return verdict
        # Parallel branches and alarms must not enter one condition twice at once.
        lock = self._locks[leaf] = asyncio.Lock()
        return _holding(lock, verdict)

    async def _judge_in_turn(
        self, leaf: Leaf, batch: Sequence[Message], within_turn: bool, lock: asyncio.Lock
    ) -> StopRecord | None:
        async with lock:
            if leaf.record is not None:
                return None
            leaf.begun, leaf.state.within_turn = True, within_turn
            return await resolved(leaf.judge(batch))

    def _take_stock(self) -> None:
        if self.stop is None and self.plan.root.record is not None:
            self._stop_with(self.plan.root.record)
            if self._original is not None:
                state_of(self._original).last_stop = self.stop
            if self.plan.root.children:
                self.plan.root.publish()
        if self.stop is None:
            for leaf in self.plan.active:
                if not leaf.begun and leaf.wants_empty_batches and leaf.state.waker is not None:
                    leaf.state.waker(0)
        elif any(leaf.condition in self.stop for leaf in self._fired_by_alarm):
            self._interrupt()

    def _ring(self, leaf: Leaf) -> None:
        check = asyncio.ensure_future(self._check_on_alarm(leaf))
        self._checks.add(check)
        check.add_done_callback(self._checks.discard)

    async def _check_on_alarm(self, leaf: Leaf) -> None:
        if leaf.record is None and (leaf in self.plan.active or (self.stop is not None and leaf.begun)):
            await self._ask([(leaf, ())], within_turn=True)
        self._cut_if_stopped(leaf)

    def _interrupt(self) -> None:
        self.interrupter.interrupt()
        if self._on_interrupt is not None:
            self._on_interrupt()


async def _holding(lock: asyncio.Lock, verdict: Awaitable[StopRecord | None]) -> StopRecord | None:
    async with lock:
        return await verdict


def _judged_on_loop(leaf: Leaf, batch: Sequence[Message]) -> Verdict:
    """The rule itself touches its client. Waiting for the server is left to the caller, who can cut that."""

    async def judge() -> Verdict:
        return leaf.judge(batch)

    return on_shared_loop(judge())


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError("A run needs asyncio. On trio, await the policy yourself after each step.") from None


def _may_veto(leaf: Leaf) -> bool:
    """None of our own mid-turn rules does. A `FunctionalTermination` may be given `mid_turn`."""
    return leaf.mid_turn and not (leaf.has_stock_rule and getattr(type(leaf.condition), "mid_turn", False))
