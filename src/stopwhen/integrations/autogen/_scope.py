"""Tell whose work the running code is, and decide whether that work may start a call.

Context variables carry the answer into every task that the work starts.

| word | meaning |
|---|---|
| scope | the work of a team's manager, or one turn. An inner team's scopes chain to the turn that it runs in |
| step | a turn, a model call or a tool call |
| cut | a stop that cancels what is in flight, as at a deadline |
| gentle stop | one that starts nothing new, but lets calls in flight and their tools finish, since they are paid for |
| job | a task that goes on after the step that started it has returned |

A job's calls count while the run lasts. A cut of the run cancels them, and after a gentle stop the job is on its own.
Until its tool has returned, a job cannot be told from the tool's own work, so a refusal by then cancels the tool.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from autogen_agentchat.teams import BaseGroupChat
from autogen_core.models import CreateResult

from ..._compat import AnyCondition, Message, ModelClientStreamingChunkEvent
from ..._context import Variable, new_variable
from ..._ledger._calls import Call
from ..._run import _call_notes
from ..._run._interrupt import Interrupted
from ..._run._live_run import LiveRun
from ..._run._responses import usage_event
from ..._run._span import role_in
from ._answers import Workers
from ._mending import ToolLog
from ._patches import Patches
from ._usage import Metered, counted_once, report_call

current: Variable[Scope | None] = new_variable("stopwhen_scope", default=None)
#: The agent behind an AgentTool, while it works within another agent's turn.
acting_agent: Variable[str | None] = new_variable("stopwhen_acting_agent", default=None)
#: The turns and calls that the running code was started in.
enclosing: Variable[tuple[Step, ...]] = new_variable("stopwhen_enclosing_steps", default=())

#: A custom condition's `check_again()` reaches its run through the event loop: a wake-up, a timer, a task.
_LOOP_STEPS_OF_AN_ALARM = 5
#: How long a job's model call waits for a spent run to return. Not for ever: the run may be waiting for the job.
_SECONDS_FOR_A_SPENT_RUN_TO_END = 2.0


def current_scope() -> Scope | None:
    """Give the innermost scope of the running code whose run is not over. A task that was left behind keeps its own."""
    scope = current.get()
    if scope is None or not scope.run.is_over or asyncio.current_task() in scope.run.stragglers:
        return scope
    return next(scope.live(), None)  # a long-lived task has outlived the run that started it


class Step:
    """A step is a turn or a call. Once it has returned, what it started and did not wait for is a background job."""

    has_returned = False

    def __init__(self, scope: Scope) -> None:
        self.scope, self.inside = scope, enclosing.get()


class ScopedRun:
    """A scoped run is the part of a `TeamRun` that its scopes use. Its `engine` applies the policy."""

    task: asyncio.Future[None]

    def __init__(self, team: BaseGroupChat, policy: AnyCondition, manager_name: str, *, supervised: bool) -> None:
        self.team, self.parent, self.inside = team, current_scope(), enclosing.get()
        if self.parent is not None:
            self.parent.refuse_if_cut()
        #: Whether the enclosing turn waits for it. If another task started it, it may be a background job.
        self.is_part_of_turn = self.parent is not None and self.parent.owns(asyncio.current_task())
        self.engine: LiveRun = LiveRun(policy, is_team=True, on_urgent=self._cancel_tools, on_cut=self._on_cut)
        self.workers = Workers()
        #: The runs whose notes its agents get: its own, and those of the teams that it is a participant of.
        self.steering: list[LiveRun] = [self.engine] if supervised else []
        #: The runs whose turns wait for this one.
        self.hosts: list[LiveRun] = []
        if self.parent is not None and self.is_part_of_turn:
            self.hosts = [self.parent.run.engine, *self.parent.run.hosts]
            if self.parent.claim_as_participant(self):
                self.steering += self.parent.run.steering
        if self.engine.evaluator.limits_spend:
            self.engine.meter.keep_log()
        self.manager = Scope(self, manager_name)
        #: A turn that has ended is kept alive by its background jobs.
        self.turns: weakref.WeakSet[Scope] = weakref.WeakSet()
        self.patches = Patches()
        self.unreported_usage: list[Message] = []
        #: The tasks that kept catching their cancellation and were left behind, and the names of their turns.
        self.stragglers: set[asyncio.Task[Any]] = set()
        self.stuck_turns: list[str] = []
        self.error: BaseException | None = None
        #: Once it is over, a job that it started is on its own.
        self.is_cut = self.is_over = False
        #: Whether its background jobs go on. A cut of the whole run ends them.
        self.spares_jobs = True

    @property
    def stopping(self) -> bool:
        return self.is_cut or self.engine.stopped

    @property
    def is_ending(self) -> bool:
        """Whether the run is stopping, or has only its last call left."""
        return self.is_cut or self.engine.is_ending

    def note_calls(self, message: Message, key: str = _call_notes.BEFORE) -> None:
        """Note on a message the calls since the last note, which a replay of the result needs."""
        if type(message) is not ModelClientStreamingChunkEvent:
            calls = self.engine.meter.take_log()
            if calls is not None and (calls or message.models_usage):
                _call_notes.note(message, key, calls)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.engine.cut()

    def cut_if_due(self) -> None:
        """Cut the run now if a button or a deadline has fired, without waiting for the event loop to bring word."""
        self.engine.check_cut()

    async def observe(self, event: Message, *, announces_work: bool = False) -> None:
        if self.parent is None:  # which passes on its inner teams' messages too
            await self.engine.parents.share([event], may_veto=announces_work)
        await self.engine.observe([event], may_veto=announces_work)

    async def end_turn(self, batch: Sequence[Message], unobserved: Sequence[Message], *, is_task: bool = False) -> None:
        if self.parent is None and not is_task:
            await self.engine.parents.share_turn(batch, unobserved)
        await self.engine.end_turn(batch, unobserved)

    def _on_cut(self) -> None:
        self.is_cut, parent = True, self.parent
        # The jobs go on if this cut only passes on a gentle stop of the enclosing team.
        self.spares_jobs = bool(parent and parent.is_cut and parent.run.spares_jobs and not parent.is_job(self.inside))
        for scope in (self.manager, *self.turns):
            scope.cut()

    def _cancel_tools(self) -> None:
        for turn in list(self.turns):
            turn.cancel_tools()


class Scope:
    """A scope is the manager's work in one run. `Turn` extends it to a participant's."""

    def __init__(self, run: ScopedRun, name: str) -> None:
        self.run, self.name = run, name
        self.is_cut = self.makes_model_calls = self.ran_inner_team = self.streams_from_client = False
        #: Whether its agent is waiting for its own model, and whether that call is the last of a wrap-up.
        self.is_calling = self.made_last_call = False
        self.metered: list[Metered] = []
        self.inner_runs: set[ScopedRun] = set()
        self.tools = ToolLog()
        #: Pending while a model's response is on its way to the agent's context and stream.
        self.storing: asyncio.Future[None] | None = None
        #: Whether that response is its agent's own, and a whole text.
        self.is_storing_answer = False
        self._in_flight: set[Step] = set()
        self._waiting_for_idle: list[asyncio.Event] = []
        #: This scope, then the turn that its team runs in, and so on outwards.
        self.chain: tuple[Scope, ...] = (self, *(run.parent.live() if run.parent else ()))

    def live(self, *, outer_only: bool = False) -> Iterator[Scope]:
        """Yield the chain of scopes, without the runs that this work has outlived."""
        return (scope for scope in self.chain[outer_only:] if not scope.run.is_over)

    # Cutting and stopping.

    def is_job(self, inside: Sequence[Step]) -> bool:
        """Say whether code that was started in the steps `inside` is a background job of this scope."""
        return any(step.has_returned and self in step.scope.chain for step in inside)

    def cut(self) -> None:
        """End this scope's work. Unless the whole run is cut, its background jobs go on."""
        self.is_cut = True
        for inner in list(self.inner_runs):
            if inner.is_part_of_turn or not self.run.spares_jobs:
                inner.engine.cut()

    @contextmanager
    def cuttable(self) -> Iterator[None]:
        """Have the current task cancelled if this scope is cut during the block."""
        try:
            with self.run.engine.work(cuttable=True, is_tool=True):  # a last call does not wait for a selector
                yield
        except Interrupted:
            raise asyncio.CancelledError from None

    def cut_if_tools_are_barred(self) -> None:
        """Cut this scope if a wrap-up has no time for tools, or has sent its last call."""
        engine = self.run.engine
        if (engine.state.is_urgent or engine.steerer.has_sent_last_call) and not self.is_job(enclosing.get()):
            self.cut()

    def refuse_if_cut(self) -> None:
        if self.is_cut and not (self.run.spares_jobs and self.is_job(enclosing.get())):
            raise asyncio.CancelledError

    async def refuse_if_stopping(self, *, is_own: bool = False) -> None:
        """Start nothing new in a run that is stopping: end the turn, once its other calls have finished."""
        inside = enclosing.get()
        while (scope := self._stopping_scope(inside, is_own=is_own)) is not None:
            for inner in self.chain[: self.chain.index(scope) + 1]:
                inner._stop_waiting_for(inside)
            if not (scope.is_cut or scope._is_idle()):
                scope._waiting_for_idle.append(idle := asyncio.Event())
                with self.cuttable():
                    await idle.wait()
                continue
            scope.cut()
            self.refuse_if_cut()
            with self.cuttable():  # the turn takes this team with it if it was waiting for it. If not, it is a job
                await asyncio.wait([scope.run.task])
        self.refuse_if_cut()

    def _stopping_scope(self, inside: Sequence[Step], *, is_own: bool) -> Scope | None:
        """Give the outermost scope that has to end with this work."""
        found = None
        for scope in self.live():
            yields = scope is self and self.run.engine.is_wrapping_up and self.yields_to_last_call(is_own=is_own)
            if scope.is_cut or scope.run.stopping or yields:
                if scope.is_job(inside):
                    break
                found = scope
                if not scope.run.is_part_of_turn:  # it can return to whoever started it
                    break
        return found

    @contextmanager
    def in_flight(self, *, is_tool: bool = False) -> Iterator[None]:
        """Mark a model or tool call, which a gentle stop lets finish."""
        step = Step(self)
        for scope in self.chain:
            scope._in_flight.add(step)
        token = enclosing.set((*step.inside, step)) if is_tool else None
        try:
            yield
        finally:
            if token is not None:
                enclosing.reset(token)
            step.has_returned = not self.is_cut
            for scope in self.chain:
                scope._stop_waiting_for([step])

    def _is_idle(self) -> bool:
        return all(self.is_job(step.inside) for step in self._in_flight)

    def _stop_waiting_for(self, steps: Sequence[Step]) -> None:
        self._in_flight.difference_update(steps)
        while self._waiting_for_idle and self._is_idle():
            self._waiting_for_idle.pop().set()

    # What the wrappers of clients and tools call.

    async def before_model_call(self, *, is_own: bool) -> None:
        """Ask this run and those around it whether a model may be called. If not, the calling task is cancelled."""
        self.response_stored()
        for index, scope in enumerate(self.live()):
            scope.makes_model_calls = True
            scope.run.cut_if_due()
            # The innermost run asks the spend conditions of the others, but not their custom ones.
            if (index == 0 or scope.run.engine.evaluator.may_veto) and not scope.run.stopping:
                await scope.run.engine.may_call_model()
        await self.refuse_if_stopping(is_own=is_own)
        # Only a job gets here after a stop, and one that is no run of its own cannot end gracefully.
        for scope in self.live():
            engine = scope.run.engine
            if not engine.state.may_send(role_in(engine)) and self.is_job(enclosing.get()):
                with self.cuttable():
                    await asyncio.wait([scope.run.task], timeout=_SECONDS_FOR_A_SPENT_RUN_TO_END)
                if not scope.run.is_over:
                    raise asyncio.CancelledError

    @asynccontextmanager
    async def ending_at_a_refusal(self) -> AsyncIterator[None]:
        """End the turn if a stop refuses its call after `before_model_call`, as between its retries."""
        try:
            yield
        except Interrupted:
            self.run.cut_if_due()
            await self.refuse_if_stopping()
            raise

    async def after_model_call(self, result: CreateResult, model: str | None, call: Call) -> None:
        """Count a call's usage, and note that its response is on the way to the agent's context."""
        event = usage_event(acting_agent.get() or self.name, result.usage, model)
        call.attach(result.usage)  # for a team or a loop whose messages we do not see
        self.made_last_call |= self.run.engine.steerer.is_last(call)
        self.storing = self.storing or asyncio.get_running_loop().create_future()
        self.is_storing_answer = self.is_calling and isinstance(result.content, str) and call.cut_text is None
        if isinstance(result.content, list):
            self.tools.requested.update(tool_call.id for tool_call in result.content)
        if self is not self.run.manager:  # no message ever reports a manager's calls
            metered = Metered(call, event, result.usage)
            for scope in self.live():
                scope.metered.append(metered)
        engine = next(self.live(), self).run.engine
        await report_call(engine, event, call)
        if engine.meter.pending_usage:
            await engine.observe(())

    def response_stored(self) -> None:
        if self.storing is not None:
            self.storing.set_result(None)
            self.storing = None

    async def counted_once(self, message: Message) -> Message:
        return await counted_once(next(self.live(), self).run.engine, message, self.metered)

    async def before_tool_call(self, call_id: str | None) -> None:
        """Cancel a tool that a cut bars, also one that is still on its way. A gentle stop lets the tool start."""
        self.response_stored()
        if call_id is not None:
            self.tools.started.setdefault(call_id, False)
        if any(scope.run.engine.evaluator.may_veto for scope in self.live()):
            with self.cuttable():
                for _ in range(_LOOP_STEPS_OF_AN_ALARM):
                    await asyncio.sleep(0)
        for scope in self.live():
            scope.run.cut_if_due()
        self.cut_if_tools_are_barred()
        self.refuse_if_cut()
        if call_id is not None:
            for scope in self.chain:
                scope.tools.started[call_id] = True

    # What only a turn has a use for, and overrides.

    def owns(self, task: asyncio.Task[Any] | None) -> bool:
        """Say whether this scope waits for `task`."""
        return True

    def claim_as_participant(self, inner: ScopedRun) -> bool:
        """Say whether a run that is starting is that of this turn's participant."""
        return False

    def is_own_call(self, options: dict[str, Any]) -> bool:
        """Say whether the running code's model call, with these options, is for the reply of this turn's agent."""
        return False

    def yields_to_last_call(self, *, is_own: bool) -> bool:
        """Say whether a wrap-up ends this scope, rather than let the running code call a model."""
        return True

    def cancel_tools(self) -> None:
        """End all work but the last call, which alone has time left."""

    def reply_was_cut(self, text: str) -> None:
        """Keep the text that the running model call had given when it was cut."""

    async def notice(self, message: Message) -> None:
        """Take note of an inner agent's or team's message, which may reach this scope's stream later."""

    def tool_finished(self, call_id: str, name: str, content: str, is_error: bool) -> None:
        """Note a result, in case the turn is cut before the agent gets it."""
