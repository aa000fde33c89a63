"""Find in a request the results of the tool calls that earlier responses asked for.

A result is known by its call's id, or else by its tool's name. But agents also rename ids, and send results as text. So
if nothing matches, whatever a conversation's next request adds after the reply is taken for that reply's result.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from .._compat import FunctionCall
from .._run._responses import Response, tool_result
from .._unique import unique_id
from ._openings import Opening
from .apis import Asked, Json, Reading, Result, as_text
from .apis._reading import words_in

_MOST_OPEN_TURNS = 1024
_REMEMBERED = 1024
#: How far back a request is searched. Frameworks put messages after a handoff's result.
_DEPTH = 32


@dataclass(eq=False)
class Conversation:
    """One agent's series of calls. Agents that begin alike are told apart by being busy at the same time."""

    name: str = field(default_factory=unique_id)
    is_busy: bool = True
    #: How many messages the request for its latest reply had, if that reply was text and nothing has followed it.
    length_at_reply: int | None = None


@dataclass(eq=False)
class OpenTurn:
    """A response whose tool calls wait for their results."""

    response: Response
    conversation: Conversation
    #: For each call without a result: its id, or its name if the provider gave none.
    keys: list[str]
    #: Whether the block has had it, without those results. That is so for a typed answer, and after an earlier block.
    has_ended: bool = False
    is_restored: bool = False
    #: What a request that goes on from it has as its mark, and how many messages its own request had.
    marks: tuple[str | None, ...] = ()
    length: int = 0


