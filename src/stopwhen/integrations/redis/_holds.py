"""The holds of one `RedisBudget`: leases that are asked for, renewed and released, several to a script.

A lease expires by the server's clock, so a dead worker's room comes free, and its calls in flight are never charged. A
worker that is cut off or suspended for 20 to 30 s loses its holds too, until it is back. Only workers that reserve heed
holds: a policy without `hard=True` or a `charge()` can take the totals past the cap.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._ledger._account import BudgetStatus, Unavailable
from ..._ledger._holds import LEAST_SHARE, PLACE_SECONDS, SHARES, Amount, Hold, Limits, Need
from ._keeper import Keeper, loop_for
from ._link import Link

PICO = 12
#: How long a hold outlives its latest renewal. It is renewed after a third of that.
LEASE_SECONDS = 30.0
#: How long a release waits for a check to take it along.
_CLEANUP_SECONDS = 0.01
_RETRY_SECONDS = 0.5


@dataclass(eq=False)
class _Lease:
    """A lease is one call's hold in Redis. Its `output` is 0 until it is granted."""

    need: Need
    is_patient: bool
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    output: int = 0
    #: When the keeper next sends its renewal or its release, by the monotonic clock.
    renew_at: float = 0.0
    release_at: float = 0.0
    is_released: bool = False
    #: The scripts that write it and have no answer. One of them may yet arrive after its release.
    unanswered: set[object] = field(default_factory=set)

    @property
    def amount(self) -> Amount:
        return self.need.with_output(self.output) if self.output else Amount()

    def as_stored(self) -> str:
        amount = self.amount
        return f"{amount.input + amount.output} {math.ceil(amount.usd.scaleb(PICO))} {self.output}"

    def as_asked(self) -> dict[str, object]:
        need = self.need
        prices = {name: float(getattr(need, name).scaleb(PICO)) for name in ("input_usd", "usd_per_output")}
        counts = {"input": need.input, "least": need.least, "most": need.most}
        counts |= {"takes_a_share": need.takes_a_share}
        return {"id": self.id, "turn": need.turn, "is_patient": self.is_patient, **counts, **prices}


class _Waiter(NamedTuple):
    #: True once Redis has decided on `asks_for`, and False if the call must wait for other holds.
    answer: asyncio.Future[bool]
    asks_for: _Lease | None


class Answer(NamedTuple):
    """An answer wraps Redis's decision, because None means both "wait for other holds" and "Redis is down"."""

    hold: Hold | None


