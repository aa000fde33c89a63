"""Accounts that outlive a run."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone, tzinfo
from decimal import Decimal
from time import time
from typing import Any, ClassVar, NoReturn

from .. import _validate
from ._holds import Amount, Hold, Holds, Limits, Need
from ._periods import Period, checked_period
from ._pricing import exact


@dataclass(frozen=True)
class BudgetStatus:
    """What a budget has spent in its current period, and what is left.

    `tokens` and `usd` are the totals so far, and `resets_at` is when they next start from zero. Dollars are `Decimal`.
    None stands for no limit or no period.
    """

    tokens: int
    usd: Decimal
    max_total_token: float | None
    max_usd: Decimal | None
    resets_at: datetime | None

    @property
    def tokens_left(self) -> float | None:
        return None if self.max_total_token is None else max(0, self.max_total_token - self.tokens)

    @property
    def usd_left(self) -> Decimal | None:
        return None if self.max_usd is None else max(Decimal(0), self.max_usd - self.usd)

    @property
    def is_spent(self) -> bool:
        """Whether either limit has been reached."""
        return self.tokens_left == 0 or self.usd_left == 0


class Unavailable(ConnectionError):
    """A store could not be asked. The text is safe to show: it holds nothing that the store or its client said."""


class Dropped(Unavailable):
    """A store can never take a charge, so the account has not kept it."""


def checked_limits(
    max_total_token: float | None, max_usd: float | Decimal | None
) -> tuple[float | None, Decimal | None]:
    if max_total_token is None and max_usd is None:
        raise ValueError("max_total_token and max_usd are both None, so there is no limit. Pass at least one.")
    usd = None if max_usd is None else exact(_validate.limit("max_usd", max_usd))
    return _validate.optional_limit("max_total_token", max_total_token), usd


class Account(ABC):
    """An account that many runs spend from: a `Budget` or a `RedisBudget`.

    This class is for annotations, not for subclassing. Its methods are async, so that one kind can replace another.
    """

    #: How to rebuild each kind of account from a config.
    _loaders: ClassVar[dict[str, Callable[[Mapping[str, Any]], Account]]] = {}

    def __init__(
        self,
        max_total_token: float | None,
        max_usd: float | Decimal | None,
        period: Period | None,
        zone: str | tzinfo | None = None,
    ) -> None:
        self._max_total_token, self._max_usd = checked_limits(max_total_token, max_usd)
        self._period = checked_period(period, zone)

    @abstractmethod
    async def status(self) -> BudgetStatus:
        """Give what has been spent in the current period, and what is left."""

    @abstractmethod
    async def set_limits(self, *, max_total_token: float | None = None, max_usd: float | Decimal | None = None) -> None:
        """Change the limits that are given, and keep the totals."""

    @abstractmethod
    async def clear(self) -> None:
        """Set the totals to zero, and keep the limits."""

    async def charge(self, *, tokens: int = 0, usd: float | Decimal = 0) -> BudgetStatus:
        """Add spending that no run reports, such as a paid tool's, and give the new status."""
        if _validate.limit("usd", usd) == float("inf"):
            raise ValueError(f"usd must be finite, got {usd!r}. Pass the amount that was spent.")
        status = self._charge(_validate.count("tokens", tokens, least=0), exact(usd))
        try:
            return status if isinstance(status, BudgetStatus) else await status
        except Dropped:
            raise
        except Unavailable as error:
            raise Unavailable(f"{error}. The charge is kept and will be written, so do not repeat it.") from None

    @abstractmethod
    def _charge(self, tokens: int, usd: Decimal) -> BudgetStatus | Awaitable[BudgetStatus]:
        """Add to the totals, and give the new status. The charge is safe even if the result is never awaited."""

    @abstractmethod
    def _reserve(self, need: Need, *, is_patient: bool) -> Hold | Awaitable[Hold | None] | None:
        """Hold room for a call, as `Holds.reserve` does, atomically for all who share the account."""

    async def _settle(self) -> None:  # noqa: B027 - only a remote account has anything to do
        """Wait, at the end of a run, until its charges and releases have been written."""

    def _identity(self) -> Hashable:
        """Give a key that is equal for all objects that stand for one account, so that it pays once for a call."""
        return id(self)

    @abstractmethod
    def _as_known(self) -> BudgetStatus:
        """Give the status as it was last known, without asking any server."""

    def _limits(self) -> tuple[float | None, Decimal | None]:
        """Give the limits on tokens and on dollars, as they were last known."""
        return self._max_total_token, self._max_usd

    def _label(self) -> str:
        return "Budget"

    def _to_config(self) -> dict[str, Any]:
        raise NotImplementedError(
            f"Cannot dump {self!r}: it is a live account in this process, and a copy would start from zero. "
            "Use a RedisBudget, or add the BudgetTermination after loading."
        )

    def _shown_arguments(self) -> list[str]:
        usd = None if self._max_usd is None else float(self._max_usd)
        period = {} if self._period is None else self._period.arguments()
        given = {"max_total_token": self._max_total_token, "max_usd": usd, **period}
        return [f"{name}={value!r}" for name, value in given.items() if value is not None]

    def _end_of_period(self, now_ms: int) -> datetime | None:
        if self._period is None:
            return None
        return datetime.fromtimestamp(self._period.end(now_ms) / 1000, timezone.utc)

    def __copy__(self) -> Account:
        return self

    def __deepcopy__(self, memo: object) -> Account:
        return self  # a copy of a policy spends from the same account

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"Cannot pickle {self!r}: it is a live account. To share one between processes, build a RedisBudget of the "
            "same name in each, or send its policy's `dump_component()`."
        )


