"""What a request's calls add up to, for its caller."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any

from .._compat import Message
from ._pricing import Pricing
from ._usage import is_estimated, units_of

#: Prices are looked up late, because loading them takes a moment and many callers never ask.
_MOST_UNPRICED = 256


@dataclass(frozen=True)
class Usage:
    """What some model calls have spent.

    - `calls`, `input_tokens`, `output_tokens` and `total_tokens`: the totals. Input counts whether cached or not.
    - `usd`: the cost, by the policy's prices or else the listed ones. It is None if a call has no known price.
    - `estimated`: whether some tokens are our estimate, and not the provider's count.
    - `cached_tokens`: the part of the input that was read from the provider's cache.
    - `reasoning_tokens`: the part of the output that was reasoning.
    """

    calls: int
    input_tokens: int
    output_tokens: int
    total_tokens: int
    usd: float | None
    estimated: bool
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Give the fields as JSON data."""
        return asdict(self)


class Totals:
    """Adds up the usage events of one run."""

    def __init__(self, pricing: Pricing | None) -> None:
        self._pricing = pricing
        self.calls = self._input = self._output = self._cached = self._reasoning = 0
        self._estimated = False
        self._usd: Decimal | None = Decimal(0)
        self._unpriced: list[Message] = []

    def add(self, event: Message) -> None:
        assert event.models_usage is not None
        self.calls += 1
        self._input += event.models_usage.prompt_tokens
        self._output += event.models_usage.completion_tokens
        self._cached += units_of(event.models_usage, "cache_read_tokens")
        self._reasoning += units_of(event.models_usage, "output_reasoning_tokens")
        self._estimated |= is_estimated(event.models_usage)
        self._unpriced.append(event)
        if len(self._unpriced) >= _MOST_UNPRICED:
            self._price()

    def _price(self) -> None:
        events, self._unpriced, usd = self._unpriced, [], self._usd
        if events and usd is not None:
            self._usd = None
            with contextlib.suppress(ImportError, ValueError):
                self._pricing = self._pricing or Pricing(None, None, None)
                self._usd = sum((self._pricing.cost(event, is_strict=True) for event in events), usd)

    def go_on_from(self, usd: str | None, estimated: bool, **counts: int) -> None:
        """Take over the totals of a saved run."""
        self.calls, self._input, self._output = counts["calls"], counts["input_tokens"], counts["output_tokens"]
        self._cached, self._reasoning = counts["cached_tokens"], counts["reasoning_tokens"]
        self._usd, self._estimated = None if usd is None else Decimal(usd), estimated

    def read(self, uncounted: Iterable[Message]) -> Usage:
        """Give the totals with the `uncounted` events added, which are not kept."""
        self._price()
        both = copy.copy(self)
        both._unpriced = []
        for event in uncounted:
            both.add(event)
        both._price()
        usd = None if both._usd is None else float(both._usd)
        tokens = both._input, both._output, both._input + both._output
        return Usage(both.calls, *tokens, usd, both._estimated, both._cached, both._reasoning)
