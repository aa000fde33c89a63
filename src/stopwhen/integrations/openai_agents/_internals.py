"""All that the integration needs from the OpenAI Agents SDK beyond its public interface."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Sequence
from typing import Any

from agents import (
    Agent,
    RunContextWrapper,
    RunErrorDetails,
    RunItem,
    RunItemStreamEvent,
    RunResult,
    RunResultStreaming,
    RunState,
    Session,
    Tool,
)
from agents.exceptions import _mark_error_to_drain_stream_events
from agents.run import AgentRunner
from agents.run_internal.run_steps import QueueCompleteSentinel
from agents.tracing import get_current_span
from agents.tracing.spans import NoOpSpan

_LOOP = getattr(getattr(AgentRunner, "_run_impl", None), "__code__", None)
_GUARDRAILS = [f"{kind}_guardrail_results" for kind in ("input", "output", "tool_input", "tool_output")]
#: The local variable of the SDK's loop for each field of RunErrorDetails.
_LOCALS = {
    "input": "original_input",
    "new_items": "session_items",
    "raw_responses": "model_responses",
    "last_agent": "current_agent",
    "context_wrapper": "context_wrapper",
    **{name: name for name in _GUARDRAILS},
}
_KEPT_FROM_STATE = (
    "_current_turn",
    "_reasoning_item_id_policy",
    "_conversation_id",
    "_previous_response_id",
    "_auto_previous_response_id",
    "_requires_handoff_input_guardrails",
)
#: The SDK gives a plain run's history with its own exceptions, but not with a cancellation. Its frame still holds it.
CAN_CUT_PLAIN_RUNS = _LOOP is not None and {*_LOCALS.values()} <= {*_LOOP.co_varnames, *_LOOP.co_cellvars}


def result_so_far(error: BaseException, max_turns: int | None) -> RunResult:
    """The finished turns of the plain run that `error` ended."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    found = next((frame.f_locals for frame in frames if frame.f_code is _LOOP), {})
    data = getattr(error, "run_data", None) or RunErrorDetails(**{key: found[name] for key, name in _LOCALS.items()})
    result = RunResult(
        input=data.input,
        new_items=list(data.new_items),
        raw_responses=list(data.raw_responses),
        final_output=None,
        context_wrapper=data.context_wrapper,
        _last_agent=data.last_agent,
        max_turns=found.get("max_turns", max_turns),
        **{name: getattr(data, name) for name in _GUARDRAILS},
    )
    # For `to_state` and `to_input_list`.
    result._current_turn = len(data.raw_responses)
    result._model_input_items = list(found.get("generated_items", data.new_items))
    result._replay_from_model_input_items = result._model_input_items != result.new_items
    result._reasoning_item_id_policy = found.get("resolved_reasoning_item_id_policy")
    state = found.get("run_state")
    if (server := found.get("server_conversation_tracker")) is not None:
        for name in ("conversation_id", "previous_response_id", "auto_previous_response_id"):
            setattr(result, f"_{name}", getattr(server, name))
    for name in ("_requires_handoff_input_guardrails", "_handoff_guardrails_pending"):
        setattr(result, name, getattr(state, name, False))
    result._starting_agent_for_state = getattr(state, "_starting_agent", None)
    return result


def add_items(result: RunResult | RunResultStreaming, items: Sequence[RunItem]) -> None:
    result.new_items = [*result.new_items, *items]
    result._model_input_items = [*result._model_input_items, *items]


def has_begun(context: RunContextWrapper[Any], call_id: str) -> bool:
    """The SDK marks a call just before `on_tool_start`."""
    return bool(getattr(context._tool_invocations.get(call_id), "executed", False))


