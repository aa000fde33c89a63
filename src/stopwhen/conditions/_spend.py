"""The limits on one run's tokens and dollars."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from decimal import Decimal

from .. import _validate
from .._compat import Message
from .._ledger._holds import Amount, Limits
from .._ledger._ledger import charged_in
from .._ledger._pricing import Pricing, dollars, exact
from .._ledger._usage import cleaned
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done
from .._policy._traits import Traits
from ._cap import Cap, has_usage, nearest_to_limit

_UNITS = {"max_total_token": "tokens", "max_prompt_token": "prompt tokens", "max_completion_token": "completion tokens"}


class TokenUsageTermination(Cap, module="stopwhen.conditions"):
    """Stop when the run's tokens reach a limit on their total, on the prompts or on the completions.

    Give at least one of the three. Prompts count whether cached or not, and completions include reasoning. With
    `hard=True`, no call may pass a limit, except in a plain AutoGen team, which asks only between replies.
    """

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
        self._hard = _validate.flag("hard", hard)
        self._total_token_count = self._prompt_token_count = self._completion_token_count = 0

    @property
    def traits(self) -> Traits:
        return Traits(limits_spend=True, needs_messages=True, is_hard=self._hard)

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            usage = message.models_usage
            if usage is not None:
                prompt, completion = usage.prompt_tokens, usage.completion_tokens
                # Cleaning is slow, and only an odd report needs it.
                if type(prompt) is not int or type(completion) is not int or prompt <= 0 or completion < 0:
                    has_usage(self, [message])  # for its warning
                    prompt, completion = astuple(cleaned(usage))
                self._prompt_token_count += prompt
                self._completion_token_count += completion
                self._total_token_count += prompt + completion
        if not (self.__is_reached() or self.no_room):
            return None
        reached = (gauge for gauge in self.__gauges() if gauge[1] is not None and gauge[0] >= gauge[1])
        used, limit, argument = next(reached, None) or nearest_to_limit(self.__gauges())
        reason = (
            f"Token usage limit reached, total token count: {self._total_token_count}, "
            f"prompt token count: {self._prompt_token_count}, completion token count: {self._completion_token_count}."
        )
        return Reason(self.with_no_room(reason), limit=limit, observed=used, argument=argument)

    def reset(self) -> Done:
        self._total_token_count = self._prompt_token_count = self._completion_token_count = 0
        self.no_room = ""

    @property
    def terminated(self) -> bool:
        """Whether a limit is reached. As in AutoGen, a limit of 0 is so from the start."""
        return self.__is_reached()

    def progress(self) -> Progress:
        used, limit, argument = nearest_to_limit(self.__gauges())
        return replace(super().progress(), used=used, limit=limit, unit=_UNITS[argument])

    def save_state(self) -> dict[str, int]:
        return {
            "total": self._total_token_count,
            "prompt": self._prompt_token_count,
            "completion": self._completion_token_count,
        }

    def load_state(self, state: dict[str, int]) -> None:
        self._total_token_count = state["total"]
        self._prompt_token_count, self._completion_token_count = state["prompt"], state["completion"]

    def standing(self) -> tuple[Limits, Amount]:
        """Give the limits and what has been counted, from which a run reserves room under a hard cap."""
        limits = Limits(self._max_total_token, None, self._max_prompt_token, self._max_completion_token)
        return limits, Amount(self._prompt_token_count, self._completion_token_count)

    def __is_reached(self) -> bool:
        return (
            (self._max_total_token is not None and self._total_token_count >= self._max_total_token)
            or (self._max_prompt_token is not None and self._prompt_token_count >= self._max_prompt_token)
            or (self._max_completion_token is not None and self._completion_token_count >= self._max_completion_token)
        )

    def __gauges(self) -> list[tuple[float, float | None, str]]:
        return [
            (self._total_token_count, self._max_total_token, "max_total_token"),
            (self._prompt_token_count, self._max_prompt_token, "max_prompt_token"),
            (self._completion_token_count, self._max_completion_token, "max_completion_token"),
        ]


class CostTermination(Cap, module="stopwhen.conditions"):
    """Stop when the run's model calls have cost `max_usd`. With `hard=True`, no call may pass it.

    A call is priced by its own model where that is known and has a price, else by its agent's entry in `models`, else
    by `model`. A call without any price raises ValueError.

    The dollars are those that the provider reports, or else those of genai-prices, the `cost` extra. `prices` wins over
    both. It maps a model to (input, output) in USD per million tokens, and the rates of cache reads and cache writes
    may follow.
    """

    def __init__(
        self,
        max_usd: float | Decimal,
        model: str | None = None,
        *,
        models: Mapping[str, str] | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
        hard: bool = False,
    ) -> None:
        self._hard = _validate.flag("hard", hard)
        self._max_usd = _validate.limit("max_usd", max_usd)
        self.__pricing = pricing = Pricing(model, models, prices)
        self._model, self._models, self._prices = pricing.model, pricing.models, pricing.prices
        self.__usd = Decimal(0)

    @property
    def traits(self) -> Traits:
        return Traits(limits_spend=True, needs_messages=True, is_hard=self._hard, pricing=self.__pricing)

    def check(self, messages: Sequence[Message]) -> Answer:
        if has_usage(self, calls := charged_in(messages)):
            for message in calls:
                self.__usd += self.__pricing.cost(message)
        if self.__usd < exact(self._max_usd) and not self.no_room:
            return None
        reason = f"Cost limit of {dollars(self._max_usd)} reached, spent: {dollars(self.__usd)}"
        return Reason(self.with_no_room(reason), limit=self._max_usd, observed=float(self.__usd))

    def reset(self) -> Done:
        self.__usd, self.no_room = Decimal(0), ""

    def progress(self) -> Progress:
        return replace(super().progress(), used=float(self.__usd), limit=float(self._max_usd), unit="USD")

    def save_state(self) -> dict[str, str]:
        return {"usd": str(self.__usd)}

    def load_state(self, state: dict[str, str]) -> None:
        self.__usd = Decimal(state["usd"])

    def standing(self) -> tuple[Limits, Amount]:
        """Give the limit and what has been counted, from which a run reserves room under a hard cap."""
        return Limits(usd=exact(self._max_usd)), Amount(usd=self.__usd)
