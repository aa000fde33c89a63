"""The model calls of a supervised run, noted on its messages, so that a replay counts what the run did.

The note is a stored format: a JSON list, with an object for each call.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from .._compat import Message
from .._ledger._usage import Bill, bill_of, detailed
from ._responses import usage_event

#: The keys in a message's metadata for the calls since the message before, and for those after the last of a run.
BEFORE, AFTER = "stopwhen_calls", "stopwhen_calls_after"


def note(message: Message, key: str, events: Iterable[Message]) -> None:
    """Several messages may share one dict of metadata."""
    message.metadata = {**message.metadata, key: json.dumps(list(map(_as_json, events)), separators=(",", ":"))}


def _as_json(event: Message) -> dict[str, Any]:
    assert event.models_usage is not None
    usage, bill = event.models_usage, bill_of(event.models_usage) or Bill()
    details = {"model": event.metadata.get("model"), "units": dict(bill.units), "context": dict(bill.context)}
    tokens = [usage.prompt_tokens, usage.completion_tokens]
    return {"source": event.source, "tokens": tokens, **{name: value for name, value in details.items() if value}}


def noted(message: Message, key: str) -> list[Message] | None:
    """Give the calls that are noted under `key` as usage events, or None if there is no such note."""
    if (text := getattr(message, "metadata", {}).get(key)) is None:
        return None
    try:
        return [
            usage_event(
                call["source"],
                detailed(*call["tokens"], units=call.get("units", {}), context=call.get("context", {})),
                call.get("model"),
            )
            for call in json.loads(text)
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"The metadata[{key!r}] of a message from {message.source!r} is damaged. Remove it.") from None
