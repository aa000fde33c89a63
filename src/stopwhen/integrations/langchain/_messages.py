"""Read LangChain's messages, and make those that a stop adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

from ..._compat import RequestUsage
from ..._ledger._reported import langchains_usage
from ..._run._responses import NO_ANSWER, with_attachments

#: The key in the metadata of the message that stands for a stopped run's answer. Its value is "true".
STOPPED = "stopwhen_stopped"


def stand_in(text: str = NO_ANSWER, **fields: Any) -> AIMessage:
    """Make the message that stands where the answer of a stopped run would."""
    return AIMessage(text, response_metadata={STOPPED: "true"}, **fields)


def failure(text: str, call_id: str | None, name: str | None) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call_id or "", name=name, status="error")


def last_response(messages: Sequence[BaseMessage]) -> tuple[AIMessage | None, Sequence[BaseMessage]]:
    """Give the last response, and the messages after it."""
    for index in reversed(range(len(messages))):
        if isinstance(response := messages[index], AIMessage):
            return response, messages[index + 1 :]
    return None, messages


def latest_results(messages: Sequence[BaseMessage]) -> list[ToolMessage]:
    """List the tool results that follow the last response."""
    return [message for message in last_response(messages)[1] if isinstance(message, ToolMessage)]


def open_calls(messages: Sequence[BaseMessage]) -> list[ToolCall]:
    """List the calls of the last response that have no result."""
    response, after = last_response(messages)
    answered = {getattr(message, "tool_call_id", None) for message in after}
    return [call for call in response.tool_calls if call["id"] not in answered] if response else []


def usage_of(message: AIMessage) -> RequestUsage | None:
    blocks = () if isinstance(message.content, str) else message.content_blocks
    return langchains_usage(message.usage_metadata, message.response_metadata, blocks)


def result_text(message: ToolMessage) -> str:
    blocks = [block for block in message.content if isinstance(block, dict)] if type(message.content) is list else []
    # LangChain gives each block a random id.
    return with_attachments(str(message.text), ({**block, "id": ""} for block in blocks if block.get("type") != "text"))


def reasoning_of(message: BaseMessage) -> str | None:
    if isinstance(message.content, str) and not message.additional_kwargs:
        return None
    return "".join(block.get("reasoning", "") for block in message.content_blocks if block["type"] == "reasoning")
