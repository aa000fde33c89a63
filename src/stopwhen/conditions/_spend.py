from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from decimal import Decimal

from .. import _validate
from .._compat import Message
from .._ledger._holds import Amount, Limits
from .._ledger._pricing import Pricing, dollars, exact
from .._ledger._usage import cleaned
from .._policy._builtin import fired, in_state
from .._policy._record import StopRecord
from ._metered import Metered, nearest_to_limit

_ARGUMENTS = {
    "tokens": "max_total_token",
    "prompt tokens": "max_prompt_token",
    "completion tokens": "max_completion_token",
}


@dataclass
class _Tokens:
    total: int = 0
    prompt: int = 0
    completion: int = 0


class TokenUsageTermination(Metered, module="stopwhen.conditions"):
    """Stop when the tokens that messages report reach a limit. If it is `hard`, no call may pass it."""

    _stopwhen_state: _Tokens
    _total_token_count = in_state("total")
    _prompt_token_count = in_state("prompt")
    _completion_token_count = in_state("completion")

    def __init__(
        self,
        max_total_token: float | None = None,
        max_prompt_token: float | None = None,
        max_completion_token: float | None = None,
        *,
        hard: bool = False,
    ) -> None:
        if max_total_token is None and max_prompt_token is None and max_completion_token is None:
            raise ValueError(
                "At least one of max_total_token, max_prompt_token, or max_completion_token must be provided"
            )
        self._max_total_token = _validate.optional_limit("max_total_token", max_total_token)
        self._max_prompt_token = _validate.optional_limit("max_prompt_token", max_prompt_token)
        self._max_completion_token = _validate.optional_limit("max_completion_token", max_completion_token)
        self._stopwhen_hard = _validate.flag("hard", hard)

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        used = self._stopwhen_state
        for message in messages:
            usage = message.models_usage
            if usage is not None:
                prompt, completion = usage.prompt_tokens, usage.completion_tokens
                if not (type(prompt) is int is type(completion) and prompt > 0 <= completion):  # rare, and slow
                    self._stopwhen_note_usage([message])
                    prompt, completion = astuple(cleaned(usage))
                used.prompt += prompt
                used.completion += completion
                used.total += prompt + completion
        reached = self._stopwhen_limit_reached()
        if self._stopwhen_hard:
            self._stopwhen_require_a_run()
            if self._stopwhen_no_room and not reached:
                count, limit, unit = self._stopwhen_gauge()
                reached = _ARGUMENTS[unit], limit, int(count)
        if reached is None:
            return None
        reason = (
            f"Token usage limit reached, total token count: {used.total}, "
            f"prompt token count: {used.prompt}, completion token count: {used.completion}. {self._stopwhen_no_room}"
        )
        return fired(self, reason.rstrip(), limit=reached[1], observed=reached[2], argument=reached[0])

    def _stopwhen_limit_reached(self) -> tuple[str, float, int] | None:
        used = self._stopwhen_state
        if self._max_total_token is not None and used.total >= self._max_total_token:
            return "max_total_token", self._max_total_token, used.total
        if self._max_prompt_token is not None and used.prompt >= self._max_prompt_token:
            return "max_prompt_token", self._max_prompt_token, used.prompt
        if self._max_completion_token is not None and used.completion >= self._max_completion_token:
            return "max_completion_token", self._max_completion_token, used.completion
        return None

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        used = self._stopwhen_state
        gauges = [
            (used.total, self._max_total_token, "tokens"),
            (used.prompt, self._max_prompt_token, "prompt tokens"),
            (used.completion, self._max_completion_token, "completion tokens"),
        ]
        return nearest_to_limit(gauges)

    def _stopwhen_cap(self) -> tuple[Limits, Amount]:
        limits = Limits(self._max_total_token, None, self._max_prompt_token, self._max_completion_token)
        return limits, Amount(self._stopwhen_state.prompt, self._stopwhen_state.completion)

    def _stopwhen_reached(self) -> bool:
        return self._stopwhen_limit_reached() is not None


@dataclass
class _Spent:
    usd: Decimal = Decimal(0)


class CostTermination(Metered, module="stopwhen.conditions"):
    """Stop when the run's model calls have cost `max_usd`. If it is `hard`, no call may pass it.

    A call is priced by its own model where that is known and has a price, else by its agent's entry in `models`, else
    by `model`. `prices` maps a model to (input, output) in USD per million tokens, and overrides genai-prices.
    """

    _stopwhen_state: _Spent
    _stopwhen_pricing: Pricing

    def __init__(
        self,
        max_usd: float | Decimal,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
        hard: bool = False,
    ) -> None:
        self._stopwhen_hard = _validate.flag("hard", hard)
        self._max_usd = _validate.limit("max_usd", max_usd)
        pricing = self._stopwhen_pricing = Pricing(model, models, prices)
        self._model, self._models, self._prices = pricing.model, pricing.models, pricing.prices

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        if self._stopwhen_note_usage(messages):
            for message in messages:
                self._stopwhen_state.usd += self._stopwhen_pricing.cost(message)
        if self._stopwhen_hard:
            self._stopwhen_require_a_run()
        if self._stopwhen_state.usd < exact(self._max_usd) and not self._stopwhen_no_room:
            return None
        reason = f"Cost limit of {dollars(self._max_usd)} reached, spent: {dollars(self._stopwhen_state.usd)}"
        reason += self._stopwhen_no_room and f". {self._stopwhen_no_room}"
        return fired(self, reason, limit=self._max_usd, observed=float(self._stopwhen_state.usd))

    def _stopwhen_cap(self) -> tuple[Limits, Amount]:
        return Limits(usd=exact(self._max_usd)), Amount(usd=self._stopwhen_state.usd)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        return float(self._stopwhen_state.usd), float(self._max_usd), "USD"
