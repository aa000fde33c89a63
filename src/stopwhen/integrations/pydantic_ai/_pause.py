"""A run's state waits for deferred calls in the metadata of a message, which no model is sent."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse, UserPromptPart

from ..._run._driven import DrivenRun

_KEY = "stopwhen"


async def pause(run: DrivenRun, latest: ModelMessage) -> None:
    states = dict((latest.metadata or {}).get(_KEY, {}))
    await run.pause(states)
    latest.metadata = {**(latest.metadata or {}), _KEY: states}


async def resume(run: DrivenRun, messages: Sequence[ModelMessage]) -> None:
    """For a run without a prompt. `run_stream` hides its last response from hooks, so the request before has it."""
    response = max((index for index, message in enumerate(messages) if isinstance(message, ModelResponse)), default=0)
    if not any(isinstance(part, UserPromptPart) for message in messages[response:] for part in message.parts):
        kept = ((message.metadata or {}).get(_KEY) for message in reversed(messages[max(0, response - 1) :]))
        await run.resume(next(filter(None, kept), {}))
