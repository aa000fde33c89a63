"""Split a reply into its prose and the blocks that may hold a verdict: JSON, and fences of one line."""

import json
import re
from typing import NamedTuple

from ._cues import CONTEXT, is_presented

_THINK_TAG = re.compile(r"(?<!`)<(/?)think(?:ing)?>", re.IGNORECASE)
_FENCE = re.compile(r"[ \t>]*(?:[-*+] |\d+[.)] )?(`{3,}(?=[^`]*$)|~{3,}(?=[^~]*$))(.*)")

_PLAIN = {"", "text", "txt", "plain", "plaintext", "markdown", "md", "json", "yaml"}
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_JSON_TOKEN = re.compile(r'\\.|["{}\[\]]')


class Block(NamedTuple):
    #: Its place in the prose.
    at: int
    value: object
    fenced: bool


def split(text: str) -> tuple[str, list[Block]]:
    """The prose, with a full stop for each block, and the blocks that the speaker presents as its own."""
    kept: list[str] = []
    blocks: list[Block] = []
    size = 0
    for prose, code in _fences(_without_thoughts(text)):
        pieces = _objects(prose)
        for index, (piece, value) in enumerate(pieces, 1):
            kept.append(piece)
            size += len(piece)
            fenced = index == len(pieces)
            if fenced and code is None:
                continue
            if fenced and code:
                value = parsed(code) or (code if "\n" not in code and code[0] not in "{[" else None)
            if value is not None:
                blocks.append(Block(size, value, fenced))
            kept.append(".\n")
            size += 2
    prose = "".join(kept)
    return prose, [block for block in blocks if is_presented(prose, block.at, fenced=block.fenced)]


def parsed(text: str) -> object:
    """The value of JSON text, or None."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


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


def _fences(text: str) -> list[tuple[str, str | None]]:
    """Each stretch of prose with the content of the fence after it, which is empty for source code."""
    found: list[tuple[str, str | None]] = []
    prose: list[str] = []
    code: list[str] = []
    fence = None
    for line in text.splitlines():
        if fence is None:
            fence = _FENCE.match(line[:CONTEXT])
            prose.append("" if fence else line)
        elif line.rstrip().endswith(fence[1]):  # models often close a block on its last line of code
            code.append(line.rstrip().removesuffix(fence[1]))
            found.append(("\n".join(prose), "\n".join(code).strip() if fence[2].strip().lower() in _PLAIN else ""))
            prose, code, fence = [], [], None
        else:
            code.append(line)
    return [*found, ("\n".join(prose), None)]


def _objects(text: str) -> list[tuple[str, object]]:
    """Each stretch of text with the JSON after it. Brackets are matched first, so that nothing is parsed twice."""
    found: list[tuple[str, object]] = []
    kept = end = 0
    while start := _JSON_START.search(text, end):
        depth, quoted, end = 0, False, len(text)
        for token in _JSON_TOKEN.finditer(text, start.start()):
            if token[0] == '"':
                quoted = not quoted
            elif not quoted:
                depth += (token[0] in "{[") - (token[0] in "}]")
                if not depth:
                    end = token.end()
                    break
        if (value := parsed(text[start.start() : end])) is not None:
            found.append((text[kept : start.start()], value))
            kept = end
    return [*found, (text[kept:], None)]
