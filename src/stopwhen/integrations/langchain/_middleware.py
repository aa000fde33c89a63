"""The middleware for an agent from `create_agent`. Each hook comes twice, for `ainvoke` and for `invoke`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from ..._compat import AnyCondition
from ..._run._coverage import needs_of, warn_of_idle_conditions, warn_of_late_limits
from ..._run._interrupt import Interrupted
from ..._run._state import Role
from ..._validate import condition as checked
from ._agent_run import AgentRun, ToolResult
from ._internals import RUNS, Invocation, is_innermost
from ._replies import ReplyWatcher
from ._requests import steered


class TerminationMiddleware(AgentMiddleware[Any, Any, Any]):
    """Ends each run of an agent from `create_agent` gracefully when the run's own copy of `policy` fires.

    List it first in `middleware`, so that a deadline cuts the waits of retrying middleware too. An agent takes only
    one, so combine policies with `|`. Read why a run stopped from a `RunHandle`.

    A run that is stopped without an answer ends on an `AIMessage` with `response_metadata["stopwhen_stopped"]`, and its
    `structured_response` is None. A reply that was cut keeps its text, and has `response_metadata["stopwhen_cut"]`.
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
        """Make the agent's model call if the policy allows one. A deadline or a button cancels it."""
        invocation, agent = self._find_run(get_config(), blocking=False)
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
        """Make the agent's model call if the policy allows one. A deadline or a button cuts it only in HTTP."""
        invocation, agent = self._find_run(get_config(), blocking=True)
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
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        """Run a tool, or give an error result if a cap or the stop refuses or cuts it."""
        invocation, agent = self._find_run(request.runtime.config, blocking=False)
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

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]) -> ToolResult:
        """Run a tool, or give an error result if a cap or the stop refuses it. A running tool is not cut."""
        invocation, agent = self._find_run(request.runtime.config, blocking=True)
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

    def _find_run(self, config: RunnableConfig, *, blocking: bool) -> tuple[Invocation, AgentRun]:
        invocation = Invocation(config)
        return invocation, AgentRun.of(invocation, id(self), self._policy, blocking=blocking)


class _EarlyStart(TerminationMiddleware):
    """Starts the run before other middleware's hooks, whose model calls and time count too.

    That costs a graph node, and so a step of `recursion_limit`. Any other run starts at its first model or tool call,
    as does one that resumes from an interrupt, and until then a button does not cut.
    """

    @property
    def name(self) -> str:
        return TerminationMiddleware.__name__

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        invocation, agent = self._find_run(get_config(), blocking=False)
        invocation.hide_node()
        await agent.join(invocation, begins=False)

    def before_agent(self, state: Any, runtime: Any) -> None:
        invocation, agent = self._find_run(get_config(), blocking=True)
        invocation.hide_node()
        agent.run.wait(agent.join(invocation, begins=False))