class OpenTurns:
    """The turns that wait for results, oldest first. The caller holds a lock."""

    def __init__(self) -> None:
        self.turns: dict[OpenTurn, None] = {}
        self._waiting: dict[str, list[tuple[OpenTurn, FunctionCall]]] = {}
        #: The keys that have had a result, since some servers use the same ids again.
        self._answered: dict[str, None] = {}

    def expect(self, turn: OpenTurn) -> None:
        self.turns[turn] = None
        for key, call in zip(turn.keys, turn.response.calls, strict=True):
            self._waiting.setdefault(key, []).append((turn, call))

    def answer(self, reading: Reading, opening: Opening) -> list[OpenTurn]:
        """Give a request's results to their calls, and list the turns that have got one."""
        if not self._waiting:
            return []
        return self._answer_by_key(reading) or self._answer_by_place(reading, opening)

    def take_ended(self, answered: list[OpenTurn]) -> list[OpenTurn]:
        """Close those of the turns that have all their results, and the oldest if too many are open."""
        ended = [turn for turn in dict.fromkeys(answered) if not turn.response.unanswered]
        if len(self.turns) - len(ended) > _MOST_OPEN_TURNS:
            ended.append(next(turn for turn in self.turns if turn not in ended))
        return list(map(self.close, ended))

    def close(self, turn: OpenTurn) -> OpenTurn:
        del self.turns[turn]
        for key, call in zip(turn.keys, turn.response.unanswered, strict=True):
            self._forget(key, call)
        return turn

    def _answer_by_place(self, reading: Reading, opening: Opening) -> list[OpenTurn]:
        """Take what the request adds after a reply for the results of that reply's calls."""
        latest = list(itertools.takewhile(lambda item: isinstance(item, Result), reading.history()))
        results = [item for item in reversed(latest) if isinstance(item, Result)]
        if any(result.id in self._answered for result in results):  # it is an SDK's second try at a request
            return []
        alike = (turn for turn in self.turns if opening.mark in turn.marks)
        turn = next((turn for turn in alike if _is_followed_by(turn, reading)), None)
        if turn is None or not (text := opening.growth or added_to(reading, turn.length)):
            return []
        calls = list(turn.response.unanswered)
        if len(results) != len(calls):
            results = [Result(None, None, text)] * len(calls)
        for call, result in zip(calls, results, strict=True):
            self._record(turn, call, result)
        return [turn]

    def _answer_by_key(self, reading: Reading) -> list[OpenTurn]:
        """Match the results in the request's history to the waiting calls, by id or by name."""
        results: list[tuple[Result, bool]] = []
        asked: dict[str | None, list[Asked]] = defaultdict(list)
        for item in itertools.islice(reading.history(), _DEPTH + 2 * len(self._waiting)):
            if isinstance(item, Asked):
                asked[self._key(item)].append(item)
            # An older result with an id that has been used before is not this call's.
            elif (key := self._key(item)) and (not asked or (key == item.id and key not in self._answered)):
                results.append((item, key in self._answered))
        turns, calls = [], {key: iter(asked[key]) for key in (self._key(result) for result, _ in results)}
        paired = [(result, reused, next(calls[self._key(result)], None)) for result, reused in results]
        for result, is_reused, call in reversed(paired):
            if turn := self._give(result, call, must_match=is_reused):
                turns.append(turn)
        return turns[::-1]

    def _key(self, item: Asked | Result) -> str | None:
        """Give the key that an item's call waits under. Frameworks make up ids, and some lose the provider's."""
        key = next((key for key in (item.id, item.name and f" {item.name}") if key in self._waiting), None)
        return key or (f" {item.name}" if not item.id and self._calls_of(item.name) else None)

    def _calls_of(self, name: str | None) -> list[tuple[OpenTurn, FunctionCall]]:
        return [one for waiting in self._waiting.values() for one in waiting if one[1].name == name]

    def _give(self, result: Result, asked: Asked | None, *, must_match: bool) -> OpenTurn | None:
        """Give a result to its call, and give that call's turn. Arguments decide among calls with the same key."""
        if (key := self._key(result)) is None:
            return None
        candidates = self._waiting.get(key) or self._calls_of(result.name)
        if asked is not None and (must_match or len(candidates) > 1):
            given = _parsed(asked.arguments)
            same = [one for one in candidates if _parsed(one[1].arguments) == given]
            candidates = same or [one for one in candidates if one[0].is_restored or not must_match]
        if not candidates:
            return None
        turn, call = candidates[0]
        if turn.is_restored and asked is not None:
            call.arguments = as_text(asked.arguments)
        self._record(turn, call, result)
        remember(self._answered, key, None)
        return turn

    def _record(self, turn: OpenTurn, call: FunctionCall, result: Result) -> None:
        index = next(i for i, other in enumerate(turn.response.unanswered) if other is call)
        self._forget(turn.keys.pop(index), call)
        del turn.response.unanswered[index]
        turn.response.results.append(tool_result(call, result.text(), result.failed))
        if result.id:
            remember(self._answered, result.id, None)

    def _forget(self, key: str, call: FunctionCall) -> None:
        self._waiting[key] = [one for one in self._waiting[key] if one[1] is not call]
        if not self._waiting[key]:
            del self._waiting[key]


def added_to(reading: Reading, length: int) -> str:
    """Give the text that a request has after the latest reply. `length` counts the messages of the request before."""
    messages = reading.messages()
    added = list(itertools.takewhile(lambda message: not reading.is_from_model(message), reversed(messages)))[::-1]
    if len(added) == len(messages) and not reading.follows():  # it has left the reply out, as when that was rejected
        added = messages[length:]
    return "\n".join(words_in(added))


def _is_followed_by(turn: OpenTurn, reading: Reading) -> bool:
    """Say whether a request with the turn's mark may be its own agent's, and not that of one which began alike."""
    reply: Json | None = next(filter(reading.is_from_model, reversed(reading.messages())), None)
    return reply is None or any(call.name in as_text(reply) for call in turn.response.unanswered)


def remember(known: dict[Any, Any], key: object, value: object) -> None:
    """Add an entry to a dict, and drop the oldest if there are too many."""
    known[key] = value
    if len(known) > _REMEMBERED:
        del known[next(iter(known))]


def _parsed(arguments: object) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments
