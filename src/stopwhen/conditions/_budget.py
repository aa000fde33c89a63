from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from .._usage import cleaned
from ..base import StopRecord
from ..base._condition import Verdict
from ..messages import Message
from ._account import Account, Budget, BudgetStatus, Unavailable
from ._metered import Metered, nearest_to_limit
from ._pricing import Pricing, dollars


class BudgetTermination(Metered, module=__package__):
    """Charge a shared budget, and stop when it is spent. A reset or `fresh()` keeps the same account.

    `model`, `models` and `prices` price the calls, as in `CostTermination`.
    """

    _kept_in_copies = ("_warned", "_budget")
    _fires_without_messages = True  # other runs spend too
    _keeps_counting = True
    _status: BudgetStatus | None = None

    def __init__(
        self,
        budget: Account,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if not isinstance(budget, Account):
            raise TypeError(f"budget must be a Budget or a RedisBudget, got {budget!r}. Try Budget(max_usd=5).")
        self._budget = budget
        self._may_wait = not isinstance(budget, Budget)
        priced = budget._max_usd is not None or (model, models, prices) != (None, None, None)
        self._pricing = Pricing(model, models, prices) if priced else None
        self._model = model
        self._models, self._prices = (self._pricing.models, self._pricing.prices) if self._pricing else (None, None)

    def _charge(self, messages: Sequence[Message]) -> BudgetStatus | Awaitable[BudgetStatus]:
        spending = [(message, cleaned(message.models_usage)) for message in messages if message.models_usage]
        tokens, usd = sum(usage.prompt_tokens + usage.completion_tokens for _, usage in spending), Decimal(0)
        try:
            for message, usage in spending:
                if not (usage.prompt_tokens or usage.completion_tokens):
                    self._warn_of_no_usage(message)
                if self._pricing is None and self._budget._limits()[1] is not None:
                    self._pricing = Pricing(None, None, None)  # a limit in dollars was added later
                usd += self._pricing.cost(message) if self._pricing else 0
        finally:  # tokens that cannot be priced were spent all the same
            status = self._budget._charge(tokens, usd)
        return status

    def _account(self) -> Hashable:
        return self._budget._identity()

    def _rule(self, messages: Sequence[Message]) -> Verdict:
        if messages and self._stopwhen.within_turn and not _has_usage(messages):
            return None  # the next model call asks anyway
        status = self._charge(messages)
        return self._verdict(status) if isinstance(status, BudgetStatus) else self._verdict_later(status)

    def _keep_count(self, messages: Sequence[Message]) -> Verdict:
        status = self._charge(messages) if _has_usage(messages) else None
        return None if status is None or isinstance(status, BudgetStatus) else _without_verdict(status)

    async def _verdict_later(self, pending: Awaitable[BudgetStatus]) -> StopRecord | None:
        try:
            return self._verdict(await pending)
        except Unavailable as error:
            return self._stop(f"{self._budget._label()} could not be checked: {error}", unavailable=True)

    def _verdict(self, status: BudgetStatus) -> StopRecord | None:
        self._status = status
        if status.tokens_left == 0:
            reason = f"{self._budget._label()} spent: {status.tokens} of {status.max_total_token} tokens"
            return self._stop(reason, limit=status.max_total_token, observed=status.tokens, status=status)
        if status.max_usd is not None and status.usd_left == 0:
            reason = f"{self._budget._label()} spent: {dollars(status.usd)} of {dollars(status.max_usd)}"
            return self._stop(reason, limit=float(status.max_usd), observed=float(status.usd), status=status)
        return None

    def _gauge(self) -> tuple[float | None, float | None, str]:
        """As of the latest check."""
        status = self._status
        if status is None:
            return None, None, ""
        max_usd = None if status.max_usd is None else float(status.max_usd)
        return nearest_to_limit(
            [(status.tokens, status.max_total_token, "tokens"), (float(status.usd), max_usd, "USD")]
        )

    async def _end_run(self, *, is_copy: bool) -> None:
        await self._budget._settle()

    def _rehearse(self) -> None:
        self._budget = Budget(*self._budget._limits())

    def _json_arguments(self) -> dict[str, Any]:
        return {**super()._json_arguments(), "budget": self._budget._to_config()}

    @classmethod
    def _from_config(cls, config: Any) -> BudgetTermination:
        arguments = dict(config)
        stored = arguments.pop("budget")
        store = stored.get("store") if isinstance(stored, Mapping) else None
        if not isinstance(store, str) or store not in Account._loaders:
            raise ValueError(
                f"budget names the store {store!r}, which is not set up. For 'redis', load the config inside "
                "`with stopwhen.integrations.redis.loading_with(client):`."
            )
        return cls(Account._loaders[store](stored), **arguments)


def _has_usage(messages: Sequence[Message]) -> bool:
    return any(message.models_usage is not None for message in messages)


async def _without_verdict(pending: Awaitable[BudgetStatus]) -> None:
    with contextlib.suppress(Unavailable):  # the account keeps the charge, and says so
        await pending
