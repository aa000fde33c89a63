"""All that the integration needs from the OpenAI Agents SDK beyond its public interface."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import weakref
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import agents
from agents import Agent, RunContextWrapper, RunItem, RunResult, RunResultStreaming, RunState, Tool
from agents.run_internal import guardrails, run_loop, run_steps
from agents.run_internal.oai_conversation import OpenAIServerConversationTracker
from agents.run_internal.run_loop import run_single_turn
from agents.run_internal.run_steps import SingleStepResult
from agents.tracing.spans import NoOpSpan

from .._extras import require_private_names

_OURS = "stopwhen:"
_TURN_KEYWORDS = type("run_single_turn", (), dict(inspect.signature(run_single_turn).parameters))
PRIVATE_NAMES: dict[Any, str] = {
    agents.run: "run_single_turn resolve_interrupted_turn",
    agents.exceptions: "_mark_error_to_drain_stream_events",
    guardrails: "run_single_input_guardrail run_single_output_guardrail",
    run_loop: "_persist_stream_input_if_needed",
    run_steps: "QueueCompleteSentinel",
    _TURN_KEYWORDS: "generated_items hooks run_state server_conversation_tracker",
    SingleStepResult: "new_step_items pre_step_items",
    OpenAIServerConversationTracker: "auto_previous_response_id conversation_id previous_response_id",
    agents.FunctionTool: "_agent_instance _resolve_agent_tool_run_config",
    RunContextWrapper: "_tool_invocations",
    RunState: "_auto_previous_response_id _context _conversation_id _current_agent _current_step _generated_items "
    "_last_processed_response _max_turns _model_responses _pending_session_write _previous_response_id "
    "_reasoning_item_id_policy _session_items",
    RunResult: "_auto_previous_response_id _conversation_id _current_turn _last_agent _last_processed_response "
    "_model_input_items _previous_response_id _reasoning_item_id_policy _replay_from_model_input_items "
    "_tool_use_tracker_snapshot",
    RunResultStreaming: "_event_queue _input_guardrails_task _state _stored_exception _tool_use_tracker_snapshot",
}
#: A guardrail is not given the run's hooks. Weak, because every task that the run starts keeps it.
_watcher: ContextVar[weakref.ref[TurnWatcher] | None] = ContextVar("stopwhen_turn_watcher", default=None)


def check() -> None:
    require_private_names("openai-agents", "0.28.*", PRIVATE_NAMES)


class TurnWatcher(agents.RunHooks[Any]):
    """Hooks that are also around each turn of a plain run.

    The SDK gives a plain run's history only with its own exceptions, so a cut must become one inside its loop.
    """

    def __init__(self, input: object) -> None:
        self._state = input if isinstance(input, RunState) else None
        #: What the model would see next, after handoff filters. None while `_state` has it.
        self._model_items: list[RunItem] | None = None
        self._server: OpenAIServerConversationTracker | None = None

    async def around_turn(self, turn: Callable[[], Awaitable[Any]]) -> Any:
        raise NotImplementedError

    def on_guardrail_error(self, error: Exception, guardrail: object) -> None:
        """It may raise another in its place. The guardrail may be that of a run inside this one."""
        raise NotImplementedError

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the start of the SDK's loop. Runs with other hooks pass straight through."""
        for module, wrap in ((agents.run, _watched), (guardrails, _watched_guardrail)):
            for name in PRIVATE_NAMES[module].split():
                if not hasattr(step := getattr(module, name), "_stopwhen_watches"):
                    setattr(module, name, watched := wrap(step))
                    vars(watched)["_stopwhen_watches"] = True
        token = _watcher.set(weakref.ref(self))
        try:
            yield
        finally:
            _watcher.reset(token)

    def result_so_far(self, data: agents.RunErrorDetails) -> RunResult:
        """The finished turns."""
        state = self._state or RunState(data.context_wrapper, data.input, data.last_agent, max_turns=0)
        fields = {name: value for name, value in vars(data).items() if name != "last_agent"}
        result = RunResult(**fields, final_output=None, _last_agent=data.last_agent, max_turns=state._max_turns)
        result._current_turn = len(data.raw_responses)
        result._reasoning_item_id_policy = state._reasoning_item_id_policy
        for name in PRIVATE_NAMES[OpenAIServerConversationTracker].split():
            setattr(result, f"_{name}", getattr(self._server, name) if self._server else getattr(state, f"_{name}"))
        model_items = state._generated_items if self._model_items is None else self._model_items
        # A server is sent only the latest items, and allows no filter.
        _go_on_from(result, state, data.new_items if self._server else model_items)
        return result


