"""One try at a model call in HTTP, as its runs count it and cut it.

A call that a driver has opened is counted when the driver reports it, so that a stop which the call causes cannot cut
off its own reply. Any other call is counted before its caller gets the end of the response. A call that ends early is
only queued, because the garbage collector may be what ends it, and is counted before the next call.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Hashable
from types import TracebackType

from .._compat import Message, RequestUsage
from .._ledger._calls import Call, Figures
from .._ledger._ledger import written
from .._ledger._usage import bill_of, billed, is_estimated
from .._run._bridge import Loop, drained, shared_loop
from .._run._live_run import LiveRun
from .._run._meter import Meter
from .._run._refusal import Refusal
from .._run._responses import usage_event
from .._run._streams import Stream
from ._connection import Connection
from ._conversations import BlockCall, Conversations
from ._edits import Edits
from ._metering import usage_of
from ._models import model_at
from ._reservation import UNREAD_SECONDS, Reservation
from ._steering import RequestSteerer
from ._watchers import Watchers
from .apis import Reading
from .apis._reading import Text

_TIMEOUTS_AFTER_SENDING = ("ReadTimeout", "ReadTimeoutError", "SocketTimeoutError", "TimeoutError")


class SendAgain(Exception):
    """Tells a seam to start anew with the same request, which has become a run's last call."""


