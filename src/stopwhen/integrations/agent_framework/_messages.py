"""Read Agent Framework's messages in our vocabulary."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from agent_framework import Content, Message, UsageDetails

from ..._compat import FunctionCall, RequestUsage
from ..._http.apis import Reading
from ..._http.apis._anthropic import Anthropic
from ..._http.apis._bedrock import Bedrock
from ..._http.apis._gemini import Gemini
from ..._http.apis._openai_chat import OpenAIChat
from ..._http.apis._openai_responses import OpenAIResponses
from ..._ledger._usage import detailed
from ..._policy._chunks import Kind
from ..._run._responses import with_attachments

#: By the module of the SDK's objects. boto3 gives plain dicts.
_APIS: dict[str, type[Reading]] = {
    "openai.types.chat": OpenAIChat,
    "openai.types.responses": OpenAIResponses,
    "anthropic.": Anthropic,
    "google.genai.": Gemini,
    "builtins": Bedrock,
}
_ANSWERS = ("function_result", "function_approval_response")

_UNITS = {
    "cache_read_tokens": "cache_read_input_token_count",
    "cache_write_tokens": "cache_creation_input_token_count",
    "input_audio_tokens": "prompt/audio_tokens",
    "output_audio_tokens": "completion/audio_tokens",
}


def contents_of(messages: Iterable[Message], *kinds: str) -> Iterator[Content]:
    return (content for message in messages for content in message.contents if content.type in kinds)


def new_input(messages: Sequence[Message]) -> Sequence[Message]:
    """Give the messages after the last reply. A caller without a session passes the earlier history too."""
    start = len(messages)
    while start and messages[start - 1].role != "assistant":
        start -= 1
    return messages[start:]


def task_of(messages: Iterable[Message]) -> str | None:
    """Give the user's text, or None if the input only answers tool calls."""
    texts = [
        message.text
        for message in messages
        if message.role == "user" and any(content.type not in _ANSWERS for content in message.contents)
    ]
    return "\n".join(texts) if texts else None


def answered_calls(messages: Sequence[Message]) -> set[str]:
    """Give the ids of the calls that `messages` approve, reject or give the result of."""
    ids = {(content.function_call or content).call_id for content in contents_of(messages, *_ANSWERS)}
    return {call_id for call_id in ids if call_id}


def is_local_call(content: Content) -> bool:
    """Say whether the content calls a tool here, and not one that the provider runs itself."""
    return content.type == "function_call" and not content.informational_only


def open_calls(messages: Sequence[Message]) -> list[Content]:
    """List the local calls in the messages that have no result."""
    answered = {result.call_id for result in contents_of(messages, "function_result")}
    calls = contents_of(messages, "function_call")
    return [call for call in calls if is_local_call(call) and call.call_id not in answered]


def calls_of(messages: Iterable[Message]) -> list[FunctionCall]:
    return [
        FunctionCall(call.call_id or "", _as_text(call.arguments or "{}"), call.name or "")
        for call in contents_of(messages, "function_call")
        if is_local_call(call)
    ]


def text_of(messages: Iterable[Message], kind: str = "text") -> str:
    return "".join([content.text or "" for content in contents_of(messages, kind)])


def chunk_of(content: Content) -> tuple[str, Kind]:
    """Give a streamed content's text and kind. The text is empty for content that conditions do not read."""
    if content.type == "function_call":
        return _as_text(content.arguments or ""), "tool_arguments"
    if content.type == "text_reasoning":
        return content.text or "", "thinking"
    return (content.text or "") if content.type == "text" else "", "text"


def result_text(result: Content) -> str:
    attached = (item.uri or item.to_dict() for item in result.items or () if item.type != "text")
    return with_attachments("" if result.result is None else _as_text(result.result), attached)


def usage_of(details: UsageDetails | None, raw: object = None) -> RequestUsage:
    """Give a response's usage. `raw` is the SDK's response or its events, with details that the framework drops."""
    counts: Mapping[str, Any] = details or {}
    units = {unit: counts.get(key) for unit, key in _UNITS.items()}
    totals = [counts.get(f"{kind}_token_count") for kind in ("input", "output", "total")]
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # a client of the user's own
        if (reading := _read(raw)) is not None and reading.tokens()[0] == totals[0]:
            context = {"service_tier": reading.tier, "speed": reading.usage.get("speed")}
            return detailed(*totals, units=reading.units(), context=context, raw=reading.usage, api=reading.name)
    return detailed(*totals, units=units)


def _read(raw: object) -> Reading | None:
    """Parse a provider SDK's response or events as the HTTP layer would, or give None for an unknown SDK."""
    events: list[Any] = [event for event in (raw if isinstance(raw, list) else [raw]) if event is not None]
    module = type(events[0]).__module__ if events else ""
    reading = next((api("", {}) for prefix, api in _APIS.items() if module.startswith(prefix)), None)
    if reading is not None:
        for event in events:
            options = {"mode": "json", "by_alias": True, "exclude_none": True, "warnings": False}
            reading.take(event if isinstance(event, dict) else event.model_dump(**options))
    return reading


def latest_results(messages: Sequence[Message], call_ids: Iterable[str]) -> list[tuple[Content, str]]:
    """Give the results of these calls, each with its tool's name. Reads back only as far as the calls themselves."""
    wanted = set(call_ids)
    results: dict[str, Content] = {}
    names: dict[str, str] = {}
    for message in reversed(messages):
        for content in reversed(message.contents):
            if content.call_id in wanted:
                if content.type == "function_result":
                    results.setdefault(content.call_id, content)
                elif content.type == "function_call":
                    names[content.call_id] = content.name or ""
                    wanted.remove(content.call_id)
        if not wanted:
            break
    return [(result, names.get(call_id, "")) for call_id, result in reversed(results.items())]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
