"""A spending account in Redis.

A charge is first queued in memory, and is unwritten until Redis confirms it. The next script takes it along: that of
its own check, of another run's, or of a reservation. If that fails, a task retries until Redis is back, and the charge
counts toward the period in which it is written.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import json
import math
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, TypeVar
from urllib.parse import quote

from ..._ledger._account import Account, BudgetStatus, Dropped, Unavailable, checked_limits
from ..._ledger._holds import Hold, Need
from ..._ledger._periods import Calendar, Fixed, Period, stored_zone
from ..._ledger._pricing import dollars
from ..._policy._builtin import as_json, parse_number
from ..._validate import shown
from ..._warn import warn
from ._batching import describe_error
from ._holds import PICO, RedisHolds, dismiss
from ._link import DEFAULT_PREFIX, DEFAULT_TIMEOUT, Client, Link, OnError, as_text, client_for_loading, logger
from ._scripts import CHARGE, CLEAR, EVICTS_ANY_KEY, HOLD, READ_THE_PRIMARY, SET_LIMITS

_Result = TypeVar("_Result")

_RETRY_SECONDS = 0.5
_SETTLE_POLL_SECONDS = 0.01
_MAX_CHARGES_PER_CALL = 500

_retries: set[asyncio.Task[None]] = set()
_warned_of_eviction: weakref.WeakSet[Client] = weakref.WeakSet()


@dataclass(eq=False)
class _Charge:
    tokens: int
    picousd: int
    #: The key that says that it has been written.
    receipt: str
    #: Whether the check that made it is waiting for it.
    attended: bool = False
    refusal: Unavailable | None = None


class _Backlog(dict[_Charge, "RedisBudget"]):
    """A backlog maps the unwritten charges of one account to their `RedisBudget` objects.

    All the objects for the account share it, because a call may reserve through one and pay through another.
    """


_backlogs: weakref.WeakValueDictionary[Hashable, _Backlog] = weakref.WeakValueDictionary()


class RedisBudget(Account):
    """A `Budget` that every process with the same `name`, `period` and `timezone` shares.

    `client` is a `redis.asyncio.Redis` or `RedisCluster`, and keys begin with `prefix`. The server's clock decides
    which period it is. `"day"` and `timedelta(days=1)` are two accounts, and so are two names for one zone. The totals
    survive a restart of Redis only if it persists them.

    If Redis answers nothing for `timeout` seconds, or refuses a charge, the run stops, or with `on_error="continue"`
    goes on with a warning. Either way the charge is kept, and written when Redis takes it. Only a charge that would
    make a total too large to store is dropped.
    """

    #: Made when the first call reserves.
    _holds: RedisHolds | None = None

    def __init__(
        self,
        client: Client,
        name: str,
        max_total_token: float | None = None,
        max_usd: float | Decimal | None = None,
        *,
        period: Period | None = None,
        timezone: str | tzinfo | None = None,
        prefix: str = DEFAULT_PREFIX,
        timeout: float = DEFAULT_TIMEOUT,
        on_error: OnError = "stop",
    ) -> None:
        self._link = Link(client, name, prefix, timeout, on_error)
        super().__init__(max_total_token, max_usd, period, timezone)
        self._key = f"{self._link.key('budget')}:{_period_in_key(self._period)}"
        #: How far the server's clock was ahead of ours, in ms, when they last disagreed by more than a period.
        self._clock_ahead = 0
        #: The charges that Redis has not confirmed.
        self._unwritten: set[_Charge] = set()
        #: Of those, the ones that go with the next exchange, and the ones that only `status` offers again.
        self._queued: dict[_Charge, None] = {}
        self._refused: set[_Charge] = set()
        self._backlog = _backlogs.setdefault(self._identity(), _Backlog())
        self._known = BudgetStatus(0, Decimal(0), self._max_total_token, self._max_usd, None)
        self._retry: asyncio.Task[None] | None = None

    async def status(self) -> BudgetStatus:
        """Write waiting charges, and give what is spent and left. Raises ConnectionError if Redis is unavailable."""
        self._queued.update(dict.fromkeys(self._refused))
        for _ in range(math.ceil(len(self._queued) / _MAX_CHARGES_PER_CALL) or 1):
            await self._exchange()
        return self._known

    async def set_limits(self, *, max_total_token: float | None = None, max_usd: float | Decimal | None = None) -> None:
        """Change the limits that are given, and keep the totals. Raises ConnectionError if Redis is unavailable.

        The limits are stored in Redis, where they override the constructor's in every process.
        """
        limits = zip(("max_total_token", "max_usd"), checked_limits(max_total_token, max_usd), strict=True)
        fields = [part for name, value in limits if value is not None for part in (name, str(value))]
        await self._link.run(SET_LIMITS, [f"{self._key}:limits"], fields)
        await self.status()

    async def clear(self) -> None:
        """Set the shared totals to zero, and keep the limits. Raises ConnectionError if Redis is unavailable."""
        await self.status()
        await self._link.run(CLEAR, [f"{self._key}:spent"], [])
        self._known = dataclasses.replace(self._known, tokens=0, usd=Decimal(0))
        for charge in list(self._refused):
            self._forget(charge)

    @property
    def unwritten(self) -> tuple[int, Decimal]:
        """The tokens and dollars of the charges that Redis has not confirmed."""
        return _total(self._unwritten)

    # What a policy asks of an account.

    def _charge(self, tokens: int, usd: Decimal) -> Awaitable[BudgetStatus]:
        charge = _Charge(tokens, math.ceil(usd.scaleb(PICO)), f"{self._key}:charge:{os.urandom(12).hex()}")
        if tokens or usd:
            self._unwritten.add(charge)
            self._backlog[charge] = self
            self._queued[charge] = None
        return _PendingCheck(self, charge)

    async def _reserve(self, need: Need, *, is_patient: bool) -> Hold | None:
        if self._holds is not None and self._holds.pid != os.getpid():
            del self._holds  # a forked child must not renew its parent's
        holds = self._holds or vars(self).setdefault(  # of two threads, one wins
            "_holds", RedisHolds(self._link, self._send_orders, self._as_known)
        )
        answer = await self._with_on_error(lambda: holds.reserve(need, is_patient=is_patient))
        return holds.reserve_offline(need, is_patient=is_patient) if answer is None else answer.hold

    async def _settle(self) -> None:
        """Wait for releases and for the charges whose checks were cut, while Redis answers: a stop must not be late."""
        if self._holds is not None and self._holds.has_releases and not self._link.is_down:
            sent = self._holds.send()
            try:
                while not (sent.done() or self._link.seems_hung(self._key)):
                    await asyncio.wait([sent], timeout=_SETTLE_POLL_SECONDS)
            finally:
                dismiss(sent)
        left = [charge for charge in list(self._unwritten) if not charge.attended]
        while left and not (self._link.is_down or self._refused or self._link.seems_hung(self._key)):
            self._keep_retrying()
            if self._retry is None:  # another run's check has taken them along
                await asyncio.sleep(_SETTLE_POLL_SECONDS)
            else:
                await asyncio.wait([self._retry], timeout=_SETTLE_POLL_SECONDS)
            while left and left[-1] not in self._unwritten:
                left.pop()
        self._keep_retrying()

    def _as_known(self) -> BudgetStatus:
        if self._known.resets_at is not None and self._known.resets_at <= datetime.now(timezone.utc):
            self._known = dataclasses.replace(self._known, tokens=0, usd=Decimal(0), resets_at=None)
        return _plus(self._known, self._unwritten)

    def _limits(self) -> tuple[float | None, Decimal | None]:
        return self._known.max_total_token, self._known.max_usd

    def _identity(self) -> Hashable:
        return id(self._link.client), self._key

    def _label(self) -> str:
        return f"Budget {self._link.name!r}"

    def _to_config(self) -> dict[str, Any]:
        limits = {"max_total_token": as_json(self._max_total_token), "max_usd": as_json(self._max_usd)}
        return {"store": "redis", **self._link.options(), **limits, **_period_in_config(self._period)}

    def __repr__(self) -> str:
        arguments = ["...", repr(self._link.name), *self._shown_arguments(), *self._link.shown_options()]
        return f"RedisBudget({', '.join(arguments)})"

    # Writing charges.

    async def _check(self, charge: _Charge) -> BudgetStatus:
        """Write a charge and give the new status, which counts the charges that Redis has not taken."""
        charge.attended = True
        try:
            status = await self._with_on_error(lambda: self._write(charge))
        finally:
            charge.attended = False
            self._keep_retrying()
        if status is None:
            return self._as_known()
        return _plus(status, self._refused) if self._refused else status

    async def _with_on_error(self, work: Callable[[], Awaitable[_Result]]) -> _Result | None:
        consequence = f"{self._label()} now sees only this process's spending, which is written when Redis is back."
        return await self._link.with_on_error(work, consequence)

    async def _write(self, charge: _Charge) -> BudgetStatus:
        """Write a charge, and raise if Redis refuses it. Other charges go along, but their refusal raises nothing."""
        if self._holds is not None and self._holds.has_releases:
            await self._holds.send()
        else:
            await self._exchange(CHARGE if self._queued else READ_THE_PRIMARY)
        while charge in self._queued:
            await self._exchange()
        if charge.refusal is not None:
            raise type(charge.refusal)(*charge.refusal.args)  # the kept one must not hold this run's frames
        return self._known

    async def _exchange(self, script: str = CHARGE) -> None:
        """Send one script with the first queued charges, and read the totals from its reply."""
        # A synchronous run's loop may be taking them too.
        first = list(itertools.islice(self._queued, _MAX_CHARGES_PER_CALL))
        charges = [charge for charge in first if self._queued.pop(charge, False) is None]
        try:
            reply = await self._run_in_period(script, *self._keys_and_amounts(charges))
        except BaseException:
            self._queued.update((charge, None) for charge in charges if charge in self._unwritten)
            raise
        self._take_reply(reply, charges)

    async def _send_orders(self, orders: dict[str, Any]) -> str:
        """Run the `HOLD` script with `orders`, and give the first line of its reply.

        Every unwritten charge goes first, even one that is on its way: its receipt keeps it from counting twice.
        """
        charges, owed = list(self._backlog), list[_Charge]()
        while len(charges) > _MAX_CHARGES_PER_CALL:
            some, charges = charges[:_MAX_CHARGES_PER_CALL], charges[_MAX_CHARGES_PER_CALL:]
            self._take_reply(await self._run_in_period(CHARGE, *self._keys_and_amounts(some)), some)
            owed += (charge for charge in some if charge in self._backlog)
        limits = ["-" if limit is None else str(limit) for limit in (self._max_total_token, self._max_usd)]
        totals = [sum(charge.tokens for charge in owed), sum(charge.picousd for charge in owed)]
        keys, amounts = self._keys_and_amounts(charges)
        as_sent = json.dumps({**orders, "limits": limits, "owed": totals})
        reply = await self._run_in_period(HOLD, [*keys, f"{self._key}:holds"], [*amounts, as_sent])
        answers, _, reply = reply.partition("\n")
        self._take_reply(reply, charges)
        return answers

    def _keys_and_amounts(self, charges: list[_Charge]) -> tuple[list[str], list[int | str]]:
        keys = [f"{self._key}:spent", f"{self._key}:limits"]
        amounts: list[int | str] = []
        for charge in charges:
            keys.append(charge.receipt)
            amounts += (charge.tokens, charge.picousd)
        return keys, amounts

    async def _run_in_period(self, script: str, keys: list[str], amounts: list[int | str]) -> str:
        """Run a script for the current period, and again if the server's clock is in none of those that it was sent."""
        for _ in range(3):
            arguments = [self._period_for_script(), *amounts]
            reply = as_text(await self._link.run(script, keys, arguments, survives_cancel=bool(amounts))) or ""
            if not reply.isdigit():
                return reply
            self._clock_ahead = int(reply) - _now_ms()
        raise Unavailable("Redis is unavailable (its clock keeps jumping)")

    def _period_for_script(self) -> int | str:
        if isinstance(self._period, Calendar):
            return " ".join(map(str, self._period.starts_around(_now_ms() + self._clock_ahead)))
        return self._period.ms if self._period else 0

    def _take_reply(self, reply: str, charges: list[_Charge]) -> None:
        totals, *lines = reply.split("\n")
        refusals = dict(line.partition(" ")[::2] for line in lines)
        for index, charge in enumerate(charges):
            owner = self._backlog.get(charge, self)
            if str(index) in refusals:
                owner._note_refusal(charge, refusals[str(index)])
            else:
                charge.refusal = None
                owner._forget(charge)
        try:
            now, tokens, picousd, max_tokens, max_usd = totals.split()
            self._known = BudgetStatus(
                int(tokens),
                _in_dollars(int(picousd)),
                self._max_total_token if max_tokens == "-" else _stored_number(max_tokens),
                self._max_usd if max_usd == "-" else Decimal(max_usd),
                self._end_of_period(int(now)),
            )
        except (ValueError, ArithmeticError):
            raise Unavailable("Redis is unavailable (a key holds something else)") from None
        if EVICTS_ANY_KEY in refusals and self._link.client not in _warned_of_eviction:
            _warned_of_eviction.add(self._link.client)
            warn(
                f"{self._label()} is in a Redis whose maxmemory-policy is allkeys-*. When that is short of memory it "
                "may evict the totals, and a spent budget is then full again. Use noeviction or a volatile-* policy."
            )

    def _note_refusal(self, charge: _Charge, said: str) -> None:
        """Keep a refused charge to offer it again, or drop it if Redis can never take it."""
        if charge not in self._unwritten:
            return
        self._queued.pop(charge, None)
        refused = f"Redis refused a charge of {_describe_amount([charge])}"
        if "overflow" in said or "out of range" in said:
            charge.refusal = Dropped(f"{refused}, which is dropped: the total would be too large to store")
            logger.error("%s: %s.", self._label(), charge.refusal)
            self._forget(charge)
        elif charge not in self._refused:
            charge.refusal = Unavailable(f"{refused} ({describe_error(said, 'an error in a command')})")
            logger.warning("%s: %s. It is kept until Redis takes it.", self._label(), charge.refusal)
            self._refused.add(charge)

    def _forget(self, charge: _Charge) -> None:
        self._unwritten.discard(charge)
        self._refused.discard(charge)
        self._queued.pop(charge, None)
        self._backlog.pop(charge, None)  # last, so that a thread which no longer finds its owner has nothing to do

    # Retrying in the background.

    def _keep_retrying(self) -> None:
        """Start the task that writes the waiting charges, if there are any and no such task."""
        if self._retry is None and (self._queued or self._refused):
            if self._link.is_down:
                self._log_backlog()
            self._retry = asyncio.ensure_future(self._write_when_possible(logged=self._link.is_down))
            self._retry.add_done_callback(self._retry_ended)
            _retries.add(self._retry)

    async def _write_when_possible(self, *, logged: bool) -> None:
        while self._queued or self._refused:
            try:
                await self.status()
            except Unavailable:
                if not logged:
                    logged = True
                    self._log_backlog()
            if self._link.is_down or self._refused:
                await asyncio.sleep(_RETRY_SECONDS)

    def _log_backlog(self) -> None:
        logger.warning("%s has %s to write when Redis is back.", self._label(), _describe_amount(self._unwritten))

    def _retry_ended(self, task: asyncio.Task[None]) -> None:
        _retries.discard(task)
        self._retry = None
        if not task.cancelled() and task.exception() is None:
            self._keep_retrying()
        elif self._unwritten:
            logger.error(
                "%s could not write %s before the event loop ended. Unless this object is used again, "
                "add them with `await budget.charge(...)`.",
                self._label(),
                _describe_amount(self._unwritten),
            )