class HttpAttempt:
    """One request and its response. An attempt ends by `drop`, `abandon` or `finish`.

    `with attempt:` goes around each wait for the provider, and raises `Interrupted` once the attempt is cut.
    """

    def __init__(
        self, reading: Reading, watchers: Watchers, url: str, loop: Loop, *, may_edit: Callable[[], bool]
    ) -> None:
        self.reading, self.watchers, self.url, self.connection = reading, watchers, url, Connection(loop)
        self.model = model_at(url, reading.model)
        watchers.may_refuse = self.model.has_answered or not reading.is_in_doubt
        needs_usage = any(run.meter.needs_usage for run in watchers.runs)
        self.edits = Edits(reading, self.model, may_edit=may_edit, needs_usage=needs_usage)
        self.steerer = RequestSteerer(reading, watchers, self.edits)
        self.reservation: Reservation | None = None
        #: The attempt as each block knows it that learns from HTTP what was said.
        self.block_calls: list[tuple[Conversations, BlockCall]] = []
        #: The conditions that read its stream, and how much of the text its caller got if one of them has cut it.
        self.stream: Stream | None = None
        self.shown: int | None = None
        self.is_blocking = loop is None
        #: Whether the request has gone out. None if its transport does not tell, as a mock does not.
        self.is_sent: bool | None = None
        self._is_abandoned = False
        self.is_over = self.is_answered = self.is_unreadable = self._is_cut_for_last_call = False

        #: Each attempt at a driver's call is billed apart, so it has an identity of its own.
        self.call = watchers.call if watchers.drivers_call is None else Call()
        #: The previous attempt at the same call of a driver, if this one is a retry.
        self.earlier = watchers.call.attempt
        self._uncounted = deque(watchers.runs)
        #: The runs that ended before it did, each with what it was charged.
        self._charged_early: deque[tuple[LiveRun, Message]] = deque()
        self._usage: RequestUsage | None = None
        self._source: str | None = None
        if watchers.may_refuse:
            self._note_work()

    def _note_work(self) -> None:
        for run in self.watchers.runs:
            run.has_seen_work = True

    def begin(self) -> None:
        """Let the runs count and cut the attempt. Raises `Interrupted` if a run refuses it."""
        for run in self.watchers.runs:
            run.meter.attempts.add(self)  # before the last look, so that no cut falls between the two
        self.watchers.refuse_if_barred()
        self.call.attempt = self.watchers.call.attempt = self
        self.watchers.call.is_in_http = True

    # Waiting and cutting.

    def __enter__(self) -> None:
        if self.connection.was_cut:
            raise self.interruption()
        if self.reservation is not None:
            self.reservation.unread_since = None
        if not self.is_answered or self.watchers.may_be_cut:
            self.connection.begin_wait()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.reservation is not None:
            self.reservation.unread_since = time.monotonic()
        was_cancelled_by_us = self.connection.end_wait(error, traceback)
        if error is None or isinstance(error, SendAgain):
            return
        is_from_the_cut = self.connection.was_cut and (was_cancelled_by_us or isinstance(error, Exception))
        if is_from_the_cut and not isinstance(error, Refusal):
            raise self.interruption() from None
        # A provider goes on working for a caller that has lost patience, or its connection.
        gave_up = not isinstance(error, Exception) or type(error).__name__ in _TIMEOUTS_AFTER_SENDING
        self.abandon() if self.is_answered or self.is_sent or gave_up else self.drop()

    def cut(self) -> None:
        self.connection.cut()

    def hurry(self) -> None:
        """Cut the attempt for an urgent run, if it is a tool's call or can be sent again as the last call."""
        run = self.steerer.run
        if self.is_blocking and self.watchers.is_in_urgent_tool():
            self.connection.cut()
        if self.reservation is not None and self.reservation.is_costly_to_abandon:
            return
        if run is not None and self.edits.are_allowed and run.is_wrapping_up and not self.steerer.is_last:
            with self.connection.lock:
                if not (self.is_answered or self.connection.was_cut):
                    self._is_cut_for_last_call = True
                    self.connection.cut()

    def resend_if_cut_for_last_call(self) -> None:
        """Raise `SendAgain` if the answer has come on a connection that is being closed for the last call."""
        if self._is_cut_for_last_call:
            raise self.interruption()

    def interruption(self, by: LiveRun | None = None) -> Exception:
        """End the attempt, and give the error for its caller."""
        self.abandon()
        if self._is_cut_for_last_call:
            return SendAgain()
        error = self.watchers.refusal(started=True, by=by or (self.stream.stopped if self.stream else None))
        error.cut_text = str(Text(self.reading.text[: self.shown]))
        if self.watchers.drivers_call is not None:
            self.watchers.drivers_call.cut_text = error.cut_text
        return error

    # The three ways to end.

    def drop(self) -> None:
        """End the attempt at no cost."""
        self._end()
        self._uncounted.clear()
        self._release()
        self.steerer.note_failure()
        for run in self.watchers.runs:
            run.meter.attempts.discard(self)
        for _, block_call in self.block_calls:
            block_call.conversation.is_busy, block_call.is_counted = False, True
        self.call.attempt, self.watchers.call.attempt = None, self.earlier

    def abandon(self) -> None:
        """End the attempt early. The garbage collector may be the caller, so the runs count it when they next look."""
        if not self.is_over and self._end():
            self._is_abandoned = True
            self._queue()
            if self._charged_early or (self.reservation and not self._uncounted):
                shared_loop().call_soon_threadsafe(self._charge_the_rest)
            if self.reservation is not None:  # other runs wait for that, and its own may not look for long
                shared_loop().call_soon_threadsafe(shared_loop().call_later, UNREAD_SECONDS, self.count)

    def finish(self) -> bool:
        """End the attempt with its whole response. Gives False if it had ended already."""
        if not self._end():
            return False
        self._queue()
        if self._charged_early or self.reservation:
            self._charge_the_rest()
        return True

    def _end(self) -> bool:
        self.is_over = True
        return self.connection.end()

    def _queue(self) -> None:
        """Queue the ended attempt for its runs and blocks, or drop it if the provider will bill nothing."""
        reading = self.reading
        has_output = reading.usage or reading.text or reading.thought or reading.tools or reading.unshown
        was_never_sent = self.is_sent is False and not self.is_answered
        if was_never_sent or reading.is_false_alarm or (reading.has_error and not has_output):
            self.drop()
            return
        self.model.has_answered = True
        self._note_work()
        for conversations, block_call in self.block_calls:
            if self.is_answered:
                conversations.unreported.append((block_call, reading, self.usage))
            else:
                block_call.conversation.is_busy = False
        driver = self.watchers.driver
        for run in self._uncounted if driver is None or driver.state.is_closed else [driver]:
            run.meter.ended_attempts.append(self)

    def _release(self) -> None:
        """Free the hold once the attempt is charged. A stream's hold ends with its runs, as nobody may read on."""
        if self.reservation is None or self._uncounted:
            return
        is_open_stream = self.is_answered and not self.reading.runs_on_if_left()
        if is_open_stream or (self.is_over and not self._charged_early):
            self.reservation.release()

    # Counting.

    @property
    def source(self) -> str:
        return self._source or self.watchers.source

    @property
    def _is_unseen(self) -> bool:
        """Whether the attempt has ended for us before its reply did."""
        return self.reading.is_deferred or (self._is_abandoned and not (self.reading.is_finished or self.is_unreadable))

    def usage(self) -> RequestUsage:
        """Give the attempt's usage so far."""
        if self._usage is not None and self.is_over:
            return self._usage
        usage = usage_of(self.reading, self.url)
        if self.reservation is not None and self._is_unseen:
            usage = self.reservation.usage_if_abandoned(usage)
        self._usage = usage if self.is_over else None
        return usage

    def event(self) -> Message:
        """Give the usage so far as an event, and remember a finished call's as the model's latest."""
        usage = self.usage()
        if self.reading.is_finished:  # a copy, which does not keep the call alive
            self.model.latest_usage = billed(usage.prompt_tokens, usage.completion_tokens, bill_of(usage))
            self.model.reported_name = self.reading.model
        self.call.attach(usage)
        self.call.figures = Figures(usage.prompt_tokens, usage.completion_tokens, is_estimated(usage))
        return usage_event(self.source, usage, self.reading.model)

    def count(self) -> None:
        """Count the attempt in each run that has yet to count it."""
        event = None
        for run in (runs := drained(self._uncounted)):
            run.meter.attempts.discard(self)
            self._count_in(run, event := event or self.event())
        self.call.attempt = None
        if runs:
            self._release()

    def count_so_far(self, meter: Meter) -> None:
        """Count the attempt in a run that ends before the attempt does."""
        if self.is_sent is False and not self.is_answered:
            return
        for run in [run for run in list(self._uncounted) if run.meter is meter]:
            with contextlib.suppress(ValueError):  # another thread has just counted it
                self._uncounted.remove(run)
                self._count_in(run, event := self.event())
                if run.plan.shares:
                    self._charged_early.append((run, event))
                self._release()
        if self.is_over and not self._uncounted:
            self.call.attempt = None

    def _count_in(self, run: LiveRun, event: Message) -> None:
        self.call.is_narrated = bool(self.block_calls)
        run.meter.count(event, self.call, is_unclaimed=self.watchers.drivers_call is None)

    def _charge_the_rest(self) -> None:
        """Charge the accounts of the runs that ended early for what the call has cost since."""
        paid: set[Hashable] = set()
        for run, event in drained(self._charged_early):
            home = run.stepper.home()
            for write in run.meter.ledger.charge_difference(event, self.event(), paid):
                asyncio.run_coroutine_threadsafe(written(write), shared_loop() if home.is_closed() else home)
        self._release()

    def reported(self, message: Message) -> Call:
        """End the attempt because a driver has reported its response, and give its call."""
        self.abandon()
        self._source = message.source
        if self._usage is None and message.models_usage is not None and not (self.reservation and self._is_unseen):
            is_whole = self.reading.is_finished or self.is_unreadable
            self._usage = usage_of(self.reading, self.url, message, is_whole=is_whole)
        return self.call
