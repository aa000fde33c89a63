"""One participant's turn, in a task of its own so that it can be cut."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from autogen_agentchat.base import Response, TaskResult, Team
from autogen_core import CancellationToken
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage

from .._run._interrupt import GRACE_SECONDS
from .._run._responses import INTERRUPTED
from ..messages import (
    FunctionExecutionResult,
    Message,
    ModelClientStreamingChunkEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from . import _internals, _scope
from ._discovery import Reach

if TYPE_CHECKING:
    from ._team_run import TeamRun

_WAITS_FOR_CANCELLED_TASKS = (GRACE_SECONDS, GRACE_SECONDS / 2, GRACE_SECONDS / 2)


class Turn(_scope.Scope):
    def __init__(self, run: TeamRun, seat: _internals.Seat, reach: Reach) -> None:
        super().__init__(run, seat.participant.name)
        self._seat, self._reach = seat, reach
        self._token = CancellationToken()
        self._reply: Response | TaskResult | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cancelled: set[asyncio.Task[Any]] | None = None
        self._ended = asyncio.get_running_loop().create_future()
        self._seen: dict[int, Message] = {}
        #: Produced by inner agents and teams, but not yet passed on by the participant.
        self._in_transit: dict[int, Message] = {}
        self._tool_results: dict[str, FunctionExecutionResult] = {}
        self._began = False

    async def take(self) -> None:
        """Hand in the participant's reply. A turn that is cut hands in nothing, and the team falls idle."""
        task = asyncio.ensure_future(self._work())
        self._tasks.add(task)
        try:
            await self._ended
        except asyncio.CancelledError:  # the event loop is shutting down
            self._cancel()
            raise
        if self.is_cut:
            if self._reply is not None and not task.done():
                await asyncio.wait([task], timeout=GRACE_SECONDS)  # some agents tidy up after replying
            await self._wind_down()
        if self._reply is None:
            await self._mend()
        else:
            await self._seat.hand_in(self._reply)

    def cut(self) -> None:
        # The cancel itself comes a moment later, so a reply that is already in hand still gets through.
        super().cut()
        self._end()

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    @contextlib.contextmanager
    def cuttable(self) -> Iterator[None]:
        task = asyncio.current_task()
        if task is None or task in self._tasks:
            yield
            return
        self._tasks.add(task)
        try:
            yield
        finally:
            self._tasks.discard(task)

    async def _work(self) -> None:
        self._began = True
        _scope.current.set(self)
        _scope.acting_agent.set(None)
        try:
            with self._seat.span():
                await self._follow_stream()
        except BaseException as error:
            if not self.is_cut:
                self.run.fail(_internals.as_team_error(error))
        finally:
            self._end()

    async def _follow_stream(self) -> None:
        stream = self._seat.stream(self._token)
        try:
            async for item in stream:
                if self._cancelled is not None:
                    return
                if isinstance(item, Response | TaskResult):
                    await self._accept(item)
                    continue
                await self._seat.show(item)
                if self._in_transit.pop(id(item), None) is None and type(item) is not ModelClientStreamingChunkEvent:
                    await self._announce(item, self.chain[1:])
                    if await self._observe(item):
                        return
        finally:
            await getattr(stream, "aclose", _nothing)()
        if self._reply is None:
            raise RuntimeError(f"'{self.name}' did not produce a final response. Check its on_messages_stream method.")

    async def _accept(self, reply: Response | TaskResult) -> None:
        if isinstance(reply, Response):
            await self._seat.show(reply.chat_message)
            batch = [*(reply.inner_messages or ()), reply.chat_message]
        else:
            batch = list(reply.messages)
        self._reply = reply
        unseen = [message for message in batch if id(message) not in self._seen]
        if self.run.policy is not None:
            await self.run.policy.end_turn(batch, [self.counted_once(message) for message in unseen])
        for message in unseen:
            await self._announce(message, self.chain[1:])

    @staticmethod
    async def _announce(message: Message, scopes: Sequence[_scope.Scope]) -> None:
        for scope in scopes:
            await scope.notice(message)

    async def notice(self, message: Message) -> None:
        if id(message) not in self._seen:
            self._in_transit[id(message)] = message
            await self._observe(message)

    async def _observe(self, message: Message) -> bool:
        """Show a message to the mid-turn lane, and say whether that cut the turn."""
        self._seen[id(message)] = message
        if type(message) is ToolCallRequestEvent:
            self.requested_calls.update(call.id for call in message.content)
        if self._tool_results and isinstance(message, ToolCallExecutionEvent):
            for result in message.content:
                self._tool_results.pop(result.call_id, None)
        policy = self.run.policy
        if policy is None:
            return False
        had_stopped = policy.stop is not None
        await policy.observe([self.counted_once(message)])
        if policy.stop is None or self._reply is not None or self._seat.replies_at_once:
            return False
        # A turn whose model calls we see may go on to its next one, so that it can still reply from a tool's result.
        if self.makes_model_calls and (had_stopped or isinstance(message, ToolCallExecutionEvent)):
            return False
        self.cut()
        return True

    def tool_finished(self, call_id: str, name: str, content: str, is_error: bool) -> None:
        if self._cancelled is None:
            result = FunctionExecutionResult(call_id=call_id, name=name, content=content, is_error=is_error)
            self._tool_results[call_id] = result

    def _cancel(self) -> set[asyncio.Task[Any]]:
        tasks = self._cancelled = set(self._tasks)
        for task in tasks:
            task.cancel()
        self._token.cancel()
        return tasks

    async def _wind_down(self) -> None:
        inner = [run.task for run in self.inner_runs]
        pending = self._cancel()
        if inner:
            await asyncio.wait(inner)
        for seconds in _WAITS_FOR_CANCELLED_TASKS:
            pending = {task for task in pending | self._tasks if not task.done()}
            if not pending:
                return
            _, pending = await asyncio.wait(pending, timeout=seconds)
            for task in pending:
                task.cancel()
        self.run.give_up_on(self.name, pending)

    async def _mend(self) -> None:
        """Report what the cut turn had done, and leave its agents able to go on."""
        finished = list(self._tool_results.values())
        late: list[Message] = list(self._in_transit.values())
        if finished:
            late.append(ToolCallExecutionEvent(source=self.name, content=finished))
            await self._announce(late[-1], self.chain[1:])
        for message in late:
            if self._seat.can_show(message):
                await self._seat.show(message)
        self.run.unreported_usage.extend(self.unreported.as_events())

        participant = self._seat.participant
        own = None if isinstance(participant, Team) else _internals.own_context(participant)
        for context in self._reach.contexts:
            await self._answer_open_calls(context, is_own=context is own)
        if self.ran_inner_team:
            for society in self._reach.societies:  # it would have done so at the end of its turn
                await _internals.inner_team_of(society).reset()
        if isinstance(participant, Team):
            await self._seat.pass_on([message for message in self._seen.values() if self._seat.can_show(message)])
            if self.ran_inner_team and not _internals.restarts_on_every_task(participant):
                self._seat.clear_inbox()
        elif own is not None and self._began and await self._has_taken_its_messages(own):
            self._seat.clear_inbox()

    async def _has_taken_its_messages(self, context: ChatCompletionContext) -> bool:
        inbox = self._seat.inbox()
        if self.makes_model_calls or not inbox:
            return True
        return inbox[-1].to_model_message() in await _internals.stored_messages(context)

    async def _answer_open_calls(self, context: ChatCompletionContext, *, is_own: bool) -> None:
        stored = await _internals.stored_messages(context)
        calls = stored[-1].content if stored and isinstance(stored[-1], AssistantMessage) else ""
        # A helper that this turn did not use may be in the middle of another team's call.
        if isinstance(calls, list) and (is_own or any(call.id in self.requested_calls for call in calls)):
            results = [
                self._tool_results.get(call.id)
                or FunctionExecutionResult(call_id=call.id, name=call.name, content=INTERRUPTED, is_error=True)
                for call in calls
            ]
            await context.add_message(FunctionExecutionResultMessage(content=results))


async def _nothing() -> None:
    pass
