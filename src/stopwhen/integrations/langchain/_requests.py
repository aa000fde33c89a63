"""Put a run's notes in an agent's model request, and leave its last call no tools."""

from __future__ import annotations

from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.messages import AnyMessage, HumanMessage

from ..._ledger._calls import Call
from ..._run._driven import DrivenRun
from ..._run._notes import Notes
from ..._run._steering import Steering
from ._internals import kind_of_model, prefers_provider_strategy

_Edits = tuple[tuple[Steering, Notes], ...]


def steered(request: ModelRequest[Any], run: DrivenRun, call: Call | None) -> ModelRequest[Any]:
    """Give the request with the run's notes, and without usable tools if it is the last call."""
    steering = run.steerer.steer(call, _output_tools(request) if run.steerer.may_steer else ())
    notes = run.steerer.notes
    if not (steering or notes.texts):
        return request
    earlier = request.edits if isinstance(request, _SteeredRequest) else ()  # those of another policy
    return _edited(request, (*earlier, (steering, notes)))


class _SteeredRequest(ModelRequest[Any]):
    """A request that stays steered when middleware further in replaces its messages, its tools or its model."""

    edits: _Edits

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        return _edited(super().override(**overrides), self.edits)


def _edited(request: ModelRequest[Any], edits: _Edits) -> ModelRequest[Any]:
    """Copy a request with the edits. Notes that it already has are taken out first, so that none comes twice."""
    ours = [text for _, notes in edits for text in notes.texts]
    messages = [message for message in request.messages if message.text not in ours]
    for steering, notes in edits:
        messages = notes.added_to(messages, steering.text, HumanMessage, _identify)
    no_tools = _no_tools(request) if any(steering.is_last for steering, _ in edits) else {}
    result = _SteeredRequest.__new__(_SteeredRequest)
    # Not by attribute, which LangChain warns of.
    vars(result).update(vars(request), edits=edits, messages=messages, **no_tools)
    return result


def _identify(message: AnyMessage) -> object:
    return getattr(message, "tool_call_id", None), message.text


def _no_tools(request: ModelRequest[Any]) -> dict[str, Any]:
    """Give the fields of a request in which the model can call only its output tools."""
    # Providers refuse these two where no tool may be called.
    settings = {k: v for k, v in request.model_settings.items() if k not in ("tool_choice", "parallel_tool_calls")}
    # A provider's own tools have no name, unless its tool choice bars them too.
    tools = [tool for tool in request.tools if not isinstance(tool, dict) or "name" in tool or "function" in tool]
    if not tools or _output_tools(request):
        return {"tools": [], "tool_choice": None, "model_settings": settings}
    kind = kind_of_model(request.model)
    # To these two, "none" would be the name of a tool.
    choice = {"type": "none"} if "anthropic" in kind else None if "bedrock" in kind else "none"
    if request.response_format is not None and choice:
        settings["tool_choice"] = choice  # a `ProviderStrategy` ignores the request's
    return {"tools": tools, "tool_choice": choice, "model_settings": settings}


def _output_tools(request: ModelRequest[Any]) -> list[str]:
    """Name the tools through which the model gives its `response_format`, if it gives that through tools."""
    wanted: Any = request.response_format
    if wanted is None or isinstance(wanted, ProviderStrategy):
        return []
    if not isinstance(wanted, ToolStrategy):
        if prefers_provider_strategy(request.model, request.tools):
            return []
        wanted = ToolStrategy(wanted.schema if isinstance(wanted, AutoStrategy) else wanted)
    return [spec.name for spec in wanted.schema_specs]
