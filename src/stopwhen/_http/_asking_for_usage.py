"""A streamed chat completion reports usage only on request, and some servers reject that request."""

from __future__ import annotations

from .apis import Json, Reading

REJECTIONS = (400, 422)
_MOST_REMEMBERED = 1024

#: The addresses and models that reject it.
_rejecting: set[tuple[str, str]] = set()
#: Those that have just rejected a caller's own, each with a hash of that request's messages.
_suspected: dict[tuple[str, str], int] = {}


class UsageRequest:
    def __init__(self, reading: Reading, url: str, *, is_wanted: bool) -> None:
        self._reading, self._url = reading, url
        self._was_rejected = False
        #: Whether the request that is on its way asks only because we made it.
        self.is_ours = is_wanted and self._place() not in _rejecting
        if self.is_ours and self._place() in _suspected and _suspected.pop(self._place(), None) == self._messages():
            self.back_off()  # this is the caller's own second try

    def applied(self, request: Json) -> Json:
        if not self.is_ours:
            return request
        return {**request, "stream_options": {**(request.get("stream_options") or {}), "include_usage": True}}

    def back_off(self) -> None:
        self.is_ours, self._was_rejected = False, True

    def note_answer(self, status: int) -> None:
        """Remember a server that rejects the option. Only an answer to the second try shows that this was the cause."""
        if status in REJECTIONS and self._reading.request.get("stream_options"):
            if len(_suspected) < _MOST_REMEMBERED:
                _suspected[self._place()] = self._messages()
        elif status < 300 and self._was_rejected and len(_rejecting) < _MOST_REMEMBERED:
            _rejecting.add(self._place())

    def _place(self) -> tuple[str, str]:
        return self._url, str(self._reading.request.get("model"))

    def _messages(self) -> int:
        return hash(repr(self._reading.request.get("messages")))
