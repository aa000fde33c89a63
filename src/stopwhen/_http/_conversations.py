"""Put the calls of a block together into turns. A tool's result shows only in a later request."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .._compat import FunctionCall, RequestUsage
from .._policy._saved import Saved, SavedTurn
from .._run._block import Block
from .._run._bridge import Loop, drained
from .._run._responses import Response
from .._unique import unique_id
from ._handovers import Handovers
from ._open_turns import Conversation, OpenTurn, OpenTurns, added_to, remember
from ._openings import Openings
from .apis import Reading

_MOST_SAVED = 64
#: A block that a name would have stopped may never end, so after this many replies it does not wait to say so.
_REPLIES_BEFORE_WARNING = 10


@dataclass(eq=False)
class BlockCall:
    """One model call, as a block knows it."""

    conversation: Conversation = field(default_factory=lambda: Conversation(""))
    source: str = "assistant"
    #: The mark of the request's opening, which the requests of one conversation share.
    mark: str = ""
    #: Whether the conditions that count messages have had it already.
    is_counted: bool = False


@dataclass
class EarlierTurns:
    """What a request shows of the turns before it."""

    conversation: Conversation
    #: The turns that its results complete.
    ended: list[OpenTurn]
    #: What it has added after a reply that was text.
    addition: str
    #: The source and id of each call that has no result, though its tool is on offer again.
    unanswered: list[tuple[str, str]]


class Conversations:
    """Tells one block what was said in the calls that only HTTP has seen."""

    def __init__(self, block: Block) -> None:
        self.block = block
        #: Responses that have begun, and those that have ended and that the block has yet to hear of.
        self.begun: deque[BlockCall] = deque()
        self.unreported: deque[tuple[BlockCall, Reading, Callable[[], RequestUsage]]] = deque()
        self._lock = threading.RLock()
        self._open, self._openings, self._handovers = OpenTurns(), Openings(), Handovers()
        self._left_open: list[SavedTurn] = []
        #: The conversations, by a checksum of their opening and by the id of their latest response.
        self._known: dict[str, Conversation] = {}

    @property
    def awaits_results(self) -> bool:
        return any(not turn.has_ended or turn.is_restored for turn in list(self._open.turns))

    def begin(self, reading: Reading, block_call: BlockCall) -> EarlierTurns:
        """Give a request its conversation, and find what the request shows of earlier turns."""
        with self._lock:
            opening = self._openings.of(reading)
            answered = self._open.answer(reading, opening)
            conversation = answered[0].conversation if answered else self._conversation_of(reading, opening.mark)
            block_call.conversation, block_call.mark = conversation, opening.mark
            length, conversation.length_at_reply, conversation.is_busy = conversation.length_at_reply, None, True
            addition = "" if length is None or answered else opening.growth or added_to(reading, length)
            return EarlierTurns(conversation, self._open.take_ended(answered), addition, self._unanswered(reading))

    def _unanswered(self, reading: Reading | None) -> list[tuple[str, str]]:
        """List the open calls that count now. A request without their tool may be made by that very tool."""
        calls = [(turn.response.source, call) for turn in self._open.turns for call in turn.response.unanswered]
        offered = {name for name in {call.name for _, call in calls} if reading is None or reading.offers(name)}
        return [(source, call.id) for source, call in calls if call.name in offered]

    async def tell(self, earlier: EarlierTurns, loop: Loop) -> None:
        await self.end(earlier.ended, loop)
        await self.block.count_tool_calls(earlier.unanswered, loop)
        if earlier.addition:
            await self.block.on_addition(earlier.addition, earlier.conversation.name, loop)

    def _conversation_of(self, reading: Reading, mark: str) -> Conversation:
        if not self.block.tells_conversations_apart:
            return Conversation("")
        known = self._known.pop(mark, None)
        if known is None:  # its name is the same in a block that resumes this one
            conversation = Conversation(self._handovers.name_taken_over_by(reading) or mark)
        else:
            conversation = Conversation() if known.is_busy else known
        remember(self._known, mark, conversation)
        return conversation

    async def end(self, turns: list[OpenTurn], loop: Loop) -> None:
        for turn in turns:
            response, name = turn.response, turn.conversation.name
            if turn.is_restored and not turn.has_ended:
                response.opening()
            ending = response.ending()
            if turn.has_ended:
                await self.block.on_turn(ending[:-1], ending[:-1], name, loop)
            else:
                await self.block.on_results(response, ending, name, loop)

    async def report_ended(self, loop: Loop) -> None:
        """Tell the block of the responses that have ended."""
        for block_call, reading, usage in drained(self.unreported):
            self.block.run.meter.collect()
            await self._tell(block_call, reading, usage(), loop)

    async def catch_up(self, loop: Loop) -> None:
        """Tell the block of every earlier response, and count those that have begun, which may be dropped unread."""
        await self.report_ended(loop)
        for block_call in drained(self.begun):
            if not block_call.is_counted:
                block_call.is_counted = True
                await self.block.count_reply(block_call.source, loop)

    async def end_all(self, loop: Loop) -> None:
        """End every open turn without its missing results, because the block is ending."""
        await self.report_ended(loop)
        with self._lock:
            self._left_open = self._saved_turns(ending=True)
            unanswered, turns = self._unanswered(None), list(map(self._open.close, list(self._open.turns)))
        await self.end([turn for turn in turns if turn.response.results or not turn.has_ended], loop)
        await self.block.count_tool_calls(unanswered, loop)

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

        return list(map(saved, list(self._open.turns)[-_MOST_SAVED:]))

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
            self._open.expect(OpenTurn(response, conversation, [key for key, _, _ in own.calls], own.has_ended, True))

    async def _tell(self, block_call: BlockCall, reading: Reading, usage: RequestUsage, loop: Loop) -> None:
        """Tell the block of a response. An unfinished response has its text so far, and no tool calls."""
        tools = list(reading.tools.values()) if reading.is_finished else []
        calls = [FunctionCall(tool.id or unique_id(), str(tool.arguments) or "{}", tool.name) for tool in tools]
        conversation, text, thought = block_call.conversation, str(reading.text), str(reading.thought)
        response = Response(block_call.source, text, calls, usage, reading.model, thought, None)
        response.opening()
        response.is_counted, block_call.is_counted = block_call.is_counted, True
        with contextlib.suppress(ValueError):
            self.begun.remove(block_call)
        is_typed = bool(calls) and reading.asks_for_typed_answer()
        with self._lock:
            conversation.is_busy = bool(calls) and not is_typed
            if calls:
                keys, marks = [tool.id or f" {tool.name}" for tool in tools], (reading.id, block_call.mark)
                self._open.expect(
                    OpenTurn(response, conversation, keys, is_typed, False, marks, len(reading.messages()))
                )
            if conversation.name:
                self._note_reply(conversation, reading)
        await self.block.on_response(response, conversation.name, loop)
        if is_typed:  # it is judged at once, since it may never get a result
            response.output = calls[0].arguments
            await self.block.on_results(response, response.ending(), conversation.name, loop)
        if self.block.run.meter.calls >= _REPLIES_BEFORE_WARNING:
            self.block.warn_of_names()

    def _note_reply(self, conversation: Conversation, reading: Reading) -> None:
        if reading.id is not None:
            remember(self._known, reading.id, conversation)
        conversation.length_at_reply = None if reading.tools else len(reading.messages())
        self._handovers.note(conversation, reading)
