"""The hooks of one OpenAI Agents SDK run. They feed the policy, and end the run when it says so."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from agents import (
    Agent,
    AgentHookContext,
    AgentsException,
    ComputerTool,
    FunctionTool,
    InputGuardrailTripwireTriggered,
    MessageOutputItem,
    ModelBehaviorError,
    ModelRefusalError,
    ModelResponse,
    ModelSettings,
    OutputGuardrail,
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

from ..._compat import AnyCondition, HandoffMessage
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._refusal import refusal_behind
from ..._run._responses import NOT_RUN
from ..._run._span import runs_around
from ..._run._state import Role
from . import _internals as internals
from ._items import ResponseTurn, as_text, field, model_name, result_text, task_of, usage_of
from ._reply import Reply, cut_message
from ._subagents import tool_span


class Stopped(AgentsException):
    """Ends the SDK's loop. It never reaches the caller."""


class _InnerUsage(Usage):
    """An inner agent's share of the run's usage, since parallel ones may have different prices."""

    def __init__(self, total: Usage, source: str, model: str | None) -> None:
        super().__init__()
        self.total, self.source, self.model = total, source, model
        self.calls: list[Usage] = []

    def add(self, other: Usage) -> None:
        super().add(other)
        self.total.add(other)
        self.calls.append(other)
        for run in runs_around():
            run.note_activity()


class _ToolCall:
    """A tool call in flight."""

    def __init__(self, context: RunContextWrapper[Any], tool: Tool, config: object) -> None:
        self._has_error, self._now = internals.tool_errors(), asyncio.get_running_loop().time
        self._times_out_at = self._now() + (field(tool, "timeout_seconds") or math.inf)
        self.inner: _InnerUsage | None = None
        if behind := internals.agent_behind(tool, config):
            # The context is this call's own, and the inner run counts into its `usage`.
            context.usage = self.inner = _InnerUsage(context.usage, behind[0].name, model_name(*behind))

    def failed(self, result: object) -> bool:
        # A timeout leaves no mark but its message, which the user may have chosen.
        return self._has_error() or (isinstance(result, str) and self._now() >= self._times_out_at)


