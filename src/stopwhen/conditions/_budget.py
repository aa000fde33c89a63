from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from .._compat import Message
from .._ledger._account import Account, Budget, BudgetStatus, Unavailable
from .._ledger._pricing import Pricing, dollars
from .._ledger._usage import cleaned
from .._policy._builtin import fired
from .._policy._record import StopRecord, Verdict
from .._validate import shown
from ._metered import Metered, nearest_to_limit


class BudgetTermination(Metered, module="stopwhen.conditions"):
    """Charge a shared budget, and stop when it is spent. A reset or `fresh()` keeps the same account.

    `model`, `models` and `prices` price the calls, as in `CostTermination`.
    """

    _stopwhen_fires_unprompted = True  # other runs spend too
    _stopwhen_status: BudgetStatus | None = None

    def __init__(
        self,
        budget: Account,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if not isinstance(budget, Account):
            raise TypeError(f"budget must be a Budget or a RedisBudget, got {shown(budget)}. Try Budget(max_usd=5).")
        self._budget = budget
        self._stopwhen_is_remote = not isinstance(budget, Budget)
        priced = budget._max_usd is not None or (model, models, prices) != (None, None, None)
        self._stopwhen_pricing = Pricing(model, models, prices) if priced else None
        self._model = model
        self._models, self._prices = (
            (self._stopwhen_pricing.models, self._stopwhen_pricing.prices) if self._stopwhen_pricing else (None, None)
        )

    def _stopwhen_spend(self, messages: Sequence[Message]) -> BudgetStatus | Awaitable[BudgetStatus]:
        spending = [(message, cleaned(message.models_usage)) for message in messages if message.models_usage]
        tokens, usd = sum(usage.prompt_tokens + usage.completion_tokens for _, usage in spending), Decimal(0)
        try:
            for message, usage in spending:
                if not (usage.prompt_tokens or usage.completion_tokens):
                    self._stopwhen_warn_of_no_usage(message)
                if self._stopwhen_pricing is None and self._budget._limits()[1] is not None:
                    self._stopwhen_pricing = Pricing(None, None, None)  # a limit in dollars was added later
                usd += self._stopwhen_pricing.cost(message) if self._stopwhen_pricing else 0
        finally:  # tokens that cannot be priced were spent all the same
            status = self._budget._charge(tokens, usd)
        return status

    def _stopwhen_account(self) -> Hashable:
        return self._budget._identity()

    def _stopwhen_rule(self, messages: Sequence[Message]) -> Verdict:
        if messages and self._stopwhen.within_turn and not _has_usage(messages):
            return None  # the next model call asks anyway
        status = self._stopwhen_spend(messages)
        return (
            self._stopwhen_verdict(status) if isinstance(status, BudgetStatus) else self._stopwhen_verdict_later(status)
        )

    def _stopwhen_charge(self, messages: Sequence[Message]) -> Verdict:
        status = self._stopwhen_spend(messages) if _has_usage(messages) else None
        return None if status is None or isinstance(status, BudgetStatus) else _without_verdict(status)

    async def _stopwhen_verdict_later(self, pending: Awaitable[BudgetStatus]) -> StopRecord | None:
        try:
            return self._stopwhen_verdict(await pending)
        except Unavailable as error:
            return fired(self, f"{self._budget._label()} could not be checked: {error}", unavailable=True)

    def _stopwhen_verdict(self, status: BudgetStatus) -> StopRecord | None:
        self._stopwhen_status = status
        if status.tokens_left == 0:
            reason = f"{self._budget._label()} spent: {status.tokens} of {status.max_total_token} tokens"
            return fired(self, reason, limit=status.max_total_token, observed=status.tokens, status=status)
        if status.max_usd is not None and status.usd_left == 0:
            reason = f"{self._budget._label()} spent: {dollars(status.usd)} of {dollars(status.max_usd)}"
            return fired(self, reason, limit=float(status.max_usd), observed=float(status.usd), status=status)
        return None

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
        await self._budget._settle()

    def _stopwhen_rehearse(self) -> None:
        self._budget = Budget(*self._budget._limits())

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


def _has_usage(messages: Sequence[Message]) -> bool:
    return any(message.models_usage is not None for message in messages)


async def _without_verdict(pending: Awaitable[BudgetStatus]) -> None:
    with contextlib.suppress(Unavailable):  # the account keeps the charge, and says so
        await pending
