"""The text of the replies that a turn has begun, which a cut must not lose."""

from __future__ import annotations

import re
from typing import TypeVar

from ..._compat import Message, ModelClientStreamingChunkEvent, TextMessage, ThoughtEvent
from ..._run._responses import CUT

_Message = TypeVar("_Message")
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)


class Drafts:
    """Drafts hold each source's unfinished reply. That includes thinking, which AutoGen's clients stream as text."""

    def __init__(self) -> None:
        #: By source, the chunks that no message has taken up yet.
        self._chunks: dict[str, list[ModelClientStreamingChunkEvent]] = {}
        #: By source, the text of a reply that the HTTP layer or a hard cap has cut short.
        self.cut_short: dict[str, str] = {}

    def note(self, message: Message) -> None:
        """Take note of a message that is about to be shown."""
        source = message.source
        if type(message) is ModelClientStreamingChunkEvent:
            self._chunks.setdefault(source, []).append(message)
            return
        if isinstance(message, ThoughtEvent) and self._text(source) not in message.content:
            return  # the reply itself is still to come
        self._chunks.pop(source, None)
        if isinstance(message, TextMessage) and message.content in self.cut_short.values():
            message.metadata[CUT] = "true"
            self.cut_short = {name: text for name, text in self.cut_short.items() if text != message.content}
        self.cut_short.pop(source, None)

    def _text(self, source: str) -> str:
        return "".join(chunk.content for chunk in self._chunks.get(source, ())) or self.cut_short.get(source, "")

    def as_messages(self) -> list[TextMessage]:
        """Give the drafts as messages, without those that are blank, which providers reject."""
        messages = []
        for source in {**self._chunks, **self.cut_short}:
            if (text := self._text(source)).strip():
                messages.append(message := TextMessage(source=source, content=text, metadata={CUT: "true"}))
                if source in self._chunks:  # by this id a UI replaces the chunks with the message
                    message.id = self._chunks[source][-1].full_message_id or message.id
        return messages


def without_cut_code(message: _Message) -> _Message:
    """Give a message as the other agents get it. One that was cut loses its code, which an executor would run."""
    if not (isinstance(message, TextMessage) and CUT in message.metadata and "```" in message.content):
        return message
    return message.model_copy(update={"content": _FENCED.sub("[code of an unfinished reply]", message.content)})
