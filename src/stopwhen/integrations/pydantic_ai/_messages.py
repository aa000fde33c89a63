"""Read Pydantic AI's events, and edit the responses that a stop has cut or left unchecked."""

from __future__ import annotations

from dataclasses import replace

from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
    ToolReturnPart,
)

from ..._policy._chunks import Kind
from ..._run._responses import CUT, NO_ANSWER


def chunk_of(event: AgentStreamEvent) -> tuple[str, Kind]:
    """Give the text that the event adds to a reply, and its kind."""
    if not isinstance(event, PartStartEvent | PartDeltaEvent):
        return "", "text"
    match event.part if isinstance(event, PartStartEvent) else event.delta:
        case TextPartDelta(content_delta=text) | TextPart(content=text):
            return text, "text"
        case ThinkingPartDelta(content_delta=thought) | ThinkingPart(content=thought):
            return thought or "", "thinking"
        case ToolCallPartDelta(args_delta=arguments) | ToolCallPart(args=arguments) if arguments:
            return str(arguments), "tool_arguments"
    return "", "text"


def marked(response: ModelResponse, *, sent: str | None = None, withheld: str = "") -> ModelResponse:
    """Mark a cut response. It loses the text that was `withheld` from its reader, or gains what the provider `sent`."""
    if CUT in (response.metadata or {}):
        return response
    parts = list(response.parts)
    last = max((index for index, part in enumerate(parts) if isinstance(part, TextPart)), default=None)
    if last is not None and isinstance(part := parts[last], TextPart):
        parts[last] = replace(part, content=part.content.removesuffix(withheld))
    elif sent and sent.strip():
        parts.append(TextPart(sent))
    return replace(response, parts=parts, metadata={**(response.metadata or {}), CUT: "true"})


def trimmed(response: ModelResponse, *, keep_calls: bool = False) -> ModelResponse:
    """Trim a cut response to what a provider accepts in a history: its text, and the whole parts before that."""
    returned = {part.tool_call_id for part in response.parts if isinstance(part, NativeToolReturnPart)}
    parts: list[ModelResponsePart] = []
    keep = False
    for part in reversed(response.parts):
        if isinstance(part, TextPart):
            keep = bool(part.content.strip())
        elif isinstance(part, ToolCallPart):
            keep = keep_calls
        elif isinstance(part, NativeToolCallPart | NativeToolReturnPart):
            keep = bool(parts) and part.tool_call_id in returned
        elif not isinstance(part, ThinkingPart):  # thinking stays or goes with the part after it
            keep = bool((response.text or "").strip())
        if keep:
            parts.insert(0, part)
    # Without its id, nobody asks the provider to go on from a response that it never finished.
    return replace(response, parts=parts, state="interrupted", provider_response_id=None)


def failure(call: ToolCallPart, text: str) -> ToolReturnPart:
    return ToolReturnPart(call.tool_name, text, call.tool_call_id, outcome="failed")


def withheld(response: ModelResponse) -> ModelResponse:
    """Give a response without its text and its calls' arguments, for when no validator has checked them."""
    return replace(response, parts=[TextPart(NO_ANSWER), *(replace(call, args="{}") for call in response.tool_calls)])
