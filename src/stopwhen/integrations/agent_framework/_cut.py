"""Mark a reply that was cut, and make it one that the provider accepts in a history."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from agent_framework import AgentResponseUpdate, ChatResponseUpdate, Content, Message

from ..._ledger._calls import Call
from ..._run._responses import CUT, NOT_RUN
from ._messages import is_local_call, open_calls


def mark(reply: Iterable[Message | ChatResponseUpdate | AgentResponseUpdate]) -> None:
    """Mark a reply's texts as cut. A message that the framework builds from updates has no properties of its own."""
    for part in reply:
        for content in part.contents:
            if content.type == "text":
                content.additional_properties = {**content.additional_properties, CUT: "true"}


def trim(updates: Sequence[ChatResponseUpdate | AgentResponseUpdate]) -> None:
    """Remove what follows the last text, file or local call, and the provider's own calls that have no result.

    The updates are changed in place, because the framework builds the history from the very ones that it has streamed.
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
    """Replace unfinished arguments by `{}`. Some servers refuse half a JSON text, and it may be very long."""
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


def was_cut_short(call: Call | None) -> bool:
    return call is not None and call.cut_text is not None


def unstreamed(call: Call | None, streamed: str = "") -> list[ChatResponseUpdate]:
    """Give the text of a cut reply that HTTP has shown and the framework has not streamed."""
    text = (call and call.cut_text) or ""
    if not (text.startswith(streamed) and (rest := text[len(streamed) :]).strip()):
        return []
    mark(said := [ChatResponseUpdate(role="assistant", contents=[Content.from_text(rest)])])
    return said


def answer_as_not_run(reply: list[Message]) -> list[Content]:
    """Add an error result to the reply for each of its open calls, and give those results."""
    answers = [failure(NOT_RUN, call.call_id, call.id) for call in open_calls(reply)]
    if answers:
        reply.append(Message("tool", answers))
    return answers


def failure(text: str, call_id: str | None, occurrence_id: str | None) -> Content:
    return Content.from_function_result(call_id or "", id=occurrence_id, result=text, exception="Interrupted")