class Pause:
    """A `RunState` that waits for approvals, as it is before the SDK resumes and changes it."""

    def __init__(self, state: RunState[Any]) -> None:
        assert state._current_agent is not None and state._context is not None
        self.state, self.agent, self.context = state, state._current_agent, state._context
        self.response, self._step = state._model_responses[-1], state._current_step
        self.items, self._model_items = list(state._session_items), list(state._generated_items)
        #: Whether the session gets the paused turn only after the output guardrails.
        self.is_withheld = bool(state._pending_session_write and state._pending_session_write.get("held"))

    @property
    def is_pending(self) -> bool:
        """Whether the SDK has yet to finish the paused turn."""
        return self.state._current_step is self._step

    def result(self) -> RunResult:
        """The result of a plain run that was cut before it finished the paused turn."""
        state = self.state
        result = RunResult(
            input=state._original_input,
            new_items=self.items,
            raw_responses=list(state._model_responses),
            final_output=None,
            context_wrapper=self.context,
            _last_agent=self.agent,
            max_turns=state._max_turns,
            **{name: getattr(state, f"_{name}")[:] for name in _GUARDRAILS},
        )
        for name in _KEPT_FROM_STATE:
            setattr(result, name, getattr(state, name))
        result._starting_agent_for_state = state._starting_agent
        return result

    def rewind(self, result: RunResult | RunResultStreaming) -> None:
        """Give `result` the history up to the pause, and nothing to resume."""
        result.new_items = self.items
        # A failed attempt to resume leaves outputs that only the model would see.
        outputs = [item.raw_item for item in self.items if item.type == "tool_call_output_item"]
        result._model_input_items = [
            item for item in self._model_items if item.type != "tool_call_output_item" or item.raw_item in outputs
        ]
        result._replay_from_model_input_items = result._model_input_items != result.new_items
        result._pending_input_for_state = self.state.pending_input
        result.interruptions, result._last_processed_response = [], None
        if isinstance(result, RunResultStreaming):
            result._state = None


async def save_input(result: RunResultStreaming, session: Session) -> None:
    """A stream does this just after `on_llm_start`, where a stop would skip it and a cut could break it."""
    from agents.run_internal.run_loop import _persist_stream_input_if_needed

    await _persist_stream_input_if_needed(
        streamed_result=result,
        session=session,
        server_conversation_tracker=None,
        context_wrapper=result.context_wrapper,
    )


def stream_outputs(result: RunResultStreaming, items: Sequence[RunItem]) -> None:
    for item in items:
        if item.type == "tool_call_output_item" and not result.is_complete:  # as it is once it is cancelled
            result._event_queue.put_nowait(RunItemStreamEvent(name="tool_output", item=item))


def raise_after_events(error: BaseException) -> None:
    """A stream's reader would get `error` in place of the events that it has not read yet."""
    _mark_error_to_drain_stream_events(error)


def cancel_input_guardrails(result: RunResultStreaming) -> None:
    """A cancelled stream would wait for them."""
    if result._input_guardrails_task is not None:
        result._input_guardrails_task.cancel()


def end_cut_stream(result: RunResultStreaming) -> None:
    """A loop that is cancelled before its first step does not end its stream."""
    if not result.is_complete:
        result.is_complete = True
        result._event_queue.put_nowait(QueueCompleteSentinel())
    # A cancellation that lands in a handoff's guardrail is kept, to be raised to the stream's reader.
    if isinstance(result._stored_exception, asyncio.CancelledError):
        result._stored_exception = None


def agent_behind(tool: Tool) -> Agent[Any] | None:
    """The agent of `agent.as_tool()`."""
    agent = getattr(tool, "_agent_instance", None)
    return agent if isinstance(agent, Agent) else None


def inner_config(tool: Tool, outer: object) -> object:
    """The run config of `agent.as_tool()`: its own, or else the outer run's."""
    resolve = getattr(tool, "_resolve_agent_tool_run_config", None)
    return outer if resolve is None else resolve(outer)


class ToolSpan:
    """Hooks get a failed call's message like any result. Only the call's own tracing span is told of the error."""

    def __init__(self) -> None:
        self._errors: list[object] = []
        span = get_current_span()
        self._span = span if span is not None and span.span_data.type == "function" else None
        if isinstance(self._span, NoOpSpan):  # tracing is off, and it would forget
            self._span.set_error = self._errors.append  # type: ignore[method-assign, assignment]

    @property
    def failed(self) -> bool:
        return bool(self._errors) or (self._span is not None and self._span.error is not None)
