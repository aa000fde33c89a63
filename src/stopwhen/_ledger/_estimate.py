"""Estimate tokens that no provider has counted. The estimate errs high, so that a limit errs toward holding."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

#: About one token each: a short word or part of a long one, a digit, a run of blanks or signs, any other character.
_PIECES = re.compile(
    r" ?[A-Z]?[a-z]{1,6}| ?[A-Z]{1,3}|\s{1,8}|[!-/:-@[-`{-~]{1,2}| ?[\x80-\u07ff]{1,2}|.",
    re.DOTALL,
)
#: Small vocabularies spend more than one token on a Chinese character or an emoji.
_WIDE = re.compile(r"[^\x00-\u07ff]")
_EXTRA_PER_WIDE = 0.3
_SAMPLE = 20_000
#: The tokens assumed for an image, a sound or a file, whose data says little of its tokens.
ATTACHMENT_TOKENS = 1600
_DATA = {"data", "bytes", "file_data", "result", "audio"}
#: These hold a model's earlier reasoning or a search's results, encrypted, at about so many characters for a token.
_OPAQUE = {"signature", "thoughtSignature", "thought_signature", "encrypted_content", "encrypted_index"}
_CHARACTERS_PER_OPAQUE_TOKEN = 5
_LINKS = {"image_url", "document_url", "file_url", "file_id", "file_uri", "fileUri"}
_ENCODED = re.compile(r"[A-Za-z\d+/_-]{500}")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def tokens_in_text(text: str) -> int:
    """Estimate the tokens of a text. A long one is judged by fifty samples."""
    if len(text) <= _SAMPLE:
        return _PIECES.subn("", text)[1] + math.ceil(_WIDE.subn("", text)[1] * _EXTRA_PER_WIDE)
    step, size = len(text) // 50, _SAMPLE // 50
    sample = "".join(text[start : start + size] for start in range(0, step * 50, step))
    return math.ceil(tokens_in_text(sample) * len(text) / len(sample))


def parts_of(request: object) -> Iterator[str | int]:
    """Yield the keys and values of parsed JSON as text. For what is no text, such as a file, yield its tokens."""
    pending: list[tuple[str, object]] = [("", request)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, str):
            yield _as_text_or_tokens(key, value)
        elif isinstance(value, dict):
            yield from value
            if value.get("type") == "url" or isinstance(value.get("image_url"), dict):  # a linked image
                yield ATTACHMENT_TOKENS
            else:
                pending += value.items()
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        elif value is not None:
            yield str(value)


def _as_text_or_tokens(key: str, value: str) -> str | int:
    if key in _OPAQUE:
        return len(value) // _CHARACTERS_PER_OPAQUE_TOKEN
    # A data URL in a message's text is read as text.
    is_file = key.endswith(("url", "data")) and _DATA_URL.match(value)
    return ATTACHMENT_TOKENS if key in _LINKS or is_file or (key in _DATA and _ENCODED.match(value)) else value


def tokens_in_request(request: object) -> int:
    """Estimate a request's input. Its keys stand for the tokens that frame each message and tool."""
    return sum(part if isinstance(part, int) else tokens_in_text(part) for part in parts_of(request))
