"""One participant's turn, in a task of its own so that it can be cut."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict, deque
from contextlib import AbstractContextManager
from typing import Any

from autogen_agentchat.base import Response, TaskResult, Team
from autogen_agentchat.messages import CodeExecutionEvent, CodeGenerationEvent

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
from ._cancelling import TurnTasks
from ._discovery import Reach
from ._drafts import Drafts
from ._mending import CODE, count_stored, store_cut_reply

_SECONDS_TO_STORE_A_RESPONSE = 1.0


class Turn(_scope.Scope):
    """A turn reads a participant's stream, shows each event to the conditions, and hands in the reply.

    A turn that is cut hands in nothing. AutoGen's runtime then falls idle, and the team ends by its normal path.
    """

    def __init__(self, run: _scope.ScopedRun, seat: _internals.Seat, reach: Reach) -> None:
        super().__init__(run, seat.participant.name)
        self._seat, self._reach = seat, reach
        self._agent = _internals.unwrapped(seat.participant)
        self._reply: Response | TaskResult | None = None
        self._step = _scope.Step(self)
        self._tasks = TurnTasks(self)
        self._ended = asyncio.get_running_loop().create_future()
        #: By `id`, the messages that the mid-turn conditions have had.
        self._seen: dict[int, Message] = {}
        #: Of those, the ones from inner agents and teams that the participant has not yet passed on.
        self._in_transit: dict[int, Message] = {}
        self._drafts = Drafts()
        #: By source, what stands for the model call behind the chunks that an agent makes in its own way.
        self._own_streams: dict[str, Call] = defaultdict(Call)
        self._watches_streams = wants_chunks(run.engine)
        self._began = self._is_over = False
        self._is_last = self.makes_model_calls = isinstance(seat, LastSeat)
        #: The run of a participant that is a team.
        self._team_run: _scope.ScopedRun | None = None

    async def take(self) -> None:
        """Take the turn: hand in the participant's reply, or after a cut cancel its work and mend what that leaves."""
        heard = self.run.workers.begin_turn()
        task = self._tasks.start(self._work())
        try:
            await self._ended
        except asyncio.CancelledError:  # the event loop is shutting down
            self._tasks.cancel_with_token()
            raise
        if self.is_cut:
            if self.storing is not None and self._must_store_response():
                await asyncio.wait(
                    [task, self.storing], timeout=_SECONDS_TO_STORE_A_RESPONSE, return_when=asyncio.FIRST_COMPLETED
                )
            if self._reply is not None and not task.done():
                await asyncio.wait([task], timeout=CLEANUP_SECONDS)  # some agents tidy up after replying
            await self._tasks.wind_down()
        self._is_over, self._step.has_returned = True, not self.is_cut
        self._note_outcome(heard)
        if self._reply is None:
            await self._mend(await self._report_unfinished())
        else:
            await self._seat.hand_in(self._reply)

    def _note_outcome(self, heard: list[Path]) -> None:
        """Settle a wrap-up's last call, and note who owes an answer now."""
        workers, inner = self.run.workers, self._team_run
        has_answered = isinstance(self._reply, Response) and is_answer(self._reply.chat_message)
        if self.made_last_call:
            self.run.engine.steerer.settle(is_answered=has_answered)
        if inner is not None and inner.workers.paths:
            workers.add(*([self._seat, *path] for path in inner.workers.paths))
        elif has_answered or (inner is not None and inner.workers.has_begun):
            workers.answered(heard)
        else:
            workers.add([self._seat])

    # Reading the participant's stream.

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
            if any(scope.run.engine.has_refused(error) for scope in self.chain) or self._is_about_cut_text(error):
                self.cut()
            elif self._is_last and not self.is_cut and isinstance(error, Exception):
                logging.getLogger("stopwhen").warning("A wrap_up() has failed (%s).", type(error).__name__)
                self.cut()
            elif not self.is_cut:
                self.run.fail(_internals.as_team_error(error))
        finally:
            self._end()

    async def _follow_stream(self) -> None:
        stream = self._seat.stream(self._tasks.token)
        try:
            async for item in stream:
                if self._tasks.are_cancelled:
                    return
                if isinstance(item, Response | TaskResult):
                    await self._accept(item)
                    continue
                if type(item) is ModelClientStreamingChunkEvent:
                    if self._watches_streams:
                        self._observe_chunk(item)
                    await self._show(item)
                    continue
                self._own_streams.pop(item.source, None)
                was_refused = isinstance(item, ToolCallExecutionEvent) and _mark_refusals(item)
                await self._show(item)
                if self._in_transit.pop(id(item), None) is None:
                    event = await self.counted_once(item)  # first, as the innermost run settles a call
                    await self._tell_outer_turns(item)
                    if await self._observe(item, event, is_past=self._seat.replies_at_once):
                        return
                    if was_refused and self.run.is_ending:  # or the agent would hand off all the same
                        self.cut()
                        return
        finally:
            if hasattr(stream, "aclose"):
                await stream.aclose()
        if self._reply is None:
            raise RuntimeError(f"'{self.name}' did not produce a final response. Check its on_messages_stream method.")

    async def _show(self, message: Message) -> None:
        self._drafts.note(message)
        self.run.note_calls(message)
        await self._seat.show(message)

    async def _accept(self, reply: Response | TaskResult) -> None:
        """Take the participant's reply, and show the conditions the batch that a plain team would."""
        if isinstance(reply, Response):
            await self._show(reply.chat_message)
            batch = [*(reply.inner_messages or ()), reply.chat_message]
        else:
            batch = list(reply.messages)
        self._reply = reply
        unseen = [message for message in batch if id(message) not in self._seen]
        await self.run.end_turn(batch, [await self.counted_once(message) for message in unseen])
        for message in unseen:
            await self._tell_outer_turns(message)

    def _is_about_cut_text(self, error: BaseException) -> bool:
        """Say whether the agent has failed to parse a reply that a hard cap cut short."""
        return isinstance(error, ValueError) and bool(self._drafts.cut_short) and self.run.is_ending

    # Showing events to the conditions.

    async def notice(self, message: Message) -> None:
        if id(message) not in self._seen:
            self._in_transit[id(message)] = message
            await self._observe(message, await self.counted_once(message))

    async def _tell_outer_turns(self, message: Message) -> None:
        for scope in self.live(outer_only=True):
            await scope.notice(message)

    async def _observe(self, message: Message, event: Message, *, is_past: bool = False) -> bool:
        """Show a message to the mid-turn conditions as `event`, and say whether the turn ends here."""
        self._seen[id(message)] = message
        self._log_tools(message)
        engine = self.run.engine
        had_stopped = engine.is_ending
        if isinstance(event, ToolCallRequestEvent) and not is_past:
            await self.run.observe(event, announces_work=True)
            self.cut_if_tools_are_barred()
            if self.is_cut:
                for call in event.content:
                    self.tools.started.setdefault(call.id, False)
            elif _scope.current.get() is self:  # the innermost turn asks for all
                self._ask_tool_limits(event)
            return self.is_cut
        await self.run.observe(event)
        if message.models_usage is not None:
            await engine.parents.ask_about_spend()
        if engine.reason_to_end is None or self._reply is not None or self._seat.replies_at_once:
            return False
        # A turn whose model calls we see may go on to its next one, so that it can still reply from a tool's result.
        if self.makes_model_calls and (had_stopped or isinstance(message, ToolCallExecutionEvent)):
            return False
        self.cut()
        return True

    def _observe_chunk(self, chunk: ModelClientStreamingChunkEvent) -> None:
        engine = self.run.engine
        if self.streams_from_client or self.ran_inner_team or engine.meter.attempts:  # the conditions have had it
            engine.note_activity()
        else:
            add_chunk(engine, self._own_streams[chunk.source], chunk.content, source=chunk.source)

    def _ask_tool_limits(self, request: ToolCallRequestEvent) -> None:
        """Ask the hard tool limits about a response's calls in their order, so that the first ones get the room.

        These are the calls whose results will count.
        """
        outer = [scope.run.engine for scope in self.live(outer_only=True) if isinstance(scope, Turn)]
        self.tools.verdicts.update({call.id: deque() for call in request.content})
        for call in request.content:
            has_room = self.run.engine.parents.admit_tool(call.name, request.source, heard_by=outer)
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

    # What the wrappers of clients, tools and inner teams ask and tell.

    def owns(self, task: asyncio.Task[Any] | None) -> bool:
        return task in self._tasks and not self.is_job(_scope.enclosing.get())

    def claim_as_participant(self, inner: _scope.ScopedRun) -> bool:
        if isinstance(self._seat.participant, Team) and self._is_in_own_step():
            self._team_run = inner
        return self._team_run is inner

    def is_own_call(self, options: dict[str, Any]) -> bool:
        is_the_agents = self._is_in_own_step() and not any(is_in_condition(scope.run.engine) for scope in self.chain)
        return is_the_agents and _internals.is_for_a_reply(self._agent, options)

    def _is_in_own_step(self) -> bool:
        """Say whether the running code is the participant's own, and not that of a tool or an inner agent."""
        return _scope.enclosing.get()[-1] is self._step and _scope.acting_agent.get() is None and not self._is_over

    def yields_to_last_call(self, *, is_own: bool) -> bool:
        engine = self.run.engine
        if not is_own:
            states = (run.state for run in (engine, *engine.parents.live()) if run.state.owes_answer)
            return not self._is_in_own_step() or not all(state.may_send(Role.NESTED) for state in states)
        # The answer is to be the run's last message, so it waits for other branches and their usage.
        others = (turn for turn in self.run.turns if turn is not self and isinstance(turn, Turn))
        is_early = bool(self.run.unreported_usage) or not all(turn._is_over for turn in others)
        # Claude's thinking cannot go on from a tool's result, until the end of the turn has mended that.
        is_stuck = not self._is_last and _internals.thinks_with_claude(self._agent)
        return engine.steerer.has_sent_last_call or is_early or is_stuck

    def reply_was_cut(self, text: str) -> None:
        agent = _scope.acting_agent.get()
        if agent is not None or _scope.enclosing.get()[-1] is self._step:  # a tool's own call is nobody's reply
            self._drafts.cut_short[agent or self._agent.name] = text

    def tool_finished(self, call_id: str, name: str, content: str, is_error: bool) -> None:
        if not self._tasks.are_cancelled:
            self.run.engine.note_activity()
            result = FunctionExecutionResult(call_id=call_id, name=name, content=content, is_error=is_error)
            self.tools.results[call_id] = result

    # Cutting.

    def cuttable(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._tasks.including_current()

    def cancel_tools(self) -> None:
        if self.is_calling or self.made_last_call or self._is_last or self._is_over or self._reply is not None:
            return
        if _internals.inner_team_of(self._agent) is None:
            self.cut()
            return
        for inner in list(self.inner_runs):  # a SocietyOfMindAgent answers from what its team has said so far
            inner.engine.parents.stop_if_parent_stopped(self.run.engine)
            inner.engine.cut()

    def cut(self) -> None:
        # The cancel itself comes a moment later, so a reply that is already in hand still gets through.
        super().cut()
        self._ended.get_loop().call_soon(self._cancel_then_end)

    def _cancel_then_end(self) -> None:
        """Cancel now and tidy up later, so that the calls of many runs on one deadline are all cancelled first."""
        if self._is_over:  # only its background jobs are left
            self._tasks.cancel()
        elif not self._tasks.are_cancelled and self._reply is None and not self._must_store_response():
            self._tasks.cancel_with_token()
        self._ended.get_loop().call_soon(self._end)

    def _must_store_response(self) -> bool:
        """Say whether a cut waits for a paid response to be stored: an answer, or any after a condition's error."""
        if self.storing is None:
            return False
        is_answer_due = self.is_storing_answer and _internals.may_store_slowly(self._seat.participant)
        return is_answer_due or any(scope.run.engine.state.error for scope in self.chain)

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    # After a cut.

    async def _report_unfinished(self) -> list[TextMessage]:
        """Report what the cut turn had done, and give its cut replies."""
        finished = list(self.tools.results.values())
        late: list[Message] = list(self._in_transit.values())
        for message in late:
            self._drafts.note(message)
        cut_replies = self._drafts.as_messages()
        made: list[Message] = [*cut_replies]
        if finished:
            made.append(ToolCallExecutionEvent(source=self.name, content=finished))
        for message in made:
            await self._tell_outer_turns(message)
        for message in (*late, *made):
            if self._seat.can_show(message):
                self.run.note_calls(message)
                await self._seat.show(message)
        self.run.unreported_usage.extend(one.as_event() for one in self.metered if one.unreported is not None)
        return cut_replies

    async def _mend(self, cut_replies: list[TextMessage]) -> None:
        """Leave the cut turn's agents able to go on, with valid contexts and no message that they would get twice."""
        participant = self._seat.participant
        own = None if isinstance(participant, Team) else _internals.own_context(participant)
        for context in self._reach.contexts:
            made_up = await self.tools.answer_open_calls(context, self._reach, is_own=context is own)
            if made_up and context is own and self.run.engine.is_wrapping_up:  # the answer follows from them
                await self._seat.show(ToolCallExecutionEvent(source=self.name, content=made_up))
        for reply in cut_replies:
            await self._keep_cut_reply(reply)
        if self.ran_inner_team:
            for agent in self._reach.agents:
                if (team := _internals.inner_team_of(agent)) is not None:
                    await team.reset()  # a SocietyOfMindAgent would have done so at the end of its turn
        if isinstance(participant, Team):
            await self._seat.pass_on([message for message in self._seen.values() if self._seat.can_show(message)])
            if self.ran_inner_team and not _internals.restarts_on_every_task(participant):
                self._seat.clear_inbox()
        elif own is not None and self._began:
            self._seat.clear_inbox(None if self.makes_model_calls else await count_stored(self._seat.inbox(), own))

    async def _keep_cut_reply(self, reply: TextMessage) -> None:
        """Store a cut reply in its agent's context. The others hear only the participant's own, and not a helper's."""
        if isinstance(self._agent, Team):
            self._seen[id(reply)] = reply
        elif reply.source == self._agent.name:
            await store_cut_reply(self._agent, reply)
            await self._seat.pass_on([reply])
        elif helper := next((agent for agent in self._reach.agents if agent.name == reply.source), None):
            await store_cut_reply(helper, reply)


def _mark_refusals(event: ToolCallExecutionEvent) -> bool:
    """Mark refused calls as errors. A tool that is called without a workbench, as a handoff is, cannot do that."""
    refused = [result for result in event.content if result.content == NOT_RUN and not result.is_error]
    for result in refused:
        result.is_error = True
    return bool(refused)
