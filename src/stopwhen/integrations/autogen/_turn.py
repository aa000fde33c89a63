"""One participant's turn, in a task of its own so that it can be cut."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

from autogen_agentchat.base import Response, TaskResult, Team
from autogen_agentchat.messages import CodeExecutionEvent, CodeGenerationEvent
from autogen_core.model_context import ChatCompletionContext

from ..._compat import (
    FunctionExecutionResult,
    Message,
    ModelClientStreamingChunkEvent,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from ..._ledger._calls import Call
from ..._run._interrupt import CLEANUP_SECONDS
from ..._run._responses import NOT_RUN
from ..._run._span import is_in_condition
from ..._run._state import Role
from ..._run._streams import add_chunk, wants_chunks
from . import _internals, _scope
from ._answers import LastSeat, Path, is_answer
from ._cancelling import TurnToken
from ._discovery import Reach
from ._drafts import Drafts
from ._mending import CODE, remember

_WAITS_FOR_CANCELLED_TASKS = (CLEANUP_SECONDS, CLEANUP_SECONDS / 2, CLEANUP_SECONDS / 2)
_SECONDS_TO_STORE_A_RESPONSE = 1.0


class Turn(_scope.Scope):
    def __init__(self, run: _scope.ScopedRun, seat: _internals.Seat, reach: Reach) -> None:
        super().__init__(run, seat.participant.name)
        self._seat, self._reach = seat, reach
        self._token = TurnToken()
        self._reply: Response | TaskResult | None = None
        self._main: asyncio.Task[None]
        self._step = _scope.Step(self)
        #: The tasks that a cut cancels, each with the steps that it is in.
        self._tasks: dict[asyncio.Task[Any], tuple[_scope.Step, ...]] = {}
        self._ended = asyncio.get_running_loop().create_future()
        self._seen: dict[int, Message] = {}
        #: Produced by inner agents and teams, but not yet passed on by the participant.
        self._in_transit: dict[int, Message] = {}
        self._drafts = Drafts()
        #: By source, what stands for the model call behind the chunks that an agent makes in its own way.
        self._own_streams: dict[str, Call] = {}
        self._watches_streams = wants_chunks(run.policy)
        self._cancelled: set[asyncio.Task[Any]] | None = None
        self._began = self._is_over = False
        self._is_last = self.makes_model_calls = isinstance(seat, LastSeat)
        #: The run of a participant that is a team.
        self._team_run: _scope.ScopedRun | None = None

    def owns(self, task: asyncio.Task[Any] | None) -> bool:
        return task in self._tasks and not self.is_job(_scope.enclosing.get())

    def _is_in_own_step(self) -> bool:
        return _scope.enclosing.get()[-1] is self._step and _scope.acting_agent.get() is None and not self._is_over

    def seat_team(self, inner: _scope.ScopedRun) -> bool:
        if isinstance(self._seat.participant, Team) and self._is_in_own_step():
            self._team_run = inner
        return self._team_run is inner

    def is_own_call(self, options: dict[str, Any]) -> bool:
        is_the_agents = self._is_in_own_step() and not any(is_in_condition(scope.run.policy) for scope in self.chain)
        return is_the_agents and _internals.is_for_a_reply(_internals.unwrapped(self._seat.participant), options)

    def yields_to_last_call(self, *, is_own: bool) -> bool:
        policy = self.run.policy
        if not is_own:
            states = (run.state for run in (policy, *policy.parents.live()) if run.state.owes_answer)
            return not self._is_in_own_step() or not all(state.may_send(Role.NESTED) for state in states)
        # The answer is to be the run's last message, so it waits for other branches and their usage.
        others = (turn for turn in self.run.turns if turn is not self and isinstance(turn, Turn))
        is_early = bool(self.run.unreported_usage) or not all(turn._is_over for turn in others)
        # Claude's thinking cannot go on from a tool's result, until the end of the turn has mended that.
        is_stuck = not self._is_last and _internals.thinks_with_claude(_internals.unwrapped(self._seat.participant))
        return policy.steerer.has_sent_last_call or is_early or is_stuck

    def cancel_tools(self) -> None:
        if self.is_calling or self.made_last_call or self._is_last or self._is_over or self._reply is not None:
            return
        if _internals.inner_team_of(_internals.unwrapped(self._seat.participant)) is None:
            self.cut()
            return
        for inner in list(self.inner_runs):  # a SocietyOfMindAgent answers from what its team has said so far
            inner.policy.parents.stop_if_parent_stopped(self.run.policy)
            inner.policy.cut()

    async def take(self) -> None:
        """Hand in the participant's reply. A turn that is cut hands in nothing, and the team falls idle."""
        heard = self.run.workers.begin_turn()
        task = self._main = asyncio.ensure_future(self._work())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # an exit has been raised already
        self._tasks[task] = ()
        try:
            await self._ended
        except asyncio.CancelledError:  # the event loop is shutting down
            self._cancel()
            raise
        if self.is_cut:
            if self.storing is not None and self._must_store_response():
                await asyncio.wait(
                    [task, self.storing], timeout=_SECONDS_TO_STORE_A_RESPONSE, return_when=asyncio.FIRST_COMPLETED
                )
            if self._reply is not None and not task.done():
                await asyncio.wait([task], timeout=CLEANUP_SECONDS)  # some agents tidy up after replying
            await self._wind_down()
            await self._token.close_streams()
        self._is_over, self._step.has_returned = True, not self.is_cut
        self._note_outcome(heard)
        if self._reply is None:
            await self._mend()
        else:
            await self._seat.hand_in(self._reply)

    def _note_outcome(self, heard: list[Path]) -> None:
        workers, inner = self.run.workers, self._team_run
        has_answered = isinstance(self._reply, Response) and is_answer(self._reply.chat_message)
        if self.made_last_call:
            self.run.policy.steerer.settle(is_answered=has_answered)
        if inner is not None and inner.workers.paths:
            workers.add(*([self._seat, *path] for path in inner.workers.paths))
        elif has_answered or (inner is not None and inner.workers.has_begun):
            workers.answered(heard)
        else:
            workers.add([self._seat])

    def cut(self) -> None:
        # The cancel itself comes a moment later, so a reply that is already in hand still gets through.
        super().cut()
        self._ended.get_loop().call_soon(self._cancel_first)

    def _cancel_first(self) -> None:
        """Cancel now and tidy up later, so that the calls of many runs on one deadline are all cancelled first."""
        if self._is_over:  # only its background jobs are left
            self._cancel_tasks()
        elif self._cancelled is None and self._reply is None and not self._must_store_response():
            self._cancel()
        self._ended.get_loop().call_soon(self._end)

    def _must_store_response(self) -> bool:
        """Say whether a cut waits for a paid response to be stored: an answer, or any after a condition's error."""
        if self.storing is None:
            return False
        is_answer_due = self.is_storing_answer and _internals.may_store_slowly(self._seat.participant)
        return is_answer_due or any(scope.run.policy.state.error for scope in self.chain)

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    @contextlib.contextmanager
    def cuttable(self) -> Iterator[None]:
        task = asyncio.current_task()
        if task is None or task in self._tasks:
            yield
            return
        self._tasks[task] = _scope.enclosing.get()
        try:
            yield
        finally:
            del self._tasks[task]

    async def _work(self) -> None:
        self._began = True
        _scope.current.set(self)
        _scope.acting_agent.set(None)
        _scope.enclosing.set((*self._step.inside, self._step))
        try:
            with self._seat.span():
                await self._follow_stream()
        except _internals.EXITS as error:
            self.run.fail(error)
            raise
        except BaseException as error:
            if any(scope.run.policy.has_refused(error) for scope in self.chain) or self._is_about_cut_text(error):
                self.cut()
            elif self._is_last and not self.is_cut and isinstance(error, Exception):
                logging.getLogger("stopwhen").warning("A wrap_up() has failed (%s).", type(error).__name__)
                self.cut()
            elif not self.is_cut:
                self.run.fail(_internals.as_team_error(error))
        finally:
            self._end()

    def _is_about_cut_text(self, error: BaseException) -> bool:
        """Say whether the agent has failed to parse a reply that a hard cap cut short."""
        return isinstance(error, ValueError) and bool(self._drafts.cut_short) and self.run.is_ending

    def reply_was_cut(self, text: str) -> None:
        agent = _scope.acting_agent.get()
        if agent is not None or _scope.enclosing.get()[-1] is self._step:  # a tool's own call is nobody's reply
            self._drafts.cut_short[agent or _internals.unwrapped(self._seat.participant).name] = text

    async def _follow_stream(self) -> None:
        stream = self._seat.stream(self._token)
        try:
            async for item in stream:
                if self._cancelled is not None:
                    return
                if isinstance(item, Response | TaskResult):
                    await self._accept(item)
                    continue
                if type(item) is ModelClientStreamingChunkEvent:
                    if self._watches_streams:
                        self._listen(item)
                    await self._show(item)
                    continue
                self._own_streams.pop(item.source, None)
                was_refused = isinstance(item, ToolCallExecutionEvent) and _mark_refusals(item)
                await self._show(item)
                if self._in_transit.pop(id(item), None) is None:
                    event = await self.counted_once(item)  # first, as the innermost run settles a call
                    await self._announce(item)
                    if await self._observe(item, event, is_past=self._seat.replies_at_once):
                        return
                    if was_refused and self.run.is_ending:  # or the agent would hand off all the same
                        self.cut()
                        return
        finally:
            await getattr(stream, "aclose", _nothing)()
        if self._reply is None:
            raise RuntimeError(f"'{self.name}' did not produce a final response. Check its on_messages_stream method.")

    async def _show(self, message: Message) -> None:
        self._drafts.note(message)
        self.run.note_calls(message)
        await self._seat.show(message)

    def _listen(self, chunk: ModelClientStreamingChunkEvent) -> None:
        policy = self.run.policy
        if self.streams_from_client or self.ran_inner_team or policy.meter.attempts:  # the conditions have had it
            policy.note_activity()
        else:
            call = self._own_streams.get(chunk.source) or self._own_streams.setdefault(chunk.source, Call())
            add_chunk(policy, call, chunk.content, source=chunk.source)

    async def _accept(self, reply: Response | TaskResult) -> None:
        if isinstance(reply, Response):
            await self._show(reply.chat_message)
            batch = [*(reply.inner_messages or ()), reply.chat_message]
        else:
            batch = list(reply.messages)
        self._reply = reply
        unseen = [message for message in batch if id(message) not in self._seen]
        await self.run.end_turn(batch, [await self.counted_once(message) for message in unseen])
        for message in unseen:
            await self._announce(message)

    async def _announce(self, message: Message) -> None:
        for scope in self.live(outer_only=True):
            await scope.notice(message)

    async def notice(self, message: Message) -> None:
        if id(message) not in self._seen:
            self._in_transit[id(message)] = message
            await self._observe(message, await self.counted_once(message))

    async def _observe(self, message: Message, event: Message, *, is_past: bool = False) -> bool:
        """Show a message to the mid-turn conditions as `event`, and say whether the turn ends here."""
        self._seen[id(message)] = message
        self._log_tools(message)
        policy = self.run.policy
        had_stopped = policy.is_ending
        if isinstance(event, ToolCallRequestEvent) and not is_past:
            await self.run.observe(event, announces_work=True)
            self.cut_if_tools_are_barred()
            if self.is_cut:
                for call in event.content:
                    self.tools.started.setdefault(call.id, False)
            elif _scope.current.get() is self:  # the innermost turn asks for all
                self._ask_caps(event)
            return self.is_cut
        await self.run.observe(event)
        if message.models_usage is not None:
            await policy.parents.ask_about_spend()
        if policy.reason_to_end is None or self._reply is not None or self._seat.replies_at_once:
            return False
        # A turn whose model calls we see may go on to its next one, so that it can still reply from a tool's result.
        if self.makes_model_calls and (had_stopped or isinstance(message, ToolCallExecutionEvent)):
            return False
        self.cut()
        return True

    def _ask_caps(self, request: ToolCallRequestEvent) -> None:
        """Ask the hard caps about a response's calls in their order. These are the calls whose results will count."""
        outer = [scope.run.policy for scope in self.live(outer_only=True) if isinstance(scope, Turn)]
        self.tools.verdicts.update({call.id: deque() for call in request.content})
        for call in request.content:
            has_room = self.run.policy.parents.admit_tool(call.name, request.source, heard_by=outer)
            self.tools.verdicts[call.id].append(has_room)

    def _log_tools(self, message: Message) -> None:
        if isinstance(message, ToolCallRequestEvent):
            self.tools.requested.update(call.id for call in message.content)
        elif isinstance(message, ToolCallExecutionEvent):
            for result in message.content:
                self.tools.results.pop(result.call_id, None)
        elif isinstance(message, CodeGenerationEvent) and message.code_blocks:
            self.tools.requested.add(CODE)
        elif isinstance(message, CodeExecutionEvent):
            self.tools.requested.discard(CODE)

    def tool_finished(self, call_id: str, name: str, content: str, is_error: bool) -> None:
        if self._cancelled is None:
            self.run.policy.note_activity()
            result = FunctionExecutionResult(call_id=call_id, name=name, content=content, is_error=is_error)
            self.tools.results[call_id] = result

    def _doomed(self) -> set[asyncio.Task[Any]]:
        tasks = (task for task in self._tasks if not task.done())
        return {task for task in tasks if not (self.run.spares_jobs and self.is_job(self._tasks[task]))}

    def _cancel_tasks(self) -> set[asyncio.Task[Any]]:
        tasks = self._cancelled = self._doomed()
        if self._main in tasks and len(tasks) > 1:  # its calls hear of it first
            self._ended.get_loop().call_soon(self._main.cancel)
        for task in tasks:
            if task is not self._main or len(tasks) == 1:
                task.cancel()
        return tasks

    def _cancel(self) -> set[asyncio.Task[Any]]:
        tasks = self._cancel_tasks()
        has_jobs = any(not run.is_cut for run in self.inner_runs) or any(
            not task.done() for task in self._tasks.keys() - tasks
        )
        if not has_jobs:  # or they may have been given the token
            self._token.cancel()
        return tasks

    async def _wind_down(self) -> None:
        pending = self._cancel() if self._cancelled is None else self._cancelled
        for seconds in _WAITS_FOR_CANCELLED_TASKS:
            await self._let_inner_runs_end()
            pending = {task for task in pending if not task.done()} | self._doomed()
            if not pending:
                return
            _, pending = await asyncio.wait(pending, timeout=seconds)
            for task in pending:
                task.cancel()
        if pending:
            self.run.stragglers |= pending
            [self, *self.live()][-1].run.stubborn.append(self.name)

    async def _let_inner_runs_end(self) -> None:
        if tasks := [run.task for run in self.inner_runs if run.is_cut]:
            await asyncio.wait(tasks)

    async def _mend(self) -> None:
        """Report what the cut turn had done, and leave its agents able to go on."""
        finished = list(self.tools.results.values())
        late: list[Message] = list(self._in_transit.values())
        for message in late:
            self._drafts.note(message)
        cut_replies = self._drafts.as_messages()
        made: list[Message] = [*cut_replies]
        if finished:
            made.append(ToolCallExecutionEvent(source=self.name, content=finished))
        for message in made:
            await self._announce(message)
        for message in (*late, *made):
            if self._seat.can_show(message):
                self.run.note_calls(message)
                await self._seat.show(message)
        self.run.unreported_usage.extend(one.as_event() for one in self.metered if one.unreported is not None)

        participant = self._seat.participant
        own = None if isinstance(participant, Team) else _internals.own_context(participant)
        for context in self._reach.contexts:
            made_up = await self.tools.answer_open_calls(context, self._reach, is_own=context is own)
            if made_up and context is own and self.run.policy.is_wrapping_up:  # the answer follows from them
                await self._seat.show(ToolCallExecutionEvent(source=self.name, content=made_up))
        for reply in cut_replies:
            await self._keep(reply)
        if self.ran_inner_team:
            for agent in self._reach.agents:
                if (team := _internals.inner_team_of(agent)) is not None:
                    await team.reset()  # a SocietyOfMindAgent would have done so at the end of its turn
        if isinstance(participant, Team):
            await self._seat.pass_on([message for message in self._seen.values() if self._seat.can_show(message)])
            if self.ran_inner_team and not _internals.restarts_on_every_task(participant):
                self._seat.clear_inbox()
        elif own is not None and self._began:
            self._seat.clear_inbox(await self._messages_taken(own))

    async def _keep(self, reply: TextMessage) -> None:
        speaker = _internals.unwrapped(self._seat.participant)
        if isinstance(speaker, Team):
            self._seen[id(reply)] = reply
        elif reply.source == speaker.name:
            await remember(speaker, reply)
            await self._seat.pass_on([reply])
        elif helper := next((agent for agent in self._reach.agents if agent.name == reply.source), None):
            await remember(helper, reply)

    async def _messages_taken(self, context: ChatCompletionContext) -> int:
        """Count how many of its inbox the agent has stored, which it does one by one."""
        inbox = self._seat.inbox()
        if self.makes_model_calls or not inbox:
            return len(inbox)
        given, stored = [one.to_model_message() for one in inbox], await _internals.stored_messages(context)
        if given[-1] in stored:
            return len(inbox)
        return given.index(stored[-1]) + 1 if stored and stored[-1] in given else 0


def _mark_refusals(event: ToolCallExecutionEvent) -> bool:
    """Mark refused calls as errors. A tool that is called without a workbench, as a handoff is, cannot do that."""
    refused = [result for result in event.content if result.content == NOT_RUN and not result.is_error]
    for result in refused:
        result.is_error = True
    return bool(refused)


async def _nothing() -> None:
    pass
