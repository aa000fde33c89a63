"""Put a run's notes at the end of its requests, and keep each where it was put.

What a provider has seen must stay as it was. Claude binds its thinking to all that came before it and rejects a request
in which that has changed, and every provider's cache goes by a prompt's start. No history has the notes, so they are
put in again for each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_Message = TypeVar("_Message")


def marked(text: str) -> str:
    """Mark a note as the system's, since most APIs take it only in a user's message or a tool's result."""
    return f'<system-note for="your next reply">\n{text}\n</system-note>'


class Notes:
    """The notes that a run has put into its requests, each with its place in the conversation."""

    def __init__(self) -> None:
        #: Each note, by the number of messages before it and by a hash of the last of those.
        self._placed: dict[tuple[int, int], str] = {}

    @property
    def texts(self) -> list[str]:
        return list(self._placed.values())

    def put(self, note: str, after: Sequence[_Message], identify: Callable[[_Message], object]) -> None:
        self._placed[_place(after, len(after), identify)] = note

    def places_in(self, messages: Sequence[_Message], identify: Callable[[_Message], object]) -> dict[int, str]:
        """Give the notes that belong in this conversation, each by the number of messages before it."""
        fitting = ((place, note) for place, note in list(self._placed.items()) if place[0] <= len(messages))
        return {place[0]: note for place, note in fitting if _place(messages, place[0], identify) == place}

    def added_to(
        self,
        messages: Sequence[_Message],
        text: str,
        make: Callable[[str], _Message],
        identify: Callable[[_Message], object],
    ) -> list[_Message]:
        """Give a driver's messages with the earlier notes in their places, and with `text`, if any, at the end.

        `make` gives a user's message for a note. `identify` gives what stays the same of a message from call to call.
        """
        # Another policy on the same agent may have said it.
        if text and not (messages and identify(messages[-1]) == identify(make(marked(text)))):
            self.put(marked(text), messages, identify)
        noted = list(messages)
        for count, note in sorted(self.places_in(messages, identify).items(), reverse=True):
            noted.insert(count, make(note))
        return noted


def _place(messages: Sequence[_Message], count: int, identify: Callable[[_Message], object]) -> tuple[int, int]:
    return count, hash(repr(identify(messages[count - 1]))) if count else 0
