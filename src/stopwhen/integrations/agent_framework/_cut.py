"""Makes a stream that was cut into a reply that the provider accepts in a history."""

from __future__ import annotations

from collections.abc import Sequence

from agent_framework import AgentResponseUpdate, ChatResponseUpdate, Content

from ._messages import is_local_call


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


def _may_end_a_reply(content: Content) -> bool:
    if content.type == "text":
        return bool((content.text or "").strip())
    return content.type in ("data", "uri") or is_local_call(content)
