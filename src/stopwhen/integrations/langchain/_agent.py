"""The hooks for an agent from `create_agent`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.agents.structured_output import StructuredOutputError
from langchain_core.messages import AIMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.config import get_config
from langgraph.types import Command, Send

from ..._compat import AnyCondition
from ..._ledger._calls import Call
from ..._run._coverage import needs_of, warn_of_idle_conditions, warn_of_late_limits
from ..._run._interrupt import Interrupted
from ..._run._responses import INTERRUPTED
from ..._run._span import Span
from ..._run._state import Role
from ..._run._streams import is_watched
from ..._validate import condition as checked
from ._internals import RUNS, Invocation, is_innermost, value_at
from ._replies import ReplyWatcher
from ._requests import steered
from ._run import STOPPED, GraphRun, last_response, open_calls

_ToolResult = ToolMessage | Command[Any]
#: The roles of the model calls in other middleware's hooks.
_ROLES = {"before_model": Role.HOOK, "after_model": Role.CHECK, "after_agent": Role.CHECK}


class TerminationMiddleware(AgentMiddleware[Any, Any, Any]):
    """Ends each run of an agent when its own copy of `policy` fires. List it first in `middleware`.

    A run that is stopped before its `response_format` is met has `structured_response` None.
    """

    def __init__(self, policy: AnyCondition) -> None:
        super().__init__()
        self._policy = checked("policy", policy)
        RUNS.require()
        warn_of_late_limits(policy)
        warn_of_idle_conditions(policy, "a LangChain agent")
        needs = needs_of(policy)
        if (needs.limits_spend or needs.has_clock) and type(self) is TerminationMiddleware:
            self.__class__ = _EarlyStart  # LangChain looks for hooks on the class

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        agent = _AgentRun.of(invocation := Invocation(get_config()), id(self), self._policy, blocking=False)
        if not await agent.may_call_model(invocation, request):
            return agent.no_response()
        watcher = ReplyWatcher(agent.run)
        try:
            with agent.run.model_call(Role.OWN) as span, watcher.watching(span, request.messages):
                response = await handler(steered(request, agent.run, span.call))
        except Exception as error:
            if not await agent.was_cut_off(error, watcher):
                raise
            return agent.no_response(watcher.kept() if is_innermost(handler) else ())
        return await agent.after_model(request, response, span.call)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        agent = _AgentRun.of(invocation := Invocation(get_config()), id(self), self._policy, blocking=True)
        if not agent.run.wait(agent.may_call_model(invocation, request)):
            return agent.no_response()
        watcher = ReplyWatcher(agent.run)
        try:
            with agent.run.model_call(Role.OWN, cuttable=False) as span, watcher.watching(span, request.messages):
                response = handler(steered(request, agent.run, span.call))
        except Exception as error:
            if not agent.run.wait(agent.was_cut_off(error, watcher)):
                raise
            return agent.no_response(watcher.kept() if is_innermost(handler) else ())
        return agent.run.wait(agent.after_model(request, response, span.call))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_ToolResult]]
    ) -> _ToolResult:
        agent = _AgentRun.of(invocation := Invocation(request.runtime.config), id(self), self._policy, blocking=False)
        call_id = await agent.before_tool(invocation, request)
        try:
            if agent.has_room_for(invocation, request.tool_call):
                with agent.run.tool_call(call_id):
                    result = await handler(request)
            else:
                result = agent.refuse(invocation, request)
        except Interrupted:
            if not agent.run.is_ending:
                raise
            result = agent.refuse(invocation, request)
        await agent.after_tool(call_id, result)
        return result

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _ToolResult]
    ) -> _ToolResult:
        agent = _AgentRun.of(invocation := Invocation(request.runtime.config), id(self), self._policy, blocking=True)
        call_id = agent.run.wait(agent.before_tool(invocation, request))
        try:
            if agent.run.wait(agent.may_call_tool(invocation, request.tool_call)):
                with agent.run.tool_call(call_id, cuttable=False):
                    result = handler(request)
            else:
                result = agent.refuse(invocation, request)
        except Interrupted:
            if not (agent.run.is_ending or agent.run.state.is_closed):
                raise
            result = agent.refuse(invocation, request)
        agent.from_workers.append((call_id, result))
        return result


class _EarlyStart(TerminationMiddleware):
    """Starts the run before other middleware's hooks, whose model calls and time count too. That costs a node."""

    @property
    def name(self) -> str:
        return TerminationMiddleware.__name__

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        agent = _AgentRun.of(invocation := Invocation(get_config()), id(self), self._policy, blocking=False)
        invocation.hide_node()
        await agent.join(invocation, begins=False)

    def before_agent(self, state: Any, runtime: Any) -> None:
        agent = _AgentRun.of(invocation := Invocation(get_config()), id(self), self._policy, blocking=True)
        invocation.hide_node()
        agent.run.wait(agent.join(invocation, begins=False))


