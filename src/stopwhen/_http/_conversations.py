"""Put the calls of a block together into turns. A tool's result shows only in a later request."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._compat import FunctionCall, RequestUsage
from .._policy._saved import Saved, SavedTurn
from .._run._block import Block
from .._run._bridge import Loop, drained
from .._run._responses import Response, tool_result
from .._unique import unique_id
from .apis import Asked, Reading, Result, as_text

_MOST_OPEN_TURNS = 1024
_REMEMBERED = 1024
_MOST_SAVED = 64
#: How far back a request is searched. Frameworks put messages after a handoff's result.
_DEPTH = 32


@dataclass(eq=False)
class Conversation:
    """One agent's line of calls. Agents that begin alike are told apart by being busy at the same time."""

    name: str = field(default_factory=unique_id)
    is_busy: bool = True


@dataclass(eq=False)
class OpenTurn:
    response: Response
    conversation: Conversation
    #: For each call without a result: its id, or its name if the provider gave none.
    keys: list[str]
    #: Whether the block has had it, without those results. That is so when it began in an earlier block.
    has_ended: bool = False
    is_restored: bool = False


@dataclass(eq=False)
class Line:
    """One call's place in a block."""

    conversation: Conversation = field(default_factory=lambda: Conversation(""))
    source: str = "assistant"
    #: Whether the conditions that count messages have had it already.
    is_counted: bool = False


