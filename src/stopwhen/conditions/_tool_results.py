"""Pair tool results with the calls that they answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from .._compat import Message, ToolCallExecutionEvent, ToolCallRequestEvent, tool_failed, tool_name
from .._kinds import IS_TOOL_EVENT

#: The result of a tool call that never started.
NOT_RUN = "Error: the run was stopped, so this tool call was not run."
_MAX_OPEN_CALLS = 256


class ToolResult(NamedTuple):
    source: str
    name: str | None
    #: The fingerprint of its call's name and arguments.
    call: int
    content: str
    failed: bool
    call_id: str

    @property
    def has_run(self) -> bool:
        return not self.content.endswith(NOT_RUN)


@dataclass
class ToolResults:
    """Pairs each result with its request, which may have come in an earlier batch."""

    #: The name and fingerprint of each call without a result, by source and id.
    open: dict[str, tuple[str, int]] = field(default_factory=dict)
    #: The keys of the latest request's calls. It is no field, because it is not saved.
    latest = cast("tuple[str, ...]", ())

    def as_json(self) -> dict[str, Any]:
        return {"open": {key: list(call) for key, call in self.open.items()}}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "ToolResults":
        return ToolResults({key: (name, fingerprint) for key, (name, fingerprint) in data["open"].items()})

    def of(
        self, messages: Sequence[Message], fingerprint: Callable[[str, str], int] = lambda name, arguments: 0
    ) -> list[ToolResult]:
        """Give the tool results in a batch, and remember its requests. `fingerprint` reduces a call to a number."""
        results = []
        for message in messages:
            if not IS_TOOL_EVENT[type(message)]:
                continue
            if isinstance(message, ToolCallRequestEvent):
                for call in message.content:
                    self.open[f"{message.source} {call.id}"] = call.name, fingerprint(call.name, call.arguments)
                self.latest = tuple(f"{message.source} {call.id}" for call in message.content)
                while len(self.open) > max(_MAX_OPEN_CALLS, len(message.content)):
                    del self.open[next(iter(self.open))]
                continue
            for result in cast(ToolCallExecutionEvent, message).content:
                name = tool_name(result)
                asked, number = self.open.pop(f"{message.source} {result.call_id}", (name, fingerprint(name or "", "")))
                name, failed = name or asked, tool_failed(result)
                results.append(ToolResult(message.source, name, number, result.content, failed, result.call_id))
        return results
