"""All that the integration needs from the OpenAI Agents SDK beyond its public interface."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import agents
from agents import Agent, RunContextWrapper, RunItem, RunResult, RunResultStreaming, RunState, Session, Tool
from agents.run_internal import (
    guardrails,
    run_loop,
    run_steps,
    session_persistence,
    tool_actions,
    tool_execution,
    turn_resolution,
)
from agents.run_internal.oai_conversation import OpenAIServerConversationTracker
from agents.run_internal.run_loop import run_single_turn
from agents.run_internal.run_steps import SingleStepResult
from agents.tracing.spans import NoOpSpan

from ..._context import Variable, new_variable
from ..._run._responses import NOT_RUN
from ..._run._state import Role
from .._extras import require_private_names
from ._request import Request
from ._subagents import explained, tool_span

_Step = Callable[..., Any]
_OURS = "stopwhen:"
_TURN_KEYWORDS = type("run_single_turn", (), dict(inspect.signature(run_single_turn).parameters))
PRIVATE_NAMES: dict[Any, str] = {
    agents.run: "run_single_turn resolve_interrupted_turn",
    agents.exceptions: "_mark_error_to_drain_stream_events",
    guardrails: "run_single_input_guardrail run_single_output_guardrail",
    agents.ModelBehaviorError: "_terminal_usage",
    run_loop: "_persist_stream_input_if_needed get_response_with_retry stream_response_with_retry "
    "get_model_settings maybe_filter_model_input model_settings_with_prompt_cache_key resolve_interrupted_turn",
    session_persistence: "_apply_post_write_compaction save_result_to_session",
    tool_actions: "ApplyPatchAction CustomToolAction LocalShellAction ShellAction resolve_approval_status",
    tool_execution: "_FunctionToolBatchExecutor _execute_tool_output_guardrails",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor": "_execute_single_tool_body",
    turn_resolution: "_append_mcp_callback_results check_for_final_output_from_tools execute_handoffs "
    "execute_tools_and_side_effects",
    run_steps: "NextStepInterruption NextStepRunAgain QueueCompleteSentinel",
    _TURN_KEYWORDS: "generated_items hooks run_state server_conversation_tracker",
    SingleStepResult: "new_step_items next_step pre_step_items",
    OpenAIServerConversationTracker: "auto_previous_response_id conversation_id previous_response_id",
    agents.FunctionTool: "_agent_instance _resolve_agent_tool_run_config",
    RunContextWrapper: "_tool_invocations",
    RunState: "_auto_previous_response_id _context _conversation_id _current_agent _current_step _generated_items "
    "_last_processed_response _max_turns _model_responses _pending_session_write _previous_response_id "
    "_reasoning_item_id_policy _session_items _terminal_unrecoverable",
    RunResult: "_auto_previous_response_id _conversation_id _current_turn _last_agent _last_processed_response "
    "_model_input_items _previous_response_id _reasoning_item_id_policy _replay_from_model_input_items "
    "_tool_use_tracker_snapshot",
    RunResultStreaming: "_event_queue _input_guardrails_task _state _stored_exception _tool_use_tracker_snapshot",
}
#: A guardrail is not given the run's hooks. Weak, because every task that the run starts keeps it.
_watcher: Variable[weakref.ref[TurnWatcher] | None] = new_variable("stopwhen_turn_watcher", default=None)


def check() -> None:
    require_private_names("openai-agents", "0.28.*", PRIVATE_NAMES)


class NotRun(Exception):
    """From `on_tool_start`, for a shell, patch or custom tool. The SDK goes on with `answer` as the call's output."""

    def __init__(self, answer: RunItem) -> None:
        self.answer = answer


