"""All that we change in a request."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable

from ._asking_for_usage import REJECTIONS, UsageRequest
from ._output_limit import OutputLimit
from .apis import OpenAIChat, Reading

_SIGNS_OF_A_SIGNATURE = ("signature", "digest", "sha256", "hmac")


def is_signed(headers: Iterable[tuple[str, str | bytes]]) -> bool:
    """Say whether a change to the body would make the request invalid."""
    lowered = {name.lower(): value if isinstance(value, str) else value.decode("latin-1") for name, value in headers}
    scheme = lowered.get("authorization", "bearer").partition(" ")[0].lower()
    return scheme not in ("bearer", "basic") or any(sign in name for name in lowered for sign in _SIGNS_OF_A_SIGNATURE)


class Edits:
    """A seam sends `body()`, and does so again after `back_off`, as long as an edit `may_be_at_fault`."""

    def __init__(self, reading: Reading, url: str, *, may_edit: Callable[[], bool], needs_usage: bool) -> None:
        self._reading, self._may_edit = reading, may_edit
        lacks_usage = needs_usage and isinstance(reading, OpenAIChat) and reading.lacks_usage()
        self.usage = UsageRequest(reading, url, is_wanted=lacks_usage and self.are_allowed)
        self.limit: OutputLimit | None = None
        #: With the notes and the ban on tools that we have added.
        self.request = reading.request

    @functools.cached_property
    def are_allowed(self) -> bool:
        return self._may_edit()

    def body(self) -> bytes | None:
        """Give the edited body, or None if the request is to go as it is."""
        request = self.usage.applied(self.request)
        if self.limit is not None:
            request = self.limit.applied(request)
        return None if request is self._reading.request else json.dumps(request, separators=(",", ":")).encode()

    def may_be_at_fault(self, status: int) -> bool:
        return status in REJECTIONS and (self.usage.is_ours or (self.limit is not None and self.limit.ours is not None))

    def back_off(self, error: bytes) -> bool:
        """Undo the edit that the provider has rejected. Gives False if the error is the caller's own."""
        text = error.decode(errors="replace")
        if self.limit is not None and (self.limit.is_named_in(text) or not self.usage.is_ours):
            return self.limit.back_off(text)
        self.usage.back_off()
        return True
