"""Tokens that no provider has counted. The estimate errs high, so that a limit errs toward holding."""

from __future__ import annotations

import math
import re

#: About one token each: a short word or part of a long one, a digit, a run of blanks or signs, any other character.
_PIECES = re.compile(
    r" ?[A-Z]?[a-z]{1,6}| ?[A-Z]{1,3}|\s{1,8}|[!-/:-@[-`{-~]{1,2}| ?[\x80-\u07ff]{1,2}|.",
    re.DOTALL,
)
#: Small vocabularies spend more than one token on a Chinese character or an emoji.
_WIDE = re.compile(r"[^\x00-\u07ff]")
_EXTRA_PER_WIDE = 0.3
_SAMPLE = 20_000
#: An image, a sound or a file, whose data says little of its tokens.
_ATTACHMENT_TOKENS = 1600
_ENCODED = re.compile(r"(?:data:[^,]{0,100},)?[A-Za-z\d+/_-]{500}")


def tokens_in_text(text: str) -> int:
    """A long text is judged by ten samples."""
    if len(text) <= _SAMPLE:
        return _PIECES.subn("", text)[1] + math.ceil(_WIDE.subn("", text)[1] * _EXTRA_PER_WIDE)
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
