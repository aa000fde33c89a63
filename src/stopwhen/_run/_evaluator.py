"""Ask a policy's conditions about a run's events, and give their verdict to the run's state.

A `mid_turn` condition gets each event as it happens, and every other gets one batch for each turn. Both settle into one
plan, so the tree keeps its meaning.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import monotonic
from typing import Any, Protocol

from .._compat import Message
from .._policy._chunks import checks_chunks
from .._policy._node import Node
from .._policy._plan import Answers, Plan
from .._policy._record import ALREADY_TERMINATED, StopRecord, Verdict, resolved
from .._policy._saved import SavedNode
from .._policy._saving import restore
from ._bridge import drained
from ._confirming import Confirmer, is_about, is_about_spend
from ._responses import without_usage
from ._state import Phase, RunState

Asks = Sequence[tuple[Node, Sequence[Message]]]

_MOST_POSTPONED = 10_000


class Host(Protocol):
    """What an evaluator needs of the run or the replay that it serves."""

    state: RunState

    def in_condition(self) -> AbstractContextManager[object]:
        """Give the block in which users' conditions run."""

    def await_condition(self, work: Coroutine[Any, Any, None]) -> Awaitable[None]:
        """Await users' asynchronous code until it ends or the run is cut."""

    def react(self) -> None:
        """Carry out what follows from the state, which may have changed."""

    def confirm_soon(self) -> None:
        """Have `confirm` awaited in the background, since the run may be in the middle of a long call."""

    def fail(self, error: BaseException) -> None:
        """Take an error that a condition has raised."""


