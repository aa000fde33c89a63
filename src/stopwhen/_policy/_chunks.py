"""Streamed text, for the conditions that define `check_chunk`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from .._compat import Message, ThoughtEvent, ToolCallRequestEvent, ToolCallSummaryMessage, text_of
from .._kinds import IS_CHAT
from ._record import StopRecord, record_of
from ._styles import builtin_of, is_foreign
from ._tree import is_ours

Kind = Literal["text", "thinking", "tool_arguments"]
Parts = list[tuple[Kind, str]]
Rule = Callable[[Any, Sequence[Message]], object]

_RECENT = 1000


class Chunk(NamedTuple):
    """A piece of a streamed reply, as `check_chunk(self, chunk)` gets it. That returns a reason to stop, or None.

    - `text`: the new piece.
    - `kind`: "text", "thinking" or "tool_arguments".
    - `source`: the agent that is replying.
    - `recent`: `text`, after up to 1,000 earlier characters of its kind.
    - `notes`: a dict of the condition's own, for what it keeps from piece to piece of this reply and kind.
    """

    text: str
    kind: Kind
    source: str
    recent: str
    notes: dict[str, Any] = {}  # noqa: RUF012 - only a Chunk that a user makes, as in a test, has the default


def checks_chunks(condition: object) -> bool:
    return not is_foreign(condition) and callable(getattr(condition, "check_chunk", None))


def has_users_chunk_rule(condition: object) -> bool:
    rule = getattr(condition, "check_chunk", None)
    return callable(rule) and not is_ours(rule)


def parts_of_reply(thought: str | None, text: str | None, arguments: Sequence[str]) -> Parts:
    """Give a reply that is not streamed as one chunk of each kind, and of each tool call."""
    parts: Parts = [("thinking", thought or ""), ("text", text or "")]
    parts += [("tool_arguments", one) for one in arguments]
    return [part for part in parts if part[1]]


def with_whole_replies(rule: Rule) -> Rule:
    """Extend a rule to show each message to `check_chunk` first, where no run shows it the model's replies."""

    def ask(condition: Any, messages: Sequence[Message]) -> object:
        if not condition._stopwhen.hears_replies:
            for message in messages:
                listen = listener(condition, message.source)
                for kind, text in _parts_of_message(message):
                    if record := listen(kind, text):
                        return record
        return rule(condition, messages)

    return ask


def _parts_of_message(message: Message) -> Parts:
    if isinstance(message, ToolCallRequestEvent):
        return parts_of_reply(None, None, [call.arguments for call in message.content])
    if isinstance(message, ThoughtEvent):
        return parts_of_reply(message.content, None, [])
    is_reply = IS_CHAT[type(message)] and message.source != "user" and not isinstance(message, ToolCallSummaryMessage)
    return parts_of_reply(None, text_of(message), []) if is_reply else []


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
