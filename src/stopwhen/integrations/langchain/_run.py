"""What the runs of an agent and of a graph's edges have in common: their start, their pauses and their end."""

from __future__ import annotations

import asyncio
import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Send

from ..._compat import AnyCondition, FunctionCall
from ..._ledger._calls import Call
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import CUT, NOT_RUN, stopped_subagent
from ..._run._span import current
from ..._run._state import Kind
from ..._run._streams import is_watched
from .._recounting import recount
from ._internals import Invocation, Write
from ._messages import failure, last_response, latest_results, reasoning_of, result_text, stand_in, usage_of


class GraphRun(ABC):
    """A run that starts at the first hook of a graph's invocation, and ends with that invocation.

    Its steps are coroutines, which synchronous hooks pass to `run.wait`. `key` names the messages in the state.
    """

    #: The result of a tool call that is open when a refusal ends a node.
    after_refusal = NOT_RUN
    kind = Kind.DRIVER

    def __init__(self, policy: AnyCondition, key: str, *, blocking: bool) -> None:
        self.run, self.key, self._is_blocking = DrivenRun(policy, self.kind, blocking=blocking), key, blocking
        #: The names, by id, of calls whose arguments could not be parsed. No tool runs for them, but they need answers.
        self.invalid_calls: dict[str, str] = {}
        #: Who made the calls of an earlier run, which a resumed run answers.
        self.earlier_source = "assistant"
        self._started = self._has_begun = False
        #: Whether it is asynchronous and has `before_model` hooks, which may wait for a model of their own.
        self.cuts_hooks = False
        #: How often the run has paused, and the calls that were open the last time.
        self._pauses, self._left_open = 0, list[str]()
        self.has_responded = False
        #: Says whether the tool that has started this run still waits for it. None once the tool is told of a stop.
        self._parent_waits: Callable[[], bool] | None = None
        self._start_error: Exception | None = None
        self._starting = asyncio.Lock()

    @classmethod
    def of(
        cls, invocation: Invocation, owner: Hashable, policy: AnyCondition, key: str = "messages", *, blocking: bool
    ) -> Self:
        """Give the invocation's run that belongs to `owner`, and make it if this is the first hook to ask."""
        runs = invocation.attached
        found: Self = runs.get(owner) or runs.setdefault(owner, cls(policy, key, blocking=blocking))
        return found

    @abstractmethod
    async def begin(self, invocation: Invocation) -> None:
        """Report the input."""

    @abstractmethod
    async def catch_up(self, messages: Sequence[Any]) -> None:
        """Report what the state has gained that no hook has reported."""

    @abstractmethod
    def around(self, invocation: Invocation, node: str) -> contextlib.AbstractContextManager[object]:
        """Give the block that a node runs in."""

    @abstractmethod
    def route_after_refusal(self, invocation: Invocation, node: str) -> str | Send | None:
        """Say where to go from a node that a refusal has ended."""

    # Its start and its end.

    async def join(self, invocation: Invocation, *, begins: bool = True) -> None:
        """Start the run if it has not started, as every hook does first. With `begins`, also report the input once."""
        async with self._starting:
            try:
                if not self._started:
                    self._started = True
                    await self._start(invocation)
                if begins and not (self._has_begun or self._start_error):
                    self._has_begun = True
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
        is_nested = self.run.parents.live() or self.run.parents.audience
        if is_nested or self.cuts_hooks or self.run.watches_http or is_watched(self.run):
            invocation.around_tasks(lambda node: self.around(invocation, node), self)
        if invocation.is_resumed:
            await self._resume(invocation)

    async def _close(self, invocation: Invocation, error: BaseException | None) -> None:
        """Close the run as the invocation ends with `error` or None, and save its state if that is a pause."""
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

    # What a stop leaves.

    @property
    def owes_notice(self) -> bool:
        """Whether the run is a subagent that was stopped without an answer, and its parent goes on."""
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
        return [stand_in("\n\n".join(texts))]

    def withheld(self, invocation: Invocation, node: str, messages: Sequence[Any]) -> list[AIMessage]:
        """Give what replaces a reply because the stop has kept `node` from checking it."""
        return []

    def watch(self, config: RunnableConfig) -> tuple[RunnableConfig, Callable[[], Sequence[object]]]:
        """Give a task's config, and a way to get the messages that a refusal leaves of its reply."""
        return config, list

    def is_refusal(self, error: Exception) -> bool:
        """Say whether a node's error is the stop's doing."""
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
            failure(self.after_refusal, call["id"], call["name"])
            for call in calls
            if call["id"] and call["id"] not in answered
        ]
        self.invalid_calls = {}
        added: list[BaseMessage] = [*(answers or self.withheld(invocation, node, messages) or kept)]
        if (target := self.route_after_refusal(invocation, node)) == END:
            added += self.notice(kept)
        return [(self.key, added)] if added else [], target

    # Pauses.

    async def _resume(self, invocation: Invocation) -> None:
        """Restore the state that the latest pause has saved. Without one, count the run's earlier turns again."""
        states: dict[str, str] = {}
        async with contextlib.aclosing(invocation.kept_since_input(blocking=self._is_blocking)) as checkpoints:
            async for kept in checkpoints:
                # A checkpoint has several if the same step has paused again, or the graph has several policies.
                for pause in sorted(kept, key=lambda pause: pause["number"], reverse=True):
                    if pause["number"] > self._pauses:
                        self._pauses, self._left_open = pause["number"], pause["open"]
                    if self._new_message_id(invocation) not in (None, pause["said"]):
                        self._left_open = []
                        return  # a new message from the user is a new run
                    states = {**pause["states"], **states}
                if self.run.pauses.own_key(states) is not None:
                    break
        history = invocation.committed(self.key)
        if states:
            await self.run.resume(states)
        elif invocation.goes_on_where_it_was and self._new_message_id(invocation) is None and last_response(history)[0]:
            await recount(self.run, history)

    async def _add_answers_given_meanwhile(self, invocation: Invocation) -> None:
        """Report the tool results that were added during a pause, as by `update_state`, which passes no hook."""
        answers = [one for one in latest_results(invocation.committed(self.key)) if one.tool_call_id in self._left_open]
        for answer in answers:
            self.expect(answer.tool_call_id, answer.name)
        await self.add_results(answers)

    async def _pause(self, invocation: Invocation) -> None:
        """Save the run's state and its open calls with the checkpoint."""
        states: dict[str, str] = {}
        about = {"number": self._pauses + 1, "open": [call.id for call in self.run.turns.unanswered]}
        await self.run.pause(states)
        invocation.keep_with_checkpoint({**about, "said": self._new_message_id(invocation), "states": states})

    def _new_message_id(self, invocation: Invocation) -> str | None:
        """Identify the human message that the state ends with, or give None if it ends with another."""
        messages = invocation.committed(self.key)
        last = messages[-1] if messages else None
        return (last.id or str(len(messages))) if isinstance(last, HumanMessage) else None

    # Messages and tool calls.

    def is_cut(self) -> bool:
        return self.run.state.is_closed or self.run.check_cut()  # sibling tasks can outlive an invocation that failed

    async def add_input(self, messages: Sequence[BaseMessage]) -> None:
        """Report the last human message as the task. Whatever precedes it is history."""
        said = [message for message in last_response(messages)[1] if isinstance(message, HumanMessage)]
        await self.run.add_task(str(said[-1].text) if said else "")

    async def add_response(self, message: AIMessage, call: Call | None) -> None:
        """Report a response. Without a `call`, no hook saw it made."""
        self.note_invalid_calls(message)
        self.has_responded = True
        details, usage = message.response_metadata, usage_of(message)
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
        """Say whether the hard caps have room for one of a response's calls."""
        key, source = (response.id if response else None, call["id"]), (response and response.name) or "assistant"
        return self.run.may_start_tool(call["name"], source, key, is_resumed=call["id"] in self.left_open)

    @property
    def left_open(self) -> list[str]:
        """The ids of the calls that this run has paused before or in."""
        return [] if self.has_responded else self._left_open

    def note_invalid_calls(self, message: AIMessage) -> None:
        self.invalid_calls = {call["id"]: call["name"] or "" for call in message.invalid_tool_calls if call["id"]}

    def expect(self, call_id: str | None, name: str | None) -> None:
        """Expect a result for a call that an earlier run has made."""
        self.run.turns.expect(call_id or "", name or "", self.earlier_source)

    async def add_results(self, messages: Iterable[object], *, failed: bool = False) -> None:
        for message in messages:
            if isinstance(message, ToolMessage):
                is_error = failed or message.status == "error"
                await self.run.add_tool_result(message.tool_call_id, result_text(message), is_error=is_error)

    async def refuse_unanswered(self) -> list[ToolMessage]:
        """Answer the open and the invalid calls as not run, and give those answers."""
        names, self.invalid_calls = {call.id: call.name for call in self.run.turns.unanswered} | self.invalid_calls, {}
        refusals = [failure(NOT_RUN, call_id, name) for call_id, name in names.items()]
        await self.add_results(refusals)
        return refusals
