"""The hooks of one OpenAI Agents SDK run. They feed the policy, and end the run when it says so.

A stop ends the SDK's loop between two turns, by raising `Stopped`, or in a stream by `cancel("after_turn")`. A cut
first ends the turn in progress as an ordinary one, with what it has so far, so the SDK itself stores and streams that.
"""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn, cast

from agents import (
    Agent,
    AgentHookContext,
    MessageOutputItem,
    Model,
    ModelBehaviorError,
    ModelRefusalError,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    RunItem,
    RunResultStreaming,
    Tool,
    TResponseInputItem,
)
from agents.lifecycle import RunHooksBase

from ..._compat import AnyCondition, HandoffMessage
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import usage_event
from ..._run._state import Role
from .._recounting import recount
from . import _internals as internals
from ._items import as_text, field, model_name, usage_of
from ._model import InnerCall, OwnCall, WatchedModel, cut_message
from ._subagents import explained
from ._tools import Stopped, ToolCalls
from ._turn import ResponseTurn


class Hooks(RunHooks[Any]):
    """Takes the place of the user's `hooks` in one run, and passes each event on to those."""

    def __init__(self, policy: AnyCondition, agent: Agent[Any], input: object, options: Mapping[str, Any]) -> None:
        users = options.get("hooks")
        if users is not None and not isinstance(users, RunHooksBase):
            raise TypeError(f"hooks must be a RunHooks instance, got {users!r}. AgentHooks go in Agent(hooks=...).")
        self._users: RunHooks[Any] = RunHooks() if users is None else users
        self._config, self.session = options.get("run_config"), options.get("session")
        self._input_guardrails = [*agent.input_guardrails, *(field(self._config, "input_guardrails") or ())]
        self.run, self.progress = DrivenRun(policy), internals.Progress(input)
        #: A stream's loop starts before the policy has.
        self.has_started = asyncio.Event()
        self.stream: RunResultStreaming | None = None
        #: The model call in progress, and then the calls that its response asks for.
        self._call: OwnCall | None = None
        self._tools: ToolCalls | None = None
        #: Whether the turn in progress is resumed after an approval, and whether it has given the final output.
        self._is_resumed = self.has_output = False
        #: Whether it resumes a pause that no policy has saved its state in.
        self.lacks_saved_state = False
        #: What stands for a response that was cut. The provider knows nothing of it.
        self.cut_response: ModelResponse | None = None
        #: Whether the stop has kept a guardrail from checking the input, or the output.
        self.has_unchecked_input = self.has_unchecked_output = False
        #: The first turn on an unchecked input is left out of the history, unless a tool has started in it.
        self.has_started_tool = self.drops_first_turn = False

    def is_guarded_by(self, guardrail: object) -> bool:
        """Say whether an input guardrail is the run's own, and not an inner agent's."""
        is_own = any(guardrail is own for own in self._input_guardrails)
        return is_own and not (self.run.state.is_closed or self.run.turns.unanswered)

    def has_checked_input(self, result: internals.Result) -> bool:
        return not self.has_unchecked_input and len(result.input_guardrail_results) >= len(self._input_guardrails)

    def has_failed_call(self) -> bool:
        """Say whether a call of the latest response has failed or been refused."""
        return self._tools is not None and any(self._tools.turn.outcome(key).failed for key in self._tools.turn.local)

    def _has_output_guardrails(self, agent: Agent[Any]) -> bool:
        return bool(agent.output_guardrails or field(self._config, "output_guardrails"))

    async def _stop(self) -> NoReturn:
        """End the SDK's loop before its next model call."""
        if self.stream is not None and self.session is not None:
            await internals.save_input(self.stream, self.session)
        raise Stopped from None

    # Around the SDK's steps.

    async def around_turn(self, turn: Callable[[], Awaitable[Any]], *, is_resumed: bool) -> Any:
        """Run a turn. If the stop refuses a call in it, such as one for dynamic instructions, end the run.

        The turn as a whole is not cut, so dynamic instructions and session writes run to their end.
        """
        await self.has_started.wait()
        run = self.run
        if run.stopped and not (is_resumed or run.turns.unanswered):
            await self._stop()
        try:
            with run.work(Role.HOOK):
                outcome = await turn()
        except asyncio.CancelledError:
            if self._call is None or not self._call.was_cut:
                raise
            await self._stop()
        except (Interrupted, ModelBehaviorError, ModelRefusalError) as error:
            if not (run.is_ending if isinstance(error, Interrupted) else run.steerer.has_sent_last_call):
                raise
            run.steerer.settle(is_answered=False)
            await self._stop()
        self._end_stream_if_stopped()
        return outcome

    def _end_stream_if_stopped(self) -> None:
        """End a stopped stream before the SDK counts another turn against `max_turns`."""
        if (stream := self.stream) is None or self.run.turns.unanswered:
            return
        if stream.max_turns is not None and stream.current_turn >= stream.max_turns:
            self.run.give_up_answer()
        if self.run.stopped:
            stream.cancel("after_turn")

    async def around_tools(self, step: internals.ToolsStep) -> Any:
        """Run what follows a response. If that is cut, end the turn with an answer for each call."""
        if step.response is self.cut_response:
            return step.go_on(step.asked)
        if step.is_resumed:
            await self._resume_tools(step)
        assert self._tools is not None
        turn = self._tools.turn
        if not (turn.local or turn.approvals):
            return await self._take_output(step, turn)
        if (outcome := await self._tools.run(step)) is not None:
            return outcome
        # A result that could have been the final output must not get past the output guardrails.
        could_be_output = self._has_output_guardrails(turn.agent) and turn.agent.tool_use_behavior != "run_llm_again"
        answers = await self._tools.answers(keep_results=not could_be_output or self.run.is_wrapping_up)
        if step.is_resumed:
            return step.go_on(answers)
        asked = list(step.asked)
        while asked[-1].type == "reasoning_item":  # the provider refuses one without the item that it led to
            asked.pop()
        return step.go_on([*asked, *answers] if answers else self._text_of(turn))

    async def _resume_tools(self, step: internals.ToolsStep) -> None:
        """Take up the calls of a turn that has paused for an approval."""
        turn = ResponseTurn(step.asked[0].agent, step.response)
        turn.leave_out_answered(step.history)
        if self.lacks_saved_state:
            spent = usage_event(turn.agent.name, usage_of(step.context.usage), model_name(turn.agent, self._config))
            history = [{"role": "user", "content": ""}, *(item.to_input_item() for item in step.history)]
            await recount(self.run, history, [spent])
        self._tools, self._is_resumed = ToolCalls(self.run, turn), True
        await self._tools.admit(step.context, is_resumed=True)

    async def _take_output(self, step: internals.ToolsStep, turn: ResponseTurn) -> Any:
        """Let the SDK parse a final reply. A last reply that does not fit is no error, and is kept as cut text."""
        try:
            return await step.run()
        except (ModelBehaviorError, ModelRefusalError):
            if self.has_output or not self.run.steerer.has_sent_last_call:
                raise
        self.run.steerer.settle(is_answered=False)
        return step.go_on(self._text_of(turn))

    def _text_of(self, turn: ResponseTurn) -> list[RunItem]:
        """Give the text of a response that cannot be kept whole, unless output guardrails would have to check it."""
        if not turn.text.strip() or self._has_output_guardrails(turn.agent):
            return []
        return [MessageOutputItem(agent=turn.agent, raw_item=cut_message(turn.text, self.session))]

    def around_model(self, model: Model, agent: Agent[Any], config: object) -> Model:
        """Give a stand-in for the model, which watches the calls of this run and of its inner agents."""

        def find_call() -> OwnCall | InnerCall | None:
            if self._call is not None and self._call.is_made_here_by(agent):
                return self._call
            is_inner = InnerCall.belongs_to(self.run)
            return InnerCall(self.run, agent.name, model_name(agent, config)) if is_inner else None

        return model if self.run.state.is_closed else cast(Model, WatchedModel(model, find_call))

    # The SDK's public hooks.

    async def on_agent_start(self, context: AgentHookContext[Any], agent: Agent[Any]) -> None:
        await self._users.on_agent_start(context, agent)

    async def on_agent_end(self, context: AgentHookContext[Any], agent: Agent[Any], output: Any) -> None:
        self.has_output = True
        if self._tools is not None:
            self._tools.are_over = True
        await self._users.on_agent_end(context, agent, output)

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        await self.has_started.wait()
        await self._report_unhooked_results(input_items)
        self._tools, self._is_resumed, self.has_output = None, False, False
        if not await self.run.may_continue():
            await self._stop()
        await self._users.on_llm_start(context, agent, system_prompt, input_items)
        self._call = OwnCall(self.run, agent, self.session, keeps_text=not self._has_output_guardrails(agent))

    async def _report_unhooked_results(self, input_items: list[TResponseInputItem]) -> None:
        """Report the calls that were rejected or had no tool. No hook tells of them, but the next request does."""
        for call in self.run.turns.unanswered:
            answers = (item for item in reversed(input_items) if field(item, "call_id") == call.id)
            output = field(next(answers, None), "output")
            await self.run.add_tool_result(call.id, as_text(output or ""), is_error=True)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        call, self._call = self._call, None
        assert call is not None
        await self._users.on_llm_end(context, agent, response)
        if call.was_cut:
            self.cut_response = response
            return
        turn, usage = ResponseTurn(agent, response), usage_of(response.usage, response)
        self._tools = ToolCalls(self.run, turn)
        await self.run.add_response(
            turn.text,
            tool_calls=turn.calls,
            usage=usage,
            model=model_name(agent, self._config),
            source=agent.name,
            thought=turn.thought,
            call=call.span.call or self.run.meter.call_behind(response, usage),
        )
        for call_id, outcome in turn.hosted:
            await self.run.add_tool_result(call_id, as_text(outcome.result), is_error=outcome.failed)
        await self._tools.admit(context)

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        assert self._tools is not None
        await self._tools.start(context, tool, functools.partial(self._users.on_tool_start, context, agent, tool))
        self.has_started_tool = True

    async def on_tool_end(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object) -> None:
        if self._tools is not None:
            await self._tools.end(context, tool, explained(result))
        await self._users.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: RunContextWrapper[Any], from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        """Report a handoff. A handoff can fail, so it is not certain before this hook."""
        assert self._tools is not None
        self._tools.are_over = True
        await self._users.on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)
        if self._is_resumed:  # an earlier run asked for it
            content = f"Transferred to {to_agent.name}."
            await self.run.add_messages([HandoffMessage(source=from_agent.name, target=to_agent.name, content=content)])
        else:
            self.run.turns.hand_off(None, to_agent.name)
            if (call_id := self._tools.turn.handoff_call()) is not None:
                await self.run.add_tool_result(call_id, json.dumps({"assistant": to_agent.name}))
