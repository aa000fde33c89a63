"""One `Run` for each invocation of a graph, and LangChain's messages in its terms."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Coroutine, Hashable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, InvalidToolCall, ToolCall, ToolMessage
from langgraph.errors import GraphBubbleUp

from ..._compat import AnyCondition, FunctionCall, RequestUsage, TextMessage
from ..._run._blocking import Blocking
from ..._run._responses import NOT_RUN, with_attachments
from ..._run._run import DrivenRun
from ._internals import Invocation

_Result = TypeVar("_Result")


class GraphRun:
    """Starts at the first hook of an invocation and ends with it. Synchronous hooks pass its steps to `wait`."""

    def __init__(self, policy: AnyCondition, key: str) -> None:
        self.run = DrivenRun(policy)
        self.key = key
        #: The name of each tool call that has no result yet, by id.
        self.pending: dict[str, str] = {}
        #: The same for calls whose arguments could not be parsed. No tool runs for them, but they need an answer too.
        self.invalid: dict[str, str] = {}
        #: Sibling tasks can outlive an invocation that failed.
        self.closed = False
        self._answered: set[str] = set()
        #: Who made the calls of an earlier run, which a resumed run answers.
        self._earlier_source = "assistant"
        self._started = False
        self._start_error: Exception | None = None
        self._blocking: Blocking | None = None
        self._thread_lock, self._task_lock = threading.Lock(), asyncio.Lock()

    @classmethod
    def _find(cls, invocation: Invocation, owner: Hashable, policy: AnyCondition, key: str) -> Self:
        attached = invocation.attached
        found: Self = attached.get(owner) or attached.setdefault(owner, cls(policy, key))
        return found

    @classmethod
    async def of(cls, invocation: Invocation, owner: Hashable, policy: AnyCondition, key: str = "messages") -> Self:
        self = cls._find(invocation, owner, policy, key)
        async with self._task_lock:
            if not self._started:
                self._started = True
                stack = invocation.exit_stack
                assert isinstance(stack, AsyncExitStack)

                async def close(kind: object, error: BaseException | None, traceback: object) -> None:
                    await self._close(invocation, error)

                stack.push_async_exit(close)
                try:
                    await self.run.__aenter__()
                    await self._begin(invocation)
                except Exception as error:
                    self._start_error = error
        return self._unless_failed()

    @classmethod
    def blocking(cls, invocation: Invocation, owner: Hashable, policy: AnyCondition, key: str = "messages") -> Self:
        self = cls._find(invocation, owner, policy, key)
        with self._thread_lock:
            if not self._started:
                self._started = True

                def close(kind: object, error: BaseException | None, traceback: object) -> None:
                    if self._blocking is not None:
                        self.wait(self._close(invocation, error))
                    elif error is None:
                        self._unless_failed()

                invocation.exit_stack.push(close)
                try:
                    self._blocking = Blocking(self.run)
                    self.wait(self._begin(invocation))
                except Exception as error:
                    self._start_error = error
        return self._unless_failed()

    def _unless_failed(self) -> Self:
        # Raised at every hook and at the end, since retrying middleware may swallow it.
        if self._start_error is not None:
            raise self._start_error
        return self

    def wait(self, step: Coroutine[Any, Any, _Result]) -> _Result:
        assert self._blocking is not None
        return self._blocking.wait(step)

    async def _begin(self, invocation: Invocation) -> None:
        self._earlier_source = _last_responder(invocation.committed(self.key))
        invocation.finish_stream_if(lambda: self.run.stopped and self.run.last_stop is None)
        await self.begin(invocation)

    async def begin(self, invocation: Invocation) -> None:
        """Report the input."""
        raise NotImplementedError

    async def catch_up(self, messages: Sequence[Any]) -> None:
        """Report what the state has gained that no hook has reported."""
        raise NotImplementedError

    async def _close(self, invocation: Invocation, error: BaseException | None) -> None:
        # An interrupt, or a handoff to the parent graph, leaves as an exception too.
        failed = error is not None and not isinstance(error, GraphBubbleUp)
        try:
            if not failed:
                self._unless_failed()
                await self.catch_up(invocation.committed(self.key))
        except BaseException:
            failed = True
            raise
        finally:
            self.closed = True
            await self.run._close(failed=failed)

    async def may_continue(self) -> bool:
        self.pending.clear()
        return await self.run.may_continue()

    def is_interrupted(self) -> bool:
        return self.closed or self.run._running().is_interrupted()

    async def add_input(self, messages: Sequence[BaseMessage]) -> None:
        """Whatever precedes the last human message is history."""
        said = [message for message in after_last_response(messages) if isinstance(message, HumanMessage)]
        await self.run.add_messages([TextMessage(source="user", content=str(said[-1].text) if said else "")])

    async def add_response(self, message: AIMessage) -> None:
        calls = [
            FunctionCall(call["id"] or "", json.dumps(call["args"], ensure_ascii=False, default=str), call["name"])
            for call in message.tool_calls
        ]
        self.pending, self._answered = {call.id: call.name for call in calls}, set()
        self.invalid = names_by_id(message.invalid_tool_calls)
        usage, details = message.usage_metadata, message.response_metadata
        await self.run.add_response(
            str(message.text),
            tool_calls=calls,
            usage=RequestUsage(usage.get("input_tokens", 0), usage.get("output_tokens", 0)) if usage else None,
            model=details.get("model_name") or details.get("model"),
            source=message.name or "assistant",
            thought=_reasoning(message),
        )

    def expect(self, call_id: str, name: str) -> None:
        """A resumed run answers calls that an earlier run requested."""
        if call_id not in self._answered and call_id not in self.pending:
            self.pending[call_id] = name

    async def add_results(self, messages: Iterable[object], *, failed: bool = False) -> None:
        """Report those of `messages` that answer a pending call."""
        for message in messages:
            if isinstance(message, ToolMessage) and message.tool_call_id in self.pending and not self.closed:
                name = self.pending.pop(message.tool_call_id)
                self._answered.add(message.tool_call_id)
                is_error = failed or message.status == "error"
                await self.run.add_tool_result(
                    message.tool_call_id,
                    _result_text(message),
                    is_error=is_error,
                    name=name,
                    source=self._earlier_source,
                )

    async def refuse_pending(self) -> list[ToolMessage]:
        refusals = [refusal(call_id, name) for call_id, name in (self.pending | self.invalid).items()]
        self.invalid = {}
        await self.add_results(refusals)
        return refusals


def _result_text(message: ToolMessage) -> str:
    blocks = [block for block in message.content if isinstance(block, dict)] if type(message.content) is list else []
    # LangChain gives each block a random id.
    return with_attachments(str(message.text), ({**block, "id": ""} for block in blocks if block.get("type") != "text"))


def refusal(call_id: str, name: str, result: str = NOT_RUN) -> ToolMessage:
    return ToolMessage(result, tool_call_id=call_id, name=name, status="error")


def names_by_id(calls: Iterable[ToolCall | InvalidToolCall]) -> dict[str, str]:
    return {call["id"]: call["name"] or "" for call in calls if call["id"]}


def after_last_response(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    start = len(messages)
    while start and not isinstance(messages[start - 1], AIMessage):
        start -= 1
    return messages[start:]


def _last_responder(messages: Sequence[BaseMessage]) -> str:
    return next((message.name for message in reversed(messages) if isinstance(message, AIMessage)), None) or "assistant"


def _reasoning(message: AIMessage) -> str | None:
    if isinstance(message.content, str) and not message.additional_kwargs:
        return None
    return "".join(block.get("reasoning", "") for block in message.content_blocks if block["type"] == "reasoning")
