from collections.abc import Sequence
from typing import NamedTuple, cast

from .._compat import tool_failed, tool_name
from .._kinds import IS_TOOL_RESULT
from ..messages import Message, ToolCallExecutionEvent, ToolCallRequestEvent


class ToolResult(NamedTuple):
    source: str
    name: str | None
    content: str
    failed: bool


def tool_results(messages: Sequence[Message]) -> Sequence[ToolResult]:
    for message in messages:
        if IS_TOOL_RESULT[type(message)]:
            break
    else:
        return ()
    requested: dict[str, str] = {}
    results = []
    for message in messages:
        if isinstance(message, ToolCallRequestEvent):
            requested.update((call.id, call.name) for call in message.content)
        elif IS_TOOL_RESULT[type(message)]:
            for result in cast(ToolCallExecutionEvent, message).content:
                name = tool_name(result) or requested.get(result.call_id)
                results.append(ToolResult(message.source, name, result.content, tool_failed(result)))
    return results
