"""A run's state waits for deferred calls in the metadata of the response that made them. No model is sent that."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse, UserPromptPart

from ..._run._driven import DrivenRun

_KEY = "stopwhen"


async def pause(run: DrivenRun, messages: Sequence[ModelMessage]) -> None:
    response = next(message for message in reversed(messages) if isinstance(message, ModelResponse))
    states = dict((response.metadata or {}).get(_KEY, {}))
    await run.pause(states)
    response.metadata = {**(response.metadata or {}), _KEY: states}


async def resume(run: DrivenRun, messages: Sequence[ModelMessage]) -> None:
    """For a run without a prompt."""
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            await run.resume((message.metadata or {}).get(_KEY, {}))
            return
        if any(isinstance(part, UserPromptPart) for part in message.parts):
            return
