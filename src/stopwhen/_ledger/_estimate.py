"""Tokens that no provider has counted. The estimate errs high, so that a limit errs toward holding."""

from __future__ import annotations

import math
import re

#: What a token is worth of each kind of piece, fitted to lie a little above common tokenizers.
_PIECES = re.compile(r" ?[A-Z]?[a-z]{1,7}| ?[A-Z]{1,3}|\d{1,2}|\s{1,8}|[!-~]{1,2}(?<![A-Za-z\d])|.", re.DOTALL)
_SAMPLE = 20_000
#: An image, a sound or a file, whose data says little of its tokens.
_ATTACHMENT_TOKENS = 1600
_ENCODED = re.compile(r"(?:data:[^,]{0,100},)?[A-Za-z\d+/_-]{500}")


def tokens_in_text(text: str) -> int:
    """A long text is judged by ten samples."""
    if len(text) <= _SAMPLE:
        return _PIECES.subn("", text)[1]
    step, size = len(text) // 10, _SAMPLE // 10
    sample = "".join(text[start : start + size] for start in range(0, step * 10, step))
    return math.ceil(tokens_in_text(sample) * len(text) / len(sample))


def tokens_in_request(request: object) -> int:
    """Of parsed JSON. Its keys stand for the tokens that frame each message and tool."""
    total, pending = 0, [request]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            total += len(value)
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, str):
            total += _ATTACHMENT_TOKENS if _ENCODED.match(value) else tokens_in_text(value)
    return total