class Budget(Account):
    """A spending account that many runs share, across the tasks and threads of one process.

    Give it a limit on tokens, on dollars or on both, and pass it to a `BudgetTermination`.

    With `period="day"` or `"month"`, the totals start anew with each one in `timezone`, which is an IANA name or a
    tzinfo, and UTC by default. With a timedelta, they do at each multiple of it since the Unix epoch.
    """

    def __init__(
        self,
        max_total_token: float | None = None,
        max_usd: float | Decimal | None = None,
        *,
        period: Period | None = None,
        timezone: str | tzinfo | None = None,
    ) -> None:
        super().__init__(max_total_token, max_usd, period, timezone)
        self._lock = threading.Lock()
        self._tokens, self._usd = 0, Decimal(0)
        self._resets_at: datetime | None = None
        self._holds = Holds()

    async def status(self) -> BudgetStatus:
        return self._as_known()

    def _as_known(self) -> BudgetStatus:
        return self._charge(0, Decimal(0))

    async def set_limits(self, *, max_total_token: float | None = None, max_usd: float | Decimal | None = None) -> None:
        tokens, usd = checked_limits(max_total_token, max_usd)
        with self._lock:
            self._max_total_token = self._max_total_token if tokens is None else tokens
            self._max_usd = self._max_usd if usd is None else usd

    async def clear(self) -> None:
        with self._lock:
            self._tokens, self._usd = 0, Decimal(0)

    def _charge(self, tokens: int, usd: Decimal) -> BudgetStatus:
        with self._lock:
            resets_at = self._end_of_period(int(time() * 1000))
            # Only forwards: a clock that is set back must not hand out a second allowance.
            if resets_at is not None and (self._resets_at is None or resets_at > self._resets_at):
                self._tokens, self._usd, self._resets_at = 0, Decimal(0), resets_at
            self._tokens += tokens
            self._usd += usd
            return BudgetStatus(self._tokens, self._usd, self._max_total_token, self._max_usd, self._resets_at)

    def _reserve(self, need: Need, *, is_patient: bool) -> Hold | None:
        def spent() -> Amount:
            status = self._as_known()
            return Amount(status.tokens, 0, status.usd)

        return self._holds.reserve(need, Limits(*self._limits()), spent, is_patient=is_patient)

    def __repr__(self) -> str:
        return f"Budget({', '.join(self._shown_arguments())})"
