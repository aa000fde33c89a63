"""Put a run's notes in a model call, and keep its last call from using tools."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from agent_framework import ChatContext, FunctionTool, Message, ResponseStream

from ..._run._notes import Notes
from ..._run._responses import NOT_RUN
from ..._run._steering import Steering


@contextlib.contextmanager
def steered(context: ChatContext, steering: Steering, notes: Notes) -> Iterator[None]:
    """Steer the call in this block through copies of its messages and options, which the tool loop goes on using."""
    if not (steering or notes.texts):
        yield
        return
    messages, options = context.messages, context.options
    context.messages = notes.added_to(messages, steering.text, lambda text: Message("user", [text]), _identify)
    if steering.is_last and options and options.get("tools"):
        provider = getattr(context.client, "OTEL_PROVIDER_NAME", "")
        context.options = {**options, **_without_tools(options["tools"], provider)}
    try:
        yield
    finally:
        context.options = options
        # History that is written at each call keeps what the call sent, and a stream writes it after this block.
        if not isinstance(context.result, ResponseStream):
            context.messages = messages


def _identify(message: Message) -> object:
    return [(content.call_id, content.text) for content in message.contents]


def _without_tools(tools: list[Any], provider: str) -> dict[str, Any]:
    if provider == "aws.bedrock":  # at "none" its client drops the definitions, which the history needs
        return {"tool_choice": "auto"}
    if provider != "anthropic":  # Gemini's and chat completions' own tools ignore the choice
        tools = [tool for tool in tools if isinstance(tool, FunctionTool)]
    return {"tool_choice": "none", "tools": tools}


def stub_pausing_tools(context: ChatContext) -> None:
    """Replace the tools at which the loop would pause, as for an approval, so that it goes on to the last call."""
    options = context.options
    if isinstance(options, dict) and options.get("tools"):
        options["tools"] = [_stand_in(tool) if _pauses(tool) else tool for tool in options["tools"]]


def _pauses(tool: object) -> bool:
    return isinstance(tool, FunctionTool) and (tool.declaration_only or tool.approval_mode == "always_require")


def _stand_in(tool: FunctionTool) -> FunctionTool:
    schema = tool.parameters()
    return FunctionTool(name=tool.name, description=tool.description, func=lambda **_: NOT_RUN, input_model=schema)
