"""One model call over HTTP, for the runs that it is made in. The seams give it the bytes, and it does the rest."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Hashable, Iterator
from types import TracebackType
from typing import cast

from .._compat import Message, RequestUsage
from .._context import Variable, new_variable
from .._ledger._calls import Call
from .._run._bridge import Loop, inline, shared_loop
from .._run._interrupt import Interrupter, Interruptible, excuse_chunk_task
from .._run._lanes import drained
from .._run._life_cycle import LifeCycle
from .._run._refusal import Refusal
from .._run._responses import usage_event
from .._run._streams import Stream
from ._conversations import Conversations, Line, Turn
from ._edits import Edits
from ._framing import Body, by_event, by_event_async
from ._metering import usage_of
from ._reservation import UNREAD_SECONDS, Reservation
from ._steering import Steerer
from ._watchers import Watchers
from .apis import Reading, recognised
from .apis._reading import Text

#: The call whose request is being sent. A library further down, such as aiohttp under httpx, leaves it alone.
sending: Variable[Exchange | None] = new_variable("stopwhen_sending", default=None)

_TIMEOUTS_AFTER_SENDING = ("ReadTimeout", "ReadTimeoutError", "SocketTimeoutError", "TimeoutError")


class SendAgain(Exception):
    """The seam starts anew with the same request, which has become a run's last call."""


