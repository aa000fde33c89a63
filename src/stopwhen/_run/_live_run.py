"""The shell of one run, which starts and ends the run and carries out what its state decides.

| part | job |
|---|---|
| `state` | the phase, and every decision that follows from it |
| `evaluator` | asks the conditions, and gives their verdict to the state |
| `meter` | counts each model call once |
| `steerer` | says what a model call is to be told |
| `parents` | the runs, blocks and handles around this one |
| `announcer` | sets `last_stop`, logs, and calls callbacks |
| `stepper`, `canceller` and the alarms | the lock, the cancelling and the timers |

Whoever changes the state then calls `react`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from .._compat import AnyCondition, Message
from .._ledger._totals import Totals
from .._policy._claim import Claim
from .._policy._handles import Handle, entered
from .._policy._last_stop import current_task
from .._policy._node import Node
from .._policy._progress import Progress
from .._policy._record import StopRecord
from .._policy._reporting import as_a_part
from .._unique import unique_id
from ._alarms import Alarms
from ._announcing import Announcer
from ._bridge import Loop
from ._cancelling import Canceller
from ._evaluator import Evaluator, is_clock
from ._interrupt import Interrupted
from ._meter import Meter
from ._parents import Parents
from ._refusal import Refusal, refusal, refusal_behind
from ._resetting import reset_in_time
from ._span import ModelCall, Span, follows_threads, invalidate_checks, is_in_condition, runs_around
from ._state import Kind, Role, RunState
from ._steering import Steerer
from ._stepping import LoopStepper, SharedStepper, Stepper
from ._threads import follow_into_pools, may_patch

_LEAVING = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


class LiveRun:
    """A run under a copy of `policy`. A run that `is_team` uses the user's own object if no other run has it.

    A `blocking` run or a `stop_when` block takes each step through `stepper.take`. `on_urgent` and `on_cut` let a
    driver cancel work that no `Span` can hold.
    """

    #: Starts to watch HTTP, and says whether that is allowed. The layer above provides it.
    patch_http: ClassVar[Callable[[], bool]]

    def __init__(
        self,
        policy: AnyCondition,
        kind: Kind = Kind.DRIVER,
        *,
        blocking: bool = False,
        users_loop: Loop = None,
        is_team: bool = False,
        is_tally: Callable[[Node], bool] | None = None,
        on_urgent: Callable[[], None] | None = None,
        on_cut: Callable[[], None] | None = None,
    ) -> None:
        self._claim = Claim(policy, current_task(), self._is_current, is_team=is_team)
        self.kind, self.plan, is_block = kind, self._claim.plan, kind is Kind.BLOCK
        #: The name by which enclosing blocks know the run's conversation.
        self.conversation = unique_id()
        self.state = RunState(bars_nested_work=is_block)
        pricing = next(filter(None, (leaf.traits.pricing for leaf in self.plan.leaves)), None)
        self.meter = Meter(self.plan, self.fail, Totals(pricing) if is_block else None)
        tallies = list(filter(is_tally, self.plan.leaves)) if is_tally else ()
        self.evaluator = Evaluator(self.plan, self, self.meter.pending_usage, tallies)
        self.steerer = Steerer(self)
        self.parents = Parents(self)
        self.stepper: Stepper = SharedStepper(users_loop, self._ask_offline) if blocking or is_block else LoopStepper()
        #: The driver's event loop, or None if the driver blocks.
        self.loop = self.stepper.loop
        self.canceller = Canceller()
        self.announcer = Announcer(self.state, self.evaluator, self.meter, self.stepper)
        self._alarms = Alarms(self._ring, self.stepper.timer_loop)
        self._on_urgent, self._on_cut = on_urgent, on_cut
        self._has_started = False
        #: Whether HTTP counts the calls of its work, and whether work in a thread pool is known as its own.
        self.watches_http = self.follows_threads = False
        #: The latest refusal of a call in its work.
        self.refusal: Refusal | None = None
        #: Whether the run's stop has ended a run inside it, on whose result a framework may then fail.
        self.has_ended_inner_run = False
        #: Whether its driver has reported chunks since the latest model call began or was answered.
        self.is_streaming = False
        #: Whether HTTP has shown a model call, even one that was not sent or was rejected, or an inner run has begun.
        self.has_seen_work = self.has_inner_runs = False

    # What a driver reads.

    @property
    def last_stop(self) -> StopRecord | None:
        return self.state.last_stop

    @property
    def stopped(self) -> bool:
        return self.state.stopped

    @property
    def is_wrapping_up(self) -> bool:
        """Whether the run's next model call is its last, or that last call is going on."""
        return self.steerer.owed is not None

    @property
    def is_ending(self) -> bool:
        """Whether the run has stopped or is wrapping up, so that an `Interrupted` from its work is its own doing."""
        return self.state.stopped or self.is_wrapping_up

    @property
    def reason_to_end(self) -> StopRecord | None:
        return self.state.last_stop or self.steerer.owed

    def progress(self) -> Progress:
        return self.plan.progress()

    def check_cut(self) -> bool:
        """Say whether the run is cut, after a look at the deadlines and buttons, whose timers may not have rung."""
        if not (self.state.is_closed or self.state.is_cut):
            self.stepper.when_free(self._read_clocks)
        return self.state.is_cut

    def may_run_tools(self) -> bool:
        """Say whether the tools of the latest response may run: not after a cut, a veto or a last call."""
        return not self.check_cut() and self.state.may_start_tool and not self.steerer.has_sent_last_call

    # Starting and ending.

    async def start(self, *, inside: Iterable[LiveRun] | None = None, hosts: Sequence[LiveRun] = ()) -> None:
        """Join the runs around this one, and start the clocks. The policy may fire at once.

        `inside` lists enclosing runs of the same framework, whose driver cannot put a `Span` around their work. `hosts`
        are runs whose turns wait for this one, which therefore stops when a host wraps up.
        """
        try:
            if isinstance(self.stepper, LoopStepper):
                self.stepper.home()
            self.parents.join(inside, hosts)
            self._watch_what_is_needed()
            await self.evaluator.start(self._begin_leaf)
            self._has_started = True  # callbacks have waited, since a resumed state may say that they were called
            self.parents.adopt_stops(within_turn=True)
            self.state.can_wrap_up = self.kind in (Kind.DRIVER, Kind.BLOCK) or self.watches_http
            if not self.state.can_wrap_up:
                why = "nothing can change this run's model calls. Use stop_when, with patching allowed."
                self.steerer.warn_that_it_cannot(why, for_blocks=False)
        except BaseException:
            await self.close(failed=True)
            raise

    def _watch_what_is_needed(self) -> None:
        """Patch HTTP or the thread pools, if the policy cannot do its job without that."""
        evaluator = self.evaluator
        can_be_cut = bool(evaluator.cutters or self.parents.handles)
        needs_http = evaluator.limits_spend or evaluator.stream_readers or self.plan.steers
        needs_socket = can_be_cut and self.loop is None  # nothing else can cut a call that blocks
        if self.kind is Kind.BLOCK or (self.kind is not Kind.REPORTED and (needs_http or needs_socket)):
            self.watch_http()
        elif any(leaf.traits.is_asked_anew for leaf in evaluator.cutters) and may_patch():
            follow_into_pools(follows_threads)  # so that a button knows which run's tool presses it
            self.follows_threads = True
        self.follows_threads |= any(outer.follows_threads for outer in self.parents.runs)

    def watch_http(self, *, needs_usage: bool = False) -> None:
        """Count the run's calls in HTTP from now on, if patching is allowed."""
        self.meter.needs_usage |= needs_usage
        if not self.watches_http and LiveRun.patch_http():
            self.watches_http = self.follows_threads = True

    def _begin_leaf(self, leaf: Node) -> None:
        leaf.state.hears_replies = True
        if leaf.mid_turn:
            leaf.state.waker = functools.partial(self._alarms.set, leaf)
        if leaf.traits.follows_runs:
            start = leaf.condition.start_run
            self.stepper.call_at_home(start) if leaf.traits.is_remote else start()  # it may subscribe to a server

    async def close(
        self, *, failed: bool = False, leaves_answer: bool = False, before_reset: Callable[[], None] | None = None
    ) -> None:
        """Settle the run, reset the policy and let go of it. Raises a condition's error, unless the run has `failed`.

        A last call that gave no answer is settled here, unless the run `leaves_answer` to one that follows it.
        """
        state = self.state
        if state.is_closed:
            return
        try:
            await self.stepper.catch_up(is_ending=failed or state.stopped)
            if state.is_cut and state.stopped:
                invalidate_checks()
            if failed:
                self.canceller.everything.interrupt()  # a slow check or reset is not waited for
            self.meter.count_unfinished(was_cut=failed or state.is_cut)
            if self.evaluator.has_pending_usage and (state.last_stop is not None or not failed):
                await self.observe(())
            if not leaves_answer:
                self.give_up_answer()
        finally:
            try:
                if before_reset is not None:
                    before_reset()
                self.announcer.announce_actions(self.in_condition)
                await self.announcer.finish()
            finally:
                await self._reset_policy()
        if state.error is not None and not failed:
            raise state.error

    async def _reset_policy(self) -> None:
        self.state.close()
        self._alarms.cancel()
        self.meter.close()
        stepper, nodes = self.stepper, self.plan.nodes
        custom = [node for node in nodes if node.has_users_reset and node.is_reset_by_plan]
        try:
            await stepper.end_unattended()
            if self.canceller.has_checks:
                await stepper.at_home(self.canceller.end_checks())
            for leaf in self.plan.leaves:
                if leaf.traits.follows_runs:
                    ending = leaf.condition.end_run()
                    await (stepper.at_home(ending) if leaf.traits.is_remote else ending)
        finally:
            try:
                await reset_in_time(custom, self._is_overdue, stepper.at_home)
            finally:
                self.plan.reset(node for node in nodes if node not in custom)  # last: the wait above reads the clocks
                self.release()

    def _is_overdue(self) -> bool:
        """Say whether a deadline or a button has fired, without changing the record of a run that has ended."""
        return (
            self.canceller.everything.interrupted
            or any(handle.pressed(within_turn=False) for handle in self.parents.handles)
            or any(leaf.judge(()) for leaf in self.evaluator.cutters if is_clock(leaf))
        )

    def release(self) -> None:
        """Let go of the policy and the parents without waiting for anything. `close` ends with this."""
        self.state.close()
        self._alarms.cancel()
        self.meter.close()
        self._claim.release()
        self.parents.leave()
        self._on_urgent = self._on_cut = None

    # The run's work.

    def model_call(
        self, role: Role | None, source: str | None = None, *, cuttable: bool = True, narrates: bool = True
    ) -> ModelCall:
        """Give the span of a model call. Without `narrates`, the driver reports the call's usage and not its words."""
        self.is_streaming = False
        return ModelCall(self, role, source, cuttable=cuttable, narrates=narrates)

    def work(self, role: Role | None = None, *, cuttable: bool = False, is_tool: bool = False) -> Span:
        """Give the span of any work other than a model call."""
        return Span(self, Role.NESTED if is_tool else role, cuttable=cuttable, is_tool=is_tool)

    def handles_so_far(self) -> Sequence[Handle]:
        """Give the run's handles, or the context's: a driver that cannot await may launch work before `start`."""
        return self.parents.handles or entered.get()

    def _is_current(self) -> bool:
        return any(run is self or self in run.parents.runs for run in runs_around())

    async def observe(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Show events to the mid-turn conditions. With `may_veto` they announce tools that have yet to start."""
        await self.evaluator.observe(events, may_veto=may_veto)
        self.parents.adopt_stops(within_turn=True)

    async def observe_usage(self) -> None:
        """Show the mid-turn conditions the calls that have ended since they were last asked."""
        self.meter.collect()
        if self.meter.pending_usage:
            await self.observe(())

    async def end_turn(
        self, batch: Sequence[Message], unobserved: Sequence[Message], special: Mapping[Node, Sequence[Message]] = {}
    ) -> None:
        await self.evaluator.end_turn(batch, unobserved, special)
        self.parents.adopt_stops(within_turn=False)

    async def may_call_model(self, *, within_turn: bool = True) -> bool:
        """Ask this run, and the limits on spend of the runs around it, whether the agent may call its model."""
        await self.observe_usage()
        if not self.state.stopped:
            await self.evaluator.ask_before_call(within_turn=within_turn)
            self.parents.adopt_stops(within_turn=within_turn)
        await self.parents.ask_about_spend()
        return not (self.state.stopped or self.state.is_closed)

    async def ask_about_spend(self, loop: Loop, *, before_call: bool = False) -> None:
        """Ask the limits on spend, for work inside this run that is on `loop`, or blocks."""
        self.meter.collect()
        if isinstance(self.stepper, SharedStepper):
            await self.stepper.take(self._ask_about_spend(may_wait=True, before_call=before_call), loop)
        else:  # another loop may be what this run is waiting for
            await self._ask_about_spend(may_wait=loop is self.loop, before_call=before_call)

    async def _ask_about_spend(self, *, may_wait: bool, before_call: bool) -> None:
        state, has_news = self.state, bool(self.meter.pending_usage)
        had_stopped, is_block = state.stopped, self.kind is Kind.BLOCK
        if is_in_condition(self):  # one of its own conditions would wait for itself
            self.evaluator.ask_without_waiting()
        elif not may_wait:
            self.evaluator.ask_without_waiting()
            if before_call:
                self.evaluator.confirm_without_asking()
        elif has_news:
            await self.observe(())
            if before_call:
                await self.evaluator.confirm()
        elif not had_stopped:  # to a block, each call begins a turn
            await self.evaluator.ask_before_call(within_turn=not is_block, only_spend=not is_block)
            self.parents.adopt_stops(within_turn=not is_block)
        if has_news and not had_stopped and state.last_stop is not None:  # a user's condition may limit spend too
            state.stop(state.last_stop, on_spend=True)

    def check_caps(self, *, is_final: bool = True) -> None:
        """Let a hard cap that has no room fire, without waiting: the run's loop may be waiting for the caller.

        If that `is_final`, a last call that is owed is given up.
        """
        with self.stepper.lock:
            self.meter.collect()
            self.evaluator.ask_without_waiting()
            if is_final and self.state.owes_answer:
                self.settle(is_answered=False)

    def note_activity(self, waits: int = 0, *, in_parents: bool = True) -> None:
        """Tell the idle limits of a sign of life that no message shows, or of a wait for a person (+1, and then -1)."""
        for run in (self, *self.parents.runs) if in_parents else (self,):
            for leaf in run.evaluator.stream_readers:
                if leaf.traits.watches_activity:
                    leaf.condition.note_activity(waits)

    @contextlib.contextmanager
    def waiting_for_person(self) -> Iterator[None]:
        self.note_activity(1)
        try:
            yield
        finally:
            self.note_activity(-1)

    def refuse(self, *, started: bool) -> Refusal:
        """Make the error for a call that this run's stop refuses or cuts, and remember it."""
        self.refusal = refusal(self.reason_to_end, started=started)
        invalidate_checks()
        return self.refusal

    def has_refused(self, error: BaseException | None) -> bool:
        """Say whether `error` is from a call that the run refused or cut, however wrapped, or from a failed last call.

        A failed last call also ends the wrap-up here.
        """
        if error is None:
            return False
        if error is self.steerer.failure or (self.is_ending and refusal_behind(error, self.refusal) is not None):
            return True
        is_in_last_call = self.is_wrapping_up and self.steerer.has_sent_last_call and not is_in_condition(self)
        if is_in_last_call and isinstance(error, Exception) and not isinstance(error, Interrupted):
            self.steerer.note_failed_last_call(error)
        return error is self.steerer.failure

    # Changing the state.

    def give_up_answer(self) -> None:
        """Make a wrap-up that is still waiting for its answer a plain stop."""
        if self.is_wrapping_up:
            self.steerer.settle(is_answered=False)

    def settle(self, *, is_answered: bool) -> None:
        """End the run's wrap-up, or correct whether the wrap-up got its answer."""
        if not self.state.is_closed:
            with self.stepper.lock:
                self.parents.adopt_stops(within_turn=False)  # a block that it answers for has stopped first
                self.state.settle(is_answered=is_answered)
                self.evaluator.take_verdict()

    def cut(self) -> None:
        """Cancel the run's work. Safe from any thread."""
        self.state.cut()
        self.react()

    def fail(self, error: BaseException) -> None:
        """Cut the run because a condition has raised. A cancellation or an exit is raised again instead."""
        if isinstance(error, _LEAVING):
            raise error
        if refusal_behind(error, self.refusal) is None:  # or it is a condition's own call, which the stop refused
            self.state.fail(error)
            self.react()

    def react(self) -> None:
        """Carry out what the state now says."""
        state, canceller = self.state, self.canceller
        if state.record is not None and self.announcer.announce_stop():
            for handle in self.parents.handles:
                handle.record(self)
        if self.plan.actions and self._has_started:
            self.announcer.announce_actions(self.in_condition)
        if state.grace_ends_at is not None and not state.is_cut:
            self._alarms.set_at(state.grace_ends_at)
        if state.is_urgent and not canceller.tools.interrupted:
            canceller.tools.interrupt()
            self._tell_driver(self._on_urgent)
            for attempt in list(self.meter.attempts):
                attempt.hurry()
        if state.is_cut and not canceller.everything.interrupted:
            canceller.everything.interrupt()
            self._tell_driver(self._on_cut)
            for attempt in list(self.meter.attempts) if state.stopped else ():
                if self.loop is None or attempt.is_blocking:  # then no task of the run's is waiting for it
                    attempt.cut()

    def _tell_driver(self, callback: Callable[[], None] | None) -> None:
        if callback is not None and not self.state.is_closed:
            callback() if self.loop is None else self.stepper.call_at_home(callback)

    # Awaiting and waking conditions.

    def in_condition(self) -> Span:
        return Span(self, Role.CHECK, cuttable=False, is_condition=True)

    async def await_condition(self, work: Coroutine[Any, Any, None]) -> None:
        async def until_cut() -> None:
            with self.in_condition(), as_a_part():
                await self.canceller.await_check(work)

        await self.stepper.at_home(until_cut())

    def confirm_soon(self) -> None:
        self.stepper.call_at_home(lambda: self.stepper.start_unattended(self.evaluator.confirm()))

    def wake(self) -> None:
        """Look at the handles and blocks soon, because one of them has stopped. Safe from any thread."""
        self._alarms.set(None, 0)

    def _ring(self, leaf: Node | None) -> None:
        if leaf is None or is_clock(leaf):  # no task, so that many runs on one deadline are cut in one step of the loop
            self.stepper.when_free(self._read_clocks, retry=True)
        elif not self.state.is_closed:
            self.stepper.start_unattended(self.evaluator.answer_alarm(leaf))

    def _read_clocks(self) -> None:
        if not self.state.is_closed:
            self.parents.adopt_stops(within_turn=True)
            self.evaluator.read_clocks()

    def _ask_offline(self) -> None:
        self.plan.conclude([])
        self.evaluator.ask_without_waiting()
