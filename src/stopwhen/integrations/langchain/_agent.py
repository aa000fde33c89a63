"""The hooks for an agent from `create_agent`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.types import Command, Send

from ..._compat import AnyCondition
from ..._run._coverage import warn_of_late_limits
from ..._run._responses import INTERRUPTED, NOT_RUN
from ..._run._run import Interrupted, unfinished_result
from ..._validate import condition as checked
from ._internals import Invocation
from ._run import GraphRun, after_last_response, refusal

_ToolResult = ToolMessage | Command[Any]


class TerminationMiddleware(AgentMiddleware[Any, Any, Any]):
    """Ends each run of an agent when its own copy of `policy` fires. List it first in `middleware`.

    A run that is stopped before its `response_format` is met has `structured_response` None.
    """

    def __init__(self, policy: AnyCondition) -> None:
        super().__init__()
        self._policy = checked("policy", policy)
        warn_of_late_limits(policy)

    async def _run(self, config: RunnableConfig) -> _AgentRun:
        return await _AgentRun.of(Invocation(config), id(self), self._policy)

    def _blocking_run(self, config: RunnableConfig) -> _AgentRun:
        return _AgentRun.blocking(Invocation(config), id(self), self._policy)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        run = await self._run(get_config())
        if not await run.may_call_model(request):
            return run.no_response()
        try:
            response = await run.run.call(handler, request)
        except Interrupted:
            if not run.run.stopped:
                raise
            return run.no_response()
        return await run.after_model(response)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        run = self._blocking_run(get_config())
        if not run.wait(run.may_call_model(request)):
            return run.no_response()
        return run.wait(run.after_model(handler(request)))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_ToolResult]]
    ) -> _ToolResult:
        run = await self._run(request.runtime.config)
        call = request.tool_call["id"] or "", request.tool_call["name"]
        try:
            result = await run.run.call(handler, request) if await run.may_call_tool(*call) else _refuse(request)
        except Interrupted as error:
            if not run.run.stopped:
                raise
            result = _refuse(request, unfinished_result(error))
        await run.after_tool(request, result)
        return result

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _ToolResult]
    ) -> _ToolResult:
        run = self._blocking_run(request.runtime.config)
        call = request.tool_call["id"] or "", request.tool_call["name"]
        result = handler(request) if run.wait(run.may_call_tool(*call)) else _refuse(request)
        run.wait(run.after_tool(request, result))
        return result


class _AgentRun(GraphRun):
    #: `after_model` hooks would act on calls that have been answered, for example by asking to approve them.
    _skips_after_model = False

    async def begin(self, invocation: Invocation) -> None:
        invocation.leave_agent_when(lambda: self.run.stopped, self._take_skip)
        messages = invocation.committed(self.key)
        if not invocation.is_resumed:
            await self.add_input(messages)
        elif invocation.answers_interrupt:
            # A reviewer's rejections reach no tool hook.
            for message in after_last_response(messages):
                if isinstance(message, ToolMessage):
                    self.expect(message.tool_call_id, message.name or "")
            await self.catch_up(messages)

    def _take_skip(self) -> bool:
        skips, self._skips_after_model = self._skips_after_model, False
        return skips

    async def catch_up(self, messages: Sequence[Any]) -> None:
        # Other middleware can answer a call in the tool's place.
        if self.pending:
            await self.add_results(after_last_response(messages))

    async def may_call_model(self, request: ModelRequest[Any]) -> bool:
        if self.closed:
            return False
        await self.catch_up(request.state["messages"])
        return await self.may_continue()

    def no_response(self) -> ModelResponse[Any]:
        self._skips_after_model = True
        return ModelResponse(result=[])

    async def after_model(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        if self.closed:
            return response
        for message in response.result:
            if isinstance(message, AIMessage):
                await self.add_response(message)
        # LangChain answers a call of the `response_format` tool itself, and does not mark a failure as one.
        for message in response.result:
            if isinstance(message, ToolMessage) and response.structured_response is not None:
                self.run.accept_output(message.tool_call_id)
        await self.add_results(response.result, failed=response.structured_response is None)
        if self.pending and self.is_interrupted():
            # Answered here, so that an interrupt and its resumption cannot run them after all.
            self._skips_after_model = True
            return ModelResponse([*response.result, *await self.refuse_pending()], response.structured_response)
        return response

    async def may_call_tool(self, call_id: str, name: str) -> bool:
        self.expect(call_id, name)
        return not self.is_interrupted()

    async def after_tool(self, request: ToolCallRequest, result: object) -> None:
        call_id = request.tool_call["id"] or ""
        messages: list[Any] = []
        for part in result if isinstance(result, list) else [result]:
            if isinstance(part, Command):
                messages += _messages_in(part)
                self._note_handoff(call_id, part)
            else:
                messages.append(part)
        # A command may carry the whole history, in which an id can recur.
        own = [message for message in messages if getattr(message, "tool_call_id", None) == call_id]
        await self.add_results(own[-1:])
        if self.invalid and self.run.stopped and not self.pending:  # the next model step would have answered them
            Invocation(request.runtime.config).write(self.key, await self.refuse_pending())

    def _note_handoff(self, call_id: str, command: Command[Any]) -> None:
        targets = [command.goto] if isinstance(command.goto, str | Send) else command.goto
        if command.graph == Command.PARENT and targets:
            for response in self.run._open:
                if any(call.id == call_id for call in response.unanswered):
                    response.handoff_to = targets[0].node if isinstance(targets[0], Send) else str(targets[0])


def _refuse(request: ToolCallRequest, result: str = NOT_RUN) -> ToolMessage:
    if Invocation(request.runtime.config).task_was_paused:  # the tool has run as far as its `interrupt()`
        result = INTERRUPTED
    return refusal(request.tool_call["id"] or "", request.tool_call["name"], result)


def _messages_in(command: Command[Any]) -> list[Any]:
    update = command.update
    messages = update.get("messages") if isinstance(update, Mapping) else getattr(update, "messages", None)
    return convert_to_messages(messages) if isinstance(messages, list) else [messages]