class Exchange:
    """`with exchange:` goes around each wait for the provider. It raises `Interrupted` once a block is cut."""

    def __init__(self, reading: Reading, watchers: Watchers, url: str, loop: Loop, *, may_edit: bool) -> None:
        self._reading, self._watchers, self._url, self._loop = reading, watchers, url, loop
        needs_usage = bool(watchers.blocks) or any(run.limits_spend for run in watchers.runs)
        self.edits = Edits(reading, url, are_allowed=may_edit, needs_usage=needs_usage)
        self._reservation: Reservation | None = None
        self._stream: Stream | None = None
        #: How much of the text its caller got, once a condition has cut the stream.
        self._shown: int | None = None
        #: None until the response begins, and once it has proved unreadable.
        self._body: Body | None = None
        self._call = Call()
        self._steerer = Steerer(reading, watchers, self.edits, self._call)
        watchers.own_call = self._steerer.call
        self._is_hurried = False
        self._uncounted = deque(watchers.runs)
        self._lines: list[tuple[Conversations, Line]] = []
        self._usage: RequestUsage | None = None
        self._source = watchers.source
        self._earlier_attempt = watchers.call.flight if watchers.call else None
        self.is_over = self.was_cut = self._is_answered = self._is_sent = False
        #: The runs that ended before it did, each with what it was charged.
        self._charged_early: deque[tuple[LifeCycle, Message]] = deque()
        self._interrupter = Interrupter()
        self._block: Interruptible | None = None
        self._hang_up: Callable[[], object] | None = None
        self._lock = threading.RLock()

    @staticmethod
    def of(url: str, path: str, body: object, loop: Loop, may_edit: Callable[[], bool]) -> Exchange | None:
        """None if it is no model call, or no run wants to know. `url` has no query, which may hold a key."""
        watchers = Watchers.here(loop) if isinstance(body, bytes | str) and sending.get() is None else None
        reading = watchers and recognised(path, body)  # type: ignore[arg-type]
        return Exchange(reading, watchers, url, loop, may_edit=may_edit()) if watchers and reading else None

    async def admit(self) -> None:
        """Raises `Interrupted` if the call may not be sent."""
        watchers = self._watchers
        try:
            if self._earlier_attempt is not None and self._earlier_attempt.is_over:
                self._earlier_attempt.enter()
            for block in watchers.audience:
                await block.tell_untold(self._loop)
                await block.count_begun(self._loop)
                line, ended = Line(source=self._speaker(), is_integrated=watchers.is_integrated), list[Turn]()
                try:
                    line.conversation, ended = block.begin(self._reading)
                except Exception as error:
                    watchers.warn_of_parser(self._reading, error)
                self._lines.append((block, line))
                await block.end(ended, self._loop)
            for run in watchers.runs:
                run.stir_own()
                if watchers.call is None or watchers.call.was_tried:  # or its driver has just asked
                    await run.hear_spend(self._loop)
            self._steer()
            if caps := [(run, cap) for run in watchers.runs for cap in run.caps.on_spend(self._speaker())]:
                watchers.refuse_if_spent()
                self._reservation = Reservation(caps, self._reading, self._url, watchers, self.edits)
                if self._reservation.starts_wrap_up(self._steerer.is_last):
                    self._steer()
                    watchers.refuse_if_spent()
                    self._reservation = Reservation(caps, self._reading, self._url, watchers, self.edits)
                await self._reservation.make(self._loop)
            self._steer()  # it may have waited
            for run in watchers.runs:
                run.flights.add(self)  # before the last look, so that no cut falls between the two
            watchers.refuse_if_spent()
        except BaseException:
            self.drop()
            raise
        self._call.flight = self
        if watchers.call is not None:
            watchers.call.flight, watchers.call.was_tried = self, True

    def _steer(self) -> None:
        try:
            self._steerer.steer()
        except (AttributeError, LookupError, TypeError) as error:
            self._watchers.warn_of_parser(self._reading, error)

    def hurry(self) -> None:
        """A call that has no answer yet is given up, and sent again as the last call."""
        steerer = self._steerer
        if self._reservation is not None and self._reservation.is_dear_to_leave:
            return
        if steerer.run is not None and self.edits.are_allowed and steerer.run.is_wrapping_up and not steerer.is_last:
            with self._lock:
                if not (self._is_answered or self.was_cut):
                    self._is_hurried = True
                    self.cut()

    def is_served(self, status: int) -> bool:
        """A request that the provider refused costs nothing."""
        self._is_answered = 200 <= status < 300
        self.edits.usage.note_answer(status)
        if not self._is_answered:
            self.drop()
            if self._reservation is not None:
                self._reservation.note_rejection()
            return False
        self._body = Body(self._reading, hides_usage=self.edits.usage.is_ours)
        if stream := self._watchers.stream(self._speaker()):
            self._stream = stream
            self._reading.listen(stream.hear)
        for block, line in self._lines:
            block.begun.append(line)
        if self._reservation is not None:
            self._reservation.note_success()
        return True

    @contextlib.contextmanager
    def sending_it(self) -> Iterator[None]:
        with sending.holding(self):
            with self:
                yield
            if self._is_hurried:  # its answer has just come, on a connection that is being closed
                raise self.interruption()

    def begin_sending(self) -> None:
        """It may have waited for a connection since it was admitted."""
        if not self._is_sent:
            self._is_sent = True
            if self._steerer.has_become_last:
                self.drop()
                raise SendAgain
            try:
                self._watchers.refuse_if_spent()
            except Refusal:
                self.drop()
                raise

    def __enter__(self) -> None:
        if self.was_cut:
            raise self.interruption()
        if self._reservation is not None:
            self._reservation.unread_since = None
        if self._loop is not None and (self._watchers.blocks or not self._is_answered):
            self._block = self._interrupter.block().__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block, self._block = self._block, None
        if self._reservation is not None:
            self._reservation.unread_since = time.monotonic()
        was_cancelled_by_us = block is not None and block.__exit__(kind, error, traceback)
        if error is None or isinstance(error, SendAgain):
            return
        if self.was_cut and (was_cancelled_by_us or isinstance(error, Exception)) and not isinstance(error, Refusal):
            raise self.interruption() from None
        # A provider goes on working for a caller that has lost patience.
        gave_up = not isinstance(error, Exception) or type(error).__name__ in _TIMEOUTS_AFTER_SENDING
        self.abandon() if self._is_answered or gave_up else self.drop()

    def interruption(self) -> Exception:
        self.abandon()
        if self._is_hurried:
            return SendAgain()
        stopped = None if self._stream is None else self._stream.stopped
        error = self._watchers.refusal(started=True, by=cast("LifeCycle | None", stopped))
        error.cut_text = str(Text(self._reading.text[: self._shown]))
        if self._watchers.call is not None:
            self._watchers.call.cut_text = error.cut_text
        return error

    def cut(self) -> None:
        with self._lock:
            if not (self.is_over or self.was_cut):
                self.was_cut = True
                self._interrupter.interrupt()
                if self._hang_up is not None:
                    with contextlib.suppress(OSError, RuntimeError):  # the socket or the loop has closed
                        self._hang_up()

    def is_on(self, connection: socket.socket) -> None:
        """A cut shuts it down, which wakes a blocked reader as `close` does not, and leaves its pool whole."""
        self.hang_up_with(lambda: socket.socket.shutdown(connection, socket.SHUT_RDWR))  # not TLS's own
        if self.was_cut:
            raise ConnectionAbortedError

    def hang_up_with(self, hang_up: Callable[[], object]) -> None:
        with self._lock:
            self._hang_up = None if self.is_over else hang_up

    def hang_up_on_loop(self, close: Callable[[], object]) -> None:
        """For a stream whose reader is busy with something else at the cut."""
        loop = self._loop
        if loop is not None:
            self.hang_up_with(lambda: loop.call_soon_threadsafe(lambda: self._block is None and close()))

    def _passed(self, chunk: bytes | None) -> bytes:
        """What the caller gets of it."""
        shown, passed = len(self._reading.text), self._feed(chunk)
        if self._stream is not None and self._stream.stopped is not None:
            self._shown = shown
            self.cut()
            raise self.interruption()
        # The rest is still read, for its usage.
        return b"" if self._reservation and self._reading.is_at_limit and self._is_unusable() else passed

    def _is_unusable(self) -> bool:
        return (
            self.edits.limit is not None
            and self.edits.limit.ours is not None
            and (self._watchers.is_integrated and not self._reading.is_plain_text())
        )

    def _may_end_in_a_burst(self) -> bool:
        return self._stream is not None or self._reservation is not None

    def relay(self, chunks: Iterator[bytes]) -> Generator[bytes]:
        chunks = by_event(chunks) if self._may_end_in_a_burst() else chunks
        try:
            while not self.is_over:
                with self:
                    chunk = next(chunks, None)
                passed = self._passed(chunk)
                if chunk is None or self._reading.is_closed:
                    inline(self._finish())
                if passed:
                    yield passed
            if self.was_cut:
                raise self.interruption()
            if self._body is not None and (rest := self._body.rest()):
                yield rest
            yield from chunks
        finally:
            self.abandon()

    async def relay_async(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        chunks = by_event_async(chunks) if self._may_end_in_a_burst() else chunks
        try:
            while not self.is_over:
                with self:
                    chunk = await anext(chunks, None)
                passed = self._passed(chunk)
                if chunk is None or self._reading.is_closed:
                    await self._finish()
                if passed:
                    yield passed
            if self.was_cut:
                raise self.interruption()
            if self._body is not None and (rest := self._body.rest()):
                yield rest
            async for rest in chunks:
                yield rest
        except Refusal:
            excuse_chunk_task()
            raise
        finally:
            self.abandon()
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    def _feed(self, chunk: bytes | None) -> bytes:
        if chunk is None and self.was_cut:  # to a reader, a socket that was shut down looks like the end
            raise self.interruption()
        body = self._body
        if body is None:
            return chunk or b""
        try:
            return body.end() if chunk is None else body.feed(chunk)
        except Exception as error:
            self._body = None
            self._watchers.warn_of_parser(self._reading, error)
            return body.rest(chunk or b"")

    def _end(self) -> bool:
        """True for the one caller that ends it."""
        with self._lock:
            was_over, self.is_over, self._hang_up = self.is_over, True, None
        return not was_over

    def drop(self) -> None:
        """It costs nothing."""
        self._end()
        self._uncounted.clear()
        self._release()
        self._steerer.note_failure()
        for run in self._watchers.runs:
            run.flights.discard(self)
        for _, line in self._lines:
            line.conversation.is_busy, line.is_counted = False, True
        if self._watchers.call is not None:
            self._watchers.call.flight = self._earlier_attempt

    def _release(self) -> None:
        if self._reservation is not None and self.is_over and not (self._uncounted or self._charged_early):
            self._reservation.release()

    def abandon(self) -> None:
        """It has ended early. This may be the garbage collector's call, so the runs count it when they next look."""
        if self._end():
            self._land()
            if self._charged_early or (self._reservation and not self._uncounted):
                shared_loop().call_soon_threadsafe(self._charge_the_rest)
            if self._reservation is not None:  # other runs wait for that, and its own may not look for long
                shared_loop().call_soon_threadsafe(shared_loop().call_later, UNREAD_SECONDS, self.enter)

    def _charge_the_rest(self) -> None:
        paid: set[Hashable] = set()
        for run, event in drained(self._charged_early):
            run.charge_the_rest(event, self.event(), paid)
        self._release()

    def _land(self) -> None:
        reading = self._reading
        if reading.has_error and not (reading.usage or reading.text or reading.tools):
            self.drop()
            return
        for block, line in self._lines:
            if self._is_answered:
                block.untold.append((line, reading, self._final_usage))
            else:
                line.conversation.is_busy = False
        # A driver's call waits for its report, so that a stop or an error that it causes cannot cut off the reply.
        driver = self._watchers.driver
        for run in self._uncounted if driver is None or driver.closed else [driver]:
            run.landed.append(self)

    async def _finish(self) -> None:
        if not self._end():
            return
        self._land()
        self._charge_the_rest()
        if self._reservation is not None and self._reservation.note_usage(usage_of(self._reading, self._url)):
            self._note_cut_short()
        if self._watchers.call is None:
            self.enter()
            for block, _ in self._lines:
                await block.tell_untold(self._loop)
            for run in self._watchers.runs:
                if run.has_news:
                    await run.hear_spend(self._loop)
            self._steerer.note_reply()

    def _note_cut_short(self) -> None:
        assert self._reservation is not None
        self._call.cut_text = str(self._reading.text)  # for a driver that finds the call by its figures
        if self._watchers.call is not None:
            self._watchers.call.cut_text = self._call.cut_text
        if self._is_unusable():
            self.enter()
            self._reservation.stop_its_run()
            raise self.interruption()
        if not self._reading.is_plain_text():
            self._reservation.warn_of_broken_reply()

    def _speaker(self) -> str:
        return self._source or self._watchers.speaker()

    def _final_usage(self) -> RequestUsage:
        if self._usage is None or not self.is_over:
            usage = usage_of(self._reading, self._url)
            if self._reservation is not None and self.is_over and not self._is_answered:
                usage = self._reservation.at_most(usage)
            self._usage = usage if self.is_over else None
            return usage
        return self._usage

    def event(self) -> Message:
        usage = self._final_usage()
        self._call.attach(usage)
        self._call.usage = usage
        return usage_event(self._speaker(), usage, self._reading.model)

    def enter(self) -> None:
        event = None
        for run in (runs := drained(self._uncounted)):
            run.flights.discard(self)
            self._enter_in(run, event := event or self.event())
        self._call.flight = None
        if runs:
            self._release()

    def enter_so_far(self, run: LifeCycle) -> None:
        with contextlib.suppress(ValueError):
            self._uncounted.remove(run)
            self._enter_in(run, event := self.event())
            if run.has_accounts:
                self._charged_early.append((run, event))
            self._release()

    def _enter_in(self, run: LifeCycle, event: Message) -> None:
        self._call.is_narrated = bool(self._lines)
        run.enter(event, self._call, is_unclaimed=self._watchers.call is None)

    def reported(self, message: Message) -> Call:
        self.abandon()
        self._source = message.source
        if self._usage is None and message.models_usage is not None and (self._is_answered or not self._reservation):
            is_whole = self._reading.is_finished or (self._is_answered and self._body is None)
            self._usage = usage_of(self._reading, self._url, message, is_whole=is_whole)
        return self._call
