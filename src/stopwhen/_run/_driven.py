"""A run as a driver uses it, in the terms of a loop around a model API.

    run = DrivenRun(policy)
    await run.start()
    try:
        await run.add_task(text)
        while await run.may_continue():
            try:
                with run.model_call(Role.OWN) as span:
                    reply = await model(run.steerer.steer(span.call))
            except Interrupted:
                break
            await run.add_response(reply.text, tool_calls=reply.calls, usage=reply.usage, call=span.call)
            for call in reply.calls:
                result = None
                if run.may_start_tool(call.name):
                    with suppress(Interrupted), run.tool_call(call.id):
                        result = await tool(call)
                await run.add_tool_result(call.id, result or run.unfinished_result(call.id), is_error=not result)
            if not reply.calls:
                break  # that is the answer, so a wrap-up which has just come due needs no last call
    finally:
        await run.close()

A span raises `Interrupted` when the run is cut, and a tool's also when a deadline leaves time only for a last call. The
driver asks before it starts anything: a span checks no role, and only HTTP refuses a call by itself. `pause` and
`resume` carry the state across an approval. A driver may read `run.state`, and never writes it.

Drivers live in `integrations/`, whose import gives runs their view of HTTP.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

from .._compat import AnyCondition, BaseChatMessage, FunctionCall, Message, RequestUsage, TextMessage, text_of
from .._ledger._calls import Call
from .._policy._chunks import parts_of_reply
from ._bridge import inline
from ._live_run import LiveRun
from ._pauses import Pauses
from ._responses import INTERRUPTED, NOT_RUN, Response, as_usage_event, usage_event
from ._span import Span, current
from ._state import Kind, Role
from ._stepping import SharedStepper
from ._streams import add_whole_reply
from ._turns import TurnBuilder

_Result = TypeVar("_Result")


class DrivenRun(LiveRun):
    """A run with the verbs of an agent's loop.

    A condition's error ends the run as a cut does. Only `close` raises the error, when the reply has been stored.
    """

    def __init__(self, policy: AnyCondition, kind: Kind = Kind.DRIVER, *, blocking: bool = False) -> None:
        super().__init__(policy, kind, blocking=blocking)
        self.turns, self.pauses = TurnBuilder(), Pauses(self.plan)
        self._tools: dict[str, Span] = {}
        #: Whether the blocks around it hear of the latest turn from this run, and not from HTTP or another run.
        self._narrates = True
        self._one_caller = threading.RLock()

    def wait(self, step: Coroutine[Any, Any, _Result]) -> _Result:
        """Take a step of a blocking run, from any thread."""
        assert isinstance(self.stepper, SharedStepper)
        with self._one_caller:
            return inline(self.stepper.take(step, None))

    async def close(
        self, *, failed: bool = False, leaves_answer: bool = False, before_reset: Callable[[], None] | None = None
    ) -> None:
        try:
            if not (failed or self.state.is_closed):
                await self._end_open_turns()
        except BaseException:
            failed = True
            raise
        finally:
            leaves_answer = self.pauses.latest is not None or (leaves_answer and not self.state.owes_answer)
            await super().close(failed=failed, leaves_answer=leaves_answer, before_reset=before_reset)

    async def pause(self, states: MutableMapping[str, str]) -> None:
        """Add the run's state to `states`, because the framework is pausing. The driver stores them with its own."""
        await self._end_open_turns()
        await self.observe_usage()
        if self.state.error is None:
            self.pauses.save(states, self.conversation)

    async def resume(self, states: Mapping[str, str]) -> None:
        """Go on from a pause, just after `start`, when the framework resumes with no new message from the user."""
        if saved := self.pauses.load(states):
            self.conversation = saved.conversations.get("", self.conversation)
            try:
                await self.evaluator.restore(saved.nodes)
            except Exception as error:
                self.fail(error)

    async def recount(self, turns: Sequence[Sequence[Message]]) -> None:
        """Show the policy the turns before a pause whose state is missing. No account is charged for them again."""
        for turn in turns:
            self.meter.pending_usage += [as_usage_event(one, Call()) for one in turn if one.models_usage is not None]
            await self.end_turn(turn, turn)

    async def may_continue(self) -> bool:
        """End the turns that are open, and say whether another model call may start."""
        await self._end_open_turns()
        if self.steerer.has_sent_last_call and self.kind is Kind.DRIVER:
            self.give_up_answer()
        return await self.may_call_model(within_turn=False)

    async def add_task(self, task: str | BaseChatMessage | None) -> None:
        """Report the user's message. Usage on that message is an earlier run's, and is not counted."""
        if task is not None:
            message = TextMessage(source="user", content=task) if isinstance(task, str) else task
            self.meter.note_task(text_of(message))
            await self._judge_turn([message], [message])

    async def add_response(
        self,
        text: str | None = None,
        *,
        tool_calls: Sequence[FunctionCall] = (),
        usage: RequestUsage | None = None,
        model: str | None = None,
        source: str = "assistant",
        thought: str | None = None,
        handoff_to: str | None = None,
        call: Call | None,
    ) -> None:
        """Report the response to `call`, which is None for a call that no span has held.

        The response's turn ends when each of its tool calls has a result.
        """
        if earlier := await self._take_earlier_results():
            self.turns.add_strays(earlier)
            await self.observe(earlier)
        # Zero rather than None, so that a token or cost limit warns that it is blind.
        usage, call = usage or RequestUsage(0, 0), call or Call()
        response = Response(source, text or "", tool_calls, usage, model, thought, handoff_to)
        events = response.opening()
        if not self.is_streaming:
            add_whole_reply(self, call, parts_of_reply(thought, text, [one.arguments for one in tool_calls]), source)
        self.is_streaming = False
        self.meter.report(events[-1], call)
        response.is_shared = self._may_narrate(call)
        if tool_calls:
            self.turns.open(response)
        for block in self.parents.audience if response.is_shared else ():
            await block.on_response(response, self.conversation, self.loop)
        await self.parents.tell_of_usage()
        await (self.observe(events, may_veto=True) if tool_calls else self._judge_turn(events, events))
        if self.steerer.is_last(call):
            self.steerer.settle(is_answered=bool(text) and not tool_calls)

    async def add_usage(
        self, usage: RequestUsage, *, model: str | None = None, source: str = "assistant", call: Call | None = None
    ) -> None:
        """Report a model call that is no turn of the run, such as a tool's own."""
        event, speaker = usage_event(source, usage, model), self.meter.speaker
        self.turns.add_strays([event])
        self.meter.report(event, call or Call())
        self.meter.speaker = speaker
        await self.parents.tell_of_usage()
        if self.meter.pending_usage:
            await self.observe(())

    async def add_messages(self, messages: Sequence[Message]) -> None:
        """Report a whole turn that is already in our vocabulary."""
        billed = [message for message in messages if message.models_usage is not None]
        calls = [self.meter.call_behind(message, message.models_usage) for message in billed]
        for message, call in zip(billed, calls, strict=True):
            self.meter.report(message, call)
        if self._may_narrate(*calls):
            await self.parents.share_turn(messages, messages)
        await self.parents.tell_of_usage()
        await self._judge_turn(messages, messages)

    def may_start_tool(
        self,
        name: str,
        source: str | None = None,
        key: Hashable = None,
        *,
        is_resumed: bool = False,
        alone: bool = False,
    ) -> bool:
        """Say whether a tool may start. Ask once for each call, and answer a refused call with `NOT_RUN`.

        A call that `is_resumed` keeps the place that it was given under the same `key` before the pause. With `alone`
        the blocks are not asked, because another policy on the agent has asked them.
        """
        return self.parents.admit_tool(name, source, key, is_resumed=is_resumed, heard_by=None if alone else ())

    def tool_call(self, call_id: str, *, cuttable: bool = True) -> Span:
        """Give the span of a tool call."""
        span = self._tools[call_id] = self.work(cuttable=cuttable, is_tool=True)
        return span

    def unfinished_result(self, call_id: str) -> str:
        """Give the answer for a tool call that will have no result of its own."""
        return INTERRUPTED if call_id in self._tools and self._tools[call_id].started else NOT_RUN

    def begin_checks(self) -> None:
        """Give the rest of the running hook's model calls the role CHECK, because the hook now has the reply."""
        if (span := current.get()) is not None and span.run is self:
            span.restate(Role.CHECK)

    def accept_output(self, call_id: str | None) -> None:
        """Note that a tool call is the run's typed answer, before its result."""
        self.turns.accept_output(call_id)
        if self.steerer.has_sent_last_call and call_id is not None:
            self.steerer.settle(is_answered=True)

    async def add_tool_result(self, call_id: str, content: str, *, is_error: bool = False) -> None:
        """Report a tool's result. Does nothing if that call is not among `turns.unanswered`."""
        self._tools.pop(call_id, None)
        self.note_activity()
        if response := self.turns.add_result(call_id, content, is_error=is_error):
            await self._end_turn(response)

    def _may_narrate(self, *calls: Call) -> bool:
        """Say whether this run is the first to tell the blocks of those calls, and so the only one."""
        self._narrates = not any(call.is_narrated for call in calls) if calls else self._narrates
        for call in calls:
            call.is_narrated = True
        return self._narrates

    async def _take_earlier_results(self) -> list[Message]:
        events = self.turns.take_earlier_results()
        if events and self._narrates:
            await self.parents.share_turn(events, events)
        return events

    async def _judge_turn(self, batch: Sequence[Message], unobserved: Sequence[Message]) -> None:
        if self.turns.has_loose_events:
            earlier = await self._take_earlier_results()
            batch, unobserved = [*self.turns.take_strays(), *earlier, *batch], [*earlier, *unobserved]
        await self.end_turn(batch, unobserved)

    async def _end_open_turns(self) -> None:
        while response := self.turns.give_up_next():
            await self._end_turn(response)
        if self.turns.has_loose_events:
            await self._judge_turn([], [])

    async def _end_turn(self, response: Response) -> None:
        ending = response.ending()
        for block in self.parents.audience if response.is_shared else ():
            await block.on_results(response, ending, self.conversation, self.loop)
        await self._judge_turn([*response.events, *ending], ending)
