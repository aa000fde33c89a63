"""Read the OpenAI Agents SDK's items in our vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from agents import (
    Agent,
    ModelResponse,
    MultiProvider,
    OpenAIProvider,
    RunState,
    Usage,
)
from agents.models import get_default_model

from ..._compat import RequestUsage
from ..._ledger._listed import searches
from ..._ledger._usage import detailed
from ..._run._responses import with_attachments


def field(item: object, name: str) -> Any:
    """Give a field of an item or a config, which may be an object or a dict, or None if it is missing."""
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def as_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(field(part, "type") for part in content):
        texts = [field(part, "text") or field(part, "refusal") for part in content]
        if any(texts):
            return "".join(str(text) for text in texts if text)
    return str(content)


def result_text(result: object) -> str:
    parts = result if isinstance(result, list | tuple) else [result]
    attached = [part for part in parts if field(part, "type") in ("image", "file", "input_image", "input_file")]
    if not attached:
        return as_text(result)
    return with_attachments("".join(field(part, "text") or "" for part in parts), attached)


def task_of(input: object) -> str | None:
    """Give the user's latest message, if it ends the input. What comes before it is history."""
    if isinstance(input, RunState):
        return task_of(input.pending_input) if input.pending_input else None
    if isinstance(input, str):
        return input
    if not isinstance(input, Sequence):
        raise TypeError(f"input must be a string, a list of items or a RunState, got {input!r:.100}. Pass the text.")
    last = next((item for item in reversed(input) if field(item, "role") not in ("system", "developer")), None)
    return message_text(last) if field(last, "role") == "user" else ""


def message_text(message: object) -> str:
    content = field(message, "content") or ""
    if isinstance(content, str):
        return content
    return "".join(field(part, "text") or field(part, "refusal") or "" for part in content)


def model_name(agent: Agent[Any], run_config: object) -> str | None:
    """Give the name that the request was made with, since a response does not name its model."""
    model = field(run_config, "model") or agent.model
    if model is None:
        provider = field(run_config, "model_provider")
        return get_default_model() if isinstance(provider, MultiProvider | OpenAIProvider | None) else None
    name = model if isinstance(model, str) else getattr(model, "model", None)
    return name if isinstance(name, str) else None


def usage_of(usage: Usage, response: ModelResponse | None = None) -> RequestUsage:
    details = usage.input_tokens_details
    units = {"cache_read_tokens": details.cached_tokens, "cache_write_tokens": field(details, "cache_write_tokens")}
    calls = ((field(item, "type"), field(item, "action")) for item in (response.output if response else ()))
    units |= searches((kind.removesuffix("_call"), field(action, "type")) for kind, action in calls)
    raw = response and response.raw_usage  # with `preserve_raw_usage`
    api = ("chat" if "prompt_tokens" in raw else "responses") if raw else None
    return detailed(usage.input_tokens, usage.output_tokens, usage.total_tokens, units=units, raw=raw, api=api)
