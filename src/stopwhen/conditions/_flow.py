"""Conditions on who spoke, and with what kind of message."""

from collections.abc import Iterable, Sequence
from typing import cast

from .. import _validate
from .._compat import HandoffMessage, Message
from .._kinds import IS_HANDOFF, IS_STOP, IS_TEXT
from .._policy._builtin import BuiltIn
from .._policy._record import Answer, Reason


class StopMessageTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when an agent sends a StopMessage."""

    def __init__(self) -> None:
        pass

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            if IS_STOP[type(message)]:
                return Reason("Stop message received", observed=message.source)
        return None


class HandoffTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop at a handoff to `target`."""

    def __init__(self, target: str) -> None:
        self._target = _validate.text("target", target)

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            if IS_HANDOFF[type(message)] and cast("HandoffMessage", message).target == self._target:
                reason = f"Handoff to {self._target} from {message.source} detected."
                return Reason(reason, observed=self._target, source=message.source)
        return None


class SourceMatchTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop at a message or event from one of `sources`. A string is one name."""

    def __init__(self, sources: str | Iterable[str]) -> None:
        self._sources = _validate.names("sources", sources)

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            if message.source in self._sources:
                return Reason(f"'{message.source}' answered", observed=message.source)
        return None


class TextMessageTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop at a TextMessage, from `source` or from anyone."""

    def __init__(self, source: str | None = None) -> None:
        self._source = None if source is None else _validate.text("source", source)

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            if IS_TEXT[type(message)] and (self._source is None or message.source == self._source):
                return Reason(f"Text message received from '{message.source}'", observed=message.source)
        return None
