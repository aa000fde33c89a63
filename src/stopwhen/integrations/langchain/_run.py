"""One run for each invocation of a graph, and LangChain's messages in its terms."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Send

from ..._compat import AnyCondition, FunctionCall, RequestUsage
from ..._ledger._calls import Call
from ..._ledger._reported import langchains_usage
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import CUT, NO_ANSWER, NOT_RUN, stopped_subagent, with_attachments
from ..._run._span import current
from ..._run._state import Kind
from ..._run._streams import is_watched
from .._recounting import recount
from ._internals import Invocation, Write
from ._replies import reasoning_of

#: The key in the metadata of the message that stands for a stopped run's answer. Its value is "true".
STOPPED = "stopwhen_stopped"


class GraphRun:
    """Starts at the first hook of an invocation and ends with it. Synchronous hooks pass its steps to `run.wait`."""

    #: The result of a tool call that is open when a refusal ends a node.
    after_refusal = NOT_RUN
    kind = Kind.DRIVER

    def __init__(self, policy: AnyCondition, key: str, *, blocking: bool) -> None:
        self.run, self.key, self._is_blocking = DrivenRun(policy, self.kind, blocking=blocking), key, blocking
        #: The names, by id, of calls whose arguments could not be parsed. No tool runs for them, but they need answers.
        self.invalid: dict[str, str] = {}
        #: Who made the calls of an earlier run, which a resumed run answers.
        self.earlier_source = "assistant"
        self._started = self.has_begun = False
        #: Whether it is asynchronous and has `before_model` hooks, which may wait for a model of their own.
        self.cuts_hooks = False
        #: How often the run has paused, and the calls that were open the last time.
        self._pauses, self._left_open = 0, list[str]()
        self.has_responded = False
        #: If a tool has started it, and has not been told of a stop: whether that still waits for it.
        self._parent_waits: Callable[[], bool] | None = None
        self._start_error: Exception | None = None
        self._starting = asyncio.Lock()

    @classmethod
    def of(
        cls, invocation: Invocation, owner: Hashable, policy: AnyCondition, key: str = "messages", *, blocking: bool
    ) -> Self:
        runs = invocation.attached
        found: Self = runs.get(owner) or runs.setdefault(owner, cls(policy, key, blocking=blocking))
        return found

    async def join(self, invocation: Invocation, *, begins: bool = True) -> None:
        """Start the run if it has not started, as every hook does first. Unless this `begins`, it reports no input."""
        async with self._starting:
            try:
                if not self._started:
                    self._started = True
                    await self._start(invocation)
                if begins and not (self.has_begun or self._start_error):
                    self.has_begun = True
                    response, _ = last_response(invocation.committed(self.key))
                    self.earlier_source = (response and response.name) or "assistant"
                    await self._add_answers_given_meanwhile(invocation)
                    await self.begin(invocation)
            except Exception as error:
                self._start_error = error
        if self._start_error is not None:  # at every hook and at the end, since retrying middleware may swallow it
            raise self._start_error

    async def _start(self, invocation: Invocation) -> None:
        if self._is_blocking:
            invocation.exit_stack.push(lambda _, error, __: self.run.wait(self._close(invocation, error)))
        else:
            invocation.exit_stack.push_async_exit(lambda _, error, __: self._close(invocation, error))
        # Of several policies on one graph, the first to start sees the caller's span.
        first, span = next(iter(invocation.attached.values())), current.get()
        in_other_framework = (lambda: bool(self.run.parents.live())) if span is not None and span.is_tool else None
        self._parent_waits = invocation.waiting_tool() or (in_other_framework if first is self else first._parent_waits)
        await self.run.start(inside=[outer.run for outer in invocation.attached_further_out()])
        invocation.finish_stream_if(lambda: self.run.state.error is not None)
        self.cuts_hooks = not self._is_blocking and invocation.towards_model() != "model"
        if (
            self.cuts_hooks
            or self.run.watches_http
            or is_watched(self.run)
            or self.run.parents.live()
            or self.run.parents.audience
        ):
            invocation.around_tasks(lambda node: self.around(invocation, node), self)
        if invocation.is_resumed:
            await self._resume(invocation)

    @property
    def owes_notice(self) -> bool:
        stop = self.run.last_stop
        if stop is None or stop.wrapped_up or self._parent_waits is None:
            return False
        return self._parent_waits() and not any(outer.stopped for outer in self.run.parents.live())

    def notice(self, kept: Sequence[AIMessage] = ()) -> list[AIMessage]:
        """Give the last message of a subagent without an answer. Its caller reads only that, so it repeats `kept`."""
        if not self.owes_notice:
            return []
        self._parent_waits = None
        texts = [*(str(message.text) for message in kept), stopped_subagent(str(self.run.last_stop))]
        return [AIMessage("\n\n".join(texts), response_metadata={STOPPED: "true"})]

    def stand_in(self, **fields: Any) -> AIMessage:
        """Make the message that stands where the answer of a stopped run would."""
        return AIMessage(NO_ANSWER, response_metadata={STOPPED: "true"}, **fields)

    def withheld(self, invocation: Invocation, node: str, messages: Sequence[Any]) -> list[AIMessage]:
        """Give what replaces a reply because the stop has kept `node` from checking it."""
        return []

    def watch(self, config: RunnableConfig) -> tuple[RunnableConfig, Callable[[], Sequence[object]]]:
        return config, list

    def around(self, invocation: Invocation, node: str) -> contextlib.AbstractContextManager[object]:
        """Give the block that a node runs in."""
        raise NotImplementedError

    def is_refusal(self, error: Exception) -> bool:
        return self.run.has_refused(error) or (
            isinstance(error, Interrupted) and self.cuts_hooks and self.run.check_cut()
        )

    def mend(
        self, invocation: Invocation, node: str, written: Sequence[Write], kept: Sequence[Any]
    ) -> tuple[list[Write], str | Send | None]:
        """Give the writes and the route for a node that a refusal has ended: answers to open calls, or cut replies."""
        messages = list(invocation.committed(self.key))
        for key, value in written:
            messages += (value if isinstance(value, list) else [value]) if key == self.key else []
        response, after = last_response(messages)
        calls = [*response.tool_calls, *response.invalid_tool_calls] if response else []
        answered = {getattr(message, "tool_call_id", None) for message in after}
        answers = [
            ToolMessage(self.after_refusal, tool_call_id=call["id"], name=call["name"], status="error")
            for call in calls
            if call["id"] and call["id"] not in answered
        ]
        self.invalid = {}
        added: list[BaseMessage] = [*(answers or self.withheld(invocation, node, messages) or kept)]
        if (target := self.way_out(invocation, node)) == END:
            added += self.notice(kept)
        return [(self.key, added)] if added else [], target

    def way_out(self, invocation: Invocation, node: str) -> str | Send | None:
        """Say where to go from a node that a refusal has ended."""
        raise NotImplementedError

    async def _resume(self, invocation: Invocation) -> None:
        states: dict[str, str] = {}
        async with contextlib.aclosing(invocation.kept_since_input(blocking=self._is_blocking)) as checkpoints:
            async for kept in checkpoints:
                # A checkpoint has several if the same step has paused again, or the graph has several policies.
                for pause in sorted(kept, key=lambda pause: pause["number"], reverse=True):
                    if pause["number"] > self._pauses:
                        self._pauses, self._left_open = pause["number"], pause["open"]
                    if self._latest_said(invocation) not in (None, pause["said"]):
                        self._left_open = []
                        return  # a new message from the user is a new run
                    states = {**pause["states"], **states}
                if self.run.pauses.own_key(states) is not None:
                    break
        history = invocation.committed(self.key)
        if states:
            await self.run.resume(states)
        elif invocation.goes_on_where_it_was and self._latest_said(invocation) is None and last_response(history)[0]:
            await recount(self.run, history)

    async def _add_answers_given_meanwhile(self, invocation: Invocation) -> None:
        """Report the tool results that were added during a pause, as by `update_state`, which passes no hook."""
        _, after = last_response(invocation.committed(self.key))
        answers = [one for one in after if isinstance(one, ToolMessage) and one.tool_call_id in self._left_open]
        for answer in answers:
            self.expect(answer.tool_call_id, answer.name)
        await self.add_results(answers)

    async def _pause(self, invocation: Invocation) -> None:
        states: dict[str, str] = {}
        about = {"number": self._pauses + 1, "open": [call.id for call in self.run.turns.unanswered]}
        await self.run.pause(states)
        invocation.keep_with_checkpoint({**about, "said": self._latest_said(invocation), "states": states})

    def _latest_said(self, invocation: Invocation) -> str | None:
        """Stands for the human message that the state ends with, if it does."""
        messages = invocation.committed(self.key)
        last = messages[-1] if messages else None
        return (last.id or str(len(messages))) if isinstance(last, HumanMessage) else None

    async def begin(self, invocation: Invocation) -> None:
        """Report the input."""
        raise NotImplementedError

    async def catch_up(self, messages: Sequence[Any]) -> None:
        """Report what the state has gained that no hook has reported."""
        raise NotImplementedError

    async def _close(self, invocation: Invocation, error: BaseException | None) -> None:
        failed = True
        try:
            # An interrupt, or a handoff to the parent graph, leaves as an exception too.
            # So does a stream whose reader leaves at the interrupt.
            is_paused = isinstance(error, GraphInterrupt) or (
                isinstance(error, GeneratorExit) and invocation.is_interrupted
            )
            if error is None or is_paused or isinstance(error, GraphBubbleUp):
                if self._start_error is not None:
                    raise self._start_error
                await self.catch_up(invocation.committed(self.key))
                if is_paused:
                    await self._pause(invocation)
                failed = False
        finally:
            # After a handoff, a block's last call is the next agent's to make.
            await self.run.close(failed=failed, leaves_answer=isinstance(error, ParentCommand))

    def is_cut(self) -> bool:
        return self.run.state.is_closed or self.run.check_cut()  # sibling tasks can outlive an invocation that failed

    async def add_input(self, messages: Sequence[BaseMessage]) -> None:
        """Whatever precedes the last human message is history."""
        said = [message for message in last_response(messages)[1] if isinstance(message, HumanMessage)]
        await self.run.add_task(str(said[-1].text) if said else "")

    async def add_response(self, message: AIMessage, call: Call | None) -> None:
        """Report a response. Without a `call`, no hook saw it made."""
        self.note_invalid_calls(message)
        self.has_responded = True
        details, usage = message.response_metadata, _usage_of(message)
        if call is None:
            call = self.run.meter.call_behind(message, usage, made_inside=False)
        elif call.reported_to:  # a run further in may have taken it for another, such as that of a middleware's agent
            call = self.run.meter.call_behind(message, usage)
        call.attach(message)
        # That is how LangChain marks a hit of its cache. What was kept of a cut reply is no call of its own.
        call.is_free = dict(message.usage_metadata or {}).get("total_cost") == 0 or (CUT in details and not usage)
        if call.cut_text is not None:
            details[CUT] = "true"
        await self.run.add_response(
            str(message.text),
            tool_calls=[
                FunctionCall(tool["id"] or "", json.dumps(tool["args"], ensure_ascii=False, default=str), tool["name"])
                for tool in message.tool_calls
            ],
            usage=usage,
            model=details.get("model_name") or details.get("model"),
            source=message.name or "assistant",
            thought=reasoning_of(message),
            call=call,
        )

    def may_start(self, response: AIMessage | None, call: ToolCall) -> bool:
        key, source = (response.id if response else None, call["id"]), (response and response.name) or "assistant"
        return self.run.may_start_tool(call["name"], source, key, is_resumed=call["id"] in self.left_open)

    @property
    def left_open(self) -> list[str]:
        """The ids of the calls that this run has paused before or in."""
        return [] if self.has_responded else self._left_open

    def note_invalid_calls(self, message: AIMessage) -> None:
        self.invalid = {call["id"]: call["name"] or "" for call in message.invalid_tool_calls if call["id"]}

    def expect(self, call_id: str | None, name: str | None) -> None:
        self.run.turns.expect(call_id or "", name or "", self.earlier_source)

    async def add_results(self, messages: Iterable[object], *, failed: bool = False) -> None:
        for message in messages:
            if isinstance(message, ToolMessage):
                is_error = failed or message.status == "error"
                await self.run.add_tool_result(message.tool_call_id, _result_text(message), is_error=is_error)

    async def refuse_unanswered(self) -> list[ToolMessage]:
        names, self.invalid = {call.id: call.name for call in self.run.turns.unanswered} | self.invalid, {}
        refusals = [ToolMessage(NOT_RUN, tool_call_id=key, name=name, status="error") for key, name in names.items()]
        await self.add_results(refusals)
        return refusals


def _usage_of(message: AIMessage) -> RequestUsage | None:
    blocks = () if isinstance(message.content, str) else message.content_blocks
    return langchains_usage(message.usage_metadata, message.response_metadata, blocks)


def _result_text(message: ToolMessage) -> str:
    blocks = [block for block in message.content if isinstance(block, dict)] if type(message.content) is list else []
    # LangChain gives each block a random id.
    return with_attachments(str(message.text), ({**block, "id": ""} for block in blocks if block.get("type") != "text"))


def last_response(messages: Sequence[BaseMessage]) -> tuple[AIMessage | None, Sequence[BaseMessage]]:
    """Give the last response, and the messages after it."""
    for index in reversed(range(len(messages))):
        if isinstance(response := messages[index], AIMessage):
            return response, messages[index + 1 :]
    return None, messages


def open_calls(messages: Sequence[BaseMessage]) -> list[ToolCall]:
    """List the calls of the last response that have no result."""
    response, after = last_response(messages)
    answered = {getattr(message, "tool_call_id", None) for message in after}
    return [call for call in response.tool_calls if call["id"] not in answered] if response else []
