"""One model response and its tool results, as the messages of one turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..messages import (
    FunctionCall,
    FunctionExecutionResult,
    HandoffMessage,
    Message,
    ModelUsageEvent,
    RequestUsage,
    TextMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    ToolCallSummaryMessage,
)

#: The result of a tool call that was cut, or not started.
INTERRUPTED = "Error: the run was stopped before this tool call finished. It may or may not have taken effect."


def usage_event(source: str, usage: RequestUsage, model: str | None) -> ModelUsageEvent:
    return ModelUsageEvent(source=source, models_usage=usage, metadata={} if model is None else {"model": model})


@dataclass(eq=False)
class Response:
    source: str
    text: str
    calls: Sequence[FunctionCall]
    usage: RequestUsage
    model: str | None
    thought: str | None
    handoff_to: str | None
    #: The events so far, as the per-turn lane will get them.
    events: list[Message] = field(default_factory=list)
    results: list[FunctionExecutionResult] = field(default_factory=list)
    unanswered: list[FunctionCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.unanswered = list(self.calls)
        if self.thought:
            self.events.append(ThoughtEvent(source=self.source, content=self.thought))

    def _spend(self) -> dict[str, Any]:
        return {"models_usage": self.usage, "metadata": {} if self.model is None else {"model": self.model}}

    def request(self) -> list[Message]:
        """Add the tool request. Gives the events so far without their usage, which the mid-turn lane gets apart."""
        bare = ToolCallRequestEvent(source=self.source, content=list(self.calls))
        shown = [*self.events, bare]
        self.events.append(bare.model_copy(update=self._spend()))
        return shown

    def ending(self) -> list[Message]:
        """The tool results, and the one chat message that the response counts as."""
        fields = {"source": self.source, **({} if self.calls else self._spend())}
        ending: list[Message] = (
            [ToolCallExecutionEvent(source=self.source, content=self.results)] if self.results else []
        )
        if self.handoff_to is not None:
            content = self.text or f"Transferred to {self.handoff_to}."
            return [*ending, HandoffMessage(content=content, target=self.handoff_to, **fields)]
        if self.text or not self.calls:
            return [*ending, TextMessage(content=self.text, **fields)]
        summary = "\n".join(result.content for result in self.results)
        return [
            *ending,
            ToolCallSummaryMessage(content=summary, tool_calls=list(self.calls), results=self.results, **fields),
        ]
