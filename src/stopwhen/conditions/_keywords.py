"""Conditions on a verdict: a word that an agent gives as its conclusion, and does not merely mention."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import _validate
from .._compat import Message, StructuredMessage, ToolCallSummaryMessage, text_of
from .._kinds import IS_CHAT
from .._policy._builtin import BuiltIn
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done

if TYPE_CHECKING:
    from .verdicts import VerdictFinder


class KeywordTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when an agent or a person gives one of the words as a verdict.

    A verdict stands on its own, as in "The total is 42. TERMINATE" or "Verdict: APPROVE". A word that is only
    mentioned, as in a question, a quotation or code, is none. So tell the agent to put it on a line of its own.

    Only chat messages are read, from `sources` or from anyone. The task is left out, unless `sources` names `user`.
    """

    def __init__(
        self,
        keywords: str | Iterable[str],
        *more: str,
        sources: str | Iterable[str] | None = None,
        ignore_case: bool = False,
    ) -> None:
        self._keywords = _words("keywords", [*_validate.names("keywords", keywords), *more])
        self._sources = _validate.optional_names("sources", sources)
        self._ignore_case = _validate.flag("ignore_case", ignore_case)
        self.__finder = _finder_of(self._keywords, self._ignore_case)
        self.__has_begun = False

    def check(self, messages: Sequence[Message]) -> Answer:
        said = messages if self.__has_begun or self._sources else _without_task(messages)
        self.__has_begun |= bool(messages)
        for message in said:
            is_heard = IS_CHAT[type(message)] and (self._sources is None or message.source in self._sources)
            if is_heard and (word := self.__finder.find(*_text_and_fields(message))):
                return Reason(f"Verdict '{word}' given by '{message.source}'", observed=word, source=message.source)
        return None

    def reset(self) -> Done:
        self.__has_begun = False


class ConsensusTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when the latest message of each of the `sources`, or of `needed` of them, gives the verdict.

    A message from `author` clears all approvals, since they were given to an earlier draft.
    """

    def __init__(
        self,
        keyword: str | Iterable[str],
        sources: str | Iterable[str],
        needed: int | None = None,
        *,
        author: str | None = None,
    ) -> None:
        words = _words("keyword", keyword)
        self._keyword = keyword if isinstance(keyword, str) else words
        self._sources = list(dict.fromkeys(_validate.names("sources", sources)))
        self._needed = None if needed is None else _validate.count("needed", needed)
        self._author = None if author is None else _validate.text("author", author)
        if self.__quorum > len(self._sources):
            raise ValueError(
                f"needed is {needed}, but there are only {len(self._sources)} sources, so it could never fire. "
                "Lower it, or add sources."
            )
        self.__finder = _finder_of(words, ignore_case=False)
        self.__approvers: list[str] = []
        self.__has_begun = False

    @property
    def __quorum(self) -> int:
        return self._needed or len(self._sources)

    def check(self, messages: Sequence[Message]) -> Answer:
        said = messages if self.__has_begun else _without_task(messages)
        self.__has_begun |= bool(messages)
        for message in (message for message in said if IS_CHAT[type(message)]):
            speaker = message.source
            self.__approvers = [] if speaker == self._author else [one for one in self.__approvers if one != speaker]
            if speaker in self._sources and self.__finder.find(*_text_and_fields(message)):
                self.__approvers.append(speaker)
        if (count := len(self.__approvers)) < self.__quorum:
            return None
        reason = f"Consensus on {self._keyword!r} among {', '.join(map(repr, self.__approvers))}"
        return Reason(reason, limit=self.__quorum, observed=count, sources=tuple(self.__approvers))

    def reset(self) -> Done:
        self.__approvers, self.__has_begun = [], False

    def progress(self) -> Progress:
        return replace(super().progress(), used=len(self.__approvers), limit=self.__quorum, unit="approvals")

    def save_state(self) -> dict[str, Any]:
        return {"approvers": list(self.__approvers), "has_begun": self.__has_begun}

    def load_state(self, state: dict[str, Any]) -> None:
        self.__approvers = [name for name in state["approvers"] if name in self._sources]
        self.__has_begun = bool(state["has_begun"])


def _words(argument: str, given: str | Iterable[str]) -> list[str]:
    words = _validate.names(argument, given)
    if any(word != word.strip() for word in words):
        raise ValueError(f"{argument} must not start or end in white space, got {_validate.shown(words)}. Strip them.")
    return words


def _finder_of(words: list[str], ignore_case: bool) -> "VerdictFinder":
    from .verdicts import VerdictFinder  # here, because its patterns are slow to compile

    return VerdictFinder(words, ignore_case)


def _without_task(first_batch: Sequence[Message]) -> Sequence[Message]:
    """Leave out the task, which is what `user` says at the start of a run's first batch."""
    return list(itertools.dropwhile(lambda message: message.source == "user", first_batch))


def _text_and_fields(message: Message) -> tuple[str, str | None]:
    """Give what an agent says in a chat message: its own text, and its typed output as JSON."""
    output = getattr(message, "metadata", {}).get("output")
    if isinstance(message, ToolCallSummaryMessage):
        return "", output
    if isinstance(message, StructuredMessage):
        with suppress(ValueError):  # a format string can show fields that JSON cannot
            output = message.content.model_dump_json()
    return text_of(message), output
