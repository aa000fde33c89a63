"""Token counts as clients really report them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._compat import RequestUsage

_PRICE_VARIANTS = ("service_tier", "speed", "route")


@dataclass
class Bill:
    """What is known of a call beyond its two counts."""

    estimated: bool = False
    #: Parts of the counts and further things billed, by genai-prices' names, such as `cache_read_tokens`.
    units: Mapping[str, int] = field(default_factory=dict)
    #: What selects a variant of the price, such as `service_tier`.
    context: Mapping[str, str] = field(default_factory=dict)
    #: Who served it, by the address and by the framework's word.
    url: str | None = None
    provider: str | None = None
    #: The model that was asked for, and the framework's name for it. The response may give another.
    requested: str | None = None
    named: str | None = None
    #: Whether the user has told the framework to price by that provider.
    is_provider_chosen: bool = False
    #: The provider's own account of the usage, and its API.
    raw: Mapping[str, Any] | None = None
    api: str | None = None
    #: Whether it is a call such as an embedding's or an image's.
    has_no_reply: bool = False
    #: The dollars that the provider says it has charged.
    usd: float | None = None
    #: The parts of the counts that have a price of their own, such as an advisor's turn, each with its model.
    steps: Sequence[tuple[str | None, RequestUsage]] = ()


def detailed(prompt: Any, completion: Any, total: Any = None, /, **details: Any) -> RequestUsage:
    """Make a usage from a framework's figures, with the fields of a `Bill` as its `details`.

    What the `total` has over the two counts is output, since some providers' reasoning shows only there.
    """
    prompt, completion = whole(prompt), whole(completion)
    if prompt and total:
        completion = max(completion, whole(total) - prompt)
    units = {unit: whole(count) for unit, count in details.pop("units", {}).items() if count}
    given = details.pop("context", {})
    context = {key: given[key] for key in _PRICE_VARIANTS if isinstance(given.get(key), str)}
    has_detail = units or context or any(details.values()) or details.get("usd") == 0
    return billed(prompt, completion, Bill(units=units, context=context, **details) if has_detail else None)


def billed(prompt: int, completion: int, bill: Bill | None) -> RequestUsage:
    """Make a usage that carries a bill. AutoGen's class has no such field, so its comparisons and dumps ignore it."""
    usage = RequestUsage(prompt, completion)
    if bill is not None:
        vars(usage)["_stopwhen_bill"] = bill
    return usage


def bill_of(usage: RequestUsage) -> Bill | None:
    return getattr(usage, "_stopwhen_bill", None)


def units_of(usage: RequestUsage, unit: str) -> int:
    """Count a unit, such as `cache_read_tokens`, over all the steps of a call."""
    bill = bill_of(usage) or Bill()
    return bill.units.get(unit, 0) + sum(units_of(step, unit) for _, step in bill.steps)


def is_estimated(usage: RequestUsage) -> bool:
    bill = bill_of(usage)
    return bill is not None and bill.estimated


def cleaned(usage: RequestUsage) -> RequestUsage:
    """Give `usage` in whole numbers from 0. What is no such count, as None or a negative, is 0: it refunds nothing."""
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    if type(prompt) is int and type(completion) is int and prompt >= 0 and completion >= 0:
        return usage
    return billed(whole(prompt), whole(completion), bill_of(usage))


def whole(count: Any) -> int:
    if type(count) is int and count >= 0:
        return count
    try:
        return max(0, math.ceil(float(count)))
    except (TypeError, ValueError, OverflowError):
        return 0
