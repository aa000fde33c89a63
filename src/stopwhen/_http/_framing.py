"""Parse a response's bytes, split anywhere, into its events."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from .apis import Reading

_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r|\n\r\n")
_AFTER_AN_EVENT = re.compile(rb"(?<=\n\n)(?=.)|(?<=\n\r\n)(?=.)|(?<=}\n)(?={)")
_NULL_USAGE = re.compile(rb',\s?"usage":\s?null|"usage":\s?null,\s?')
_decode = json.JSONDecoder().decode


def _events_in(chunk: bytes) -> list[bytes]:
    has_several = b"\n\n" in chunk[:-1] or b"\n\r\n" in chunk[:-1] or b"}\n{" in chunk  # quicker than the pattern
    return _AFTER_AN_EVENT.split(chunk) if has_several else [chunk]


def by_event(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Split a stream's chunks into one for each event.

    Conditions then keep pace with the reader, and a cut takes no earlier event of the same burst along.
    """
    return (event for chunk in chunks for event in _events_in(chunk))


async def by_event_async(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for chunk in chunks:
            for event in _events_in(chunk):
                yield event
    finally:
        if isinstance(chunks, AsyncGenerator):
            await chunks.aclose()


class Body:
    """Parses a response into a `Reading`. With `hides_usage`, it removes the usage that only we have asked for.

    The first byte tells the format, since servers ignore `stream` and mislabel their content.
    """

    def __init__(self, reading: Reading, *, hides_usage: bool = False) -> None:
        self._reading, self._hides_usage = reading, hides_usage
        self._buffer = bytearray()
        self._kind = b""
        self._aws: Any = None
        self._has_events, self._is_by_line = False, reading.streams_lines()
        #: What the caller has yet to get. It survives the parser's errors.
        self._ready = bytearray()
        #: Whether the reply has come in one piece, and not as a stream.
        self.came_whole = False

    def feed(self, chunk: bytes) -> bytes:
        """Parse a piece of the body, and give the bytes for the caller."""
        self._kind = self._kind or chunk.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
        if self._kind == b"\0":  # the length of a frame
            self._feed_aws(chunk)
            return chunk
        searched = max(0, len(self._buffer) - 3)
        self._buffer += chunk
        if self._kind not in (b"{", b"[", b""):
            self._feed_events(searched)
        elif self._is_by_line and b"\n" in chunk:
            self._feed_lines()
        if not self._hides_usage:
            return chunk
        ready, self._ready = self._ready, bytearray()
        return bytes(ready)

    def end(self) -> bytes:
        """Parse what is left, and give the caller's last bytes.

        Raises ValueError if the body was in no known format.
        """
        if self._has_events and self._kind == b"{":
            self._buffer += b"\n"
            self._feed_lines()
        elif self._kind in (b"{", b"["):
            whole = json.loads(self._buffer)
            self._reading.listen(None)  # its parts are shown whole
            for event in whole if isinstance(whole, list) else [whole]:
                self._reading.take(event)
            self._reading.is_finished = self.came_whole = True
        elif self._buffer.strip():
            self._take_event(bytes(self._buffer))
        if not (self._reading.is_finished or self._has_events or self._aws):
            raise ValueError
        return self.rest()

    def rest(self, chunk: bytes = b"") -> bytes:
        """Give what the caller is owed if parsing ends here. `chunk` was the last to be fed."""
        rest, self._ready, self._buffer = self._ready + self._buffer, bytearray(), bytearray()
        return bytes(rest) if self._hides_usage else chunk

    def _feed_events(self, searched: int) -> None:
        buffer, start = self._buffer, 0
        try:
            while found := _END_OF_EVENT.search(buffer, max(start, searched)):
                frame = bytes(buffer[start : found.end()])
                is_only_usage = self._take_event(frame)
                start = found.end()
                if self._hides_usage and not is_only_usage:
                    self._ready += _NULL_USAGE.sub(b"", frame, 1) if b'"usage"' in frame else frame
        finally:
            del buffer[:start]

    def _feed_lines(self) -> None:
        *lines, rest = self._buffer.split(b"\n")
        if not (self._has_events or lines[0].rstrip().endswith(b"}")):  # it is one JSON text, laid out over many lines
            self._is_by_line = False
            return
        self._buffer = rest
        for line in filter(bytearray.strip, lines):
            self._reading.take(json.loads(line))
            self._has_events = True

    def _take_event(self, frame: bytes) -> bool:
        """Parse one server-sent event, and say whether it is to be hidden because it holds only usage."""
        lines = frame.removeprefix(b"\xef\xbb\xbf").splitlines()
        data = b"\n".join([line[5:] for line in lines if line.startswith(b"data:")]).strip()
        if data == b"[DONE]":
            self._reading.is_finished = self._reading.is_closed = True
        elif data:
            event = _decode(data.decode(errors="replace"))
            self._reading.take(event)
            self._has_events = True
            return self._hides_usage and bool(event.get("usage")) and not event.get("choices")
        return False

    def _feed_aws(self, chunk: bytes) -> None:
        if self._aws is None:
            from botocore.eventstream import EventStreamBuffer  # type: ignore[import-untyped]

            self._aws = EventStreamBuffer()
        self._aws.add_data(chunk)
        for frame in self._aws:
            kind, payload = frame.headers.get(":event-type", "error"), json.loads(frame.payload or b"{}")
            self._reading.take(json.loads(base64.b64decode(payload["bytes"])) if kind == "chunk" else {kind: payload})
