"""Cut a conversation into steps, and count those that repeat. A step is an action with its result, or talk."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ..._compat import (
    CodeExecutionEvent,
    CodeGenerationEvent,
    HandoffMessage,
    Message,
    MultiModalMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    ToolCallSummaryMessage,
    text_of,
)
from ..._kinds import IS_CHAT
from .._tool_results import ToolResult, ToolResults
from . import _fingerprints
from ._talk import REMEMBERED_STEPS, Talk

#: An action is a near repeat if it equals one of this many before it.
_NEAR = 8
#: How many other actions may come between near repeats.
_DETOURS = 2
#: How many polls of a pending job are forgiven, for each repeat that is allowed.
_WAITS_PER_REPEAT = 20
_EXCERPT = 60
_SHORTEST_QUOTED_ID, _LONGEST_REFUSAL = 6, 2000
_FROM_THE_EXCERPT_ON = re.compile(r", ['\"].*", re.DOTALL)

#: The fingerprints of each call of one round, and of its result.
_Action = frozenset[tuple[int, int]]


@dataclass
class Repetition:
    """The recent steps of one conversation, and the counts by which `LoopTermination` judges it."""

    talk: Talk = field(default_factory=Talk)
    tools: ToolResults = field(default_factory=ToolResults)
    actions: list[_Action] = field(default_factory=list)
    #: For each of the latest actions, what it repeated of the near ones or "", and whether that was in vain.
    near: list[tuple[str, bool]] = field(default_factory=list)
    #: The actions since a new call last succeeded with a new result. To look again after that is not in vain.
    since_change: int = 0
    #: The steps in a row without progress, and for each speaker or call among them, what it repeated.
    stale_steps: int = 0
    parties: dict[str, str] = field(default_factory=dict)
    #: Who has used tools, and has yet to end that turn with a message.
    acting: list[str] = field(default_factory=list)
    last_speaker: str = ""
    #: The code in the last message, which the next speaker's answers.
    code: int | None = None
    #: How often a poll has found its job pending, since the last action that was new.
    waits: int = 0

    @property
    def in_a_row(self) -> int:
        """The steps in a row without progress, less one for each further speaker or call among them."""
        return self.stale_steps - len(self.parties) + 1 if self.parties else 0

    @property
    def near_repeats(self) -> list[str]:
        """What the latest actions repeated, provided that the last one is a repeat and at least one was in vain."""
        if not (self.near and self.near[-1][0] and any(in_vain for _, in_vain in self.near)):
            return []
        return [repeated for repeated, _ in self.near if repeated]

    def without_excerpts(self) -> "Repetition":
        near = [(without_excerpt(repeated), in_vain) for repeated, in_vain in self.near]
        parties = {party: without_excerpt(repeated) for party, repeated in self.parties.items()}
        return replace(self, near=near, parties=parties)

    def see(
        self, messages: Sequence[Message], repeats: int, ignored: Collection[str], ignored_arguments: Collection[str]
    ) -> None:
        """Take in a batch of messages, and bring the counts up to date."""
        fingerprint = functools.partial(_fingerprints.of_call, ignored=ignored_arguments)
        # A turn that has come to a reply found its own way out of what it repeated on the way.
        replied = bool(messages) and IS_CHAT[type(messages[-1])] and type(messages[-1]) is not ToolCallSummaryMessage
        in_this_batch: set[_Action] = set()
        for message in messages:
            waiting, waits = len(self.tools.open), self.waits
            results = self.tools.of([message], fingerprint)
            if isinstance(message, ToolCallExecutionEvent):
                if len(self.tools.open) == waiting:  # or its request has said so
                    self._begin_acting(message.source)
                self._see_tools(results, ignored, in_this_batch if replied else set())
            elif isinstance(message, ToolCallRequestEvent):  # a pause ends its turn before the results
                self._begin_acting(message.source)
            elif isinstance(message, CodeGenerationEvent):
                self.code = _fingerprints.of_code_in(message.content)
            elif isinstance(message, CodeExecutionEvent):
                self._begin_acting(message.source)
                self._see_output(message, self.code or 0)
            elif IS_CHAT[type(message)]:
                self._see_chat(message)
            if self.waits != waits and 0 < self.waits <= repeats * _WAITS_PER_REPEAT:
                self._progress()
            del self.near[: -repeats - _DETOURS]

    def _begin_acting(self, source: str) -> None:
        if source not in self.acting:
            self.acting = [*self.acting[1 - REMEMBERED_STEPS :], source]

    def _see_tools(self, results: list[ToolResult], ignored: Collection[str], forgiven: set[_Action]) -> None:
        """Take in one round of tool results. The `ignored` tools can only show progress, and never a repeat."""
        steps = {
            (result.call, _fingerprints.of_result(_without_its_id(result), failed=result.failed)): result
            for result in results
        }
        judged = {step: result for step, result in steps.items() if result.name not in ignored}
        if judged and frozenset(judged) not in forgiven:
            forgiven.add(frozenset(judged))
            first = next(iter(judged.values()))
            outcome = "error" if first.failed else "result"
            failed = all(result.failed or _fingerprints.tells_of_failure(result.content) for result in judged.values())
            description = f"tool '{first.name}' gave the same {outcome}, {_excerpt(first.content)}"
            is_pending = any(not one.failed and _fingerprints.tells_of_pending_work(one.content) for one in results)
            self._see_action(frozenset(judged), description, failed=failed, is_pending=is_pending)
        if polls := frozenset(steps.keys() - judged.keys()):
            if self._has_moved(polls):
                self._progress()
            if polls not in self.actions[-_NEAR:]:
                self._remember(polls)

    def _see_chat(self, message: Message) -> None:
        speaker, text = message.source, text_of(message)
        code, previous, self.code, self.last_speaker = self.code, self.last_speaker, None, speaker
        if speaker in self.acting:
            self.acting.remove(speaker)
            is_summary, is_remark = isinstance(message, ToolCallSummaryMessage), not isinstance(message, HandoffMessage)
            if not is_summary and self.talk.hear(speaker, text, beside_action=is_remark):
                self._progress()
            return
        if code is not None and speaker != previous:
            self._see_output(message, code)
            return
        self.code = None if speaker == "user" else _fingerprints.of_code_in(text)
        is_progress = self.talk.hear(speaker, text, _images_in(message))
        if self.code is not None and speaker != previous:
            return  # judged with its output
        if is_progress:
            self._progress()
        else:
            self._stale(speaker, _said_nothing(speaker, text))

    def _see_output(self, reply: Message, code: int) -> None:
        """Take in the reply to some code, which together with the code is an action."""
        self.code, text, images = None, text_of(reply), _images_in(reply)
        action = frozenset([(code, _fingerprints.of_result(text) ^ images)])
        # The reply may also be a reviewer's, who says the same of the same code in other words.
        says_more = self.talk.hear(reply.source, text, images)
        if not says_more and self._has_moved(action):
            self._stale(str(code), _said_nothing(reply.source, text))
            self.near.append(("", False))
            self._remember(action)
        else:
            description = f"the same code gave the same reply from '{reply.source}', {_excerpt(text)}"
            failed, is_pending = _fingerprints.tells_of_failure(text), _fingerprints.tells_of_pending_work(text)
            self._see_action(action, description, failed=failed, is_pending=is_pending)

    def _see_action(self, action: _Action, description: str, *, failed: bool, is_pending: bool) -> None:
        if self._has_moved(action):
            self._progress()
        known = self._latest(REMEMBERED_STEPS)
        if action <= known:
            self._stale(str(sorted(action)[0]), description)
            self.waits += is_pending
        else:
            self.stale_steps, self.parties, self.waits = 0, {}, 0
        is_near = action <= self._latest(_NEAR)
        in_vain = is_near and action <= self._latest(self.since_change + 1)
        self.near.append((description if is_near else "", in_vain))
        self._remember(action)
        seen = {number for step in known for number in step}
        if not failed and any(seen.isdisjoint(step) for step in action):
            self.since_change = 0

    def _latest(self, count: int) -> _Action:
        return frozenset().union(*self.actions[-count:])

    def _has_moved(self, action: _Action) -> bool:
        """Whether a call that was made lately has a new result, as when polling."""
        near = self._latest(_NEAR)
        return not {call for call, _ in near}.isdisjoint(call for call, _ in action - near)

    def _remember(self, action: _Action) -> None:
        self.actions = [*self.actions[1 - REMEMBERED_STEPS :], action]
        self.since_change += 1

    def _stale(self, party: str, description: str) -> None:
        self.stale_steps += 1
        self.parties[party] = description
        if len(self.parties) > REMEMBERED_STEPS:
            self._progress()

    def _progress(self) -> None:
        self.stale_steps, self.parties, self.near = 0, {}, []


def without_excerpt(description: str) -> str:
    """Give a description of what repeated, without its quote of the conversation."""
    return _FROM_THE_EXCERPT_ON.sub("", description)


def _without_its_id(result: ToolResult) -> str:
    """Give a result's text without its call's id, which a framework's refusal may quote.

    A short id is left in, since it may be part of the result by chance.
    """
    is_quotable = len(result.call_id) >= _SHORTEST_QUOTED_ID and len(result.content) <= _LONGEST_REFUSAL
    return result.content.replace(result.call_id, "") if is_quotable else result.content


def _images_in(message: Message) -> int:
    if type(message) is not MultiModalMessage:
        return 0
    return sum(_fingerprints.of_image(part) for part in message.content if not isinstance(part, str))


def _said_nothing(speaker: str, text: str) -> str:
    excerpt = _excerpt(text)
    return f"'{speaker}' gave blank replies" if excerpt == "''" else f"'{speaker}' said nothing new, {excerpt}"


def _excerpt(text: str) -> str:
    line = " ".join(text[: _EXCERPT * 4].split())
    return repr(line if len(line) <= _EXCERPT else line[:_EXCERPT] + "...")