class _PendingCheck:
    """A pending check is awaited like a coroutine, but may be dropped, since its charge is queued already."""

    def __init__(self, budget: RedisBudget, charge: _Charge) -> None:
        self._budget, self._charge, self._awaited = budget, charge, False

    def __await__(self) -> Any:
        self._awaited = True
        return self._budget._check(self._charge).__await__()

    def __del__(self) -> None:
        if not self._awaited:
            with contextlib.suppress(RuntimeError):  # no event loop, so the next check writes it
                asyncio.get_running_loop().call_soon(self._budget._keep_retrying)


def _now_ms() -> int:
    return int(time.time() * 1000)


def _period_in_key(period: Fixed | Calendar | None) -> str:
    if not isinstance(period, Calendar):
        return str(period.ms if period else 0)
    if period.zone_name is None:
        raise ValueError(
            f"timezone {shown(period.zone)} has no name by which other processes could share the budget. "
            "Pass an IANA name such as 'Europe/Berlin', a ZoneInfo or a datetime.timezone."
        )
    return f"{period.unit}@{quote(period.zone_name, safe='')}"


def _period_in_config(period: Fixed | Calendar | None) -> dict[str, Any]:
    if isinstance(period, Calendar):
        return {"period": period.unit, "timezone": period.zone_name}
    return {"period_ms": period.ms if period else 0}


