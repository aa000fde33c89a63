"""Changes the options of a model call, or of the tool loop, to carry out a note or a wrap-up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from agent_framework import ChatContext, FunctionTool

from ..._run._responses import NOT_RUN
from ..._run._steering import Steering


@contextlib.contextmanager
def steered(context: ChatContext, steering: Steering) -> Iterator[None]:
    """Steer the call in this block through a copy of its options, which the tool loop uses for every call."""
    if not steering:
        yield
        return
    original = context.options
    options = context.options = dict(original or {})
    options["instructions"] = _with_text(options.get("instructions"), steering.text)
    if steering.is_last and options.get("tools"):
        options.update(_without_tools(options["tools"], getattr(context.client, "OTEL_PROVIDER_NAME", "")))
    try:
        yield
    finally:
        context.options = original


def _with_text(instructions: Any, text: str) -> Any:
    if not instructions:
        return text
    if isinstance(instructions, str):  # another policy may have said it
        return instructions if f"\n\n{instructions}".endswith(f"\n\n{text}") else f"{instructions}\n\n{text}"
    return [instructions, text] if isinstance(instructions, Mapping) else [*instructions, text]


def _without_tools(tools: list[Any], provider: str) -> dict[str, Any]:
    if provider == "aws.bedrock":  # at "none" its client drops the definitions, which the history needs
        return {"tool_choice": "auto"}
    if provider != "anthropic":  # Gemini's and chat completions' own tools do not heed the choice
        tools = [tool for tool in tools if isinstance(tool, FunctionTool)]
    return {"tool_choice": "none", "tools": tools}


def ask_nobody(context: ChatContext) -> None:
    """Stand in for the tools at which the loop would pause, so that it goes on to the last call."""
    options = context.options
    if isinstance(options, dict) and options.get("tools"):
        options["tools"] = [_stand_in(tool) if _pauses(tool) else tool for tool in options["tools"]]


def _pauses(tool: object) -> bool:
    return isinstance(tool, FunctionTool) and (tool.declaration_only or tool.approval_mode == "always_require")


def _stand_in(tool: FunctionTool) -> FunctionTool:
    schema = tool.parameters()
    return FunctionTool(name=tool.name, description=tool.description, func=lambda **_: NOT_RUN, input_model=schema)
