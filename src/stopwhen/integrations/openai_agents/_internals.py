"""All that the integration needs from the OpenAI Agents SDK beyond its public interface, by feature.

The public hooks are enough to stop a run between two model calls. They cannot end a turn half-way and keep it, so
`watch_steps` wraps the SDK's functions for a turn and for its tools. Nor do they reach a model call, so it wraps the
one that picks the model.
"""

from __future__ import annotations

import copy
import functools
import pkgutil
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import agents
from agents import Agent, Model, ModelResponse, RunContextWrapper, RunItem, RunResult, RunResultStreaming, RunState

from ..._context import Variable, new_variable
from .._extras import Feature

Step = Callable[..., Any]
Result = RunResult | RunResultStreaming
_Feature = functools.partial(Feature, "openai-agents", "0.28.*")
_OURS = "stopwhen:"
_LOOP, _STEPS = "agents.run_internal.run_loop", "agents.run_internal.run_steps"
_SERVER_IDS = "auto_previous_response_id conversation_id previous_response_id"

RESULTS = _Feature("to give the result of a stopped run", {RunResult: "_last_agent"})
TURNS = _Feature(
    "to stop a run in mid-turn",
    {
        "agents.run": "run_single_turn",
        _LOOP: "run_single_turn_streamed",
        "agents.run_internal.turn_resolution": "execute_tools_and_side_effects",
        _STEPS: "NextStepInterruption NextStepRunAgain",
        f"{_STEPS}:SingleStepResult": "new_step_items next_step pre_step_items",
        "agents.run_internal.oai_conversation:OpenAIServerConversationTracker": _SERVER_IDS,
        RunResult: "_model_input_items _replay_from_model_input_items",
        RunContextWrapper: "_tool_invocations",
    },
)
MODEL_CALLS = _Feature("to cut or count model calls, or to tell the model anything", {_LOOP: "get_model"})
APPROVALS = _Feature(
    "to resume a run that has paused for an approval",
    {
        "agents.run": "resolve_interrupted_turn",
        _LOOP: "resolve_interrupted_turn",
        RunResult: "_tool_use_tracker_snapshot",
        RunResultStreaming: "_tool_use_tracker_snapshot",
        RunState: "_terminal_unrecoverable",
    },
)
STREAMED_SESSIONS = _Feature("to stream a run that has a session", {_LOOP: "_persist_stream_input_if_needed"})
LATE_ERRORS = _Feature("to raise after a stream's events", {"agents.exceptions": "_mark_error_to_drain_stream_events"})


@dataclass
class ToolsStep:
    """The part of a turn that follows the response: its tools, its handoff, or the parsing of its output."""

    run: Callable[[], Awaitable[Any]]
    #: Gives an outcome in its progress, with which the SDK stores and streams those items as the turn's, and goes on.
    go_on: Callable[[Sequence[RunItem]], Any]
    response: ModelResponse
    context: RunContextWrapper[Any]
    #: The items of the response, and those that the history had before the step.
    asked: Sequence[RunItem]
    history: Sequence[RunItem]
    is_resumed: bool


class Watcher(Protocol):
    """What the wrapped functions call in a run that has a policy."""

    progress: Progress

    async def around_turn(self, turn: Callable[[], Awaitable[Any]], *, is_resumed: bool) -> Any: ...

    async def around_tools(self, step: ToolsStep) -> Any: ...

    def around_model(self, model: Model, agent: Agent[Any], config: object) -> Model: ...


#: Weak, because every task that the run starts keeps it.
_watcher: Variable[weakref.ref[Any] | None] = new_variable("stopwhen_agents_run", default=None)


def nearest_watcher() -> Any:
    """Give the hooks of the run that the running code is part of, or None. The code may be an inner agent's."""
    ref = _watcher.get()
    return None if ref is None else ref()


def wrap_once(owner: object, name: str, wrap: Callable[[Step], Step]) -> None:
    """Wrap a function of the SDK for good. Outside our runs, each wrapper passes straight through."""
    if not hasattr(step := getattr(owner, name), "_stopwhen_watches"):
        wrapped = functools.wraps(step)(wrap(step))
        vars(wrapped)["_stopwhen_watches"] = True
        setattr(owner, name, wrapped)


def watch_steps(watcher: Watcher) -> AbstractContextManager[None]:
    """Give the block in which to start the SDK's loop, with `watcher` as its hooks."""
    seams: list[tuple[Feature, str, str, Callable[[Step], Step]]] = [
        (TURNS, "agents.run", "run_single_turn", _watched_turn),
        (TURNS, _LOOP, "run_single_turn_streamed", _watched_turn),
        (TURNS, "agents.run_internal.turn_resolution", "execute_tools_and_side_effects", _watched_tools),
        (APPROVALS, "agents.run", "resolve_interrupted_turn", lambda step: _watched_turn(_watched_tools(step))),
        (APPROVALS, _LOOP, "resolve_interrupted_turn", lambda step: _watched_turn(_watched_tools(step))),
        (MODEL_CALLS, _LOOP, "get_model", _watched_model),
    ]
    for feature, module, name, wrap in seams:
        if feature:
            wrap_once(_resolved(module), name, wrap)
    return _watcher.holding(weakref.ref(watcher))


_resolved: Callable[[str], Any] = functools.cache(pkgutil.resolve_name)