def _watched_guardrail(step: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(step)
    async def watched(*arguments: Any, **given: Any) -> Any:
        try:
            return await step(*arguments, **given)
        except Exception as error:
            if (ref := _watcher.get()) and (hooks := ref()):
                named = inspect.signature(step).bind(*arguments, **given).arguments
                hooks.on_guardrail_error(error, named["guardrail"])
            raise

    return watched


def _watched(step: Callable[..., Awaitable[SingleStepResult]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(step)
    async def watched(*arguments: Any, **given: Any) -> Any:
        turn, hooks = functools.partial(step, *arguments, **given), given.get("hooks")
        if not isinstance(hooks, TurnWatcher):
            return await turn()
        hooks._state, hooks._server = given["run_state"], given.get("server_conversation_tracker")
        hooks._model_items = given.get("generated_items")
        outcome = await hooks.around_turn(turn)
        hooks._model_items = outcome.pre_step_items + outcome.new_step_items
        return outcome

    return watched


def _go_on_from(result: RunResult | RunResultStreaming, state: RunState[Any], model_items: Sequence[RunItem]) -> None:
    """For `to_input_list`, and for `to_state`, which then has no step to finish."""
    result._model_input_items = list(model_items)
    result._replay_from_model_input_items = result._model_input_items != result.new_items
    result.interruptions, result._last_processed_response = [], None
    result._state = settled = copy.copy(state)  # type: ignore[union-attr]
    settled._current_step = settled._pending_session_write = settled._last_processed_response = None


def paused_states(state: RunState[Any]) -> dict[str, str]:
    entries = {} if state.pending_input else state.get_tool_use_tracker_snapshot()  # that is a new message
    return {key.removeprefix(_OURS): "".join(text) for key, text in entries.items() if key.startswith(_OURS)}


def keep_paused_states(result: RunResult | RunResultStreaming, states: Mapping[str, str]) -> None:
    """A `RunState` has no room for others' data, but it stores this table whole, and skips agents that it lacks."""
    theirs = {key: tools for key, tools in result._tool_use_tracker_snapshot.items() if not key.startswith(_OURS)}
    result._tool_use_tracker_snapshot = theirs | {_OURS + key: [text] for key, text in states.items()}


def add_items(result: RunResult | RunResultStreaming, items: Sequence[RunItem]) -> None:
    result.new_items = [*result.new_items, *items]
    result._model_input_items = [*result._model_input_items, *items]


def has_begun(context: RunContextWrapper[Any], call_id: str) -> bool:
    """The SDK marks a call just before `on_tool_start`."""
    return call_id in context._tool_invocations and context._tool_invocations[call_id].executed


class Pause:
    """A `RunState` that waits for approvals, as it is before the SDK resumes and changes it."""

    def __init__(self, state: RunState[Any]) -> None:
        assert state._current_agent is not None and state._context is not None
        self._live, self._before = state, copy.copy(state)
        self.agent, self.context, self.response = state._current_agent, state._context, state._model_responses[-1]
        self.items, self._model_items = list(state._session_items), list(state._generated_items)
        #: Whether the session gets the paused turn only after the output guardrails.
        self.is_withheld = bool(state._pending_session_write and state._pending_session_write.get("held"))

    @property
    def is_pending(self) -> bool:
        """Whether the SDK has yet to finish the paused turn."""
        return self._live._current_step is self._before._current_step

    def rewind(self, result: RunResult | RunResultStreaming) -> None:
        """Give `result` the history up to the pause, and nothing to resume."""
        result.new_items = self.items
        # A failed attempt to resume leaves outputs that only the model would see.
        outputs = [item.raw_item for item in self.items if item.type == "tool_call_output_item"]
        kept = [item for item in self._model_items if item.type != "tool_call_output_item" or item.raw_item in outputs]
        _go_on_from(result, self._before, kept)


async def save_input(result: RunResultStreaming, session: agents.Session) -> None:
    """A stream does this just after `on_llm_start`, where a stop would skip it and a cut could break it."""
    await run_loop._persist_stream_input_if_needed(
        streamed_result=result,
        session=session,
        server_conversation_tracker=None,
        context_wrapper=result.context_wrapper,
    )


def stream_outputs(result: RunResultStreaming, items: Sequence[RunItem]) -> None:
    for item in items:
        if item.type == "tool_call_output_item" and not result.is_complete:  # as it is once it is cancelled
            result._event_queue.put_nowait(agents.RunItemStreamEvent(name="tool_output", item=item))


def raise_after_events(error: BaseException) -> None:
    """A stream's reader would get `error` in place of the events that it has not read yet."""
    agents.exceptions._mark_error_to_drain_stream_events(error)


def cancel_input_guardrails(result: RunResultStreaming) -> None:
    """A cancelled stream would wait for them."""
    if result._input_guardrails_task is not None:
        result._input_guardrails_task.cancel()


def end_cut_stream(result: RunResultStreaming, ending: BaseException | None) -> None:
    """A loop that is cancelled before its first step does not end its stream."""
    if not result.is_complete:
        result.is_complete = True
        result._event_queue.put_nowait(run_steps.QueueCompleteSentinel())
    # A cancellation that lands in a handoff's guardrail is kept, to be raised to the stream's reader.
    if isinstance(result._stored_exception, CancelledError) or result._stored_exception is ending:
        result._stored_exception = None


def agent_behind(tool: Tool, outer_config: Any) -> tuple[Agent[Any], object] | None:
    """The agent of `agent.as_tool()`, and its run config: its own, or else the outer run's."""
    if not isinstance(tool, agents.FunctionTool) or not isinstance(tool._agent_instance, Agent):
        return None
    resolve = tool._resolve_agent_tool_run_config
    return tool._agent_instance, outer_config if resolve is None else resolve(outer_config)


def tool_errors() -> Callable[[], bool]:
    """Hooks get a failed call's message like any result. Only the call's own tracing span is told of the error."""
    span, errors = agents.get_current_span(), list[object]()
    if span is None or span.span_data.type != "function":
        return lambda: False
    if isinstance(span, NoOpSpan):  # tracing is off, and it would forget
        span.set_error = errors.append  # type: ignore[method-assign, assignment]
    return lambda: bool(errors) or span.error is not None
