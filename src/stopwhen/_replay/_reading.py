"""Read one message of any other library, or say what it seems to be and what is wrong with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pydantic_core import to_jsonable_python

from .._validate import shown
from . import _frameworks, _providers
from ._formats import Format, Misread
from ._turns import Turns

_FORMATS = (*_frameworks.FORMATS, *_providers.FORMATS)
_CONVERT = "Save it as an OpenAI chat message, with 'role' and 'content'."


def dumped(record: object) -> object:
    """Give a library's message object as the JSON data that it would be saved as."""
    if hasattr(record, "model_dump") or dataclasses.is_dataclass(record):
        return to_jsonable_python(record, fallback=str, bytes_mode="base64")
    return record.to_dict() if hasattr(record, "contents") and hasattr(record, "to_dict") else record


def format_of(record: object) -> Format | None:
    return next((one for one in _FORMATS if isinstance(record, dict) and one.is_like(record)), None)


def add(record: object, turns: Turns, position: str) -> None:
    """Add a message to `turns`. Raises ValueError, which names its `position`, unless all of it is understood."""
    record = dict(record) if isinstance(record, Mapping) else dumped(record)
    if not isinstance(record, dict) or (found := format_of(record)) is None:
        raise ValueError(f"{position} {_why_unknown(record)}")
    try:
        found.add(record, turns)
    except Misread as error:
        problem = str(error)
    except (AttributeError, LookupError, TypeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else "a field has another type"
    else:
        return
    raise ValueError(f"{position} seems to be {found.title}, but {problem}. It has the keys {shown(list(record))}.")


def _why_unknown(record: object) -> str:
    if not isinstance(record, dict):
        return f"is no message, got {shown(record)}."
    if {"from", "value"} <= record.keys():
        return f"seems to be a ShareGPT turn, with 'from' and 'value', which is not read. {_CONVERT}"
    if "parts" in record:
        return (
            f"seems to be an OpenTelemetry or AI SDK message, whose 'parts' have a 'type'. It is not read. {_CONVERT}"
        )
    if inner := next((key for key, value in record.items() if format_of(value)), None):
        return f"seems to be an entry of a log, with a message under {shown(inner)}. Pass a list of those messages."
    return f"is no message of a known format: it has the keys {shown(list(record))}. {_CONVERT}"
