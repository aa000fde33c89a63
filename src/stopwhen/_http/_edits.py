"""Make our changes to a request, and take them back if the provider rejects them."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterable

from ._models import Model
from ._output_limit import OutputLimit
from ._request_notes import RequestNotes
from .apis import Json, OpenAIChat, Reading

_SIGNS_OF_A_SIGNATURE = ("signature", "digest", "sha256", "hmac")
#: These say that the caller is unknown or that the server is busy, which is not about the body.
_TRANSIENT = (401, 408, 409, 429, 502, 503, 504, 529)
_NAMES_USAGE = re.compile(r"stream.?options|include.?usage", re.IGNORECASE)
_NAMES_TOOL_CHOICE = re.compile(r"tool.?choice|calling.?config", re.IGNORECASE)


def is_signed(headers: Iterable[tuple[object, object]]) -> bool:
    """Say whether a change to the body would make the request invalid."""
    lowered = {_lowered(name): _lowered(value) for name, value in headers}
    scheme, _, credentials = lowered.get("authorization", "").partition(" ")
    has_own_scheme = bool(credentials) and scheme not in ("bearer", "basic", "token", "key", "api-key", "apikey")
    return has_own_scheme or any(sign in name for name in lowered for sign in _SIGNS_OF_A_SIGNATURE)


def _lowered(part: object) -> str:
    """Give a header's name or value in lower case. urllib3 also takes bytes and numbers."""
    return (part.decode("latin-1") if isinstance(part, bytes) else str(part)).lower()


class Edits:
    """The changes to one request: a stream's usage, notes, a last call's choice of tools, and an output limit.

    A seam sends `body()`. While an edit `may_be_at_fault` for the answer and `back_off` undoes one, it sends again.
    """

    def __init__(self, reading: Reading, model: Model, *, may_edit: Callable[[], bool], needs_usage: bool) -> None:
        self._reading, self._model, self._may_edit = reading, model, may_edit
        lacks_usage = needs_usage and isinstance(reading, OpenAIChat) and reading.lacks_usage()
        #: Whether a streamed chat completion asks for its usage only because we make it.
        self.asks_for_usage = lacks_usage and not model.rejects_usage and self.are_allowed
        self.notes: RequestNotes | None = None
        #: The request with a last call's choice of tools.
        self.with_tool_choice: Json = reading.request
        self.limit: OutputLimit | None = None
        self._sends_notes = True
        self._was_usage_named = False

    @functools.cached_property
    def are_allowed(self) -> bool:
        return self._may_edit()

    @property
    def request(self) -> Json:
        """The request with the notes and the choice of tools."""
        if self.notes is None:
            return self.with_tool_choice
        return (
            self.notes.applied(self.with_tool_choice)
            if self._sends_notes
            else self.notes.without_any(self.with_tool_choice)
        )

    def body(self) -> bytes | None:
        """Give the edited body, or None if the request is to go as it is."""
        request = self.request
        if self.asks_for_usage:
            request = {**request, "stream_options": {**(request.get("stream_options") or {}), "include_usage": True}}
        if self.limit is not None:
            request = self.limit.applied(request)
        if request is self._reading.request:
            return None
        # Escapes would triple the size of most languages. Half a surrogate pair can only be written as one.
        return json.dumps(request, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")

    def may_be_at_fault(self, status: int) -> bool:
        has_limit = self.limit is not None and self.limit.ours is not None
        return status >= 400 and (self.asks_for_usage or has_limit or self.notes is not None)

    def back_off(self, status: int, error: bytes) -> bool:
        """Undo one edit, first the one that the error names. Gives False if the error is the caller's own."""
        text = error.decode(errors="replace")
        if self.asks_for_usage and _NAMES_USAGE.search(text):
            self.asks_for_usage, self._was_usage_named = False, True
            return True
        if self.notes is not None and self._sends_notes and self.notes.restore(text):
            return True
        if self.limit is not None and self.limit.is_named_in(text):
            return self.limit.back_off(status, text)
        if _NAMES_TOOL_CHOICE.search(text) and self._undo_tool_choice():
            return True
        if status in _TRANSIENT:
            return False
        if status >= 500:  # which mostly passes too, so the SDK's first retry gets the edits again
            self._model.failures += 1
            if self._model.failures == 1:
                return False
        return self._undo_any(status, text)

    def _undo_any(self, status: int, error: str) -> bool:
        """Undo the next edit in a fixed order, for an error that names none."""
        if self.asks_for_usage:
            self.asks_for_usage = False
            return True
        if status < 500 and self.limit is not None and self.limit.back_off(status, error):
            return True
        if self.notes and self._sends_notes:
            self._sends_notes = False
            return True
        return self._undo_tool_choice()

    def _undo_tool_choice(self) -> bool:
        """Give the request its own choice of tools back, so that the note alone asks for the answer."""
        if self.with_tool_choice is self._reading.request:
            return False
        self.with_tool_choice, self._sends_notes = self._reading.request, True
        return True

    def note_success(self) -> None:
        """Remember what the provider has taken, and a rejection only if it named our edit and ended without it."""
        self._model.failures = 0
        self._model.rejects_usage |= self._was_usage_named
        if self.notes is not None and self._sends_notes:
            self.notes.keep()
