"""A streamed chat completion reports usage only on request, and some servers reject that request."""

from __future__ import annotations

import json
from collections.abc import Mapping

from .apis import OpenAIChat, Reading

_REJECTIONS = (400, 422)
_SIGNS_OF_A_SIGNATURE = ("signature", "digest", "sha256", "hmac")
_MOST_REMEMBERED = 1024

#: The addresses and models that reject it.
_rejecting: set[tuple[str, str]] = set()
#: Those that have just rejected a caller's own, each with a hash of that request's messages.
_suspected: dict[tuple[str, str], int] = {}


class UsageRequest:
    def __init__(self, reading: Reading, url: str) -> None:
        self._reading, self._url = reading, url
        #: Whether the request that is on its way asks only because we made it.
        self.is_ours = False
        self._was_rejected = False

    def edited_body(self, headers: Mapping[str, str]) -> bytes | None:
        """The request with usage asked for, if it needs that and may be changed."""
        request = self._reading.asking_for_usage() if isinstance(self._reading, OpenAIChat) else None
        if request is None or _is_signed(headers) or self._place() in _rejecting:
            return None
        if self._place() in _suspected and _suspected.pop(self._place(), None) == self._messages():
            self._was_rejected = True  # this is the caller's own second try
            return None
        self.is_ours = True
        return json.dumps(request, separators=(",", ":")).encode()

    def may_be_rejected(self, status: int) -> bool:
        """If so, send the request again as it was."""
        if not (self.is_ours and status in _REJECTIONS):
            return False
        self.is_ours, self._was_rejected = False, True
        return True

    def note_answer(self, status: int) -> None:
        """Only an answer to the second try shows what the cause was."""
        if status in _REJECTIONS and self._reading.request.get("stream_options"):
            if len(_suspected) < _MOST_REMEMBERED:
                _suspected[self._place()] = self._messages()
        elif status < 300 and self._was_rejected and len(_rejecting) < _MOST_REMEMBERED:
            _rejecting.add(self._place())

    def _place(self) -> tuple[str, str]:
        return self._url, str(self._reading.request.get("model"))

    def _messages(self) -> int:
        return hash(repr(self._reading.request.get("messages")))


def _is_signed(headers: Mapping[str, str]) -> bool:
    scheme = headers.get("authorization", "bearer").partition(" ")[0].lower()
    named = any(sign in name.lower() for name in headers for sign in _SIGNS_OF_A_SIGNATURE)
    return named or scheme not in ("bearer", "basic")
