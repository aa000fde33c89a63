from collections.abc import Mapping, Sequence
from decimal import Decimal

from .. import _validate
from .._usage import cleaned
from ..base import StopRecord
from ..messages import Message
from ._metered import Metered, nearest_to_limit
from ._pricing import Pricing, dollars, exact


class TokenUsageTermination(Metered, module=__package__):
    """Stop when the tokens that messages report reach a limit."""

    _total_token_count = 0
    _prompt_token_count = 0
    _completion_token_count = 0

    def __init__(
        self,
        max_total_token: int | None = None,
        max_prompt_token: int | None = None,
        max_completion_token: int | None = None,
    ) -> None:
        if max_total_token is None and max_prompt_token is None and max_completion_token is None:
            raise ValueError(
                "At least one of max_total_token, max_prompt_token, or max_completion_token must be provided"
            )
        self._max_total_token = _validate.optional_limit("max_total_token", max_total_token)
        self._max_prompt_token = _validate.optional_limit("max_prompt_token", max_prompt_token)
        self._max_completion_token = _validate.optional_limit("max_completion_token", max_completion_token)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        for message in messages:
            if message.models_usage is not None:
                usage = cleaned(message.models_usage)
                total = usage.prompt_tokens + usage.completion_tokens
                if not total:
                    self._warn_of_no_usage(message)
                self._prompt_token_count += usage.prompt_tokens
                self._completion_token_count += usage.completion_tokens
                self._total_token_count += total
        reached = self._limit_reached()
        if reached is None:
            return None
        reason = (
            f"Token usage limit reached, total token count: {self._total_token_count}, "
            f"prompt token count: {self._prompt_token_count}, completion token count: {self._completion_token_count}."
        )
        return self._stop(reason, limit=reached[1], observed=reached[2], argument=reached[0])

    def _limit_reached(self) -> tuple[str, int, int] | None:
        if self._max_total_token is not None and self._total_token_count >= self._max_total_token:
            return "max_total_token", self._max_total_token, self._total_token_count
        if self._max_prompt_token is not None and self._prompt_token_count >= self._max_prompt_token:
            return "max_prompt_token", self._max_prompt_token, self._prompt_token_count
        if self._max_completion_token is not None and self._completion_token_count >= self._max_completion_token:
            return "max_completion_token", self._max_completion_token, self._completion_token_count
        return None

    def _gauge(self) -> tuple[float, float, str]:
        gauges = [
            (self._total_token_count, self._max_total_token, "tokens"),
            (self._prompt_token_count, self._max_prompt_token, "prompt tokens"),
            (self._completion_token_count, self._max_completion_token, "completion tokens"),
        ]
        return nearest_to_limit(gauges)

    def _reached(self) -> bool:
        return self._limit_reached() is not None

    def _clear(self) -> None:
        self._total_token_count = self._prompt_token_count = self._completion_token_count = 0


class CostTermination(Metered, module=__package__):
    """Stop when the run's model calls have cost `max_usd`.

    A call is priced by its own model where that is known and has a price, else by its agent's entry in `models`, else
    by `model`. `prices` maps a model to (input, output) in USD per million tokens, and overrides genai-prices.
    """

    _spent = Decimal(0)

    def __init__(
        self,
        max_usd: float | Decimal,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        self._max_usd = _validate.limit("max_usd", max_usd)
        self._pricing = Pricing(model, models, prices)
        self._model, self._models, self._prices = self._pricing.model, self._pricing.models, self._pricing.prices

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        for message in messages:
            if message.models_usage is not None:
                usage = cleaned(message.models_usage)
                if not (usage.prompt_tokens or usage.completion_tokens):
                    self._warn_of_no_usage(message)
                self._spent += self._pricing.cost(message)
        if self._spent < exact(self._max_usd):
            return None
        reason = f"Cost limit of {dollars(self._max_usd)} reached, spent: {dollars(self._spent)}"
        return self._stop(reason, limit=self._max_usd, observed=float(self._spent))

    def _gauge(self) -> tuple[float, float, str]:
        return float(self._spent), float(self._max_usd), "USD"

    def _clear(self) -> None:
        self._spent = Decimal(0)
