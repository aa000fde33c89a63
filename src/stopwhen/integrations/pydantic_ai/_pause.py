"""A run's state waits for deferred calls in the metadata of a message, which no model is sent."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, UserPromptPart

from ..._run._driven import DrivenRun
from .._recounting import recount

_KEY = "stopwhen"


async def pause(run: DrivenRun, latest: ModelMessage) -> None:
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
