from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from .._compat import Message
from .._ledger._account import Account, Budget, BudgetStatus, Unavailable
from .._ledger._ledger import Ledger, Payer, Share
from .._ledger._pricing import Pricing, dollars
from .._policy._builtin import fired
from .._policy._record import StopRecord, Verdict
from .._validate import flag, shown
from ._metered import Metered, nearest_to_limit


class BudgetTermination(Metered, module="stopwhen.conditions"):
    """Charge a shared budget, and stop when it is spent. A reset or `fresh()` keeps the same account.

    `model`, `models` and `prices` price the calls, as in `CostTermination`. If it is `hard`, each call first reserves
    the most that it can cost.
    """

    _stopwhen_fires_unprompted = True  # other runs spend too
    _stopwhen_is_asked_anew = True
    _stopwhen_payer: Payer
    _stopwhen_status: BudgetStatus | None = None
    #: What kept a call from reserving.
    _stopwhen_outage: str | None = None

    _stopwhen_outlasts_reset = True

    def __init__(
        self,
        budget: Account,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
        hard: bool = False,
    ) -> None:
        self._stopwhen_hard = flag("hard", hard)
        if not isinstance(budget, Account):
            raise TypeError(f"budget must be a Budget or a RedisBudget, got {shown(budget)}. Try Budget(max_usd=5).")
        priced = budget._max_usd is not None or (model, models, prices) != (None, None, None)
        pricing = Pricing(model, models, prices) if priced else None
        self._model = model
        self._models, self._prices = (pricing.models, pricing.prices) if pricing else (None, None)
        _spend_from(self, budget, pricing)

    def _stopwhen_rule(self, messages: Sequence[Message]) -> Verdict:
        if self._stopwhen_hard:
            self._stopwhen_require_a_run()
        has_usage = self._stopwhen_note_usage(messages)
        if messages and self._stopwhen.within_turn and not has_usage:
            return None  # the next model call asks anyway
        status = self._stopwhen_payer.read()
        return _verdict(self, status) if isinstance(status, BudgetStatus) else _verdict_later(self, status)

    def _stopwhen_rule_offline(self, messages: Sequence[Message]) -> Verdict:
        if self._stopwhen_outage is not None:
            return _outage(self, self._stopwhen_outage)
        return _verdict(self, self._budget._as_known())

    def _stopwhen_clear(self) -> None:
        super()._stopwhen_clear()
        vars(self).pop("_stopwhen_outage", None)

    def _stopwhen_gauge(self) -> tuple[float | None, float | None, str]:
        """As of the latest check."""
        status = self._stopwhen_status
        if status is None:
            return None, None, ""
        max_usd = None if status.max_usd is None else float(status.max_usd)
        return nearest_to_limit(
            [(status.tokens, status.max_total_token, "tokens"), (float(status.usd), max_usd, "USD")]
        )

    async def _stopwhen_end(self, *, is_copy: bool) -> None:
        self._stopwhen_payer.receipt = None
        await self._budget._settle()

    def _stopwhen_copied(self, original: Any) -> None:
        super()._stopwhen_copied(original)
        _spend_from(self, self._budget, self._stopwhen_payer.pricing)

    def _stopwhen_rehearse(self) -> None:
        _spend_from(self, Budget(*self._budget._limits()), self._stopwhen_payer.pricing)

    def _stopwhen_json_arguments(self) -> dict[str, Any]:
        return {**super()._stopwhen_json_arguments(), "budget": self._budget._to_config()}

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

    @property
    def _budget(self) -> Account:
        return self._stopwhen_payer.account

    @_budget.setter
    def _budget(self, account: Account) -> None:
        self._stopwhen_payer.account = account


def _spend_from(condition: BudgetTermination, account: Account, pricing: Pricing | None) -> None:
    condition._stopwhen_payer, condition._stopwhen_pricing = Payer(account, pricing), pricing
    condition._stopwhen_ledger = Ledger([Share(condition._stopwhen_payer)])
    condition._stopwhen_is_remote = not isinstance(account, Budget)


async def _verdict_later(condition: BudgetTermination, pending: Awaitable[BudgetStatus]) -> StopRecord | None:
    try:
        return _verdict(condition, await pending)
    except Unavailable as error:
        return _outage(condition, str(error))


def _outage(condition: BudgetTermination, cause: str) -> StopRecord:
    return fired(condition, f"{condition._budget._label()} could not be checked: {cause}", unavailable=True)


def _verdict(condition: BudgetTermination, status: BudgetStatus) -> StopRecord | None:
    condition._stopwhen_status, no_room = status, condition._stopwhen_no_room
    if not (status.is_spent or no_room):
        return None
    used, limit, unit = condition._stopwhen_gauge()
    if status.tokens_left == 0 or status.max_usd is None or (unit == "tokens" and status.usd_left != 0):
        used, limit, spent = (
            status.tokens,
            status.max_total_token,
            f"{status.tokens} of {status.max_total_token} tokens",
        )
    else:
        spent = f"{dollars(status.usd)} of {dollars(status.max_usd)}"
    reason = f"{condition._budget._label()} spent: {spent}{no_room and '. '}{no_room}"
    return fired(condition, reason, limit=limit, observed=used, status=status)
