"""Read a response as its caller does: show its stream to the conditions, and count the call at its end."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator

from .._policy._chunks import parts_of_reply
from .._run._bridge import inline
from .._run._interrupt import silence_chunk_task
from .._run._refusal import Refusal
from .._run._streams import Stream
from ._attempt import HttpAttempt
from ._framing import Body, by_event, by_event_async
from ._metering import usage_of


class ResponseReader:
    """Parses a response's body on its way to the caller.

    A seam passes the body through `relay` or `relay_async`, and calls `abandon` if the caller leaves it.
    """

    def __init__(self, attempt: HttpAttempt) -> None:
        self._attempt, self._reading, self.connection = attempt, attempt.reading, attempt.connection
        self.abandon = attempt.abandon
        #: Whether the caller is kept from a report of usage that it has not asked for.
        self.hides_usage = attempt.edits.asks_for_usage
        self._body = Body(self._reading, hides_usage=self.hides_usage)
        if stream := Stream(attempt.watchers.runs, attempt.source):
            attempt.stream = stream
            self._reading.listen(stream.feed)
        for conversations, block_call in attempt.block_calls:
            conversations.begun.append(block_call)
        if attempt.reservation is not None:
            attempt.reservation.note_success()
        #: Whether it may have to be ended in the middle of a burst of events, which are then passed on one by one.
        self._is_by_event = attempt.stream is not None or attempt.reservation is not None

    def relay(self, chunks: Iterator[bytes]) -> Generator[bytes]:
        attempt = self._attempt
        chunks = by_event(chunks) if self._is_by_event else chunks
        try:
            while not attempt.is_over:
                with attempt:
                    chunk = next(chunks, None)
                passed = self._read(chunk)
                if chunk is None or self._reading.is_closed:
                    inline(self._finish())
                if passed:
                    yield passed
            if rest := self._rest():
                yield rest
            yield from chunks
        finally:
            attempt.abandon()

    async def relay_async(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        attempt = self._attempt
        chunks = by_event_async(chunks) if self._is_by_event else chunks
        try:
            while not attempt.is_over:
                with attempt:
                    chunk = await anext(chunks, None)
                passed = self._read(chunk)
                if chunk is None or self._reading.is_closed:
                    await self._finish()
                if passed:
                    yield passed
            if rest := self._rest():
                yield rest
            async for rest in chunks:
                yield rest
        except Refusal:
            silence_chunk_task()
            raise
        finally:
            attempt.abandon()
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    def _read(self, chunk: bytes | None) -> bytes:
        """Take a piece of the body, or None at its end, and give what the caller gets of it."""
        attempt, shown = self._attempt, len(self._reading.text)
        if chunk is None and self.connection.was_cut:  # to a reader, a socket that was shut down looks like the end
            raise attempt.interruption()
        passed, reading = self._parse(chunk), self._reading
        if attempt.stream is not None and self._body.came_whole and reading.is_reply:
            arguments = [str(tool.arguments) for tool in reading.tools.values()]
            attempt.stream.feed_whole(parts_of_reply(str(reading.thought), str(reading.text), arguments))
        if attempt.stream is not None and attempt.stream.stopped is not None:
            attempt.shown = shown
            self.connection.cut()
            raise attempt.interruption()
        # The rest of an unusable reply is still read, for its usage.
        return b"" if attempt.reservation and reading.is_at_limit and self._is_unusable() else passed

    def _parse(self, chunk: bytes | None) -> bytes:
        if self._attempt.is_unreadable:
            return chunk or b""
        try:
            return self._body.end() if chunk is None else self._body.feed(chunk)
        except Exception as error:
            self._attempt.is_unreadable = True
            if self._reading.is_known:
                self._attempt.watchers.warn_of_parser(self._reading, error)
            return self._body.rest(chunk or b"")

    def _rest(self) -> bytes:
        if self.connection.was_cut:
            raise self._attempt.interruption()
        return b"" if self._attempt.is_unreadable else self._body.rest()

    def _is_unusable(self) -> bool:
        """Say whether our output limit has broken a tool call, a typed answer or a check's verdict.

        A driver gets such a reply as a refusal.
        """
        limit, watchers = self._attempt.edits.limit, self._attempt.watchers
        is_ours = limit is not None and limit.ours is not None
        return is_ours and watchers.is_integrated and (watchers.is_a_check or not self._reading.is_plain_text())

    async def _finish(self) -> None:
        """End the call with its whole response, and count it now unless a driver will report it."""
        attempt, watchers, loop = self._attempt, self._attempt.watchers, self.connection.loop
        if not attempt.finish():
            return
        if attempt.reservation is not None and attempt.reservation.note_usage(usage_of(self._reading, attempt.url)):
            self._note_cut_short()
        if watchers.drivers_call is None:
            attempt.count()
            for conversations, _ in attempt.block_calls:
                await conversations.report_ended(loop)
            for run in watchers.runs:
                if run.meter.pending_usage:
                    await run.ask_about_spend(loop)
            attempt.steerer.note_reply()

    def _note_cut_short(self) -> None:
        attempt = self._attempt
        assert attempt.reservation is not None
        attempt.call.cut_text = attempt.watchers.call.cut_text = str(self._reading.text)
        if self._is_unusable():
            attempt.count()
            raise attempt.interruption(by=attempt.reservation.stop_tightest_run())
        if not self._reading.is_plain_text():
            attempt.reservation.warn_of_broken_reply()


class UsageHider(ResponseReader):
    """Removes the usage that we asked for from the stream of an app's own gateway, which is not counted."""

    def __init__(self, attempt: HttpAttempt) -> None:
        self.connection, self.abandon, self.hides_usage = attempt.connection, attempt.abandon, True
        self._body = Body(attempt.reading, hides_usage=True)

    def relay(self, chunks: Iterator[bytes]) -> Generator[bytes]:
        yield from filter(None, map(self._body.feed, chunks))
        yield self._body.rest()

    async def relay_async(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        async for chunk in chunks:
            if passed := self._body.feed(chunk):
                yield passed
        yield self._body.rest()
