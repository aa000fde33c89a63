from collections.abc import Sequence
from typing import NamedTuple, cast

from .._compat import tool_failed, tool_name
from .._kinds import IS_TOOL_EVENT
from ..messages import FunctionCall, Message, ToolCallExecutionEvent, ToolCallRequestEvent

_MAX_OPEN_CALLS = 256


class ToolResult(NamedTuple):
    source: str
    name: str | None
    arguments: str
    content: str
    failed: bool


class ToolResults:
    """Pairs each result with its request, which may have come in an earlier batch."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str], FunctionCall] = {}

    def of(self, messages: Sequence[Message]) -> list[ToolResult]:
        results = []
        for message in messages:
            if not IS_TOOL_EVENT[type(message)]:
                continue
            if isinstance(message, ToolCallRequestEvent):
                self._open.update(((message.source, call.id), call) for call in message.content)
                while len(self._open) > max(_MAX_OPEN_CALLS, len(message.content)):
                    del self._open[next(iter(self._open))]
                continue
            for result in cast(ToolCallExecutionEvent, message).content:
                call = self._open.pop((message.source, result.call_id), None)
                name = tool_name(result) or (call.name if call else None)
                arguments = call.arguments if call else ""
                results.append(ToolResult(message.source, name, arguments, result.content, tool_failed(result)))
        return results
