"""Prices as genai-prices lists them. We keep no table of our own."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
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
_SEARCHES: dict[str | None, str] = {"web_search": "web_searches", "file_search": "storage_searches"}
_FEES = ("web_searches", "storage_searches", "generated_images", "code_containers")
#: These bill a grounded prompt once, however many searches it took.
_ONE_SEARCH_A_PROMPT = ("gemini-1", "gemini-2")
_NO_OVERLAP = {f"cache_{kind}_read_tokens": 0 for kind in ("audio", "image", "video")}
#: For each API, the provider that defined it, and genai-prices' name for it there.
_HOMES = {
    "chat": ("openai", "chat"),
    "responses": ("openai", "responses"),
    "anthropic": ("anthropic", "default"),
    "gemini": ("google", "default"),
    "bedrock": ("aws", "default"),
}
_TOTALS = {"prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "total_tokens"}
_TOTALS |= {"promptTokenCount", "candidatesTokenCount", "totalTokenCount", "inputTokens", "outputTokens", "totalTokens"}


def searches(calls: Iterable[tuple[str | None, str | None]]) -> Counter[str]:
    """Count the billed searches among the (tool, action) pairs that a provider has run. To open a page is free."""
    return Counter(_SEARCHES[tool] for tool, action in calls if tool in _SEARCHES and action in (None, "search"))


def fees_in(units: Mapping[str, Any]) -> dict[str, Any]:
    """Give those of the units that are billed apart from tokens."""
    return {unit: count for unit, count in units.items() if unit in _FEES}


def has_genai_prices() -> bool:
    return find_spec("genai_prices") is not None


def spellings(model: str) -> Iterator[tuple[str | None, str]]:
    """Yield each way to read a name such as "openai:gpt-4o" or "openrouter/openai/gpt-4o" as (provider, model)."""
    model = model.strip().lower()[:_LONGEST_NAME]
    yield None, model
    for separator in re.finditer("[:/]", model):
        yield model[: separator.start()], model[separator.end() :]


def edition() -> object:
    """Give a key that changes when the price list is updated. Whatever is derived from the list is cached by it."""
    module = sys.modules.get("genai_prices.data_snapshot")
    return module and (id(snapshot := module.get_snapshot()), snapshot.timestamp)


def listed_price(model: str, url: str | None = None, provider: str | None = None) -> Listed | None:
    return _listed_price(model, url, provider, edition())


@functools.lru_cache(maxsize=1024)
def _listed_price(model: str, url: str | None, provider: str | None, edition: object) -> Listed | None:
    """Look a model up. It costs different amounts at different hosts, so whatever names its provider comes first."""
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
    attempts += [(name, {"provider_id": "openai"}) for name in names if name.startswith("text-embedding-")]
    for name, where in attempts:
        with contextlib.suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1000, output_tokens=1000), name, **where)  # type: ignore[call-overload]
            if found.total_price > 0:  # an entry without prices is no known price
                return Listed(found.provider.id, name)
    return None


def _has_details(raw: Mapping[str, Any]) -> bool:
    """Whether the provider's usage has a count besides its totals."""
    values = (value for key, value in raw.items() if value and key not in _TOTALS and not isinstance(value, str))
    return any(not isinstance(value, dict) or _has_details(value) for value in values)


class Listed:
    """One model's listed price at one provider. Call it with a usage to get the dollars."""

    def __init__(self, provider: str, name: str) -> None:
        self._provider, self._name = provider, name
        self._flat_rates = functools.lru_cache(maxsize=8)(self._find_flat_rates)

    def __call__(self, usage: RequestUsage) -> Decimal:
        prompt, completion, bill = usage.prompt_tokens, usage.completion_tokens, bill_of(usage)
        context = bill.context if bill else {}
        if bill is not None and (bill.units or _has_details(bill.raw or {})):
            units = self._units(bill)
            if units.get("web_searches") and self._name.startswith(_ONE_SEARCH_A_PROMPT):
                units["web_searches"] = 1
            # Details may leave out how they overlap, or contradict the totals.
            for attempt in (units, _NO_OVERLAP | units, fees_in(units)):
                with contextlib.suppress(ValueError):
                    return self._cost(prompt, completion, attempt, context)
        if rates := self._flat_rates(int(time.time() // 60), *context.items()):
            return (prompt * rates[0] + completion * rates[1]) / MILLION
        return self._cost(prompt, completion, None, context)

    def has_price_for(self, fee: str) -> bool:
        return self._cost(0, 0, {fee: 1000}) > self._cost(0, 0)

    def _cost(self, prompt: int, completion: int, units: Any = None, context: Any = None) -> Decimal:
        import genai_prices

        usage = SimpleNamespace(**{**(units or {}), "input_tokens": prompt, "output_tokens": completion})
        return genai_prices.calc_price(usage, self._name, provider_id=self._provider, price_context=context).total_price

    def _find_flat_rates(self, minute: int, *context: tuple[str, str]) -> tuple[Decimal, Decimal] | None:
        """Give the rates of input and output per million tokens, or None if the price has tiers or fees.

        A lookup costs more than a Redis round trip, so the rates are cached by the `minute`, which follows price
        changes.
        """
        cost, huge = functools.partial(self._cost, context=dict(context)), 10**8
        rates = cost(1, 0) * MILLION, cost(0, 1) * MILLION
        return rates if cost(huge, huge) == huge * sum(rates) / MILLION else None

    def _units(self, bill: Bill) -> dict[str, Any]:
        """Give a bill's units, as genai-prices reads this provider's usage, or else that of the API's own provider."""
        import genai_prices

        if bill.api is not None and bill.raw:
            home, flavor = _HOMES[bill.api]
            response = {"usage": bill.raw, "usageMetadata": bill.raw}
            for provider, name in ((self._provider, bill.api), (home, flavor)):
                with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                    found = genai_prices.extract_usage(response, provider_id=provider, api_flavor=name)
                    return {**bill.units, **{unit: count for unit, count in vars(found.usage).items() if count}}
        return dict(bill.units)
