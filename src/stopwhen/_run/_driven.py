"""The driver interface: a run in the terms of a loop around a model API.

A driver names agents, reports responses, tool results and handoffs, ends its framework's run gracefully, and mends the
history. It uses only the public members here and in `LifeCycle` and `Lanes`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence

from .._compat import (
    AnyCondition,
    BaseChatMessage,
    FunctionCall,
    FunctionExecutionResult,
    Message,
    RequestUsage,
    TextMessage,
    ToolCallExecutionEvent,
)
from .._ledger._calls import Call
from ._life_cycle import LifeCycle
from ._pauses import Pauses
from ._responses import INTERRUPTED, NOT_RUN, Response, tool_result, usage_event, without_usage
from ._span import Span


class DrivenRun(LifeCycle):
    """A condition's error ends it as a cut does, and is raised only by `close`, when the reply has been stored."""

    def __init__(self, policy: AnyCondition, *, on_cut: Callable[[], None] | None = None) -> None:
        super().__init__(policy, on_cut=on_cut)
        self._open: list[Response] = []
        #: The calls that an earlier run asked for and this one answers, each with its source.
        self._expected: dict[str, tuple[FunctionCall, str]] = {}
        #: Their results, by source. They are judged together, like any others.
        self._resumed: dict[str, list[FunctionExecutionResult]] = {}
        #: Events that belong to no response of this run. They are judged before the next model call.
        self._strays: list[Message] = []
        self._tools: dict[str, Span] = {}
        self._answered: set[str] = set()
        self._narrates = True
        self._pauses = Pauses(self._plan)
        #: What its latest `pause` filled in.
        self.paused_states: Mapping[str, str] = {}

    async def close(self, *, failed: bool = False) -> None:
        try:
            if not (failed or self.closed):
                await self._end_open_turns()
        except BaseException:
            failed = True
            raise
        finally:
            await super().close(failed=failed)

    async def may_continue(self) -> bool:
        """End the turns that are open, and say whether another model call may start."""
        if self._open or self._strays or self._resumed or self._expected:
            await self._end_open_turns()
        if self.is_wrapping_up and self.has_begun_last_call and self.steers_itself:
            self.conclude_wrap_up(is_answered=False)
        return await self.may_call_model(within_turn=False)

    async def add_task(self, task: str | BaseChatMessage | None) -> None:
        """Report the user's message. Usage on it is an earlier run's."""
        if task is not None:
            message = TextMessage(source="user", content=task) if isinstance(task, str) else task
            await self._judge_turn([message], [without_usage(message)])

    async def pause(self, states: MutableMapping[str, str]) -> None:
        """The framework is pausing the run. Add its state to `states`, which the driver keeps with the framework's."""
        await self._end_open_turns()
        self.collect()
        if self.has_news:
            await self.observe(())
        if self.error is None:
            self.is_paused = True
            self._pauses.save(states, self.conversation)
            self.paused_states = states

    def can_resume(self, states: Mapping[str, str]) -> bool:
        return self._pauses.own_key(states) is not None

    async def resume(self, states: Mapping[str, str]) -> None:
        """The framework is resuming a pause, with no new message from the user. Call it just after `start`."""
        if saved := self._pauses.load(states):
            self.conversation = saved.conversations.get("", self.conversation)
            try:
                await self.go_on_from(saved.nodes)
            except Exception as error:
                self._fail(error)

    async def add_messages(self, messages: Sequence[Message]) -> None:
        """Report a whole turn that is already in our vocabulary."""
        calls = [(m, self.call_behind(m, m.models_usage)) for m in messages if m.models_usage is not None]
        for message, call in calls:
            self.enter_reported(message, call)
        unobserved = list(map(without_usage, messages))
        if self._may_narrate(*(call for _, call in calls)):
            await self.share_turn(messages, unobserved)
        await self.tell_outer_runs()
        await self._judge_turn(messages, unobserved)

    def _may_narrate(self, *calls: Call) -> bool:
        """The first to tell the blocks of a call is the only one."""
        self._narrates = not any(call.is_narrated for call in calls) if calls else self._narrates
        for call in calls:
            call.is_narrated = True
        return self._narrates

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
        call: Call | None = None,
    ) -> None:
        """Report the response to `call`. Its turn ends when each of its tool calls has a result."""
        if self._resumed:
            self._strays += (resumed := await self._take_resumed())
            await self.observe(resumed)
        # Zero rather than None, so that a token or cost limit warns that it is blind.
        usage, call = usage or RequestUsage(0, 0), call or Call()
        response = Response(source, text or "", tool_calls, usage, model, thought, handoff_to)
        *thinking, first = events = response.opening()
        self.enter_reported(first, call)
        response.is_shared = self._may_narrate(call)
        if tool_calls:
            self._open.append(response)
            self._answered.clear()
        for block in self.audience if response.is_shared else ():
            await block.hear_response(response, self.conversation, self._loop)
        await self.tell_outer_runs()
        unobserved = [*thinking, without_usage(first)]
        await (self.observe(unobserved, may_veto=self.may_veto) if tool_calls else self._judge_turn(events, unobserved))
        if self.is_last(call):
            self.conclude_wrap_up(is_answered=bool(text) and not tool_calls)

    async def add_usage(
        self, usage: RequestUsage, *, model: str | None = None, source: str = "assistant", call: Call | None = None
    ) -> None:
        """Report a model call that is no turn of the run, such as a tool's own."""
        self._strays.append(event := usage_event(source, usage, model))
        speaker = self.speaker
        await self.settle(event, call or Call())
        self.speaker = speaker
        if self._unheard:
            await self.observe(())

    @property
    def unanswered(self) -> list[FunctionCall]:
        """The tool calls that have no result yet."""
        own = [call for response in self._open for call in response.unanswered]
        return [*own, *(call for call, _ in self._expected.values())] if self._expected else own

    def expect(self, call_id: str, name: str, *, source: str = "assistant") -> None:
        """A call that an earlier run asked for will be answered in this one. Does nothing for a call that is known."""
        if call_id not in self._answered and all(call.id != call_id for call in self.unanswered):
            self._expected[call_id] = FunctionCall(call_id, "", name), source

    def tool_call(self, call_id: str, *, cuttable: bool = True) -> Span:
        span = self._tools[call_id] = self.work(cuttable=cuttable, is_tool=True)
        return span

    def unfinished_result(self, call_id: str) -> str:
        """What to answer a call with that will have no result of its own."""
        return INTERRUPTED if call_id in self._tools and self._tools[call_id].started else NOT_RUN

    def hand_off(self, call_id: str | None, target: str) -> None:
        """That call has handed the conversation over. Say so before its result. None stands for any open call."""
        for response in self._open:
            if call_id is None or any(call.id == call_id for call in response.unanswered):
                response.handoff_to = target

    def accept_output(self, call_id: str | None) -> None:
        """That call is the run's typed answer. Say so before its result."""
        for response in self._open:
            response.output = next((call.arguments for call in response.calls if call.id == call_id), response.output)
        if self.has_begun_last_call and call_id is not None:
            self.conclude_wrap_up(is_answered=True)

    async def add_tool_result(self, call_id: str, content: str, *, is_error: bool = False) -> bool:
        """Report a result. Does nothing, and gives False, if that call is not `unanswered`."""
        self._tools.pop(call_id, None)
        self.stir()
        for response in self._open:
            for call in response.unanswered:
                if call.id == call_id:
                    self._answered.add(call_id)
                    response.unanswered.remove(call)
                    response.results.append(tool_result(call, content, is_error))
                    if not response.unanswered:
                        self._open.remove(response)
                        await self._end_turn(response)
                    return True
        if call_id not in self._expected:
            return False
        self._answered.add(call_id)
        self.add_earlier_result(*self._expected.pop(call_id), content, is_error=is_error)
        return True

    def add_earlier_result(self, call: FunctionCall, source: str, content: str, *, is_error: bool) -> None:
        self._resumed.setdefault(source, []).append(tool_result(call, content, is_error))

    async def _take_resumed(self) -> list[Message]:
        resumed, self._resumed = self._resumed, {}
        events: list[Message] = [ToolCallExecutionEvent(source=name, content=own) for name, own in resumed.items()]
        if self._narrates:
            await self.share_turn(events, events)
        return events

    async def _judge_turn(self, batch: Sequence[Message], unobserved: Sequence[Message]) -> None:
        if self._resumed:
            resumed = await self._take_resumed()
            batch, unobserved = [*resumed, *batch], [*resumed, *unobserved]
        strays, self._strays = self._strays, []
        await self.end_turn([*strays, *batch], unobserved)

    async def _end_open_turns(self) -> None:
        self._expected.clear()
        while self._open:
            await self._end_turn(self._open.pop(0))
        if self._strays or self._resumed:
            await self._judge_turn([], [])

    async def _end_turn(self, response: Response) -> None:
        ending = response.ending()
        for block in self.audience if response.is_shared else ():
            await block.hear_results(response, ending, self.conversation, self._loop)
        await self._judge_turn([*response.events, *ending], ending)
