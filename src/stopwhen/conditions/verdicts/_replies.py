"""Reduce a reply to what its speaker says: without thoughts, code and markup."""

import json
import re
from collections.abc import Callable

_THINK_TAG = re.compile(r"(?<!`)<(/?)think(?:ing)?>", re.IGNORECASE)
_FENCE = re.compile(r"[ \t>]*(?:[-*+] |\d+[.)] )?(`{3,}(?=[^`]*$)|~{3,}(?=[^~]*$))(.*)")
_LANGUAGES_OF_TEXT = {"", "text", "txt", "plain", "plaintext", "markdown", "md", "json", "yaml"}
_JSON_START = re.compile(r'^[ \t]*(?=(?:\[\s*)?\{\s*")', re.MULTILINE)
_MARKUP = re.compile(r"[*`_\ufeff\u200b]|</?\w{1,20}>|(?<!\S):\w{1,20}:")


def prose_of(reply: str, say_fields: Callable[[object], str]) -> str:
    """Give a reply's own words. JSON becomes the line that `say_fields` makes of it, and a fenced line stays."""
    lines: list[str] = []
    code: list[str] = []
    fence = None
    for line in _without_thoughts(reply).splitlines():
        if fence is None:
            fence = _FENCE.match(line[:200])
            lines.append("" if fence else line)
        elif line.rstrip().endswith(fence[1]):  # models often close a block on its last line of code
            content = "\n".join([*code, line.rstrip().removesuffix(fence[1])]).strip()
            lines.append(_said_in(content, say_fields) if fence[2].strip().lower() in _LANGUAGES_OF_TEXT else ".")
            code, fence = [], None
        else:
            code.append(line)
    return _with_json_said("\n".join(lines), say_fields)


def without_markup(text: str) -> str:
    return _MARKUP.sub("", text).replace("’", "'").lower()


def parsed(text: str) -> object:
    """Give the value of JSON text, or None."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _said_in(fenced: str, say_fields: Callable[[object], str]) -> str:
    if isinstance(fields := parsed(fenced), dict | list):
        return say_fields(fields)
    return "." if "\n" in fenced else fenced


def _with_json_said(prose: str, say_fields: Callable[[object], str]) -> str:
    """Replace the first JSON that begins a line."""
    if not (start := _JSON_START.search(prose)):
        return prose
    try:
        fields, end = json.JSONDecoder(strict=False).raw_decode(prose, start.end())
    except (ValueError, RecursionError):
        return prose
    return prose[: start.end()] + say_fields(fields) + prose[end:]


def _without_thoughts(text: str) -> str:
    kept: list[str] = []
    start: int | None = 0
    for tag in _THINK_TAG.finditer(text):
        if tag[1]:
            if start is not None:  # some chat templates open the block themselves
                kept.clear()
            start = tag.end()
        elif start is not None:
            kept.append(text[start : tag.start()])
            start = None
    return "\n".join(kept if start is None else [*kept, text[start:]])
