"""Token counts as clients really report them."""

import math
from dataclasses import dataclass
from typing import Any

from .._compat import RequestUsage


@dataclass(frozen=True)
class Bill:
    """What is known of a call beyond its two counts."""

    estimated: bool = False


def billed(prompt: int, completion: int, bill: Bill | None) -> RequestUsage:
    """AutoGen's class has no room for a bill, and its comparisons and dumps ignore the attribute."""
    usage = RequestUsage(prompt, completion)
    if bill is not None:
        vars(usage)["_stopwhen_bill"] = bill
    return usage


def bill_of(usage: RequestUsage) -> Bill | None:
    return getattr(usage, "_stopwhen_bill", None)


def is_estimated(usage: RequestUsage) -> bool:
    bill = bill_of(usage)
    return bill is not None and bill.estimated


def cleaned(usage: RequestUsage) -> RequestUsage:
    """`usage` in whole numbers from 0. What is no such count, as None or a negative, is 0: it refunds nothing."""
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    if type(prompt) is int and type(completion) is int and prompt >= 0 and completion >= 0:
        return usage
    return billed(whole(prompt), whole(completion), bill_of(usage))


def whole(count: Any) -> int:
    try:
        return max(0, math.ceil(float(count)))
    except (TypeError, ValueError, OverflowError):
        return 0
