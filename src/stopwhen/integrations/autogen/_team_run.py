"""One run of one team: a supervised team, or a plain one that runs inside a supervised team's turn."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any

import anyio
from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import SelectSpeakerEvent
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import CancellationToken

from ..._compat import Message, ModelClientStreamingChunkEvent, StopMessage, inside_a_team
from ..._policy._condition import TerminationCondition
from ..._policy._plain_teams import PlainRun
from ..._policy._record import as_message
from ..._run import _call_notes
from ..._run._responses import without_usage
from ..._run._streams import is_watched
from ..._warn import warn
from ...conditions import ExternalTermination
from . import _internals, _meters, _scope
from ._answers import LastSeat, tell_tools_of_stop
from ._discovery import Reach, discover
from ._mending import prompt_claude_to_go_on
from ._turn import Turn

_Stream = AsyncGenerator[Message | TaskResult, None]

#: The runs in progress, by the `id` of their teams.
active_runs: weakref.WeakValueDictionary[int, TeamRun] = weakref.WeakValueDictionary()


class TeamRun(_scope.ScopedRun):
    """A team's run starts when it is made, and is the `Driver` of the team's `Harness`.

    A task that is never cancelled drains the team's own stream, so AutoGen always ends by its normal path. The caller
    only watches that task, through `result` or `stream`, and cuts the run by leaving.
    """

    def __init__(
        self, team: BaseGroupChat, run_stream: Callable[..., _Stream], options: dict[str, Any], *, supervised: bool
    ) -> None:
        if id(team) in active_runs or _internals.is_running(team):
            raise ValueError(
                "The team is already running, it cannot run again until it is stopped. "
                "For a concurrent run, build another team."
            )
        condition = _internals.policy_of(team)
        #: A plain team's condition is asked as AutoGen asks it.
        self._plain_condition = None if supervised else condition
        self._caller = asyncio.current_task()
        # Any run has a policy, if only one that never fires, so that it can be cut and has a place among the others.
        policy = condition if supervised and condition is not None else ExternalTermination()
        super().__init__(team, policy, _internals.manager_name(team), supervised=supervised)
        self._is_supervised = supervised
        self.finished = self.abandoned = False
        task = options.get("task")
        self._given = task if isinstance(task, list) else [task]
        #: What each participant can reach, by its `id`.
        self._reaches: dict[int, Reach] = {}
        self._output: asyncio.Queue[Message | None] | None = None
        self._result: TaskResult | None = None
        self._token: CancellationToken | None = options.pop("cancellation_token", None)
        self._cancel_with(self._token)
        active_runs[id(team)] = self
        if self.parent is not None:
            self.parent.inner_runs.add(self)
            self.parent.ran_inner_team = True
        self.task = asyncio.ensure_future(self._drive(lambda: run_stream(**options)))
        self.task.add_done_callback(lambda task: self._release())  # it may be cancelled before it starts

    async def result(self) -> TaskResult:
        try:
            await asyncio.wait([self.task])
        finally:
            await self._abandon_if_running()
        return self._outcome()

    async def stream(self) -> _Stream:
        output = self._output = asyncio.Queue()
        try:
            while True:
                message = await output.get()
                if self._token is not None and self._token.is_cancelled():  # whatever the reader's backlog
                    self.fail(asyncio.CancelledError())
                    break
                if message is None:
                    break
                if not (type(message) is ModelClientStreamingChunkEvent and self._should_drop_chunks()):
                    yield message
        finally:
            await self._abandon_if_running()
        yield self._outcome()

    def _should_drop_chunks(self) -> bool:
        """Say whether a button has been pressed, after which a slow reader gets only whole messages."""
        buttons = (leaf for leaf in self.engine.evaluator.cutters if leaf.traits.is_asked_anew)
        stop = self.engine.last_stop
        if stop is not None and self.is_cut and stop.source.endswith("ExternalTermination"):
            return True
        return self.finished and any(_internals.is_pressed(leaf.condition) for leaf in buttons)

    async def _abandon_if_running(self) -> None:
        if not self.finished:
            self.abandoned = True
            self.engine.cut()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self.task])

    def _outcome(self) -> TaskResult:
        """Give the result of the run that has ended, or raise what ended it."""
        if self.stuck_turns:
            warn(
                f"Code in the turn of '{self.stuck_turns[0]}' keeps catching CancelledError, so it is still running. "
                "Let CancelledError propagate."
            )
        if self.engine.state.error is not None:
            raise _internals.as_team_error(self.engine.state.error)
        if self.error is not None:
            raise self.error
        if self._result is None or (self.is_cut and self.engine.last_stop is None):
            raise asyncio.CancelledError
        if self.engine.last_stop is not None:
            tell_tools_of_stop(self._result)
        return self._result

    def _cancel_with(self, token: CancellationToken | None) -> None:
        if token is None:
            return
        loop, run = asyncio.get_running_loop(), weakref.ref(self)  # a token keeps its callbacks for good

        def cancel() -> None:
            alive = run()
            if alive is not None and not alive.finished:
                alive.fail(asyncio.CancelledError())

        def on_cancel() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(cancel)

        token.add_callback(on_cancel)

    # What the harness and the scopes call.

    async def take_turn(self, seat: _internals.Seat) -> None:
        try:
            if self._is_supervised and self.engine.evaluator.may_veto:
                choice = SelectSpeakerEvent(content=[seat.participant.name], source=self.manager.name)
                await self.engine.observe([choice])
            await self.engine.parents.ask_about_spend()  # the agent may have no client that we can refuse
            await self.manager.refuse_if_stopping()
        except asyncio.CancelledError:
            if not self.workers.has_begun:
                self.workers.add([seat])
            return
        await self._take_turn(seat)

    async def _take_turn(self, seat: _internals.Seat) -> None:
        try:
            key = id(seat.participant)
            if key not in self._reaches:
                self._reaches[key] = self._wrap_reach([seat.participant])
            turn = Turn(self, seat, self._reaches[key])
            self.turns.add(turn)
            await turn.take()
        except Exception as error:
            self.fail(_internals.as_team_error(error))

    async def verdict(self, batch: Sequence[Message], *, is_task: bool) -> StopMessage | None:
        if self._plain_condition is not None and not self.stopping:
            with self.manager.cuttable():
                # Usage on the task is the outer team's.
                return await self._plain_condition(list(map(without_usage, batch)) if is_task else batch)
        if is_task:  # each reply was checked in its own turn, where parallel branches are not hidden
            await self.end_turn(batch, list(map(without_usage, batch)), is_task=True)  # that is an earlier run's
        # A wrap-up that is due before any turn waits to see who would speak.
        stop = self.engine.reason_to_end if self.workers.has_begun else self.engine.last_stop
        return None if stop is None else as_message(stop)

    async def manage(self, work: Callable[[], Awaitable[Any]]) -> Any:
        await self.manager.refuse_if_stopping()
        with self.manager.cuttable():
            return await work()

    async def end_turn(self, batch: Sequence[Message], unobserved: Sequence[Message], *, is_task: bool = False) -> None:
        if self._is_supervised:
            await super().end_turn(batch, unobserved, is_task=is_task)

    def cut_if_due(self) -> None:
        if self._token is not None and self._token.is_cancelled():
            self.fail(asyncio.CancelledError())
        super().cut_if_due()

    # The task that drives the team.

    async def _drive(self, open_stream: Callable[[], _Stream]) -> None:
        """Start the policy, run the team, and reset the policy. An error is kept for `_outcome`."""
        _scope.current.set(self.manager)
        _scope.acting_agent.set(None)
        plain_run = None
        try:
            try:
                if isinstance(self._plain_condition, TerminationCondition):
                    plain_run = PlainRun(self._plain_condition, _internals.team_id(self.team), self._caller)
                    self._plain_condition = plain_run.policy
                await self.engine.start(hosts=self.hosts)
                with self.engine.work():
                    await self._run_team(open_stream)
            finally:
                self.is_over = True
                try:
                    await self.engine.close(failed=self.is_cut)
                finally:
                    if self._plain_condition is not None:
                        await (self._plain_condition.reset() if plain_run is None else plain_run.end())
        except BaseException as error:
            self.error = self.error or error
        finally:
            self._release()

    async def _run_team(self, open_stream: Callable[[], _Stream]) -> None:
        """Drain the team's stream under a harness, give any wrap-up its turn, and complete the result."""
        terminated = (
            self.engine.evaluator.was_terminated if self._plain_condition is None else self._plain_condition.terminated
        )
        harness = _internals.Harness(self.team, self, terminated=terminated)
        try:
            await harness.attach()
            self._wrap_reach(_internals.manager_parts(self.team))
            async for item in open_stream():
                if isinstance(item, TaskResult):
                    self._result = item
                else:
                    self._emit(item)
        finally:
            harness.detach()
        if self._result is None or terminated:
            return
        messages = list(self._result.messages)
        if self.engine.is_wrapping_up:
            self._report_usage(messages)
            await self._wrap_up(messages)
        if self.engine.last_stop is not None:
            self._report_usage(messages)
            self._result = TaskResult(messages=messages, stop_reason=self.engine.last_stop.reason)
        if self._result.messages and self.engine.meter.has_log:
            *earlier, last = self._result.messages
            if any(last is given for given in self._given):  # which is the caller's own
                self._result.messages = [*earlier, last := last.model_copy()]
            self.note_calls(last, _call_notes.AFTER)

    def _wrap_reach(self, roots: list[object]) -> Reach:
        """Wrap the clients, tools and inner teams that `roots` can reach, until the run ends."""
        reach = discover(roots)
        _meters.install(self.patches, reach)
        if is_watched(self.engine):
            _meters.report_waits_for_people(self.patches, reach)
        for team in reach.teams:
            if team not in (scope.run.team for scope in self.manager.live()):
                _internals.require_supervisable(team)
                self.patches.wrap(team, "run_stream", _as_inner_run)
        return reach

    def _report_usage(self, messages: list[Message]) -> None:
        """Add a `ModelUsageEvent` for each call of a cut turn that no message reports."""
        events, self.unreported_usage = self.unreported_usage, []
        for event in () if inside_a_team() else events:  # a team would reject an event type that it does not know
            self.note_calls(event)
            self._add(messages, event)

    async def _wrap_up(self, messages: list[Message]) -> None:
        """Give the agent that was working one more turn, because the team has come to rest before the last call."""
        if not (self.is_cut or self.engine.steerer.has_sent_last_call) and (path := self.workers.latest()):
            agent = path[-1].participant
            if (context := _internals.own_context(agent)) is not None:
                await prompt_claude_to_go_on(_internals.unwrapped(agent), context)
            if not self.stopping:
                await self._take_turn(LastSeat(path, lambda message: self._add(messages, message)))
        self.engine.give_up_answer()

    def _add(self, messages: list[Message], message: Message) -> None:
        self._emit(message)
        if not isinstance(message, ModelClientStreamingChunkEvent):
            messages.append(message)

    def _emit(self, message: Message | None) -> None:
        if self._output is not None:
            self._output.put_nowait(message)

    def _release(self) -> None:
        if self.finished:
            return
        self.is_over = self.finished = True
        active_runs.pop(id(self.team), None)
        self.engine.release()
        if self.parent is not None:
            self.parent.inner_runs.discard(self)
        self._emit(None)
        if self.stragglers:  # their model calls must go on being refused
            asyncio.gather(*self.stragglers, return_exceptions=True).add_done_callback(lambda _: self.patches.remove())
        else:
            self.patches.remove()


def _as_inner_run(team: BaseGroupChat, original: Callable[..., _Stream], /, **options: Any) -> _Stream:
    """Wrap an inner team's `run_stream`, so that it is a `TeamRun` when a supervised run's work calls it."""

    async def inner_run() -> _Stream:
        run = TeamRun(team, original, options, supervised=False)
        async with contextlib.aclosing(run.stream()) as items:
            async for item in items:
                yield item

    scope = _scope.current_scope()
    is_ours_to_drive = scope is not None and scope.run.team is not team
    return inner_run() if is_ours_to_drive else original(**options)
