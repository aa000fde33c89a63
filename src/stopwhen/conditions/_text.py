"""Conditions on what a message says."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import MappingProxyType

from .. import _validate
from .._compat import Message, StructuredMessage, TextMessage, ToolCallSummaryMessage, text_of
from .._kinds import IS_CHAT
from .._policy._builtin import BuiltIn
from .._policy._record import Answer, Reason


class TextMentionTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when a text appears anywhere in a message or event, as a plain substring."""

    not_in_config = ("termination_text",)
    _sources: list[str] | None = None

    def __init__(
        self,
        text: str | None = None,
        sources: str | Iterable[str] | None = None,
        *,
        termination_text: str | None = None,
    ) -> None:
        if text is not None and termination_text is not None:
            raise TypeError(
                f"Got both text={text!r:.80} and its alias termination_text={termination_text!r:.80}. Pass one."
            )
        self._termination_text = (
            _validate.text("text", text)
            if termination_text is None
            else _validate.text("termination_text", termination_text)
        )
        self._sources = _validate.optional_names("sources", sources)

    @property
    def _text(self) -> str:
        return self._termination_text

    def check(self, messages: Sequence[Message]) -> Answer:
        text, sources = self._termination_text, self._sources
        for message in messages:
            if (sources is None or message.source in sources) and text in text_of(message):
                return Reason(f"Text '{text}' mentioned", observed=text, source=message.source)
        return None


class KeywordTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when an agent gives one of the words as its verdict, and not when it merely mentions it.

    Messages from `user` count only if `sources` names it.
    """

    def __init__(
        self,
        keywords: str | Iterable[str],
        *more: str,
        sources: str | Iterable[str] | None = None,
        ignore_case: bool = False,
    ) -> None:
        self._keywords = _validate.names("keywords", [*_validate.names("keywords", keywords), *more])
        if any(word != word.strip() for word in self._keywords):
            raise ValueError(
                f"keywords must not start or end in white space, got {_validate.shown(self._keywords)}. Strip them."
            )
        self._sources = _validate.optional_names("sources", sources)
        self._ignore_case = _validate.flag("ignore_case", ignore_case)
        from .verdicts import VerdictFinder  # here, because its patterns take 70 ms to compile

        self.__finder = VerdictFinder(self._keywords, self._ignore_case)

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            listened_to = message.source != "user" if self._sources is None else message.source in self._sources
            if listened_to and IS_CHAT[type(message)]:
                word = self.__finder.find(*_text_and_fields(message))
                if word is not None:
                    return Reason(f"Verdict '{word}' given by '{message.source}'", observed=word, source=message.source)
        return None


def _text_and_fields(message: Message) -> tuple[str, str | None]:
    """Give what an agent says in a chat message: its own text, and its typed output as JSON."""
    output = getattr(message, "metadata", {}).get("output")
    if type(message) is not TextMessage:
        if isinstance(message, ToolCallSummaryMessage):
            return "", output
        if isinstance(message, StructuredMessage):
            if message.format_string is None:
                text = text_of(message)
                return text, text
            with suppress(ValueError):  # a format string can show fields that JSON cannot
                output = message.content.model_dump_json()
    return text_of(message), output


class RegexTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when a regular expression matches anywhere in a message or event."""

    def __init__(
        self, pattern: str | re.Pattern[str], sources: str | Iterable[str] | None = None, *, flags: int = 0
    ) -> None:
        flags = int(_validate.count("flags", flags, least=0))
        self.__regex = _validate.regex("pattern", pattern, flags)
        self._pattern = self.__regex.pattern
        self._flags = (flags | pattern.flags) & ~int(re.UNICODE) if isinstance(pattern, re.Pattern) else flags
        self._sources = _validate.optional_names("sources", sources)

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            if (self._sources is None or message.source in self._sources) and (
                match := self.__regex.search(text_of(message))
            ):
                return Reason(
                    f"Pattern '{self._pattern}' matched",
                    observed=match[0],
                    source=message.source,
                    groups=match.groups(),
                    named=MappingProxyType(match.groupdict()),
                )
        return None