def _watched_turn(step: Step) -> Step:
    """Wrap the SDK's function for a turn, to pass it through `around_turn` and note the run's progress."""

    async def watched(*arguments: Any, **given: Any) -> Any:
        turn, hooks = functools.partial(step, *arguments, **given), nearest_watcher()
        if hooks is None or not any(argument is hooks for argument in (given.get("hooks"), *arguments)):
            return await turn()
        progress = hooks.progress
        progress.state, progress.server = (
            given.get("run_state") or progress.state,
            given.get("server_conversation_tracker"),
        )
        progress.model_items = list(given.get("generated_items") or given.get("original_pre_step_items") or ())
        outcome = await hooks.around_turn(turn, is_resumed="original_pre_step_items" in given)
        progress.model_items = outcome.pre_step_items + outcome.new_step_items
        return outcome

    return watched


def _watched_tools(step: Step) -> Step:
    """Wrap the SDK's function for what follows a response, to pass it through `around_tools`."""

    async def watched(**given: Any) -> Any:
        if (hooks := nearest_watcher()) is None or given["hooks"] is not hooks:
            return await step(**given)
        is_resumed = "pre_step_items" not in given
        earlier = given["original_pre_step_items" if is_resumed else "pre_step_items"]
        history = [item for item in earlier if not (is_resumed and item.type == "tool_approval_item")]

        def go_on(items: Sequence[RunItem]) -> Any:
            if is_resumed:
                given["run_state"]._terminal_unrecoverable = False
            steps, response = _resolved(_STEPS), given["new_response"]
            again = steps.NextStepRunAgain()
            return steps.SingleStepResult(given["original_input"], response, history, list(items), again, [], [])

        run, asked = functools.partial(step, **given), list(given["processed_response"].new_items)
        return await hooks.around_tools(
            ToolsStep(run, go_on, given["new_response"], given["context_wrapper"], asked, history, is_resumed)
        )

    return watched


def _watched_model(step: Step) -> Step:
    """Wrap the SDK's function that picks a model, to pass the model through `around_model`."""

    def watched(agent: Agent[Any], config: object, *arguments: Any, **given: Any) -> Any:
        model, hooks = step(agent, config, *arguments, **given), nearest_watcher()
        return model if hooks is None else hooks.around_model(model, agent, config)

    return watched


class Progress:
    """How far a run that is not streamed has come, in the details that the SDK's errors leave out."""

    def __init__(self, input: object) -> None:
        self.state = input if isinstance(input, RunState) else None
        #: What the model would see next, after handoff filters.
        self.model_items: list[RunItem] | None = None
        self.server: object = None

    def result(self, data: agents.RunErrorDetails, max_turns: int | None) -> RunResult:
        """Make a result of the finished turns, from which `to_input_list` and `to_state` can go on."""
        fields = {name: value for name, value in vars(data).items() if name != "last_agent"}
        result = RunResult(**fields, final_output=None, _last_agent=data.last_agent, max_turns=max_turns)
        # A server is sent only the latest items, and allows no filter.
        model_items = data.new_items if self.server or self.model_items is None else self.model_items
        vars(result).update(
            {f"_{name}": getattr(self.server, name) for name in _SERVER_IDS.split() if self.server},
            _current_turn=len(data.raw_responses),
            _reasoning_item_id_policy=getattr(self.state, "_reasoning_item_id_policy", None),
            _model_input_items=list(model_items),
            _replay_from_model_input_items=model_items != data.new_items,
            _state=copy.copy(self.state),
        )
        return result


def leave_out(result: Result, is_unwanted: Callable[[RunItem], bool]) -> None:
    """Take items out of a result, and out of what the model is sent when the conversation goes on from that."""
    for name in ("new_items", "_model_input_items"):
        setattr(result, name, [item for item in getattr(result, name, ()) if not is_unwanted(item)])


def paused_states(state: RunState[Any]) -> dict[str, str]:
    """Give the states that `keep_paused_states` has stored, or none if a new message makes this a new run."""
    entries = {} if state.pending_input else state.get_tool_use_tracker_snapshot()
    return {key.removeprefix(_OURS): "".join(text) for key, text in entries.items() if key.startswith(_OURS)}


def keep_paused_states(result: Result, states: Mapping[str, str]) -> None:
    """Store our states in a table that a `RunState` keeps whole. It has no other room for others' data."""
    if APPROVALS:
        theirs = {key: tools for key, tools in result._tool_use_tracker_snapshot.items() if not key.startswith(_OURS)}
        result._tool_use_tracker_snapshot = theirs | {_OURS + key: [text] for key, text in states.items()}


def is_pause(outcome: Any) -> bool:
    """Say whether a turn has ended in a wait for approval."""
    return isinstance(outcome.next_step, _resolved(_STEPS).NextStepInterruption)


def has_begun(context: RunContextWrapper[Any], call_id: str) -> bool:
    """Say whether the SDK has marked the call, which it does just before `on_tool_start`."""
    return not TURNS or (call_id in context._tool_invocations and context._tool_invocations[call_id].executed)


async def save_input(result: RunResultStreaming, session: agents.Session) -> None:
    """Save a stream's input now. The SDK does so after `on_llm_start`, where a stop would skip it."""
    await _resolved(_LOOP)._persist_stream_input_if_needed(
        streamed_result=result,
        session=session,
        server_conversation_tracker=None,
        context_wrapper=result.context_wrapper,
    )


def raise_after_events(error: BaseException) -> None:
    """Have a stream raise `error` after the events that its reader has yet to read, and not in their progress."""
    if LATE_ERRORS:
        agents.exceptions._mark_error_to_drain_stream_events(error)