class RedisHolds:
    """This object asks Redis for one budget's holds, and keeps them alive until they are released.

    `send_orders` runs the `HOLD` script after every charge made so far, and gives the first line of its reply. `known`
    gives the last known totals.
    """

    def __init__(
        self, link: Link, send_orders: Callable[[dict[str, Any]], Awaitable[str]], known: Callable[[], BudgetStatus]
    ) -> None:
        self._link, self._send_orders, self._known = link, send_orders, known
        self.pid = os.getpid()
        # Threads and finalizers share these two with no lock, so they are copied before they are read.
        self._live: dict[_Lease, None] = {}
        self._released: dict[_Lease, None] = {}
        self._offline = threading.Lock()
        #: For each event loop, the task that sends, and those who wait for its next script.
        self._senders: dict[asyncio.AbstractEventLoop, tuple[asyncio.Task[None], list[_Waiter]]] = {}
        self._keeper = Keeper(loop_for(link), self._due, self.send)

    @property
    def has_releases(self) -> bool:
        return bool(self._released)

    async def reserve(self, need: Need, *, is_patient: bool) -> Answer:
        lease = _Lease(need, is_patient)
        answer = self.send(lease)
        try:
            is_decided = await answer
        except BaseException:
            if lease.unanswered or lease.output:
                self.release(lease)
            raise
        return Answer(self._as_hold(lease) if is_decided else None)

    def reserve_offline(self, need: Need, *, is_patient: bool) -> Hold | None:
        """Reserve as `Holds.reserve` does, from the last known totals and this object's holds alone.

        Each worker may thus spend all that was left. The hold is written when Redis is back.
        """
        with self._offline:
            held = sum((lease.amount for lease in list(self._live)), Amount())
            status = self._known()
            limits, spent = Limits(status.max_total_token, status.max_usd), Amount(status.tokens, 0, status.usd)
            wanted = need.output_alone(limits, spent)
            lease = _Lease(need, is_patient, output=min(wanted, need.output_within(limits, spent + held)))
            if is_patient and lease.output < wanted:
                return None
            self._keep(lease)
        return self._as_hold(lease)

    def _as_hold(self, lease: _Lease) -> Hold:
        return Hold(lease.output, _Release(self, lease)) if lease.output else Hold(0)

    def _keep(self, lease: _Lease) -> None:
        if lease.output:
            self._live[lease] = None
            self._keeper.wake()

    def release(self, lease: _Lease) -> None:
        if not lease.is_released:
            lease.is_released, lease.release_at = True, time.monotonic() + _CLEANUP_SECONDS
            self.let_lapse(lease)
            self._released[lease] = None
            self._keeper.wake()

    def let_lapse(self, lease: _Lease) -> None:
        """Stop renewing a lease, which then expires in Redis."""
        self._live.pop(lease, None)

    def _due(self) -> float | None:
        renewals = [lease.renew_at for lease in list(self._live)]
        return min(renewals + [lease.release_at for lease in list(self._released)], default=None)

    def send(self, asks_for: _Lease | None = None) -> asyncio.Future[bool]:
        """Join this loop's next script, which takes all that is pending. Cancelling the future leaves the script be."""
        loop = asyncio.get_running_loop()
        if not self._link.can_clone_client and self._keeper.loop is not loop:
            self._keeper = Keeper(loop, self._due, self.send)
            self._keeper.wake()
        if loop not in self._senders or self._senders[loop][0].done():
            waiting: list[_Waiter] = []
            task = contextvars.Context().run(loop.create_task, self._send_all(waiting))
            task.add_done_callback(functools.partial(self._sender_ended, waiting))
            self._senders[loop] = task, waiting
        self._senders[loop][1].append(waiter := _Waiter(loop.create_future(), asks_for))
        return waiter.answer

    async def _send_all(self, waiting: list[_Waiter]) -> None:
        while waiting:
            await self._exchange([waiter for waiter in waiting if not waiter.answer.done()])
            waiting[:] = [waiter for waiter in waiting if not waiter.answer.done()]

    def _sender_ended(self, waiting: list[_Waiter], task: asyncio.Task[None]) -> None:
        if self._senders.get(task.get_loop(), [None])[0] is task:
            del self._senders[task.get_loop()]
        error = None if task.cancelled() else task.exception()
        for answer, _ in waiting:
            if error is None:
                answer.cancel()
            elif not answer.done():
                answer.set_exception(Unavailable(*error.args) if isinstance(error, Unavailable) else error)

    async def _exchange(self, waiters: list[_Waiter]) -> None:
        """Send one script with the renewals that are due, the releases and the waiters' requests, and answer them."""
        script, sent_at, third = object(), time.monotonic(), LEASE_SECONDS / 3
        retry_at = sent_at + min(_RETRY_SECONDS, third)
        asked = [lease for _, lease in waiters if lease is not None]
        renewed = [lease for lease in list(self._live) if lease.renew_at <= sent_at + third / 2]
        for lease in (*asked, *renewed):
            lease.unanswered.add(script)
            lease.renew_at = retry_at
        released = list(self._released)  # before `send_orders` lists the charges
        for lease in released:
            lease.release_at = retry_at
        orders = {
            "lease": math.ceil(LEASE_SECONDS * 1000),
            "share": [LEAST_SHARE, SHARES],
            "place": math.ceil(PLACE_SECONDS * 1000),
            # Read again: a release on another thread may have missed the mark in `unanswered`.
            "renew": [(lease.id, lease.as_stored()) for lease in renewed if not lease.is_released],
            "release": [(lease.id, lease.as_stored(), bool(lease.unanswered)) for lease in released],
            "ask": [lease.as_asked() for lease in asked],
        }
        outcome, *outputs = (await self._send_orders(orders)).split()
        if outcome == "released":
            for lease in released:
                self._released.pop(lease, None)
        for lease in renewed:
            lease.unanswered.discard(script)
            lease.renew_at = sent_at + third
        # If this loop was blocked meanwhile, a new hold may be about to expire. Its waiter stays, and asks again.
        is_stale = time.monotonic() - sent_at > 2 * third
        granted = dict(zip(asked, outputs, strict=True))
        for answer, wanted in waiters:
            if answer.done():
                continue
            if wanted is None or granted[wanted] == "wait":
                answer.set_result(False)
            elif not is_stale:
                wanted.unanswered.discard(script)
                wanted.output, wanted.renew_at = int(granted[wanted]), sent_at + third
                self._keep(wanted)
                answer.set_result(True)


class _Release:
    """A hold's `release` function, which lets the lease lapse if it is collected without having been called."""

    def __init__(self, holds: RedisHolds, lease: _Lease) -> None:
        self._holds, self._lease = holds, lease

    def __call__(self) -> None:
        self._holds.release(self._lease)

    def __del__(self) -> None:
        # Not a release: another finalizer may be about to charge the call.
        self._holds.let_lapse(self._lease)


def dismiss(answer: asyncio.Future[bool]) -> None:
    """Drop an answer that nobody will read, so that asyncio does not log its error."""
    if not answer.cancel() and not answer.cancelled():
        answer.exception()