class Hooks(internals.TurnWatcher):
    """A gentle stop raises `Stopped` before the next model call. A cut cancels `task`.

    It cancels only while a model or tool call is in flight, so never in a session write or an output guardrail.
    """

    def __init__(self, policy: AnyCondition, agent: Agent[Any], input: object, options: Mapping[str, Any]) -> None:
        super().__init__(input)
        own = options.get("hooks")
        if own is not None and not isinstance(own, RunHooksBase):
            raise TypeError(f"hooks must be a RunHooks instance, got {own!r}. AgentHooks go in Agent(hooks=...).")
        self._own: RunHooks[Any] = RunHooks() if own is None else own
        self._task_text, self.run = task_of(input), DrivenRun(policy, on_cut=self._on_cut)
        #: Around the SDK's whole loop, which has no hook around a call.
        self.span = self.run.work()
        self.config, self.session = options.get("run_config"), options.get("session")
        self.input_guardrails = [*agent.input_guardrails, *(field(self.config, "input_guardrails") or ())]
        self._paused = internals.paused_states(input) if isinstance(input, RunState) else {}
        self._started = asyncio.Event()
        self.was_cut = self._has_output = False
        #: The tool call of another run that this one is part of.
        self.parent = tool_span()
        #: Set during a model call.
        self._reply: Reply | None = None
        self._in_tools: dict[str, _ToolCall] = {}
        self.stream: RunResultStreaming | None = None
        #: A response that the stop has kept an output guardrail from checking.
        self.unchecked: ModelResponse | None = None
        #: The latest response, until the next model call.
        self.turn: ResponseTurn | None = None
        #: The answers to the calls of `turn`, once it is cut.
        self.answers: list[RunItem] = []
        #: The text of a reply that was cut, or of a `turn` that cannot be kept whole.
        self.cut_reply: list[RunItem] = []
        #: Set while `turn` is one that an earlier run paused for an approval.
        self.pause: internals.Pause | None = None
        if isinstance(input, RunState) and input.get_interruptions():
            pause = self.pause = internals.Pause(input)
            turn = self.turn = ResponseTurn(pause.agent, pause.response)
            turn.leave_out_answered(pause.items)
            turn.started = {call_id for call_id in turn.local if internals.has_begun(pause.context, call_id)}

    async def start(self) -> None:
        try:
            await self.run.start()
            await self.run.resume(self._paused)
            await self.run.add_task(self._task_text)
            if self.turn is not None:
                for call_id in self._continued():  # the blocks around it have counted them already
                    self.run.may_start_tool(self.turn.name_of(call_id), self.turn.agent.name, alone=True)
            if self._may_not_resume():
                self._cut()
        finally:
            self._started.set()

    async def finish(self) -> None:
        """Show the policy the end of a turn that was cut, and what unfinished inner agents have spent."""
        self.span.note_end()
        await self._leave_tools(self.turn if self.was_cut else None)

    async def _leave_tools(self, cut: ResponseTurn | None) -> None:
        unfinished, self._in_tools = self._in_tools, {}
        for running in unfinished.values():
            await self._count(running.inner)
        if cut is not None:
            for call in self.run.turns.unanswered:
                _, result, failed = cut.outcome(call.id)
                await self.run.add_tool_result(call.id, result_text(result), is_error=failed)

    async def around_turn(self, turn: Callable[[], Awaitable[Any]]) -> Any:
        if self._may_not_resume():
            self._give_up_turn()
            raise Stopped
        self.task = asyncio.current_task()
        try:
            return await turn()
        except asyncio.CancelledError:
            if self.was_cut:
                raise Stopped from None
            raise
        except Exception as error:
            if self.is_refusal(error):
                raise Stopped from None
            raise
        finally:
            self.task = None

    async def around_tools(self, tools: Callable[[], Awaitable[Any]], go_on: Callable[[list[RunItem]], Any]) -> Any:
        """Run a response's tools. Under a wrap-up, a cut of them ends the turn and not the run."""
        turn = self.turn
        if turn is None or not (turn.local or turn.approvals) or not self.run.steerer.has_wrap_up:
            return await tools()
        await self._started.wait()
        try:
            with self.run.work(cuttable=True, is_tool=True):
                outcome = await tools()
                if self.run.state.is_urgent and internals.is_pause(outcome):
                    raise Interrupted
                return outcome
        except Interrupted:
            if not self.run.is_ending:
                raise
        if self.run.stopped or not (answers := turn.answers(keep_results=True)):
            self._give_up()
            raise Stopped
        for call_id in turn.local.keys() - turn.finished.keys():
            self.run.turns.expect(call_id, turn.name_of(call_id), turn.agent.name)
        self.turn = self.pause = None
        await self._leave_tools(turn)
        self._end_stream_if_stopped()
        return go_on(answers)

    def steered(self, settings: ModelSettings) -> ModelSettings:
        return (
            settings if self._reply is None else self.request.steer(self.run.steerer.steer(self._reply.call), settings)
        )

    def in_hook(self, role: Role) -> AbstractContextManager[object]:
        is_own = not (self._in_tools or self._continued())  # or it may be an inner agent's
        return self.run.work(role) if is_own or role is Role.CHECK else nullcontext()

    async def get_response(self, attempt: Callable[[], Awaitable[Any]]) -> Any:
        return await (attempt() if self._reply is None else self._reply.get(attempt))

    def get_stream(self, attempt: Callable[[], AsyncIterator[Any]]) -> AsyncIterator[Any]:
        return attempt() if self._reply is None else self._reply.stream(attempt)

    async def may_start(self, call_id: str, tool: Tool | None) -> bool:
        await self._started.wait()
        turn = self.turn
        if turn is None or call_id not in turn.local or call_id in turn.started:
            return True
        name = turn.name_of(call_id)
        if self.run.may_start_tool(name, turn.agent.name):
            return True
        if isinstance(tool, ComputerTool):  # only a screenshot can answer it
            return True
        turn.finished[call_id] = (tool, NOT_RUN, True)
        self.run.turns.expect(call_id, name, turn.agent.name)
        await self.run.add_tool_result(call_id, NOT_RUN, is_error=True)
        self._end_stream_if_stopped()
        return False

    def waiting_for_person(self) -> AbstractContextManager[None]:
        return self.run.waiting_for_person()

    async def around_compaction(self, compact: Callable[[], Awaitable[None]]) -> None:
        """Compact the session, unless a stop skips that. The turn has been stored, and the SDK undoes a cut."""
        try:
            with self.run.work(cuttable=True):
                await compact()
        except Interrupted:
            if not self.run.is_ending:
                raise

    def is_refusal(self, error: BaseException | None) -> bool:
        """Say whether the error is a refused or cut model call, or a failed last call. If so, end the turn."""
        is_no_answer = isinstance(error, ModelBehaviorError | ModelRefusalError) and not self._has_output
        if not (is_no_answer and self.run.steerer.has_sent_last_call):
            is_users = self._reply is None or isinstance(error, InputGuardrailTripwireTriggered)
            if not (self._is_refused(error) if is_users else self.run.has_refused(error)):
                return False
        if not self.was_cut:
            self._give_up_turn()
        return True

    def _is_refused(self, error: BaseException | None) -> bool:
        """Say whether an error of the user's code is the stop's refusal. A last call excuses no other."""
        return error is not None and self.run.is_ending and refusal_behind(error, self.run.refusal) is not None

    def on_guardrail_error(self, error: Exception, guardrail: object) -> bool:
        """End the run without an output if a guardrail's model call was refused, since it has passed nothing."""
        if not self._is_refused(error):
            return False
        if any(guardrail is own for own in self.input_guardrails):
            if self.stream is not None:  # which would raise any error of theirs to its reader
                self._cut()
                raise asyncio.CancelledError from None
            self.was_cut = True
            raise Stopped from None
        if isinstance(guardrail, OutputGuardrail) and self.turn and not self._in_tools:
            self.unchecked = self.turn.response
        return self.unchecked is not None

    async def on_agent_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        if self.turn is not None and self.pause is None and self.run.stopped and not self.run.turns.unanswered:
            raise Stopped
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: AgentHookContext[Any], agent: Agent[Any], output: Any) -> None:
        self._has_output = True
        await self._own.on_agent_end(context, agent, output)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        await self._started.wait()
        if self.stream is not None and self.session is not None:
            await internals.save_input(self.stream, self.session)
        # No hook tells of a call that was refused or had no tool. Its answer is in this request.
        for call in self.run.turns.unanswered:
            answers = (item for item in reversed(input_items) if field(item, "call_id") == call.id)
            output = field(next(answers, None), "output")
            await self.run.add_tool_result(call.id, as_text(output or ""), is_error=True)
        self.turn = self.pause = None
        if not await self.run.may_continue():
            raise Stopped
        self._reply = Reply(self.run, self.span, agent, self.session, self._give_up)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        self._reply = None
        if self.was_cut:
            raise Stopped
        if isinstance(context.usage, _InnerUsage):  # this run was given an inner agent's context, and reports itself
            context.usage.calls = [usage for usage in context.usage.calls if usage is not response.usage]
        turn = self.turn = ResponseTurn(agent, response)
        await self._own.on_llm_end(context, agent, response)
        await self.run.add_response(
            turn.text,
            tool_calls=turn.calls,
            usage=usage_of(response.usage, response),
            model=model_name(agent, self.config),
            source=agent.name,
            thought=turn.thought,
            call=self.span.call,
        )
        for call_id, content, failed in turn.hosted:
            await self.run.add_tool_result(call_id, content, is_error=failed)
        if (turn.local or turn.approvals) and (self.run.check_cut() or self.run.steerer.has_sent_last_call):
            self._give_up_turn()
            raise Stopped
        self._end_stream_if_stopped()

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        await self._started.wait()
        await self._wait_for_cut_if_barred()
        call_id = self._call_id(context, tool)
        if self.turn is not None and not isinstance(tool, FunctionTool) and not await self.may_start(call_id, tool):
            raise internals.NotRun(self.turn.answer(call_id, tool, NOT_RUN, failed=True))
        await self._own.on_tool_start(context, agent, tool)
        await self._wait_for_cut_if_barred()  # that may have taken a while
        self._in_tools[call_id] = _ToolCall(context, tool, self.config)
        if self.turn is not None:
            self.turn.started.add(call_id)

    async def _wait_for_cut_if_barred(self) -> None:
        if self.run.check_cut():
            self._cut()
        elif not self.run.state.is_urgent or self.turn is None:
            return
        await asyncio.Event().wait()  # an exception would make the SDK save a part of the turn

    async def on_tool_end(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object) -> None:
        call_id = self._call_id(context, tool)
        if not (self.was_cut or self.run.state.is_closed) and (
            call_id in self._in_tools or call_id in self._continued()
        ):
            call = self._in_tools.pop(call_id, None)
            failed = call is not None and call.failed(result)
            if self.turn is not None and call_id in self.turn.local:
                self.turn.finished[call_id] = (tool, result, failed)
            if call is not None and call.inner is not None:
                context.usage = call.inner.total
                await self._count(call.inner)
            self.run.turns.expect(call_id, tool.name, agent.name)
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
            self.run.turns.hand_off(None, to_agent.name)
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
        """Give the calls in flight of a resumed turn. An inner agent that paused goes on without `on_tool_start`."""
        if self.turn is None or self.pause is None or not self.pause.is_pending:
            return set()
        return self.turn.started - self.turn.finished.keys()

    def _may_not_resume(self) -> bool:
        """Say whether a cut bars the paused turn. No hook tells of an approved call at the provider or in an agent."""
        return self.pause is not None and self.pause.is_pending and self.run.check_cut()

    async def _count(self, inner: _InnerUsage | None) -> None:
        if inner is not None:
            for usage in inner.calls:
                spent = usage_of(usage)
                await self.run.add_usage(
                    spent, model=inner.model, source=inner.source, call=self.run.meter.seen_in_http(spent)
                )

    def _end_stream_if_stopped(self) -> None:
        """End a stopped stream before the SDK counts another turn against `max_turns`."""
        if (stream := self.stream) is None or not self.run.is_ending or self.run.turns.unanswered:
            return
        if self.run.is_wrapping_up and stream.max_turns is not None and stream.current_turn >= stream.max_turns:
            self.run.give_up_answer()
        if self.run.stopped:
            stream.cancel("after_turn")

    def _on_cut(self) -> None:
        if self._reply and self.run.state.is_cut_by_stream and self._reply.task is asyncio.current_task():
            return  # its chunk is about to raise, and a cancellation would break off the stream's closing
        if self._reply or (self._in_tools and self.turn is not None) or self._continued():
            self._cut()

    def _cut(self) -> None:
        if not self.was_cut and self.task is not None and self.task.cancel():
            self._give_up()

    def _give_up(self) -> None:
        if not self.was_cut:
            self._give_up_turn()
            if self.stream is not None:
                internals.cancel_input_guardrails(self.stream)

    def _give_up_turn(self) -> None:
        self.run.steerer.settle(is_answered=False)
        self.was_cut, said = True, self.turn or self._reply
        is_guarded = said is not None and (said.agent.output_guardrails or field(self.config, "output_guardrails"))
        if self.turn is not None:
            # A result that could have been the final output must not get past the output guardrails.
            could_be_output = is_guarded and self.turn.agent.tool_use_behavior != "run_llm_again"
            self.answers = self.turn.answers(keep_results=not could_be_output)
        if said is not None and said.text.strip() and not (self.answers or self.pause or is_guarded):
            self.cut_reply = [MessageOutputItem(agent=said.agent, raw_item=cut_message(said.text, self.session))]
        if self.stream is not None:
            internals.stream_outputs(self.stream, self.answers if self.turn else self.cut_reply)