class _AgentRun(GraphRun):
    def __init__(self, policy: AnyCondition, key: str, *, blocking: bool) -> None:
        super().__init__(policy, key, blocking=blocking)
        #: Results of this step's synchronous tools. They wait for the caller's thread, where plain conditions belong.
        self.from_workers: list[tuple[str, _ToolResult]] = []
        #: `after_model` hooks would act on calls that have been answered, for example by asking to approve them.
        self._skips_after_model = self._has_last_message = self._has_refused_tool = False
        #: Whether the hard caps have room for this step's tool calls: by id until a task takes one, and then by task.
        self._room_by_id: dict[str | None, list[bool]] = {}
        self._room_by_task: dict[str, bool] = {}

    async def begin(self, invocation: Invocation) -> None:
        invocation.before_each_commit(lambda: self._end_step(invocation))
        messages = invocation.committed(self.key)
        if not invocation.is_resumed:
            await self.add_input(messages)
        elif invocation.answers_interrupt:
            # A reviewer's rejections reach no tool hook.
            for message in last_response(messages)[1]:
                if isinstance(message, ToolMessage):
                    self.expect(message.tool_call_id, message.name)
            await self.catch_up(messages)

    def _end_step(self, invocation: Invocation) -> None:
        self._room_by_id, self._room_by_task = {}, {}
        if self.from_workers:
            self.run.wait(self.catch_up(()))
        if self.run.stopped:
            # A model step answers invalid calls and gives the last message, even if it calls no model.
            target = "model" if self.invalid or self._owes_last_message else invocation.agents_exit
            invocation.divert_agent(target, at_once=self._skips_after_model)
            if target == "model":
                invocation.allow_one_more_step()
        elif self._skips_after_model and self.run.is_wrapping_up:
            invocation.divert_agent(invocation.towards_model(), at_once=True)
        if self._has_refused_tool and self.run.is_ending:  # a `return_direct` tool has no way back to the model
            invocation.go_to("model" if self.run.stopped else invocation.towards_model())
        self._skips_after_model = self._has_refused_tool = False

    def around(self, invocation: Invocation, node: str) -> Span:
        """Give the span of a node. A hook may need a model to prepare a call, or to check its reply."""
        role = _ROLES.get(node.rpartition(".")[2])
        return self.run.work(role, cuttable=self.cuts_hooks and node.endswith(".before_model"))

    def withheld(self, invocation: Invocation, node: str, messages: Sequence[Any]) -> list[AIMessage]:
        response, after = last_response(messages)
        if node == "model" and (response is None or after):  # middleware around ours has lost the step's reply
            return [self.stand_in()]
        is_check = node == "model" or _ROLES.get(node.rpartition(".")[2]) is Role.CHECK
        if not is_check or response is None or after or response.tool_calls:
            return []
        return [self.stand_in(id=response.id)] if self.has_responded else []

    def way_out(self, invocation: Invocation, node: str) -> str | None:
        if node.endswith(".after_agent"):
            return None
        if self.run.is_wrapping_up and node != "model":
            return invocation.towards_model(node)
        # The model's step calls no model now, and clears `structured_response`.
        return invocation.agents_exit if node == "model" else "model"

    async def catch_up(self, messages: Sequence[Any]) -> None:
        while self.from_workers:
            await self.after_tool(*self.from_workers.pop(0))
        if self.run.turns.unanswered:  # other middleware can answer a call in the tool's place
            await self.add_results(last_response(messages)[1])

    async def may_call_model(self, invocation: Invocation, request: ModelRequest[Any]) -> bool:
        await self.join(invocation)
        await self.catch_up(request.state["messages"])
        return await self.run.may_continue()

    async def was_cut_off(self, error: Exception, watcher: ReplyWatcher) -> bool:
        if isinstance(error, StructuredOutputError) and watcher.was_cut_short:
            await self.run.may_call_model()
        elif not isinstance(error, Interrupted):
            return False
        self.run.give_up_answer()
        return self.run.stopped

    def no_response(self, kept: Sequence[AIMessage] = ()) -> ModelResponse[Any]:
        """Stand in for a response.

        What is `kept` of a reply passes the `after_model` hooks, which may be guardrails.
        """
        self._skips_after_model, self.invalid = not kept, {}
        # A hook checks the last message, so nothing follows a cut text but for a parent, which reads only that.
        last = self.notice(kept) or ([self.stand_in()] if self._owes_last_message and not kept else [])
        self._has_last_message = self.run.stopped
        return ModelResponse(result=[*kept, *last])

    @property
    def _owes_last_message(self) -> bool:
        """Whether the run has stopped without an AI message at its end, which is where callers read the answer."""
        return self.run.last_stop is not None and not self._has_last_message

    async def after_model(
        self, request: ModelRequest[Any], response: ModelResponse[Any], call: Call | None
    ) -> ModelResponse[Any]:
        for message in response.result:
            if isinstance(message, AIMessage) and STOPPED not in message.response_metadata:
                await self.add_response(message, call)
            elif isinstance(message, ToolMessage) and response.structured_response is not None:
                self.run.accept_output(message.tool_call_id)
        # LangChain answers a call of the `response_format` tool itself, and does not mark a failure as one.
        await self.add_results(response.result, failed=response.structured_response is None)
        is_typed, (reply, _) = response.structured_response is not None, last_response(response.result)
        is_last = self.run.steerer.is_last(call)
        self.run.begin_checks()  # those of middleware that is listed before ours
        self._has_last_message = is_typed or (reply is not None and not (reply.tool_calls or self.invalid))
        if is_last and (request.response_format is not None or reply is None or STOPPED in reply.response_metadata):
            self.run.steerer.settle(is_answered=is_typed)
        elif is_typed or (reply is not None and not reply.tool_calls):
            self.run.give_up_answer()  # it has just given one
        if self.run.turns.unanswered and (self.is_cut() or self.run.state.is_urgent or (is_last and not is_typed)):
            # Answered here, so that an interrupt and its resumption cannot run them after all.
            self._skips_after_model = True
            return ModelResponse([*response.result, *await self.refuse_unanswered()], response.structured_response)
        return response

    async def before_tool(self, invocation: Invocation, request: ToolCallRequest) -> str:
        await self.join(invocation)
        self.expect(request.tool_call["id"], request.tool_call["name"])
        if is_watched(self.run):  # for a subagent without a policy. The tool gets this very config.
            request.runtime.config.update(ReplyWatcher(self.run).added_to(request.runtime.config))
        return request.tool_call["id"] or ""

    async def may_call_tool(self, invocation: Invocation, call: ToolCall) -> bool:
        return not (self.is_cut() or self.run.state.is_urgent) and self.has_room_for(invocation, call)

    def has_room_for(self, invocation: Invocation, call: ToolCall) -> bool:
        """Say whether the hard caps let a call run.

        A step's first task asks for all, so the response's order decides.
        """
        if invocation.task not in self._room_by_task:
            response, _ = last_response(messages := invocation.committed(self.key))
            if not self._room_by_task:
                # Calls that finished before a pause have no result in the state yet.
                waiting = {*(one.id for one in self.run.turns.unanswered), *self.left_open}
                for one in open_calls(messages):
                    if (one["id"] or "") in waiting:
                        self._room_by_id.setdefault(one["id"], []).append(self.may_start(response, one))
            given = self._room_by_id.get(call["id"])
            self._room_by_task[invocation.task] = given.pop(0) if given else self.may_start(response, call)
        return self._room_by_task[invocation.task]

    def refuse(self, invocation: Invocation, request: ToolCallRequest) -> ToolMessage:
        call_id, task = request.tool_call["id"] or "", request.runtime.execution_info
        self._has_refused_tool |= bool(getattr(request.tool, "return_direct", False))
        # A tool that has run as far as its `interrupt()` may have taken effect.
        result = INTERRUPTED if task and invocation.was_paused(task.task_id) else self.run.unfinished_result(call_id)
        return ToolMessage(result, tool_call_id=call_id, name=request.tool_call["name"], status="error")

    async def after_tool(self, call_id: str, result: object) -> None:
        messages: list[Any] = []
        for part in result if isinstance(result, list) else [result]:
            if isinstance(part, Command):
                update = value_at(part.update, "messages")
                messages += convert_to_messages(update) if isinstance(update, list) else [update]
                targets = [part.goto] if isinstance(part.goto, str | Send) else part.goto
                if part.graph == Command.PARENT and targets:
                    self.run.turns.hand_off(
                        call_id, targets[0].node if isinstance(targets[0], Send) else str(targets[0])
                    )
            else:
                messages.append(part)
        # A command may carry the whole history, in which an id can recur.
        own = [message for message in messages if getattr(message, "tool_call_id", None) == call_id]
        await self.add_results(own[-1:])
