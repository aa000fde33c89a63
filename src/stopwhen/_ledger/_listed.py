"""Prices as genai-prices lists them. We keep no table of our own."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Iterator
from decimal import Decimal
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from .._compat import RequestUsage
from ._usage import Bill, bill_of

MILLION = Decimal(1_000_000)
_LONGEST_NAME = 256
#: As in "amazon.nova-pro-v1:0" and "us.anthropic.claude-sonnet-4-6".
_BEDROCK_ID = re.compile(r"[a-z][a-z\d-]*\.[a-z]")
#: For each API, the provider that defined it, and genai-prices' name for it there.
_HOMES = {
    "chat": ("openai", "chat"),
    "responses": ("openai", "responses"),
    "anthropic": ("anthropic", "default"),
    "gemini": ("google", "default"),
    "bedrock": ("aws", "default"),
}


def has_genai_prices() -> bool:
    return find_spec("genai_prices") is not None


def spellings(model: str) -> Iterator[tuple[str | None, str]]:
    """(provider, name) for "gpt-4o", "openai:gpt-4o", "openai/gpt-4o" and "openrouter/openai/gpt-4o"."""
    model = model.strip().lower()[:_LONGEST_NAME]
    yield None, model
    for separator in re.finditer("[:/]", model):
        yield model[: separator.start()], model[separator.end() :]


@functools.lru_cache(maxsize=1024)
def listed_price(model: str, url: str | None = None, provider: str | None = None) -> Listed | None:
    """One model costs different amounts at different hosts, so whatever names its provider comes first."""
    if not has_genai_prices():
        return None
    import genai_prices

    (_, whole), *split = spellings(model)
    names = [whole, *(name for _, name in split)]
    attempts = [(name, {"provider_api_url": url}) for name in names if url]
    attempts += [(whole, {"provider_id": provider})] if provider else []
    attempts += [(name, {"provider_id": prefix or ""}) for prefix, name in split]
    attempts += [(name, {"provider_id": "aws"}) for name in names if _BEDROCK_ID.match(name)]
    attempts += [(name, {}) for name in names]
    for name, where in attempts:
        with contextlib.suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1000, output_tokens=1000), name, **where)  # type: ignore[call-overload]
            if found.total_price > 0:  # an entry without prices is no known price
                return Listed(found.provider.id, name)
    return None


class Listed:
    def __init__(self, provider: str, name: str) -> None:
        self._provider, self._name = provider, name
        self._rates: tuple[int, tuple[Decimal, Decimal] | None] = -1, None

    def __call__(self, usage: RequestUsage) -> Decimal:
        prompt, completion, bill = usage.prompt_tokens, usage.completion_tokens, bill_of(usage)
        if bill is None or not (bill.raw or bill.units or bill.context):
            if rates := self._flat_rates():
                return (prompt * rates[0] + completion * rates[1]) / MILLION
            return self._cost(prompt, completion)
        try:
            return self._cost(prompt, completion, self._units(bill), bill.context)
        except ValueError:  # details that contradict the totals
            return self._cost(prompt, completion, None, bill.context)

    def _cost(self, prompt: int, completion: int, units: Any = None, context: Any = None) -> Decimal:
        import genai_prices

        usage = SimpleNamespace(**{**(units or {}), "input_tokens": prompt, "output_tokens": completion})
        return genai_prices.calc_price(usage, self._name, provider_id=self._provider, price_context=context).total_price

    def _flat_rates(self) -> tuple[Decimal, Decimal] | None:
        """A lookup costs more than a Redis round trip. Without tiers or fees, one a minute follows price changes."""
        minute, huge = int(time.time() // 60), 10**8
        if self._rates[0] != minute:
            rates = self._cost(1, 0) * MILLION, self._cost(0, 1) * MILLION
            self._rates = minute, rates if self._cost(huge, huge) == huge * sum(rates) / MILLION else None
        return self._rates[1]

    def _units(self, bill: Bill) -> dict[str, Any]:
        """As genai-prices reads this provider's usage, or else that of the API's own provider."""
        import genai_prices

        if bill.api is not None and bill.raw:
            home, flavor = _HOMES[bill.api]
            response = {"usage": bill.raw, "usageMetadata": bill.raw}
            for provider, name in ((self._provider, bill.api), (home, flavor)):
                with contextlib.suppress(LookupError, ValueError):
                    found = genai_prices.extract_usage(response, provider_id=provider, api_flavor=name)
                    searches = {unit: count for unit, count in bill.units.items() if unit.endswith("searches")}
                    return {**searches, **vars(found.usage)}
        return dict(bill.units)
