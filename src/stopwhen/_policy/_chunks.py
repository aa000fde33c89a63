"""Streamed text, for the conditions that define `check_chunk`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ._record import StopRecord, record_of
from ._styles import builtin_of, is_foreign
from ._tree import is_ours

Kind = Literal["text", "thinking", "tool_arguments"]

_RECENT = 1000


class Chunk(NamedTuple):
    """A piece of a streamed reply. `recent` ends with `text`, after up to 1,000 earlier characters of its kind.

    `notes` is a dict of the condition's own, for what it keeps from piece to piece of this reply and kind.
    """

    text: str
    kind: Kind
    source: str
    recent: str
    notes: dict[str, Any] = {}  # noqa: RUF012 - only a Chunk that a user makes, as in a test, has the default


def checks_chunks(condition: object) -> bool:
    return not is_foreign(condition) and callable(getattr(condition, "check_chunk", None))


def listener(condition: Any, source: str) -> Callable[[Kind, str], StopRecord | None]:
    """Give a function that shows each piece of one stream to the condition's `check_chunk`."""
    earlier = {"text": "", "thinking": "", "tool_arguments": ""}
    notes: dict[str, dict[str, Any]] = {kind: {} for kind in earlier}

    def listen(kind: Kind, text: str) -> StopRecord | None:
        recent = earlier[kind] = earlier[kind][-_RECENT:] + text
        reason = condition.check_chunk(Chunk(text, kind, source, recent, notes[kind]))
        if not reason:
            return None
        name = (builtin_of(condition) if is_ours(condition.check_chunk) else type(condition)).__name__
        if not isinstance(reason, str):
            raise TypeError(f"{name}.check_chunk returned {reason!r:.100}. Return the reason as a str, or None.")
        return record_of(condition, reason, name)

    return listen
