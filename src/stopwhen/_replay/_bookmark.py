"""Find what is new in a history that a library passes whole, again and again, without reading all of it.

An index would not do. Libraries pass copies, trim the start, or keep a history for each agent, in which the replies are
the same and what lies between them is not. So a place in a chat is counted in replies.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .._compat import ToolCallRequestEvent, text_of
from . import _reading
from ._turns import Turns

_REMEMBERED_ENDS = 32


class _Gist(NamedTuple):
    speaker: str | None
    is_reply: bool
    digest: int


class _Place(NamedTuple):
    replies: int = 0
    #: The other messages since the last of those.
    others: int = 0


class _End(NamedTuple):
    """Where an earlier history ended."""

    length: int
    record: object
    gist: _Gist
    place: _Place


class Bookmark:
    def __init__(self) -> None:
        self._ends: deque[_End] = deque(maxlen=_REMEMBERED_ENDS)
        self._place = _Place()
        self._first: _Gist | None = None
        self._latest_reply: _Gist | None = None

    def advance(self, history: Sequence[object]) -> list[object] | None:
        """Give the messages that are new, or None if the history is that of another chat."""
        if not len(history):
            return None if self._ends else []
        start, place = self._known_part_of(history)
        if not start:
            first = _gist_of(history, 0)
            if self._first not in (None, first):
                return None
            self._first = first
        new = []
        for index in range(start, len(history)):
            gist = _gist_of(history, index)
            place = _Place(place.replies + 1) if gist.is_reply else _Place(place.replies, place.others + 1)
            if place > self._place:
                new.append(history[index])
                self._place, self._latest_reply = place, gist if gist.is_reply else self._latest_reply
            elif gist.is_reply and place.replies == self._place.replies and gist != self._latest_reply:
                return None
        if place.replies < self._place.replies:
            return None
        if start < len(history):
            self._ends.appendleft(_End(len(history), history[-1], gist, place))
        return new

    def _known_part_of(self, history: Sequence[object]) -> tuple[int, _Place]:
        """Give the length of the history's start that has been read before, and the place at which that ends."""
        fitting = [end for end in self._ends if end.length <= len(history)]
        for end in fitting:
            if history[end.length - 1] is end.record:
                return end.length, end.place
        if not self._ends:
            return 0, _Place()
        latest = self._ends[0]
        is_a_copy = latest.length <= len(history) and _gist_of(history, latest.length - 1) == latest.gist
        if is_a_copy and _gist_of(history, 0) == self._first:
            return latest.length, latest.place
        moved_to = (index for index in reversed(range(len(history))) if history[index] is latest.record)
        return next(((index + 1, latest.place) for index in moved_to), (0, _Place()))


def is_from_user(record: object) -> bool:
    return _gist_of([record], 0).speaker == "user"


def _gist_of(history: Sequence[object], index: int) -> _Gist:
    turns = Turns(has_begun=index > 0)
    _reading.add(history[index], turns, f"messages[{index}]")
    turns.end_response()
    if not turns.messages:
        return _Gist(None, is_reply=False, digest=0)
    last = turns.messages[-1]
    calls_tools = any(isinstance(message, ToolCallRequestEvent) for message in turns.messages)
    return _Gist(last.source, last.source != "user" and not calls_tools, hash(text_of(last)))
