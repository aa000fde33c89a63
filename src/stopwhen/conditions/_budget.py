"""The limit on an account that many runs share."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from .._compat import Message
from .._ledger._account import Account, Budget, BudgetStatus, Unavailable
from .._ledger._ledger import Ledger, Payer, Share, charged_in
from .._ledger._pricing import Pricing, dollars
from .._policy._builtin import config_of
from .._policy._copy import rehearsing
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done
from .._policy._traits import Traits
from .._validate import flag, shown
from ._cap import Cap, has_usage, nearest_to_limit


class BudgetTermination(Cap, module="stopwhen.conditions"):
    """Charge the run's model calls to a shared `budget`, and stop when that is spent.

    The budget is a `Budget` or a `RedisBudget`. A reset or `fresh()` keeps the same account and its totals. `model`,
    `models` and `prices` price the calls, as in `CostTermination`. With `hard=True`, each call first reserves the most
    that it can cost, so that none passes the limit.
    """

    #: What kept a hard cap from reserving room for a call. The run sets it.
    outage: str | None = None
    #: The account's answer at the latest check.
    __status: BudgetStatus | None = None

    def __init__(
        self,
        budget: Account,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
        hard: bool = False,
    ) -> None:
        self._hard = flag("hard", hard)
        if not isinstance(budget, Account):
            raise TypeError(f"budget must be a Budget or a RedisBudget, got {shown(budget)}. Try Budget(max_usd=5).")
        is_priced = budget._max_usd is not None or (model, models, prices) != (None, None, None)
        pricing = Pricing(model, models, prices) if is_priced else None
        self._model = model
        self._models, self._prices = (pricing.models, pricing.prices) if pricing else (None, None)
        self.__spend_from(budget, pricing)

    @property
    def traits(self) -> Traits:
        return Traits(
            limits_spend=True,
            is_hard=self._hard,
            is_remote=not isinstance(self._budget, Budget),
            is_asked_anew=True,
            outlasts_reset=True,
            follows_runs=True,
            pricing=self.__payer.pricing,
            payer=self.__payer,
        )

    def check(self, messages: Sequence[Message]) -> Answer:
        self.__ledger.enter_batch(messages)
        return self.read_account(messages)

    def read_account(self, messages: Sequence[Message]) -> Reason | Awaitable[Reason | None] | None:
        """Check without charging. A composite or a run asks this way, having charged each account once for a call."""
        if not has_usage(self, charged_in(messages)) and messages and self.is_within_turn:
            return None  # the next model call asks anyway
        status = self.__payer.read()
        return self.__reason_for(status) if isinstance(status, BudgetStatus) else self.__reason_later(status)

    def recall_account(self) -> Reason | None:
        """Check the account as it was last known, without a round trip to any server."""
        return self.__reason_for(self._budget._as_known()) if self.outage is None else self.__unavailable(self.outage)

    def reset(self) -> Done:
        self.no_room, self.outage = "", None

    def start_run(self) -> None:
        pass

    async def end_run(self) -> None:
        self.__payer.receipt = None
        await self._budget._settle()

    def progress(self) -> Progress:
        """Say how much of the account was spent at the latest check."""
        if self.__status is None:
            return super().progress()
        used, limit, unit = _gauge(self.__status)
        return replace(super().progress(), used=used, limit=limit, unit=unit)

    async def __reason_later(self, pending: Awaitable[BudgetStatus]) -> Reason | None:
        try:
            return self.__reason_for(await pending)
        except Unavailable as error:
            return self.__unavailable(str(error))

    def __unavailable(self, cause: str) -> Reason:
        return Reason(f"{self._budget._label()} could not be checked: {cause}", unavailable=True)

    def __reason_for(self, status: BudgetStatus) -> Reason | None:
        self.__status = status
        if not (status.is_spent or self.no_room):
            return None
        # If both limits are reached, the reason names the tokens.
        used, limit, unit = _gauge(replace(status, max_usd=None) if status.tokens_left == 0 else status)
        spent = f"{used} of {limit} tokens" if unit == "tokens" else f"{dollars(status.usd)} of {dollars(limit)}"
        reason = self.with_no_room(f"{self._budget._label()} spent: {spent}")
        return Reason(reason, limit=limit, observed=used, status=status)

    def __spend_from(self, account: Account, pricing: Pricing | None) -> None:
        self.__payer = Payer(account, pricing)
        self.__ledger = Ledger([Share(self.__payer)])

    def __copy__(self) -> BudgetTermination:
        """Give the copy receipts of its own. A replay's copy spends from an empty budget with the same limits."""
        twin = super().__copy__()
        twin.__spend_from(Budget(*self._budget._limits()) if rehearsing.get() else self._budget, self.__payer.pricing)
        return twin

    @property
    def _budget(self) -> Account:
        return self.__payer.account

    @_budget.setter
    def _budget(self, account: Account) -> None:
        self.__payer.account = account

    def _to_config(self) -> BaseModel:
        return config_of(self, BudgetTermination, budget=self._budget._to_config())

    @classmethod
    def _from_config(cls, config: Any) -> BudgetTermination:
        arguments = dict(config)
        stored = arguments.pop("budget")
        store = stored.get("store") if isinstance(stored, Mapping) else None
        if not isinstance(store, str) or store not in Account._loaders:
            raise ValueError(
                f"budget names the store {shown(store)}, which is not set up. For 'redis', load the config inside "
                "`with stopwhen.integrations.redis.loading_with(client):`."
            )
        return cls(Account._loaders[store](stored), **arguments)


def _gauge(status: BudgetStatus) -> tuple[float, float, str]:
    max_usd = None if status.max_usd is None else float(status.max_usd)
    return nearest_to_limit([(status.tokens, status.max_total_token, "tokens"), (float(status.usd), max_usd, "USD")])
