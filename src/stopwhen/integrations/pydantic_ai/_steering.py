"""Tells the model what the run has to say, in one attempt at a request, of which the history keeps nothing."""

from __future__ import annotations

from dataclasses import replace

from pydantic_ai.messages import InstructionPart
from pydantic_ai.models import ModelRequestContext

from ..._ledger._calls import Call
from ..._run._driven import DrivenRun


def steer(run: DrivenRun, call: Call, request: ModelRequestContext) -> None:
    parameters = request.model_request_parameters
    if request.attempt > 1:  # a fallback model is told the same
        run.steerer.give_back(call)
    steering = run.steerer.steer(call, [tool.name for tool in parameters.output_tools])
    if not steering:
        return
    parts = parameters.instruction_parts or []
    if (note := InstructionPart(steering.text, dynamic=True)) not in parts:  # another policy may have said it
        parameters = replace(parameters, instruction_parts=[*parts, note])
    if steering.is_last:
        parameters = replace(parameters, native_tools=[])
        request.model_settings = {**(request.model_settings or {}), "tool_choice": "none"}  # leaves the output tools
    request.model_request_parameters = parameters