class TurnWatcher(agents.RunHooks[Any]):
    """Hooks that are also around each model call, before each tool call, and around each turn of a plain run.

    The SDK gives a plain run's history only with its own exceptions, so a cut must become one inside its loop.
    """

    def __init__(self, input: object) -> None:
        self._state = input if isinstance(input, RunState) else None
        #: What the model would see next, after handoff filters. None while `_state` has it.
        self._model_items: list[RunItem] | None = None
        self._server: OpenAIServerConversationTracker | None = None
        #: A stream's loop, or the task of a plain run's turn while there is one.
        self.task: asyncio.Task[Any] | None = None
        self.request = Request()

    async def around_turn(self, turn: Callable[[], Awaitable[Any]]) -> Any:
        raise NotImplementedError

    async def around_tools(self, tools: Callable[[], Awaitable[Any]], go_on: Callable[[list[RunItem]], Any]) -> Any:
        """Run all that follows a response. `go_on` ends the turn with those answers to its calls."""
        raise NotImplementedError

    def steered(self, settings: agents.ModelSettings) -> agents.ModelSettings:
        """Give the settings for the model call that follows `on_llm_start`."""
        raise NotImplementedError

    def in_hook(self, role: Role) -> contextlib.AbstractContextManager[object]:
        raise NotImplementedError

    async def get_response(self, attempt: Callable[[], Awaitable[Any]]) -> Any:
        raise NotImplementedError

    def get_stream(self, attempt: Callable[[], AsyncIterator[Any]]) -> AsyncIterator[Any]:
        raise NotImplementedError

    async def may_start(self, call_id: str, tool: Tool | None) -> bool:
        """Say whether a function tool may start, or without `tool` a handoff."""
        raise NotImplementedError

    def waiting_for_person(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    async def around_compaction(self, compact: Callable[[], Awaitable[None]]) -> None:
        raise NotImplementedError

    def on_guardrail_error(self, error: Exception, guardrail: object) -> bool:
        """Take a guardrail's error, and say whether its reply is to be withheld. It may be an inner run's guardrail."""
        raise NotImplementedError

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the SDK loop that starts in this block. Runs with other hooks pass straight through."""
        for owner, names, wrap in _seams():
            for name in names.split():
                if not hasattr(step := getattr(owner, name), "_stopwhen_watches"):
                    setattr(owner, name, watched := functools.wraps(step)(wrap(step)))
                    vars(watched)["_stopwhen_watches"] = True
        with _watcher.holding(weakref.ref(self)):
            yield

    def result_so_far(self, data: agents.RunErrorDetails) -> RunResult:
        """Make a result of the finished turns."""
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


def _seams() -> list[tuple[object, str, Callable[[_Step], _Step]]]:
    actions = (name for name in PRIVATE_NAMES[tool_actions].split() if name.endswith("Action"))
    return [
        (agents.run, "run_single_turn", _watched),
        (agents.run, "resolve_interrupted_turn", lambda step: _watched(_watched_tools(step))),
        (run_loop, "resolve_interrupted_turn", _watched_tools),
        (turn_resolution, "execute_tools_and_side_effects", _watched_tools),
        (Agent, "get_system_prompt", _as_hook),
        (run_loop, "maybe_filter_model_input", _noting_input),
        (run_loop, "get_model_settings", _noting_tools),
        (run_loop, "model_settings_with_prompt_cache_key", _steered),
        (tool_execution, "_execute_tool_output_guardrails", _explaining_stops),
        (guardrails, PRIVATE_NAMES[guardrails], _watched_guardrail),
        (run_loop, "get_response_with_retry stream_response_with_retry", _watched_model),
        (tool_execution._FunctionToolBatchExecutor, "_execute_single_tool_body", _capped_function),
        *((getattr(tool_actions, name), "execute", _capped_action) for name in actions),
        (turn_resolution, "execute_handoffs", _capped_handoff),
        (turn_resolution, "check_for_final_output_from_tools", _without_refused_calls),
        (tool_actions, "resolve_approval_status", _asking_a_person),
        (turn_resolution, "_append_mcp_callback_results", _asking_a_person),
        (session_persistence, "_apply_post_write_compaction", _watched_compaction),
    ]


def _nearest_hooks() -> TurnWatcher | None:
    ref = _watcher.get()
    return None if ref is None else ref()


def _own_hooks() -> TurnWatcher | None:
    """Give the hooks of the running task's own run, or None in a run inside that one."""
    hooks = _nearest_hooks()
    return hooks if hooks is not None and hooks.task is asyncio.current_task() else None


def _as_hook(step: _Step, role: Role = Role.HOOK) -> _Step:
    async def in_hook(*arguments: Any, **given: Any) -> Any:
        hooks = _nearest_hooks()
        with contextlib.nullcontext() if hooks is None else hooks.in_hook(role):
            return await step(*arguments, **given)

    return in_hook


def _noting_input(step: _Step) -> _Step:
    filtered = _as_hook(step)

    async def noting(**given: Any) -> Any:
        if (hooks := _own_hooks()) is None:
            return await step(**given)
        has_tools = hooks.request.has_tools  # the user's filter may run another agent in this task
        data = copy.copy(await filtered(**given))  # or give every run the same object
        hooks.request = Request(data, has_tools)
        return data

    return noting


def _noting_tools(step: _Step) -> _Step:
    def noting(*arguments: Any, **given: Any) -> Any:
        if hooks := _own_hooks():
            hooks.request.has_tools = bool(given.get("has_tools") or given.get("prompt"))
        return step(*arguments, **given)

    return noting


def _steered(step: _Step) -> _Step:
    def steered(*arguments: Any, **given: Any) -> Any:
        settings, hooks = step(*arguments, **given), _own_hooks()
        return settings if hooks is None else hooks.steered(settings)

    return steered


def _watched_tools(step: _Step) -> _Step:
    async def watched(**given: Any) -> Any:
        if not isinstance(hooks := given["hooks"], TurnWatcher):
            return await step(**given)

        def go_on(answers: list[RunItem]) -> SingleStepResult:
            if "pre_step_items" in given:
                before, new = given["pre_step_items"], [*given["processed_response"].new_items, *answers]
            else:
                before = [item for item in given["original_pre_step_items"] if item.type != "tool_approval_item"]
                new, given["run_state"]._terminal_unrecoverable = answers, False
            again = run_steps.NextStepRunAgain()
            return SingleStepResult(given["original_input"], given["new_response"], list(before), new, again, [], [])

        return await hooks.around_tools(functools.partial(step, **given), go_on)

    return watched


def _explaining_stops(step: _Step) -> _Step:
    def explaining(**given: Any) -> Any:
        if given["func_tool"].output_json_schema is None:
            given["real_result"] = explained(given["real_result"])
        return step(**given)

    return explaining


def _watched_model(step: _Step) -> _Step:
    def watched(**given: Any) -> Any:
        if hooks := _own_hooks():
            name = "get_stream" if "get_stream" in given else "get_response"
            given[name] = functools.partial(getattr(hooks, name), given[name])
        return step(**given)

    return watched


def _capped_function(step: _Step) -> _Step:
    refuse = agents.ToolInputGuardrail[Any](
        lambda _: agents.ToolGuardrailFunctionOutput.reject_content(NOT_RUN), name="stopwhen"
    )

    async def capped(batch: Any, **given: Any) -> Any:
        hooks, tool = batch.hooks, given["func_tool"]
        if isinstance(hooks, TurnWatcher) and not await hooks.may_start(given["tool_call"].call_id, tool):
            tool = given["func_tool"] = copy.copy(tool)  # other runs share the user's
            tool.tool_input_guardrails = [refuse]
        return await step(batch, **given)

    return capped


def _capped_action(step: _Step) -> _Step:
    async def capped(**given: Any) -> Any:
        try:
            return await step(**given)
        except NotRun as refused:
            return refused.answer

    return capped


def _capped_handoff(step: _Step) -> _Step:
    async def fail(*_: object) -> NoReturn:
        raise agents.UserError(NOT_RUN)

    async def capped(**given: Any) -> Any:
        hooks, (first, *ignored) = given["hooks"], given["run_handoffs"]
        if isinstance(hooks, TurnWatcher) and not await hooks.may_start(first.tool_call.call_id, None):
            handoff = copy.copy(first.handoff)
            handoff.on_invoke_handoff, handoff.failure_error_function = fail, lambda *_: NOT_RUN
            given["run_handoffs"] = [dataclasses.replace(first, handoff=handoff), *ignored]
        return await step(**given)

    return capped


def _without_refused_calls(step: _Step) -> _Step:
    """Or `tool_use_behavior` could make `NOT_RUN` the final output."""

    async def check(agent: Agent[Any], tool_results: Sequence[Any], context_wrapper: object) -> Any:
        return await step(agent, [result for result in tool_results if result.output is not NOT_RUN], context_wrapper)

    return check


def _asking_a_person(step: _Step) -> _Step:
    async def asking(**given: Any) -> Any:
        hooks = _nearest_hooks()
        with contextlib.nullcontext() if hooks is None else hooks.waiting_for_person():
            return await step(**given)

    return asking


def _watched_compaction(step: _Step) -> _Step:
    async def watched(session: Session, **given: Any) -> None:
        hooks = _nearest_hooks() if agents.is_openai_responses_compaction_aware_session(session) else None
        compact = functools.partial(step, session, **given)
        await (compact() if hooks is None else hooks.around_compaction(compact))

    return watched


def _watched_guardrail(step: _Step) -> _Step:
    is_output = step.__name__ == "run_single_output_guardrail"
    check = _as_hook(step, Role.CHECK if is_output else Role.HOOK)

    async def watched(*arguments: Any, **given: Any) -> Any:
        try:
            return await check(*arguments, **given)
        except Exception as error:
            named, hooks = inspect.signature(step).bind(*arguments, **given).arguments, _nearest_hooks()
            if hooks is None or not hooks.on_guardrail_error(error, named["guardrail"]):
                raise
        # Only a tripwire keeps the SDK from storing the reply.
        tripped = agents.GuardrailFunctionOutput(None, tripwire_triggered=True)
        return agents.OutputGuardrailResult(named["guardrail"], None, named["agent"], tripped)

    return watched


def _watched(step: _Step) -> _Step:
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
    """Set what `to_input_list` gives, and leave `to_state` no step to finish."""
    result._model_input_items = list(model_items)
    result._replay_from_model_input_items = result._model_input_items != result.new_items
    result.interruptions, result._last_processed_response = [], None
    result._state = settled = copy.copy(state)  # type: ignore[union-attr]
    settled._current_step = settled._pending_session_write = settled._last_processed_response = None


def paused_states(state: RunState[Any]) -> dict[str, str]:
    entries = {} if state.pending_input else state.get_tool_use_tracker_snapshot()  # that is a new message
    return {key.removeprefix(_OURS): "".join(text) for key, text in entries.items() if key.startswith(_OURS)}


def keep_paused_states(result: RunResult | RunResultStreaming, states: Mapping[str, str]) -> None:
    """Store our states in a table that a `RunState` keeps whole. It has no other room for others' data."""
    theirs = {key: tools for key, tools in result._tool_use_tracker_snapshot.items() if not key.startswith(_OURS)}
    result._tool_use_tracker_snapshot = theirs | {_OURS + key: [text] for key, text in states.items()}


async def add_items(result: RunResult | RunResultStreaming, items: Sequence[RunItem], session: Session | None) -> None:
    """Add items through the SDK's own write, which gives a session the context and leaves out unknown fields."""
    result.new_items = [*result.new_items, *items]
    result._model_input_items = [*result._model_input_items, *items]
    await session_persistence.save_result_to_session(
        session,
        [],
        list(items),
        reasoning_item_id_policy=result._reasoning_item_id_policy,
        wrapper=result.context_wrapper,
    )


def withhold(result: RunResult | RunResultStreaming, response: agents.ModelResponse) -> None:
    """Take the messages of a response out of a result."""

    def others(items: Sequence[RunItem]) -> list[RunItem]:
        messages = [raw for raw in response.output if raw.type in ("message", "reasoning")]
        return [item for item in items if item.raw_item not in messages]

    result.new_items, result._model_input_items = others(result.new_items), others(result._model_input_items)
    result.raw_responses = [other for other in result.raw_responses if other is not response]
    result.output_guardrail_results, result.final_output = [], None


def is_pause(outcome: SingleStepResult) -> bool:
    return isinstance(outcome.next_step, run_steps.NextStepInterruption)


def has_begun(context: RunContextWrapper[Any], call_id: str) -> bool:
    """Say whether the SDK has marked the call, which it does just before `on_tool_start`."""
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


async def save_input(result: RunResultStreaming, session: Session) -> None:
    """Save a stream's input now. The SDK does so after `on_llm_start`, where a stop would skip it."""
    await run_loop._persist_stream_input_if_needed(
        streamed_result=result,
        session=session,
        server_conversation_tracker=None,
        context_wrapper=result.context_wrapper,
    )


def stream_outputs(result: RunResultStreaming, items: Sequence[RunItem]) -> None:
    names: dict[str, Any] = {"tool_call_output_item": "tool_output", "message_output_item": "message_output_created"}
    for item in items:
        if item.type in names and not result.is_complete:  # as it is once it is cancelled
            result._event_queue.put_nowait(agents.RunItemStreamEvent(name=names[item.type], item=item))


def usage_behind(error: agents.ModelBehaviorError) -> agents.Usage:
    return error._terminal_usage or agents.Usage(requests=1)


def raise_after_events(error: BaseException) -> None:
    """Have a stream raise `error` after the events that its reader has yet to read, and not in their place."""
    agents.exceptions._mark_error_to_drain_stream_events(error)


def cancel_input_guardrails(result: RunResultStreaming) -> None:
    """Cancel the input guardrails, which a cancelled stream would wait for."""
    if result._input_guardrails_task is not None:
        result._input_guardrails_task.cancel()


def end_cut_stream(result: RunResultStreaming, ending: BaseException | None) -> None:
    """End the stream, which a loop that is cancelled before its first step does not do."""
    if not result.is_complete:
        result.is_complete = True
        result._event_queue.put_nowait(run_steps.QueueCompleteSentinel())
    # A cancellation that lands in a handoff's guardrail is kept, to be raised to the stream's reader.
    if isinstance(result._stored_exception, asyncio.CancelledError) or result._stored_exception is ending:
        result._stored_exception = None


def agent_behind(tool: Tool, outer_config: Any) -> tuple[Agent[Any], object] | None:
    """Give the agent of `agent.as_tool()`, and its run config: its own, or else the outer run's."""
    if not isinstance(tool, agents.FunctionTool) or not isinstance(tool._agent_instance, Agent):
        return None
    resolve = tool._resolve_agent_tool_run_config
    return tool._agent_instance, outer_config if resolve is None else resolve(outer_config)


def tool_errors() -> Callable[[], bool]:
    """Hooks get a failed call's message like any result. Only the call's own tracing span is told of the error."""
    span, errors = tool_span(), list[object]()
    if span is None:
        return lambda: False
    if isinstance(span, NoOpSpan):  # tracing is off, and it would forget
        span.set_error = errors.append  # type: ignore[method-assign, assignment]
    return lambda: bool(errors) or span.error is not None
