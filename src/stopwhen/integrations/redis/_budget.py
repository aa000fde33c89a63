from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
from collections.abc import Awaitable, Hashable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from redis.asyncio import Redis

from ...base._builtin import as_json, parse_number
from ...conditions._account import Account, BudgetStatus, Unavailable, checked_limits
from ...conditions._pricing import dollars
from ._link import DEFAULT_PREFIX, DEFAULT_TIMEOUT, Link, OnError, as_text, client_for_loading, logger

_PICO = 12
_RETRY_SECONDS = 0.5
_MAX_CHARGES_PER_CALL = 500

# KEYS: spent, limits, then a receipt for each charge. ARGV: the period in ms, then tokens and picodollars for each.
# Amounts stay strings, because Lua's numbers are floats.
_CHARGE = """
local now, period = 0, tonumber(ARGV[1])
if period > 0 then
  local clock = redis.call('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
end
for i = 3, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 then
    redis.call('HINCRBY', KEYS[1], 'picousd', ARGV[2 * i - 3])
    redis.call('HINCRBY', KEYS[1], 'tokens', ARGV[2 * i - 4])
    redis.call('SET', KEYS[i], 1, 'EX', 86400)
  end
end
local spent = redis.call('HMGET', KEYS[1], 'tokens', 'picousd')
if period > 0 and #KEYS > 2 and redis.call('PTTL', KEYS[1]) == -1 then
  redis.call('PEXPIREAT', KEYS[1], string.format('%d', (math.floor(now / period) + 1) * period))
end
local limits = redis.call('HMGET', KEYS[2], 'max_total_token', 'max_usd')
return string.format('%d %s %s %s %s', now, spent[1] or 0, spent[2] or 0, limits[1] or '-', limits[2] or '-')
"""
_SET_LIMITS = "return redis.call('HSET', KEYS[1], unpack(ARGV))"
_CLEAR = "return redis.call('DEL', KEYS[1])"

_retries: set[asyncio.Task[None]] = set()


@dataclass(eq=False)
class _Charge:
    tokens: int
    picousd: int
    receipt: str
    sending: bool = False


