"""Read a past run, and cut it into the batches that a team would have shown its condition."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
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


def read(run: object) -> tuple[list[Message], bool]:
    """The messages, and whether they all say when they were made."""
    if isinstance(run, os.PathLike):
        run = Path(run).read_bytes()
    elif hasattr(run, "read"):
        run = run.read()
    if isinstance(run, str | bytes):
        run = _parse(run)
    records = run.get("messages") if isinstance(run, Mapping) else getattr(run, "messages", run)
    if isinstance(records, str | Mapping | BaseChatMessage | BaseAgentEvent) or not isinstance(records, Iterable):
        raise TypeError(f"messages must be a TaskResult, a list of messages, or their JSON, got {shown(run)}.")
    listed = list(records)
    dated = all("created_at" in item if isinstance(item, Mapping) else hasattr(item, "created_at") for item in listed)
    read = [_message(item, f"messages[{index}]") for index, item in enumerate(listed)]
    return read, dated and all(hasattr(message, "created_at") for message in read)


def _parse(data: str | bytes) -> object:
    try:
        text = (data.decode(json.detect_encoding(data)) if isinstance(data, bytes) else data).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"messages is not UTF-8 at byte {error.start}. Save the file as UTF-8.") from None
    values, decoder, position = [], json.JSONDecoder(), 0
    try:  # one JSON value, or one per line
        while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"messages is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Pass JSON text, or a pathlib.Path for a file."
        ) from None
    except RecursionError:
        raise ValueError("messages nests its JSON too deeply to be a run. Pass a list of messages.") from None
    if not values:
        raise ValueError("messages is empty text. Pass the JSON of a TaskResult, or of a list of messages.")
    return values if len(values) > 1 or (isinstance(values[0], dict) and "type" in values[0]) else values[0]


def _message(record: object, position: str) -> Message:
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
    elif "messages" in record:
        raise ValueError(f"{position} is a whole run, and replay takes one. Call it for each run, or each line.")
    elif "role" in record:
        raise ValueError(
            f"{position} has the type {shown(name)} and a role, as a provider's message does. "
            "Pass AutoGen's form, such as TextMessage(source=role, content=text)."
        )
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


def batches(messages: list[Message]) -> list[tuple[int, list[Message]]]:
    """Each batch, with the index of its last message: first the task, then each reply with its events."""
    task = 0
    while task < len(messages) and messages[task].source == "user" and isinstance(messages[task], BaseChatMessage):
        task += 1
    orchestrated = any(message.source == _ORCHESTRATOR for message in messages)
    result = [(task - 1, messages[:task])] if task and not orchestrated else []
    answered_at = _where_answered(messages)
    batch: list[Message] = []
    open_until = last = -1
    for index, message in enumerate(messages[task:], task):
        if type(message).__name__ in _NEVER_SHOWN or message.source == _ORCHESTRATOR:
            continue
        batch.append(message)
        last = index
        # An agent used as a tool speaks between the call and its result, within its caller's turn.
        open_until = max(open_until, answered_at.get(index, -1))
        if isinstance(message, BaseChatMessage) and index > open_until:
            result.append((index, batch))
            batch = []
    return [*result, (last, batch)] if batch else result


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
