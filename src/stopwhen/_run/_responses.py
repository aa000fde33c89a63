"""One model response and its tool results, as the messages of one turn."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._compat import (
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
from .._ledger._calls import Call
from .._ledger._usage import bill_of, billed, cleaned, is_estimated
from .._unique import unique_id
from ..conditions._tool_results import NOT_RUN as NOT_RUN

#: The key in the metadata of a reply that was cut. Its value is "true".
CUT = "stopwhen_cut"
#: What stands where callers read the answer of a run that has none. It has no reason, which is for operators.
NO_ANSWER = "I had to stop before I could finish."
#: The result of a tool call that was cut.
INTERRUPTED = "Error: the run was stopped before this tool call finished. It may or may not have taken effect."


def stopped_subagent(reason: str) -> str:
    """Give the text that an agent which was stopped returns to the agent whose tool it is."""
    return f"The agent was stopped before it finished: {reason}"


def tool_result(call: FunctionCall, content: str, is_error: bool) -> FunctionExecutionResult:
    return FunctionExecutionResult(call_id=call.id, name=call.name, content=content, is_error=is_error)


def _envelope(source: str, usage: RequestUsage | None = None, model: str | None = None) -> dict[str, Any]:
    """Give a message's common fields. Their defaults (a UUID, a deep copy of `{}`) cost more than a whole check."""
    metadata = {} if model is None else {"model": model}
    return {"id": unique_id(), "source": source, "models_usage": usage and cleaned(usage), "metadata": metadata}


def with_attachments(text: str, attachments: Iterable[object]) -> str:
    """Give a tool's result with a line for each image or file in it, which changes when that data does."""
    data = (item if isinstance(item, bytes) else str(item).encode(errors="replace") for item in attachments)
    return "\n".join(filter(len, [text, *(f"[attachment {zlib.crc32(item):08x}]" for item in data)]))


def usage_event(source: str, usage: RequestUsage, model: str | None) -> ModelUsageEvent:
    fields = _envelope(source, usage, model)
    if is_estimated(usage):
        fields["metadata"]["estimated"] = "true"
    return ModelUsageEvent(**fields)


def as_usage_event(message: Message, call: Call) -> ModelUsageEvent:
    """Make the event for a message's usage. The usage object ties even a copy of the event to the call."""
    assert message.models_usage is not None
    told = cleaned(message.models_usage)
    usage = billed(told.prompt_tokens, told.completion_tokens, bill_of(told))
    call.attach(usage)
    return usage_event(message.source, usage, getattr(message, "metadata", {}).get("model"))


def without_usage(message: Message) -> Message:
    return message if message.models_usage is None else message.model_copy(update={"models_usage": None})


@dataclass(eq=False)
class Response:
    """One model response, with the results of its tool calls so far."""

    source: str
    text: str
    calls: Sequence[FunctionCall]
    usage: RequestUsage | None
    model: str | None
    thought: str | None
    handoff_to: str | None
    #: The arguments of the output tool's call, once they are accepted as the run's answer.
    output: str | None = None
    #: Whether the blocks around its run get it from that run, and not from the HTTP layer or another run.
    is_shared: bool = False
    #: Whether a block has counted it as a message before it was whole.
    is_counted: bool = False
    #: The events so far, as the per-turn conditions will get them.
    events: list[Message] = field(default_factory=list)
    results: list[FunctionExecutionResult] = field(default_factory=list)
    unanswered: list[FunctionCall] = field(default_factory=list)

    def opening(self) -> list[Message]:
        """Give the response's first events: its thought, and then its tool request or whole reply, with its usage."""
        self.unanswered = list(self.calls)
        if self.thought:
            self.events.append(ThoughtEvent(content=self.thought, **_envelope(self.source)))
        fields = _envelope(self.source, self.usage, self.model)
        self.events.append(
            ToolCallRequestEvent(content=list(self.calls), **fields) if self.calls else self._reply(fields)
        )
        return self.events

    def ending(self) -> list[Message]:
        """Give the response's last events: the tool results, and the one chat message that it counts as."""
        fields = _envelope(self.source)
        if self.output is not None:
            fields["metadata"]["output"] = self.output
        if not self.results:
            return [self._reply(fields)]
        return [ToolCallExecutionEvent(content=self.results, **_envelope(self.source)), self._reply(fields)]

    def _reply(self, fields: dict[str, Any]) -> Message:
        if self.handoff_to is not None:
            content = self.text or f"Transferred to {self.handoff_to}."
            return HandoffMessage(content=content, target=self.handoff_to, **fields)
        if self.text or not self.calls:
            return TextMessage(content=self.text, **fields)
        summary = "\n".join(result.content for result in self.results)
        return ToolCallSummaryMessage(content=summary, tool_calls=list(self.calls), results=self.results, **fields)
