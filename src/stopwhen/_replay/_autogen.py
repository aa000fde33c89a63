"""AutoGen's saved messages, and the batches that a team would have shown its condition."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pydantic import RootModel, ValidationError

from .. import _compat as vocabulary
from .._compat import BaseAgentEvent, BaseChatMessage, Message, ToolCallExecutionEvent, ToolCallRequestEvent
from .._validate import did_you_mean, shown

_TYPES: dict[str, Any] = {
    name: getattr(vocabulary, name)
    for name in vocabulary.__all__
    if name.endswith(("Message", "Event")) and name != "Message" and not name.startswith("Base")
}
_NEVER_SHOWN = {"ModelClientStreamingChunkEvent", "SelectSpeakerEvent", "SelectorEvent", "UserInputRequestedEvent"}
_ORCHESTRATOR = "MagenticOneOrchestrator"


def is_like(record: object) -> bool:
    """Say whether a record seems to be one of AutoGen's messages, valid or not."""
    if not isinstance(record, Mapping):
        return isinstance(record, BaseChatMessage | BaseAgentEvent)
    is_named_so = re.fullmatch(r"(?:[A-Z][a-z]+){2,}(?:\[.*)?", str(record.get("type")))
    return "role" not in record and ("source" in record or bool(is_named_so))


def message_from(record: object, position: str) -> Message:
    if isinstance(record, BaseChatMessage | BaseAgentEvent):
        return record
    if not isinstance(record, Mapping):
        raise ValueError(f"{position} must be a message or its dict, got {shown(record)}.")
    fields, name = dict(record), record.get("type")
    if isinstance(name, str) and name.startswith("StructuredMessage"):
        kind = _TYPES["StructuredMessage"][RootModel[Any]]
        fields.pop("format_string", None)
    elif isinstance(name, str) and name in _TYPES:
        kind = _TYPES[name]
    elif hint := did_you_mean(name, _TYPES):
        raise ValueError(f"{position} has the type {shown(name)}.{hint}")
    else:
        raise ValueError(
            f"{position} has the type {shown(name)}. Use one of {sorted(_TYPES)}, or pass message objects."
        )
    # Older AutoGen releases did not store these.
    if name == "ToolCallSummaryMessage":
        fields = {"tool_calls": [], "results": [], **fields}
    if name == "ToolCallExecutionEvent" and isinstance(fields.get("content"), list):
        fields["content"] = [{"name": "", **item} if isinstance(item, Mapping) else item for item in fields["content"]]
    try:
        message: Message = kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise ValueError(f"{position} is not a valid {name}: {field}: {problem['msg']}.") from None
    return message


def batches(messages: list[Message]) -> list[list[int]]:
    """The indexes of each batch: first the task, then each reply with its events."""
    task = 0
    while task < len(messages) and messages[task].source == "user" and isinstance(messages[task], BaseChatMessage):
        task += 1
    orchestrated = any(message.source == _ORCHESTRATOR for message in messages)
    result = [list(range(task))] if task and not orchestrated else []
    answered_at = _where_answered(messages)
    batch: list[int] = []
    open_until = -1
    for index, message in enumerate(messages[task:], task):
        if type(message).__name__ in _NEVER_SHOWN or message.source == _ORCHESTRATOR:
            continue
        batch.append(index)
        # An agent used as a tool speaks between the call and its result, within its caller's turn.
        open_until = max(open_until, answered_at.get(index, -1))
        if isinstance(message, BaseChatMessage) and index > open_until:
            result.append(batch)
            batch = []
    return [*result, batch] if batch else result


def _where_answered(messages: list[Message]) -> dict[int, int]:
    asked: dict[tuple[str, str], int] = {}
    answered = {}
    for index, message in enumerate(messages):
        if isinstance(message, ToolCallRequestEvent):
            asked.update(((message.source, call.id), index) for call in message.content)
        elif isinstance(message, ToolCallExecutionEvent):
            for result in message.content:
                if (message.source, result.call_id) in asked:
                    answered[asked.pop((message.source, result.call_id))] = index
    return answered
