"""The model calls of a supervised run, noted on its messages, so that a replay counts what the run did.

The note is a stored format: a JSON list, with an object for each call.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from .._compat import Message, RequestUsage
from .._ledger._usage import Bill, bill_of, detailed
from ._responses import usage_event

#: The keys in a message's metadata for the calls since the message before, and for those after the last of a run.
BEFORE, AFTER = "stopwhen_calls", "stopwhen_calls_after"


def note(message: Message, key: str, events: Iterable[Message]) -> None:
    """Note the usage events on a message, in a new dict of metadata, since several messages may share one."""
    message.metadata = {**message.metadata, key: json.dumps(list(map(_as_json, events)), separators=(",", ":"))}


def _as_json(event: Message) -> dict[str, Any]:
    assert event.models_usage is not None
    return {"source": event.source, **_call_as_json(event.metadata.get("model"), event.models_usage)}


def _call_as_json(model: str | None, usage: RequestUsage) -> dict[str, Any]:
    bill = bill_of(usage) or Bill()
    steps = [_call_as_json(*step) for step in bill.steps]
    details = {
        "model": model,
        "units": dict(bill.units),
        "context": dict(bill.context),
        "usd": bill.usd,
        "steps": steps,
    }
    given = {name: value for name, value in details.items() if value or value == 0}
    return {"tokens": [usage.prompt_tokens, usage.completion_tokens], **given}


def _usage_in(call: dict[str, Any]) -> RequestUsage:
    steps = [(step.get("model"), _usage_in(step)) for step in call.get("steps", ())]
    units, context = call.get("units", {}), call.get("context", {})
    return detailed(*call["tokens"], units=units, context=context, usd=call.get("usd"), steps=steps)


def noted(message: Message, key: str) -> list[Message] | None:
    """Give the calls that are noted under `key` as usage events, or None if there is no such note."""
    if (text := getattr(message, "metadata", {}).get(key)) is None:
        return None
    try:
        return [usage_event(call["source"], _usage_in(call), call.get("model")) for call in json.loads(text)]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"The metadata[{key!r}] of a message from {message.source!r} is damaged. Remove it.") from None
