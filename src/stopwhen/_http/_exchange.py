"""Admit one request: ask its runs, add what they have to say, and fit the request under their hard caps.

A seam uses an exchange like this, and starts anew at `SendAgain`:

    await exchange.admit()
    with exchange:
        response = send(exchange.edits.body())
    reader = exchange.receive(response.status)
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from types import TracebackType

from .._context import Variable, new_variable
from .._run._bridge import Loop
from .._run._refusal import Refusal, refusal
from .._run._span import cut_behind_thread
from ._attempt import HttpAttempt
from ._attempt import SendAgain as SendAgain
from ._conversations import BlockCall
from ._reservation import Reservation
from ._response import ResponseReader, UsageHider
from ._watchers import Watchers
from .apis import recognised

#: The call whose request is being sent. A library further down, such as aiohttp under httpx, knows it by its URL.
sending: Variable[Exchange | None] = new_variable("stopwhen_sending", default=None)


class Exchange:
    """A seam's view of one attempt, from the admission of its request to the status of its response."""

    def __init__(self, attempt: HttpAttempt) -> None:
        self._attempt, self._watchers, self._loop = attempt, attempt.watchers, attempt.connection.loop
        self.edits = attempt.edits
        self._has_asked_again = False
        #: Whether it has led to other model calls in this process. Those count, and it does not.
        self._is_to_a_gateway = False

    @staticmethod
    def of(url: str, path: str, body: object, loop: Loop, may_edit: Callable[[], bool]) -> Exchange | None:
        """Give the exchange for a POST, or None if the POST is no model call or no run wants to know.

        Raises `Interrupted` in a thread that a cut has left behind. `url` must have no query, which may hold a key.
        """
        outer = sending.get()
        if not isinstance(body, bytes | str) or (outer is not None and outer._attempt.url == url):
            return None
        watchers, stop = Watchers.here(), cut_behind_thread() if loop is None else None
        if not (watchers or stop) or not (reading := recognised(path, body)):
            return None
        if stop or not watchers:
            raise refusal(stop, started=False)
        if outer is not None and not (outer._attempt.is_over or outer._attempt.is_answered):
            outer._is_to_a_gateway = True
            outer._attempt.drop()
        if not reading.is_reply:
            watchers.set_aside()
        return Exchange(HttpAttempt(reading, watchers, url, loop, may_edit=may_edit))

    async def admit(self) -> None:
        """Ask the runs, edit the request and wait for room. Raises `Interrupted` if the call may not be sent."""
        attempt, watchers = self._attempt, self._watchers
        try:
            if attempt.earlier is not None and attempt.earlier.is_over:
                attempt.earlier.count()
            await self._tell_blocks()
            for run in watchers.runs:
                if run.evaluator.stream_readers:
                    run.note_activity(in_parents=False)
                if watchers.drivers_call is None or watchers.call.is_in_http:  # or its driver has just asked
                    await run.ask_about_spend(self._loop, before_call=True)
            if watchers.may_refuse:
                self._refuse_if_unpriced()
                self._steer()
                if any(run.meter.caps for run in watchers.runs):
                    await self._reserve()
                    self._steer()  # the call may have waited for room
            attempt.begin()
        except BaseException:
            attempt.drop()
            raise

    async def _tell_blocks(self) -> None:
        """Tell the blocks of earlier responses, and of the tool results in this request."""
        attempt, watchers = self._attempt, self._watchers
        for conversations in watchers.audience:
            await conversations.catch_up(self._loop)
            block_call = BlockCall(source=attempt.source)
            attempt.block_calls.append((conversations, block_call))
            try:
                earlier = conversations.begin(attempt.reading, block_call)
            except Exception as error:
                watchers.warn_of_parser(attempt.reading, error)
            else:
                await conversations.tell(earlier, self._loop)

    def _refuse_if_unpriced(self) -> None:
        """Fail a run whose limit in dollars could not price this model's latest call, so that it does not pay again."""
        model = self._attempt.model
        if (usage := model.latest_usage) is None:
            return
        for run in self._watchers.runs:
            try:
                run.meter.require_price(self._attempt.source, model.reported_name, usage)
            except ValueError as error:
                run.fail(error)
                refused = self._watchers.refusal(started=False, by=run)
                refused.args = error.args  # a plain team reports only this error's text
                raise refused from None

    def _steer(self) -> None:
        try:
            self._attempt.steerer.steer()
        except (AttributeError, LookupError, TypeError) as error:
            self._watchers.warn_of_parser(self._attempt.reading, error)

    async def _reserve(self) -> None:
        """Set room aside under the hard caps.

        If that starts a wrap-up, the call becomes the last, and is sized anew.
        """
        attempt, watchers = self._attempt, self._watchers
        caps = [(run, cap) for run in watchers.runs for cap in run.meter.caps.on_spend(attempt.source)]
        if not caps:
            return
        watchers.refuse_if_barred()
        attempt.reservation = Reservation(caps, attempt.reading, attempt.url, watchers, self.edits)
        if not attempt.steerer.is_last and attempt.reservation.starts_wrap_up():
            self._steer()
            watchers.refuse_if_barred()
            attempt.reservation = Reservation(caps, attempt.reading, attempt.url, watchers, self.edits)
        await attempt.reservation.make(self._loop)

    def __enter__(self) -> None:
        self._attempt.__enter__()
        self._token = sending.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        sending.reset(self._token)
        if self._is_to_a_gateway:
            self._attempt.connection.end_wait(error, traceback)
            return
        self._attempt.__exit__(kind, error, traceback)
        if error is None:
            self._attempt.resend_if_cut_for_last_call()

    def begin_sending(self) -> None:
        """Ask the runs once more as the first byte goes out, since the call may have waited for a connection."""
        if not (self._has_asked_again or self._is_to_a_gateway):
            self._has_asked_again = True
            try:
                if self._watchers.may_refuse and self._attempt.steerer.has_become_last:
                    raise SendAgain
                self._watchers.refuse_if_barred()
            except (Refusal, SendAgain):
                self._attempt.drop()
                raise
        self.note_sending(True)

    def note_sending(self, is_sent: bool) -> None:
        """Note whether the request has a connection, or still waits for one and so has cost nothing."""
        self._attempt.is_sent = is_sent

    def use_socket(self, sock: socket.socket) -> None:
        self._attempt.connection.use_socket(sock)

    def receive(self, status: int) -> ResponseReader | None:
        """Give the reader for the response's body, or None if the provider has refused the call, at no cost."""
        attempt = self._attempt
        if self._is_to_a_gateway:
            return UsageHider(attempt) if self.edits.asks_for_usage and status < 300 else None
        attempt.is_answered = 200 <= status < 300
        if attempt.is_answered:
            self.edits.note_success()
            return ResponseReader(attempt)
        attempt.drop()
        if attempt.reservation is not None:
            attempt.reservation.note_rejection()
        return None