class Evaluator:
    """Shows a run's events to its conditions. No other part of a run awaits them.

    The caller fills `pending_usage` with the usage events of the run's calls. The leaves in `tallies` go on counting
    after a stop.
    """

    def __init__(self, plan: Plan, host: Host, pending_usage: deque[Message], tallies: Sequence[Node] = ()) -> None:
        self.plan, self._host, self._state = plan, host, host.state
        leaves = plan.leaves
        self.limits_spend = any(leaf.traits.limits_spend for leaf in leaves)
        #: Whether a condition might fire on a tool request. No built-in does.
        self.may_veto = any(map(may_veto, leaves))
        self.stream_readers = [leaf for leaf in leaves if leaf.traits.watches_activity or checks_chunks(leaf.condition)]
        #: The deadlines and buttons.
        self.cutters = [leaf for leaf in leaves if leaf.traits.cuts and leaf.mid_turn]
        self._spend_limits = set(filter(_is_stock_spend_limit, leaves))
        self._runs_users_code = any(not leaf.has_stock_rule or leaf.traits.calls_users_code for leaf in leaves)

        self._pending_usage = pending_usage
        #: The usage that the built-in limits on spend have had, where the others could not be asked.
        self._postponed_usage: deque[Message] = deque(maxlen=_MOST_POSTPONED)
        self._tallies, self._begun_tallies = tallies, set[Node]()
        #: The leaves that fired by themselves, as a deadline does, and not on a message.
        self._alarmed: set[Node] = set()
        #: The per-turn leaves that a `then` or `times` started in this turn. They begin with the next.
        self._starting_next_turn: set[Node] = set()
        #: Parallel branches and alarms must not enter one asynchronous condition twice at once.
        self._locks: dict[Node, asyncio.Lock] = {}
        self._confirmer = Confirmer(plan)
        self._verdict: StopRecord | None = None

    @property
    def was_terminated(self) -> bool:
        """Whether the policy had fired before the run began, as with a limit of 0."""
        return self.plan.root.record is ALREADY_TERMINATED

    @property
    def has_pending_usage(self) -> bool:
        return bool(self._pending_usage or self._postponed_usage)

    def has_caused(self, record: StopRecord) -> bool:
        """Say whether that stop is the policy's own, and not a handle's or an enclosing run's."""
        return self._verdict is not None and record.firings is self._verdict.firings

    async def start(self, begin: Callable[[Node], None]) -> None:
        """Call `begin` for each leaf, and ask the policy for the first time. A deadline also cuts a pending reset."""
        plan = self.plan
        plan.start()
        resetting = plan.resetting()
        ready = (leaf for leaf in plan.leaves if leaf not in resetting or (leaf.traits.cuts and not leaf.state.resets))
        self._begin(ready, begin)
        if resetting and not self._state.stopped:
            await self.ask([(leaf, ()) for leaf in self.cutters if leaf in plan.active], within_turn=True)
            try:
                await plan.finish_resets(self._host.await_condition)
            except BaseException as error:
                self._host.fail(error)
            if not self._state.is_cut:
                plan.note_terminated(resetting)
                self._begin(resetting, begin)
        if not self.was_terminated:
            await self.observe(())

    def _begin(self, leaves: Iterable[Node], begin: Callable[[Node], None]) -> None:
        if self.was_terminated:
            self._verdict = self.plan.stop_before_start()
            self._state.stop(self._verdict)
            self._host.react()
        else:
            for leaf in leaves:
                begin(leaf)

    async def restore(self, saved: Sequence[SavedNode]) -> None:
        """Take over an earlier run's state, just after the start."""
        restore(self.plan, saved)
        self._begun_tallies.update(leaf for leaf in self._tallies if leaf.record or leaf.condition.progress().used)
        self.take_verdict(self.cutters)
        await self.observe(())

    async def observe(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Show events to the mid-turn conditions. With `may_veto` the events announce tools, which a firing stops."""
        self.plan.remember(events)
        if may_veto and (self.may_veto or self.plan.confirmations):  # spend first, because a spent budget is no veto
            if self.has_pending_usage:
                await self.observe(())
            await self.confirm(of=is_about_spend)
        leaves = [leaf for leaf in self.listening() if leaf.mid_turn]
        if may_veto and self.may_veto:
            await self._ask_for_veto(leaves, events)
        else:
            await self.ask(self._mid_turn_asks(leaves, events), within_turn=True)

    async def _ask_for_veto(self, leaves: list[Node], events: Sequence[Message]) -> None:
        """Show a tool request to the leaves, and keep its tools from starting if the policy fires on it."""
        state = self._state
        had_stopped, earlier = state.stopped, state.record
        # A gentle stop lets the tools run, but must not silence what forbids them.
        vetoes = self._unfired_vetoes() if had_stopped else []
        await self.ask(self._mid_turn_asks([*leaves, *vetoes], events), within_turn=True)
        await self.confirm(of=lambda question: is_about(question, may_veto))
        is_vetoed = any(leaf.record for leaf in vetoes) if had_stopped else state.record is not earlier
        if is_vetoed:
            state.veto()
            self._host.react()

    async def end_turn(
        self, batch: Sequence[Message], unobserved: Sequence[Message], special: Mapping[Node, Sequence[Message]] = {}
    ) -> None:
        """Show a whole turn to the per-turn conditions, and what they have not seen of it to the mid-turn ones.

        A per-turn leaf in `special` gets that batch instead.
        """
        waiting, self._starting_next_turn = self._starting_next_turn, set()
        leaves = self.listening()
        asks = [(leaf, special.get(leaf, batch)) for leaf in leaves if not (leaf.mid_turn or leaf in waiting)]
        asks += self._mid_turn_asks([leaf for leaf in leaves if leaf.mid_turn], unobserved)
        self.plan.remember(unobserved)
        await self.ask(asks, within_turn=False)
        await self.confirm(of=lambda node: not is_about_spend(node))  # that can wait, and this turn may be the last

    async def ask_before_call(self, *, within_turn: bool, only_spend: bool = False) -> None:
        """Ask the conditions that can fire without a message, such as a deadline or a shared budget."""
        leaves = (leaf for leaf in self.plan.active if leaf.wants_empty_batches)
        asks = [(leaf, ()) for leaf in leaves if leaf.traits.limits_spend or not only_spend]
        await self.ask(asks, within_turn=within_turn)
        await self.confirm()

    async def confirm(self, of: Callable[[Node], bool] = bool) -> None:
        """Get the answer of each `confirmed_by` whose condition has fired, unless the run stops anyway.

        `of` selects the questions to ask. The others stay open.
        """
        plan = self.plan
        while (questions := list(filter(of, plan.open_questions()))) and self._state.phase is Phase.RUNNING:
            try:
                await self._host.await_condition(self._confirmer.ask(questions[0]))
                self._alarmed = {leaf for leaf in self._alarmed if leaf.record is not None}
                plan.conclude([])
                self.take_verdict()
                await plan.finish_resets(self._host.await_condition)
            except BaseException as error:
                self._host.fail(error)
                return

    def confirm_without_asking(self) -> None:
        """Take each open question on spend for confirmed, for a call that cannot wait for the answer."""
        for node in filter(is_about_spend, self.plan.open_questions()):
            node.condition.take_answer(node, True)
            self.plan.conclude([])
            self.take_verdict()

    def listening(self) -> list[Node]:
        """List the leaves that get the next messages."""
        active = self.plan.active
        if not self._tallies:
            return active
        self._begun_tallies.update(active)
        finished = (leaf for leaf in self._tallies if leaf.record or self._state.stopped)
        return [*active, *(leaf for leaf in finished if leaf in self._begun_tallies and leaf not in active)]

    def _unfired_vetoes(self) -> list[Node]:
        """List the leaves that could still forbid a tool."""
        return [leaf for leaf in self.plan.decisive() if may_veto(leaf) and leaf.record is None]

    def _mid_turn_asks(self, leaves: list[Node], events: Sequence[Message]) -> Asks:
        """Give each mid-turn leaf its batch: the pending usage, and then the events without the usage on them."""
        postponed, usage = drained(self._postponed_usage), drained(self._pending_usage)
        for_others = [*postponed, *usage, *(map(without_usage, events) if self._runs_users_code else events)]
        for_limits = usage + [event for event in events if event.models_usage is None]
        asks = [(leaf, for_limits if leaf in self._spend_limits else for_others) for leaf in leaves]
        # A user's condition that keeps accounts gets the last calls too, once the run can spend no more.
        is_over = self._state.stopped and (self._state.is_cut or any(map(_has_fired_on_spend, self.plan.leaves)))
        if is_over and (usage or postponed):
            asks += [(leaf, [*postponed, *usage]) for leaf in self._unfired_vetoes() if leaf not in leaves]
        return asks

    async def ask(self, asks: Asks, *, within_turn: bool) -> None:
        """Give each leaf its batch, and settle the answers. A condition's error goes to the host."""
        if self._state.is_closed:  # work that has outlived the run
            return
        try:
            answers = self._call_rules(asks, within_turn) if self._state.error is None else []
            if self.plan.shares:
                answers += self.plan.unread_receipts()
            if answers:
                await self._conclude(answers, within_turn)
        except BaseException as error:
            self._host.fail(error)
        if self.plan.actions:
            self._host.react()

    def _call_rules(self, asks: Asks, within_turn: bool) -> Answers:
        answers: Answers = []
        try:
            with self._host.in_condition() if self._runs_users_code else nullcontext():
                for leaf, batch in asks:
                    if leaf.mid_turn and not (batch or leaf.wants_empty_batches):
                        continue
                    if leaf.state.resets and (self._state.stopped or self._state.is_cut):
                        continue  # a run that is ending does not wait for a reset
                    verdict = self._judge(leaf, batch, within_turn)
                    if verdict is not None and (leaf not in self._tallies or leaf in self.plan.active):
                        answers.append((leaf, verdict))
        except BaseException:
            self.plan.abandon(answers)
            self.take_verdict()
            raise
        return answers

    def _judge(self, leaf: Node, batch: Sequence[Message], within_turn: bool) -> Verdict:
        """Ask one leaf. A leaf that turns out to be asynchronous gets a lock, which its later checks wait for."""
        if leaf in self._locks:
            return self._judge_when_free(leaf, batch, within_turn)
        leaf.begun, leaf.state.within_turn = True, within_turn
        verdict = leaf.judge(batch)
        if verdict is None or isinstance(verdict, StopRecord) or leaf.share is not None:  # an account needs no lock
            return verdict
        lock = self._locks[leaf] = asyncio.Lock()
        return _holding(lock, verdict)

    async def _judge_when_free(self, leaf: Node, batch: Sequence[Message], within_turn: bool) -> StopRecord | None:
        async with self._locks[leaf]:
            if leaf.record is not None:
                return None
            leaf.begun, leaf.state.within_turn = True, within_turn
            return await resolved(leaf.judge(batch))

    async def _conclude(self, answers: Answers, within_turn: bool) -> None:
        """Await the answers that are pending, apply the composites' rules, and pass the verdict on."""
        plan = self.plan
        waiting_to_begin = {leaf for leaf in plan.active if not leaf.begun}
        try:
            await resolved(plan.conclude(answers, self._host.await_condition))
        finally:
            self.take_verdict(leaf for leaf, _ in answers if within_turn and leaf.traits.cuts)
        if within_turn:
            started = {leaf for leaf in plan.active if not leaf.begun} - waiting_to_begin
            self._starting_next_turn.update(leaf for leaf in started if not leaf.mid_turn)
        if not self._state.stopped:
            await plan.finish_resets(self._host.await_condition)

    def ask_without_waiting(self) -> None:
        """Ask only the built-in limits on spend, and a remote account as it was last known."""
        events = drained(self._pending_usage)
        self._postponed_usage += events
        try:
            for leaf in filter(_is_stock_spend_limit, self.listening()):
                record = leaf.judge_offline(events)
                if isinstance(record, StopRecord) and leaf.record is None and not self._state.stopped:
                    self.plan.conclude([(leaf, record)])
            self.take_verdict()
        except Exception as error:
            self._host.fail(error)

    def read_clocks(self) -> None:
        """Ask the deadlines and buttons that can answer at once. Their timers may not have rung yet."""
        for leaf in self.cutters:
            if is_clock(leaf):
                leaf.state.within_turn = True
                if isinstance(record := leaf.judge(()), StopRecord):
                    if leaf.record is None:
                        self.plan.conclude([(leaf, record)])
                    self.take_verdict([leaf])
        if self._state.grace_ends_at is not None:
            self._state.pass_time(monotonic())
            self._host.react()

    async def answer_alarm(self, leaf: Node) -> None:
        """Ask a leaf that has called `check_again`. A firing then acts as a deadline's does."""
        if leaf.record is None and (leaf in self.plan.active or (self._state.last_stop is not None and leaf.begun)):
            await self.ask([(leaf, ())], within_turn=True)
        if leaf.record is not None and not self._state.is_closed:
            self.take_verdict([leaf])

    def readers_of_stream(self, source: str) -> list[Node]:
        """List the leaves that get a stream which begins now. After a gentle stop, a leaf may still cut the stream."""
        if not self.stream_readers:
            return []
        asked = self.plan.decisive(so_far=True) if self._state.stopped else self.plan.active
        return [leaf for leaf in self.stream_readers if leaf in asked and leaf.admits(source)]

    def fire_in_stream(self, leaf: Node, record: StopRecord) -> None:
        """Take a firing on a chunk. No framework can go on from half a reply, so no last call follows it."""
        self.plan.conclude([(leaf, record)])
        self._tell_state([leaf])
        if self._state.stopped or (self._state.owes_answer and leaf in self.plan.decisive(so_far=True)):
            self._state.cut(by_stream=True)
        self._host.react()

    def take_verdict(self, alarmed: Iterable[Node] = ()) -> None:
        """Give the plan's verdict to the state. The leaves in `alarmed` that have fired did so as a deadline does."""
        self._tell_state(alarmed)
        self._host.react()

    def _tell_state(self, alarmed: Iterable[Node]) -> None:
        plan, state = self.plan, self._state
        record = plan.root.record
        if record is not None and record is not self._verdict and state.last_stop is None:
            self._verdict = record
            state.fire(
                record, on_spend=any(leaf.traits.limits_spend and leaf.condition in record for leaf in plan.leaves)
            )
        new = {leaf for leaf in alarmed if leaf.record is not None}
        if new - self._alarmed and plan.open_questions():
            self._host.confirm_soon()
        self._alarmed |= new
        for leaf in self._alarmed:
            if state.record is not None and (leaf in new or leaf.condition in state.record):
                wrap_up = plan.wrap_up_over(leaf) if state.has_wrapped_up else None
                state.alarm(None if wrap_up is None else wrap_up.traits.grace, monotonic())
        for leaf in plan.active if state.last_stop is None else ():
            if not leaf.begun and leaf.wants_empty_batches and leaf.state.waker is not None:
                leaf.state.waker(0)  # a `then` has just started its clock


async def _holding(lock: asyncio.Lock, verdict: Awaitable[StopRecord | None]) -> StopRecord | None:
    async with lock:
        return await verdict


def is_clock(leaf: Node) -> bool:
    """Say whether the leaf is a deadline or a button that has started, and can be read at once."""
    return leaf.traits.cuts and leaf.has_stock_rule and leaf.begun and not leaf.traits.is_remote


def _is_stock_spend_limit(leaf: Node) -> bool:
    return leaf.traits.limits_spend and leaf.mid_turn and leaf.has_stock_rule


def _has_fired_on_spend(leaf: Node) -> bool:
    return leaf.traits.limits_spend and leaf.record is not None


def may_veto(leaf: Node) -> bool:
    """Say whether the leaf might fire on a tool request. None of our own mid-turn rules does."""
    return leaf.mid_turn and not (leaf.has_stock_rule and getattr(type(leaf.condition), "mid_turn", False))
