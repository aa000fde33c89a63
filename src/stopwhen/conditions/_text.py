"""Conditions on what a message says."""

import re
from collections.abc import Iterable, Sequence
from types import MappingProxyType

from .. import _validate
from .._compat import Message, text_of
from .._policy._builtin import BuiltIn
from .._policy._record import Answer, Reason


class TextMentionTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when a text appears anywhere in a message or event, as a plain substring.

    With `sources`, only their messages are read. The task counts too: to stop on a verdict alone, use
    `KeywordTermination`. `termination_text` is another name for `text`.
    """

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


class RegexTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when a regular expression matches anywhere in a message or event, from `sources` or from anyone.

    In `last_stop`, the firing's `observed` is the matched text, and its `details` have `groups` and `named`.
    """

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
            is_heard = self._sources is None or message.source in self._sources
            if is_heard and (match := self.__regex.search(text_of(message))):
                return Reason(
                    f"Pattern '{self._pattern}' matched",
                    observed=match[0],
                    source=message.source,
                    groups=match.groups(),
                    named=MappingProxyType(match.groupdict()),
                )
        return None