class Conversations:
    def __init__(self, block: Block) -> None:
        self.block = block
        #: Responses that have begun, and those that have ended and that the block has yet to hear of.
        self.begun: deque[Line] = deque()
        self.untold: deque[tuple[Line, Reading, Callable[[], RequestUsage]]] = deque()
        self._lock = threading.RLock()
        self._open: dict[OpenTurn, None] = {}
        self._left_open: list[SavedTurn] = []
        self._waiting: dict[str, list[tuple[OpenTurn, FunctionCall]]] = {}
        #: Some servers use the same ids again.
        self._answered: dict[str, None] = {}
        #: By a checksum of their opening, and by the id of their latest response.
        self._known: dict[str, Conversation] = {}

    @property
    def awaits_results(self) -> bool:
        return bool(self._waiting)

    def begin(self, reading: Reading) -> tuple[Conversation, list[OpenTurn]]:
        """Give the conversation of a request, and the turns that its tool results complete."""
        with self._lock:
            answered = self._answer(reading) if self._waiting else []
            conversation = answered[0].conversation if answered else self._conversation_of(reading)
            conversation.is_busy = True
            ended = [turn for turn in dict.fromkeys(answered) if not turn.response.unanswered]
            if len(self._open) - len(ended) > _MOST_OPEN_TURNS:
                ended.append(next(turn for turn in self._open if turn not in ended))
            return conversation, list(map(self._close, ended))

    def _conversation_of(self, reading: Reading) -> Conversation:
        if not self.block.tells_conversations_apart:
            return Conversation("")
        mark = reading.follows() or f"{zlib.crc32(ascii(reading.opening()).encode()):08x}"
        known = self._known.pop(mark, None)
        # Its name is the same in a block that resumes this one.
        conversation = Conversation(mark) if known is None else Conversation() if known.is_busy else known
        _remember(self._known, mark, conversation)
        return conversation

    def _answer(self, reading: Reading) -> list[OpenTurn]:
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
        """Frameworks make up ids where the provider gave none, and some lose those that it gave."""
        key = next((key for key in (item.id, item.name and f" {item.name}") if key in self._waiting), None)
        return key or (f" {item.name}" if not item.id and self._calls_of(item.name) else None)

    def _calls_of(self, name: str | None) -> list[tuple[OpenTurn, FunctionCall]]:
        return [one for waiting in self._waiting.values() for one in waiting if one[1].name == name]

    def _give(self, result: Result, asked: Asked | None, *, must_match: bool) -> OpenTurn | None:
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
        index = next(i for i, other in enumerate(turn.response.unanswered) if other is call)
        self._forget(turn.keys.pop(index), turn, call)
        _remember(self._answered, key, None)
        del turn.response.unanswered[index]
        if turn.is_restored and asked is not None:
            call.arguments = as_text(asked.arguments)
        turn.response.results.append(tool_result(call, result.text(), result.failed))
        return turn

    def _forget(self, key: str, turn: OpenTurn, call: FunctionCall) -> None:
        self._waiting[key] = [one for one in self._waiting[key] if one[1] is not call]
        if not self._waiting[key]:
            del self._waiting[key]

    def _close(self, turn: OpenTurn) -> OpenTurn:
        del self._open[turn]
        for key, call in zip(turn.keys, turn.response.unanswered, strict=True):
            self._forget(key, turn, call)
        return turn

    async def end(self, turns: list[OpenTurn], loop: Loop) -> None:
        for turn in turns:
            response, name = turn.response, turn.conversation.name
            if turn.is_restored and not turn.has_ended:
                response.opening()
            ending = response.ending()
            if turn.has_ended:
                await self.block.hear_turn(ending[:-1], ending[:-1], name, loop)
            else:
                await self.block.hear_results(response, ending, name, loop)

    async def tell_untold(self, loop: Loop) -> None:
        for line, reading, usage in drained(self.untold):
            self.block.run.meter.collect()
            await self._tell(line, reading, usage(), loop)

    async def catch_up(self, loop: Loop) -> None:
        """Tell the block of every earlier response, and count those that have begun, which may be dropped unread."""
        await self.tell_untold(loop)
        for line in drained(self.begun):
            if not line.is_counted:
                line.is_counted = True
                await self.block.count_reply(line.source, loop)

    async def end_all(self, loop: Loop) -> None:
        await self.tell_untold(loop)
        with self._lock:
            self._left_open = self._saved_turns(ending=True)
            turns = list(map(self._close, list(self._open)))
        await self.end([turn for turn in turns if turn.response.results or not turn.has_ended], loop)

    def _saved_turns(self, *, ending: bool) -> list[SavedTurn]:
        def saved(turn: OpenTurn) -> SavedTurn:
            response, usage = turn.response, turn.response.usage
            return SavedTurn(
                conversation=turn.conversation.name,
                calls=[(key, call.id, call.name) for key, call in zip(turn.keys, response.unanswered, strict=True)],
                has_ended=ending or turn.has_ended,
                tokens=(usage.prompt_tokens, usage.completion_tokens) if usage else None,
                model=response.model,
            )

        return list(map(saved, list(self._open)[-_MOST_SAVED:]))

    def save(self, into: Saved) -> None:
        with self._lock:
            into.turns = self._left_open or self._saved_turns(ending=False)
            known = list(self._known.items())[-_MOST_SAVED:]
            into.conversations = {mark: own.name for mark, own in known if mark != own.name}

    def resume(self, saved: Saved) -> None:
        named = {name: Conversation(name, is_busy=False) for name in saved.conversations.values()}
        self._known = {**named, **{mark: named[name] for mark, name in saved.conversations.items()}}
        for own in saved.turns:
            calls = [FunctionCall(call_id, "{}", name) for _, call_id, name in own.calls]
            usage = RequestUsage(*own.tokens) if own.tokens else None
            response = Response("assistant", "", calls, usage, own.model, None, None, unanswered=list(calls))
            conversation = self._known.setdefault(own.conversation, Conversation(own.conversation, is_busy=False))
            self._expect(OpenTurn(response, conversation, [key for key, _, _ in own.calls], own.has_ended, True))

    def _expect(self, turn: OpenTurn) -> None:
        self._open[turn] = None
        for key, call in zip(turn.keys, turn.response.calls, strict=True):
            self._waiting.setdefault(key, []).append((turn, call))

    async def _tell(self, line: Line, reading: Reading, usage: RequestUsage, loop: Loop) -> None:
        """Report a response. One that was left unfinished has its text so far, and no tool calls."""
        tools = list(reading.tools.values()) if reading.is_finished else []
        calls = [FunctionCall(tool.id or unique_id(), str(tool.arguments) or "{}", tool.name) for tool in tools]
        response = Response(line.source, str(reading.text), calls, usage, reading.model, str(reading.thought), None)
        response.opening()
        conversation, response.is_counted, line.is_counted = line.conversation, line.is_counted, True
        with contextlib.suppress(ValueError):
            self.begun.remove(line)
        turn = OpenTurn(response, conversation, [tool.id or f" {tool.name}" for tool in tools])
        with self._lock:
            conversation.is_busy = bool(calls)
            if reading.id is not None and conversation.name:
                _remember(self._known, reading.id, conversation)
            if calls and not reading.asks_for_typed_answer():
                self._expect(turn)
        await self.block.hear_response(response, conversation.name, loop)
        if calls and reading.asks_for_typed_answer():
            response.output, conversation.is_busy = calls[0].arguments, False
            await self.end([turn], loop)


def _remember(known: dict[Any, Any], key: object, value: object) -> None:
    known[key] = value
    if len(known) > _REMEMBERED:
        del known[next(iter(known))]


def _parsed(arguments: object) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments
