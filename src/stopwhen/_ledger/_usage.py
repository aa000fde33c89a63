"""Token counts as clients really report them."""

import math
from typing import Any

from .._compat import RequestUsage


def cleaned(usage: RequestUsage) -> RequestUsage:
    """`usage` in whole numbers from 0. What is no such count, as None or a negative, is 0: it refunds nothing."""
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    if type(prompt) is int and type(completion) is int and prompt >= 0 and completion >= 0:
        return usage
    return RequestUsage(_whole(prompt), _whole(completion))


def _whole(count: Any) -> int:
    try:
        return max(0, math.ceil(float(count)))
    except (TypeError, ValueError, OverflowError):
        return 0