class RedisBudget(Account):
    """A `Budget` that every process with the same `name` and `period` shares.

    A check ends within `timeout` seconds. If Redis has not answered by then, the run stops, or with
    `on_error="continue"` goes on with a warning. Either way the charge is kept, and written when Redis is back.
    """

    def __init__(
        self,
        client: Redis,
        name: str,
        max_total_token: float | None = None,
        max_usd: float | Decimal | None = None,
        *,
        period: timedelta | None = None,
        prefix: str = DEFAULT_PREFIX,
        timeout: float = DEFAULT_TIMEOUT,
        on_error: OnError = "stop",
    ) -> None:
        self._link = Link(client, name, prefix, timeout, on_error)
        super().__init__(max_total_token, max_usd, period)
        self._key = f"{self._link.key('budget')}:{self._period_ms}"
        self._unwritten: list[_Charge] = []
        self._known = BudgetStatus(0, Decimal(0), self._max_total_token, self._max_usd, None)
        self._retry: asyncio.Task[None] | None = None

    async def status(self) -> BudgetStatus:
        """Writes any charges that are waiting, then reads. Raises ConnectionError if Redis is unavailable."""
        status = await self._exchange()
        while any(not charge.sending for charge in self._unwritten):
            status = await self._exchange()
        return status

    async def set_limits(self, *, max_total_token: float | None = None, max_usd: float | Decimal | None = None) -> None:
        """Stores the limits in Redis, where they override the constructor's in every process."""
        limits = zip(("max_total_token", "max_usd"), checked_limits(max_total_token, max_usd), strict=True)
        fields = [part for name, value in limits if value is not None for part in (name, str(value))]
        await self._link.run(_SET_LIMITS, [f"{self._key}:limits"], fields)
        await self.status()

    async def clear(self) -> None:
        await self.status()
        await self._link.run(_CLEAR, [f"{self._key}:spent"], [])

    @property
    def unwritten(self) -> tuple[int, Decimal]:
        """The tokens and dollars of the charges that Redis has not confirmed."""
        picousd = sum(charge.picousd for charge in self._unwritten)
        return sum(charge.tokens for charge in self._unwritten), _in_dollars(picousd)

    def _charge(self, tokens: int, usd: Decimal) -> Awaitable[BudgetStatus]:
        if tokens or usd:
            receipt = f"{self._key}:charge:{os.urandom(12).hex()}"
            self._unwritten.append(_Charge(tokens, math.ceil(usd.scaleb(_PICO)), receipt))
        return _Check(self)

    async def _check(self) -> BudgetStatus:
        consequence = f"{self._label()} now sees only this process's spending, which is written when Redis is back."
        try:
            status = await self._link.run_or_go_on(self._exchange, consequence)
        finally:
            self._keep_retrying()
        if status is not None:
            return status
        if self._known.resets_at is not None and self._known.resets_at <= datetime.now(timezone.utc):
            self._known = dataclasses.replace(self._known, tokens=0, usd=Decimal(0), resets_at=None)
        tokens, usd = self.unwritten
        return dataclasses.replace(self._known, tokens=self._known.tokens + tokens, usd=self._known.usd + usd)

    async def _exchange(self) -> BudgetStatus:
        charges = [charge for charge in self._unwritten if not charge.sending][:_MAX_CHARGES_PER_CALL]
        keys, arguments = [f"{self._key}:spent", f"{self._key}:limits"], [self._period_ms]
        for charge in charges:
            charge.sending = True
            keys.append(charge.receipt)
            arguments += (charge.tokens, charge.picousd)
        try:
            reply = await self._link.run(_CHARGE, keys, arguments)
        finally:
            for charge in charges:
                charge.sending = False
        for charge in charges:
            self._unwritten.remove(charge)
        now, tokens, picousd, max_tokens, max_usd = (as_text(reply) or "").split()
        self._known = BudgetStatus(
            int(tokens),
            _in_dollars(int(picousd)),
            self._max_total_token if max_tokens == "-" else parse_number(max_tokens),
            self._max_usd if max_usd == "-" else Decimal(max_usd),
            self._end_of_period(int(now)),
        )
        return self._known

    def _keep_retrying(self) -> None:
        if self._retry is None and any(not charge.sending for charge in self._unwritten):
            if self._link.is_down:
                logger.warning("%s has %s to write when Redis is back.", self._label(), self._unwritten_text())
            self._retry = asyncio.ensure_future(self._write_when_possible())
            self._retry.add_done_callback(self._retry_ended)
            _retries.add(self._retry)

    async def _write_when_possible(self) -> None:
        while self._unwritten:
            with contextlib.suppress(Unavailable):
                await self.status()
            if self._unwritten:
                await asyncio.sleep(_RETRY_SECONDS)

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
                self._unwritten_text(),
            )

    async def _settle(self) -> None:
        self._keep_retrying()
        if self._retry is not None and not self._link.is_down:
            await asyncio.wait([self._retry], timeout=self._link.timeout)

    def _unwritten_text(self) -> str:
        tokens, usd = self.unwritten
        return f"{tokens} tokens and {dollars(usd)}"

    def _identity(self) -> Hashable:
        return id(self._link.client), self._key

    def _limits(self) -> tuple[float | None, Decimal | None]:
        return self._known.max_total_token, self._known.max_usd

    def _label(self) -> str:
        return f"Budget {self._link.name!r}"

    def _to_config(self) -> dict[str, Any]:
        limits = {"max_total_token": as_json(self._max_total_token), "max_usd": as_json(self._max_usd)}
        return {"store": "redis", **self._link.options(), **limits, "period_ms": self._period_ms}

    def __repr__(self) -> str:
        shown = ["...", repr(self._link.name), *self._shown_arguments(), *self._link.shown_options()]
        return f"RedisBudget({', '.join(shown)})"


class _Check:
    """Awaitable like a coroutine, but free to be dropped: the charge is queued already."""

    def __init__(self, budget: RedisBudget) -> None:
        self._budget, self._awaited = budget, False

    def __await__(self) -> Any:
        self._awaited = True
        return self._budget._check().__await__()

    def __del__(self) -> None:
        if not self._awaited:
            with contextlib.suppress(RuntimeError):  # no event loop, so the next check writes it
                asyncio.get_running_loop().call_soon(self._budget._keep_retrying)


def _in_dollars(picousd: int) -> Decimal:
    return Decimal(picousd) / Decimal(10**_PICO)


def _load(config: Mapping[str, Any]) -> RedisBudget:
    options = {key: value for key, value in config.items() if key not in ("store", "period_ms")}
    options |= {key: parse_number(options.get(key)) for key in ("max_total_token", "max_usd")}
    period = timedelta(milliseconds=config["period_ms"]) if config.get("period_ms") else None
    return RedisBudget(client_for_loading(), period=period, **options)


Account._loaders["redis"] = _load
