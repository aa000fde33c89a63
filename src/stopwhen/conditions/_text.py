from collections.abc import Iterable, Sequence
from typing import ClassVar

from .. import _validate
from ..base import StopRecord
from ..base._builtin import BuiltIn
from ..messages import Message, text_of


class TextMentionTermination(BuiltIn, module=__package__):
    """Stop when a text appears anywhere in a message or event, as a plain substring."""

    _stored_as: ClassVar = {"text": "_termination_text", "termination_text": None}
    _sources: list[str] | None = None

    def __init__(
        self,
        text: str | None = None,
        sources: str | Iterable[str] | None = None,
        *,
        termination_text: str | None = None,
    ) -> None:
        if text is not None and termination_text is not None:
            raise TypeError(f"Got both text={text!r} and its alias termination_text={termination_text!r}. Pass one.")
        self._termination_text = (
            _validate.text("text", text)
            if termination_text is None
            else _validate.text("termination_text", termination_text)
        )
        self._sources = _validate.optional_names("sources", sources)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        text, sources = self._termination_text, self._sources
        for message in messages:
            if (sources is None or message.source in sources) and text in text_of(message):
                return self._stop(f"Text '{text}' mentioned", observed=text, source=message.source)
        return None
