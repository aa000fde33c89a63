"""Makes a reply that was cut into one that is marked, and that the provider accepts in a history."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from agent_framework import AgentResponseUpdate, ChatResponseUpdate, Content, Message

from ..._run._responses import CUT
from ._messages import is_local_call


def mark(reply: Iterable[Message | ChatResponseUpdate | AgentResponseUpdate]) -> None:
    """On its texts, because a message that the framework builds from updates has no properties of its own."""
    for part in reply:
        for content in part.contents:
            if content.type == "text":
                content.additional_properties = {**content.additional_properties, CUT: "true"}


def trim(updates: Sequence[ChatResponseUpdate | AgentResponseUpdate]) -> None:
    """Remove what follows the last text, file or local call, and the provider's own calls that have no result.

    In place, because the framework builds the history from the very updates that it has streamed.
    """
    contents = [content for update in updates for content in update.contents if content.type != "usage"]
    end = max((index + 1 for index, content in enumerate(contents) if _may_end_a_reply(content)), default=0)
    while 0 < end < len(contents) and contents[end].type == "text" and contents[end].text:  # trailing white space
        end += 1
    answered = {content.call_id for content in contents[:end] if content.type.endswith("result")}
    kept = {
        id(content)
        for content in contents[:end]
        if is_local_call(content) or not content.type.endswith("call") or content.call_id in answered
    }
    for update in reversed(updates):
        if any(id(content) in kept for content in update.contents):
            break
        update.role = update.author_name = update.message_id = None  # each would open an empty message
    for update in updates:
        update.contents = [content for content in update.contents if id(content) in kept or content.type == "usage"]
    _empty_broken_calls(filter(is_local_call, contents))
    mark(updates)


def _empty_broken_calls(chunks: Iterable[Content]) -> None:
    """Half of a JSON text is refused by some servers, and may be as long as the whole budget."""
    calls: dict[str | None, list[Content]] = {}
    call_id = None
    for chunk in chunks:
        call_id = chunk.call_id or call_id
        if isinstance(chunk.arguments, str):
            calls.setdefault(call_id, []).append(chunk)
    for parts in calls.values():
        try:
            json.loads("".join(str(part.arguments) for part in parts))
        except (ValueError, RecursionError):
            for part in parts:
                part.arguments = "{}" if part is parts[0] else ""


def _may_end_a_reply(content: Content) -> bool:
    if content.type == "text":
        return bool((content.text or "").strip())
    return content.type in ("data", "uri") or is_local_call(content)
