"""The hooks of one OpenAI Agents SDK run. They feed the policy, and end the run when it says so."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from agents import (
    Agent,
    AgentHookContext,
    AgentsException,
    FunctionTool,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    RunItem,
    RunResultStreaming,
    RunState,
    Tool,
    TResponseInputItem,
    Usage,
)
from agents.lifecycle import RunHooksBase

from ..._compat import AnyCondition, HandoffMessage, RequestUsage
from ..._run._driven import DrivenRun
from . import _internals as internals
from ._items import Turn, as_text, field, model_name, result_text, task_of


class Stopped(AgentsException):
    """Ends the SDK's loop. It never reaches the caller."""


class _InnerUsage(Usage):
    """An inner agent's share of the run's usage, since parallel ones may have different prices."""

    def __init__(self, total: Usage) -> None:
        super().__init__()
        self.total = total
        self.calls: list[RequestUsage] = []

    def add(self, other: Usage) -> None:
        super().add(other)
        self.total.add(other)
        self.calls.append(RequestUsage(other.input_tokens, other.output_tokens))


class _ToolCall:
    """A tool call in flight."""

    def __init__(self, context: RunContextWrapper[Any], tool: Tool) -> None:
        self.tool = tool
        self._span = internals.ToolSpan()
        self._start = asyncio.get_running_loop().time()
        self.inner_agent = internals.agent_behind(tool)
        self.inner_usage: _InnerUsage | None = None
        if self.inner_agent is not None:
            # The context is this call's own, and the inner run counts into its `usage`.
            context.usage = self.inner_usage = _InnerUsage(context.usage)

    def failed(self, result: object) -> bool:
        if self._span.failed:
            return True
        # A timeout leaves no mark but its message, which the user may have chosen.
        limit = self.tool.timeout_seconds if isinstance(self.tool, FunctionTool) else None
        return (
            limit is not None and isinstance(result, str) and asyncio.get_running_loop().time() >= self._start + limit
        )