def _in_dollars(picousd: int) -> Decimal:
    return Decimal(picousd) / Decimal(10**PICO)


def _stored_number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def _total(charges: Collection[_Charge]) -> tuple[int, Decimal]:
    charges = list(charges)  # a blocking run charges from its own thread
    return sum(charge.tokens for charge in charges), _in_dollars(sum(charge.picousd for charge in charges))


def _plus(status: BudgetStatus, charges: Collection[_Charge]) -> BudgetStatus:
    tokens, usd = _total(charges)
    return dataclasses.replace(status, tokens=status.tokens + tokens, usd=status.usd + usd)


def _describe_amount(charges: Collection[_Charge]) -> str:
    tokens, usd = _total(charges)
    return f"{tokens} tokens and {dollars(usd)}"


def _load(config: Mapping[str, Any]) -> RedisBudget:
    options = {key: value for key, value in config.items() if key not in ("store", "period_ms")}
    options |= {key: parse_number(options.get(key)) for key in ("max_total_token", "max_usd")}
    if config.get("period_ms"):
        options["period"] = timedelta(milliseconds=config["period_ms"])
    if "timezone" in options:
        options["timezone"] = stored_zone(options["timezone"])
    return RedisBudget(client_for_loading(), **options)


Account._loaders["redis"] = _load
