"""Follow a conversation from one agent to the next, so that agents which hand the same words back and forth are a loop.

Such frameworks give each agent a new history, which begins with what the one before it said.
"""

from __future__ import annotations

import contextlib
import json
from collections import deque

from ._open_turns import Conversation
from .apis import Reading
from .apis._reading import words_in

_LATEST_REPLIES = 16
#: Shorter words than this are found in another prompt by chance.
_SHORTEST, _LONGEST = 12, 200


class Handovers:
    """Remembers a block's latest replies, to know them again in another agent's prompt."""

    def __init__(self) -> None:
        #: For each of the latest replies: its conversation, a hash of its agent's instructions, and what it said.
        self._said: deque[tuple[Conversation, int, list[str]]] = deque(maxlen=_LATEST_REPLIES)

    def note(self, conversation: Conversation, reading: Reading) -> None:
        texts = [str(reading.text)]
        for tool in reading.tools.values():
            with contextlib.suppress(ValueError, RecursionError):
                texts += words_in(json.loads(str(tool.arguments)))
        if words := [text.strip()[:_LONGEST] for text in texts if len(text.strip()) >= _SHORTEST]:
            self._said.append((conversation, _agent_of(reading), words))

    def name_taken_over_by(self, reading: Reading) -> str | None:
        """Give the name of the conversation that another agent has ended, and whose words begin this one."""
        agent, opening = _agent_of(reading), "\n".join(words_in(reading.messages()[-1:]))
        for conversation, speaker, words in reversed(self._said):
            if speaker != agent and not conversation.is_busy and any(text in opening for text in words):
                self._said = deque((said for said in self._said if said[0] is not conversation), _LATEST_REPLIES)
                return conversation.name
        return None


def _agent_of(reading: Reading) -> int:
    return hash(ascii(reading.system()))