class Hooks(RunHooks[Any]):
    """A gentle stop raises `Stopped` before the next model call. A cut cancels `task`.

    It cancels only while a model or tool call is in flight, so never in a session write or an output guardrail.
    """

    def __init__(self, policy: AnyCondition, input: object, options: Mapping[str, Any], *, can_cut: bool) -> None:
        own = options.get("hooks")
        if own is not None and not isinstance(own, RunHooksBase):
            raise TypeError(f"hooks must be a RunHooks instance, got {own!r}. AgentHooks go in Agent(hooks=...).")
        self._own: RunHooks[Any] = RunHooks() if own is None else own
        self._task_text = task_of(input)
        self.run = DrivenRun(policy, on_cut=self._on_cut)
        self._config, self._can_cut = options.get("run_config"), can_cut
        self._session = options.get("session")
        self._started = asyncio.Event()
        self._in_model = False
        self._in_tools: dict[str, _ToolCall] = {}
        #: The SDK's loop once it is created, and its result if it streams.
        self.task: asyncio.Task[Any] | None = None
        self.stream: RunResultStreaming | None = None
        #: The latest response, until the next model call.
        self.turn: Turn | None = None
        self.was_cut = False
        #: The answers to the calls of `turn`, once it is cut.
        self.answers: list[RunItem] = []
        #: Set while `turn` is one that an earlier run paused for an approval.
        self.pause: internals.Pause | None = None
        if isinstance(input, RunState) and input.get_interruptions():
            pause = self.pause = internals.Pause(input)
            turn = self.turn = Turn(pause.agent, pause.response)
            turn.leave_out_answered(pause.items)
            turn.started = {call_id for call_id in turn.local if internals.has_begun(pause.context, call_id)}

    async def start(self) -> None:
        try:
            await self.run.start()
            await self.run.add_task(self._task_text)
            # No hook tells of an approved call at the provider or in an inner agent.
            if self.pause is not None and self.run.is_cut() and self.pause.is_pending:
                self._cut()
        finally:
            self._started.set()

    async def finish(self) -> None:
        """Show the policy the end of a turn that was cut, and what unfinished inner agents have spent."""
        for call in self._in_tools.values():
            await self._count_inner_agent(call)
        if self.was_cut and self.turn is not None:
            for asked in self.run.unanswered:
                _, result, failed = self.turn.outcome(asked.id)
                await self.run.add_tool_result(asked.id, result_text(result), is_error=failed)

    async def close(self, *, failed: bool) -> None:
        """Raises a condition's error, unless the run has `failed` for another reason."""
        # A tool that outlives the run reports to nobody.
        self._in_tools.clear()
        self.pause = None
        await self.run.close(failed=failed)

    async def on_agent_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        if self.turn is not None and self.pause is None and self.run.stopped and not self.run.unanswered:
            raise Stopped
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: AgentHookContext[Any], agent: Agent[Any], output: Any) -> None:
        await self._own.on_agent_end(context, agent, output)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        await self._started.wait()
        if self.stream is not None and self._session is not None:
            await internals.save_input(self.stream, self._session)
        # No hook tells of a call that was refused or had no tool. Its answer is in this request.
        for call in self.run.unanswered:
            answers = (item for item in reversed(input_items) if field(item, "call_id") == call.id)
            output = field(next(answers, None), "output")
            await self.run.add_tool_result(call.id, as_text(output or ""), is_error=True)
        self.turn = self.pause = None
        if not await self.run.may_continue():
            raise Stopped
        self._in_model = True
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        self._in_model = False
        if self.was_cut:
            raise Stopped
        turn = self.turn = Turn(agent, response)
        await self._own.on_llm_end(context, agent, response)
        await self.run.add_response(
            turn.text,
            tool_calls=turn.calls,
            usage=RequestUsage(response.usage.input_tokens, response.usage.output_tokens),
            model=model_name(agent, self._config),
            source=agent.name,
            thought=turn.thought,
        )
        for call_id, content, failed in turn.hosted:
            await self.run.add_tool_result(call_id, content, is_error=failed)
        if (turn.local or turn.approvals) and self.run.is_cut():
            self._give_up_turn()
            raise Stopped
        self._end_stream_if_stopped()

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        await self._started.wait()
        await self._wait_for_cut_if_barred()
        await self._own.on_tool_start(context, agent, tool)
        await self._wait_for_cut_if_barred()  # that may have taken a while
        call_id = self._call_id(context, tool)
        self._in_tools[call_id] = _ToolCall(context, tool)
        if self.turn is not None:
            self.turn.started.add(call_id)

    async def _wait_for_cut_if_barred(self) -> None:
        if self.was_cut or self.run.is_cut():
            if not self._can_cut:
                self._give_up_turn()
                raise Stopped
            self._cut()
            # An exception would make the SDK save a part of the turn.
            await asyncio.Event().wait()

    async def on_tool_end(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object) -> None:
        call_id = self._call_id(context, tool)
        if not self.was_cut and (call_id in self._in_tools or call_id in self._continued()):
            call = self._in_tools.pop(call_id, None)
            failed = call is not None and call.failed(result)
            if self.turn is not None and call_id in self.turn.local:
                self.turn.finished[call_id] = (tool, result, failed)
            if call is not None and call.inner_usage is not None:
                context.usage = call.inner_usage.total
                await self._count_inner_agent(call)
            self.run.expect(call_id, tool.name, source=agent.name)
            await self.run.add_tool_result(call_id, result_text(result), is_error=failed)
            self._end_stream_if_stopped()
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: RunContextWrapper[Any], from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        await self._started.wait()
        await self._own.on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)
        if self.turn is None or self.pause is not None:  # an earlier run asked for it
            content = f"Transferred to {to_agent.name}."
            await self.run.add_messages([HandoffMessage(source=from_agent.name, target=to_agent.name, content=content)])
        else:
            # Only now is it certain: a handoff can fail.
            self.run.hand_off(None, to_agent.name)
            if (call_id := self.turn.handoff_call()) is not None:
                await self.run.add_tool_result(call_id, json.dumps({"assistant": to_agent.name}))
        self._end_stream_if_stopped()

    def _call_id(self, context: RunContextWrapper[Any], tool: Tool) -> str:
        if isinstance(tool, FunctionTool) or field(tool, "type") == "custom":
            return str(field(context, "tool_call_id"))
        # Hooks get no id for the other kinds, and are not told of a call that is rejected or waits for approval.
        for call_id in self.turn.unfinished_calls_of(tool) if self.turn is not None else ():
            if internals.has_begun(context, call_id) and context.is_tool_approved(tool.name, call_id) is not False:
                return call_id
        return tool.name

    def _continued(self) -> set[str]:
        """The calls in flight of a resumed turn. An inner agent that paused goes on without `on_tool_start`."""
        if self.turn is None or self.pause is None or not self.pause.is_pending:
            return set()
        return self.turn.started - self.turn.finished.keys()

    async def _count_inner_agent(self, call: _ToolCall) -> None:
        if call.inner_agent is not None and call.inner_usage is not None:
            model = model_name(call.inner_agent, internals.inner_config(call.tool, self._config))
            for usage in call.inner_usage.calls:
                await self.run.add_usage(usage, model=model, source=call.inner_agent.name)

    def _end_stream_if_stopped(self) -> None:
        """Before the SDK counts another turn against `max_turns`."""
        if self.stream is not None and self.run.stopped and not self.run.unanswered:
            self.stream.cancel("after_turn")

    def _on_cut(self) -> None:
        if self._can_cut and (self._in_model or (self._in_tools and self.turn is not None) or self._continued()):
            self._cut()

    def _cut(self) -> None:
        if not self.was_cut and (self.task is None or self.task.cancel()):
            self._give_up_turn()
            if self.stream is not None:
                internals.cancel_input_guardrails(self.stream)

    def _give_up_turn(self) -> None:
        self.was_cut = True
        if self.turn is None:
            return
        agent = self.turn.agent
        # A result that could have been the final output must not get past the output guardrails.
        guarded = agent.output_guardrails or field(self._config, "output_guardrails")
        self.answers = self.turn.answers(keep_results=not guarded or agent.tool_use_behavior == "run_llm_again")
        if self.stream is not None:
            internals.stream_outputs(self.stream, self.answers)
