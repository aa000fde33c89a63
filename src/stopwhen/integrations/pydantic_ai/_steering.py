"""Put a run's notes in a model request, and leave its last call only the output tools."""

from __future__ import annotations

from dataclasses import replace

from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart
from pydantic_ai.models import ModelRequestContext

from ..._ledger._calls import Call
from ..._run._driven import DrivenRun


def steer(run: DrivenRun, call: Call, request: ModelRequestContext) -> None:
    """Edit one attempt at a request. The history keeps nothing of the edit."""
    parameters = request.model_request_parameters
    if request.attempt > 1:  # a fallback model is told the same
        run.steerer.give_back(call)
    steering = run.steerer.steer(call, [tool.name for tool in parameters.output_tools])
    if steering or run.steerer.notes.texts:
        request.messages = run.steerer.notes.added_to(request.messages, steering.text, _note, _identify)
    if steering.is_last:
        request.model_request_parameters = replace(parameters, native_tools=[])
        request.model_settings = {**(request.model_settings or {}), "tool_choice": "none"}  # leaves the output tools


def _note(text: str) -> ModelMessage:
    return ModelRequest([UserPromptPart(text)])


def _identify(message: ModelMessage) -> object:
    return [(getattr(part, "tool_call_id", None), getattr(part, "content", None)) for part in message.parts]
