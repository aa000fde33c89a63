"""Pause a run at deferred tool calls, or refuse them.

The run's state waits in the metadata of a message, which no model is sent.
"""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart, UserPromptPart
from pydantic_ai.tools import DeferredToolRequests
from pydantic_graph import End

from ..._run._driven import DrivenRun
from ..._run._responses import NOT_RUN
from .._recounting import recount
from ._messages import failure

_KEY = "stopwhen"


def deferred_calls(result: object) -> DeferredToolRequests | None:
    """Give the deferred calls with which a node's result ends the run, if it does."""
    output = result.data.output if isinstance(result, End) else None
    return output if isinstance(output, DeferredToolRequests) else None


def refuse_deferred_calls(run: DrivenRun, result: object) -> ModelRequest | None:
    """Answer the deferred calls after a cut, a veto or a last call, so that none is left to approve or run."""
    if (requests := deferred_calls(result)) is None or run.may_run_tools():
        return None
    parts = [failure(call, NOT_RUN) for call in requests.approvals]
    parts += [failure(call, run.unfinished_result(call.tool_call_id)) for call in requests.calls]
    vars(requests).update(vars(DeferredToolRequests()))  # `run_stream` gives its caller this very object
    return ModelRequest(parts)


async def pause(run: DrivenRun, latest: ModelMessage) -> None:
    """Save the run's state on the latest message, beside the states of the agent's other policies."""
    states = dict((latest.metadata or {}).get(_KEY, {}))
    await run.pause(states)
    latest.metadata = {**(latest.metadata or {}), _KEY: states}


async def resume(run: DrivenRun, messages: Sequence[ModelMessage]) -> None:
    """Go on from a pause, in a run without a prompt.

    `run_stream` hides its last response from hooks, so the request before that has the state.
    """
    response = max((index for index, message in enumerate(messages) if isinstance(message, ModelResponse)), default=0)
    if not any(isinstance(part, UserPromptPart) for message in messages[response:] for part in message.parts):
        kept = ((message.metadata or {}).get(_KEY) for message in reversed(messages[max(0, response - 1) :]))
        if states := next(filter(None, kept), None):
            await run.resume(states)
        elif _has_open_calls(messages[response:]):  # the app has stored the messages without their metadata
            await recount(run, messages)


def _has_open_calls(ending: Sequence[ModelMessage]) -> bool:
    parts = [part for message in ending for part in message.parts]
    answered = {getattr(part, "tool_call_id", None) for part in parts if not isinstance(part, ToolCallPart)}
    return any(isinstance(part, ToolCallPart) and part.tool_call_id not in answered for part in parts)
