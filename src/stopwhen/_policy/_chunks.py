"""Streamed text, for the conditions that ask for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ._record import StopRecord, record_of

Kind = Literal["text", "thinking", "tool_arguments"]
#: Gets each piece of one stream. Output that has no kind, such as sound, only shows that the stream is alive.
Listener = Callable[[Kind | None, str], StopRecord | None]

_RECENT = 1000


class Chunk(NamedTuple):
    """A piece of a streamed reply. `recent` ends with `text`, after up to 1,000 earlier characters of its kind."""

    text: str
    kind: Kind
    source: str
    recent: str


def listen_with_check_chunk(condition: Any, source: str) -> Listener:
    earlier = {"text": "", "thinking": "", "tool_arguments": ""}

    def listen(kind: Kind | None, text: str) -> StopRecord | None:
        if kind is None:
            return None
        recent = earlier[kind] = earlier[kind][-_RECENT:] + text
        reason = condition.check_chunk(Chunk(text, kind, source, recent))
        if not reason:
            return None
        name = type(condition).__name__
        if not isinstance(reason, str):
            raise TypeError(f"{name}.check_chunk returned {reason!r:.100}. Return the reason as a str, or None.")
        return record_of(condition, reason, name)

    return listen
