"""Put a run's notes in an agent's model request, and leave its last call no tools."""

from __future__ import annotations

from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.messages import SystemMessage

from ..._ledger._calls import Call
from ..._run._driven import DrivenRun
from ..._run._steering import Steering
from ._internals import kind_of_model, prefers_provider_strategy


def steered(request: ModelRequest[Any], run: DrivenRun, call: Call | None) -> ModelRequest[Any]:
    steering = run.steerer.steer(call, _output_tools(request) if run.steerer.may_steer else ())
    if not steering:
        return request
    if isinstance(request, _SteeredRequest):  # by another policy
        earlier, request = request.steering, request.without_note()
        texts = dict.fromkeys((earlier.text, steering.text))
        steering = Steering("\n\n".join(texts), earlier.is_last or steering.is_last)
    return _with(request, steering)


class _SteeredRequest(ModelRequest[Any]):
    """Stays steered when middleware further in replaces its prompt, its tools or its model."""

    steering: Steering

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        changed = super().override(**overrides)
        vars(changed)["steering"] = self.steering
        return _with(_SteeredRequest.without_note(changed), self.steering)

    def without_note(self: Any) -> ModelRequest[Any]:
        system, text = self.system_message, self.steering.text
        if system is not None:
            blocks = [system.content] if isinstance(system.content, str) else system.content
            kept = [block for block in (_without(block, text) for block in blocks) if block]
            system = system.model_copy(update={"content": "".join(kept) if isinstance(system.content, str) else kept})
        return ModelRequest.override(self, system_message=system)


def _without(block: Any, text: str) -> Any:
    if isinstance(block, str):
        return block.removeprefix(text).replace(f"\n\n{text}", "")
    if not block.get("text"):
        return block
    return (rest := _without(block["text"], text)) and {**block, "text": rest}


def _with(request: ModelRequest[Any], steering: Steering) -> ModelRequest[Any]:
    system, text = request.system_message or SystemMessage(""), steering.text
    content: Any = system.content
    if isinstance(content, str) or not content:
        content = f"{content}\n\n{text}" if content else text
    else:
        content = [*content, {"type": "text", "text": text}]
    changes = {"system_message": system.model_copy(update={"content": content})}
    result = _SteeredRequest.__new__(_SteeredRequest)
    # Not by attribute, which LangChain warns of.
    vars(result).update(vars(request), steering=steering, **changes, **(_no_tools(request) if steering.is_last else {}))
    return result


def _no_tools(request: ModelRequest[Any]) -> dict[str, Any]:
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
    wanted: Any = request.response_format
    if wanted is None or isinstance(wanted, ProviderStrategy):
        return []
    if not isinstance(wanted, ToolStrategy):
        if prefers_provider_strategy(request.model, request.tools):
            return []
        wanted = ToolStrategy(wanted.schema if isinstance(wanted, AutoStrategy) else wanted)
    return [spec.name for spec in wanted.schema_specs]
