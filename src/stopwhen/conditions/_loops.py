import json
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from .. import _validate
from ..base import StopRecord
from ..base._builtin import BuiltIn, fired
from ..messages import (
    BaseChatMessage,
    CodeExecutionEvent,
    CodeGenerationEvent,
    Message,
    ToolCallExecutionEvent,
    ToolCallSummaryMessage,
    text_of,
)
from ._tool_results import ToolResult, ToolResults
from ._wording import content_words, is_pleasantry

_REMEMBERED_STEPS = 40
_NEW_WORDS_FOR_PROGRESS = 0.25
_OVERLAP_OF_A_REVISION = 0.7
_OVERLAP_OF_A_POLL = 0.4
_EXCERPT = 60


class _Step(NamedTuple):
    speaker: str | None
    words: frozenset[Hashable]
    pairs: frozenset[int]
    has_number: bool = False
    #: A hash of its words without the numbers.
    wording: int = 0


class _Recent:
    """What the latest steps contained. A lookup does not depend on the length of the run."""

    def __init__(self) -> None:
        self.steps: deque[_Step] = deque()
        self.words: Counter[Hashable] = Counter()

    def add(self, step: _Step) -> None:
        self.steps.append(step)
        self.words.update(step.words)
        if len(self.steps) > _REMEMBERED_STEPS:
            for word in self.steps.popleft().words:
                if self.words[word] == 1:
                    self.words.pop(word)
                else:
                    self.words[word] -= 1

    def is_progress(self, step: _Step) -> bool:
        new_words = [word for word in step.words if word not in self.words]
        if new_words and len(new_words) >= _NEW_WORDS_FOR_PROGRESS * len(step.words):
            return True
        last = next((earlier for earlier in reversed(self.steps) if earlier.speaker == step.speaker), None)
        has_new_number = any(isinstance(word, str) and not word.isalpha() for word in new_words)
        if last is not None and has_new_number and _overlap(step.words, last.words) >= _OVERLAP_OF_A_POLL:
            return True
        is_revision = last is not None and _overlap(step.pairs, last.pairs) >= _OVERLAP_OF_A_REVISION
        # Old numbers in a new place: "8 of 10 done, 2 left" after "2 of 10 done, 8 left".
        is_revision |= last is not None and step.has_number and step.wording == last.wording
        # A person's short "yes, cancel it" moves a run on, though it has no new word.
        if is_revision or step.speaker == "user":
            return bool(new_words or step.pairs.difference(*(earlier.pairs for earlier in self.steps)))
        return False


def _overlap(first: frozenset[Hashable], second: frozenset[Hashable]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0


class _Watch:
    def __init__(self) -> None:
        self._recent = _Recent()
        self._tools = ToolResults()
        #: The stale steps since the last progress: for each speaker or tool call, what it repeated.
        self._parties: dict[Hashable, str] = {}
        self._stale_steps = 0

    def see(self, messages: Sequence[Message]) -> None:
        used_tools = False
        for message in messages:
            results = self._tools.of([message])
            if isinstance(message, ToolCallExecutionEvent):
                used_tools = True
                self._see_tools(results)
            elif isinstance(message, ToolCallSummaryMessage) and used_tools:
                continue
            elif isinstance(message, BaseChatMessage | CodeGenerationEvent | CodeExecutionEvent):
                self._see_text(message.source, text_of(message))

    def repetitions(self) -> int:
        return self._stale_steps - len(self._parties) + 1 if self._parties else 0

    def _see_tools(self, results: Sequence[ToolResult]) -> None:
        calls = frozenset(hash((result.name, _canonical(result.arguments), result.content)) for result in results)
        if not calls:
            return
        if calls <= self._recent.words.keys():
            outcome = "error" if results[0].failed else "result"
            self._stale(calls, f"tool '{results[0].name}' gave the same {outcome}, {_excerpt(results[0].content)}")
        else:
            self._progress()
        self._recent.add(_Step(None, calls, frozenset()))

    def _see_text(self, speaker: str, text: str) -> None:
        words = content_words(text)
        plain = tuple(filter(str.isalpha, words))
        pairs = frozenset(map(hash, pairwise(words)))
        step = _Step(speaker, frozenset(words), pairs, len(plain) < len(words), hash(plain))
        if (speaker == "user" or not is_pleasantry(text, words)) and self._recent.is_progress(step):
            self._progress()
        elif text.strip():
            self._stale(speaker, f"'{speaker}' said nothing new, {_excerpt(text)}")
        else:
            self._stale(speaker, f"'{speaker}' gave blank replies")
        self._recent.add(step)

    def _stale(self, party: Hashable, description: str) -> None:
        self._stale_steps += 1
        self._parties[party] = description
        if len(self._parties) > _REMEMBERED_STEPS:
            self._progress()

    def _progress(self) -> None:
        self._stale_steps = 0
        self._parties = {}


class LoopTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop a run that has ceased to make progress.

    It takes `repeats` steps in a row that bring nothing new, and one more for each further speaker or tool call.
    """

    _stopwhen_state: _Watch

    def __init__(self, repeats: int = 3) -> None:
        self._repeats = _validate.count("repeats", repeats, least=2)

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        watch = self._stopwhen_state
        watch.see(messages)
        # Judged at the end of the batch: a turn that found its own way out is not stopped.
        if watch.repetitions() < self._repeats:
            return None
        repeated = tuple(watch._parties.values())
        reason = f"Loop detected, no progress in {watch._stale_steps} steps: {'; '.join(repeated)}"
        return fired(self, reason, limit=self._repeats, observed=watch.repetitions(), repeated=repeated)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        return self._stopwhen_state.repetitions(), self._repeats, "repeats"


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _excerpt(text: str) -> str:
    line = " ".join(text[: _EXCERPT * 4].split())
    return repr(line if len(line) <= _EXCERPT else line[:_EXCERPT] + "...")
