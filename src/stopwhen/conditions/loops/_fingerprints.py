"""Reduce calls and results to numbers that are equal when nothing of substance differs, in any process."""

import contextlib
import json
import re
from collections.abc import Collection
from zlib import crc32

#: The characters at each end of a text that are read closely.
_END = 8_000
#: Between the ends, a checksum covers up to this many pieces, evenly spread.
_PIECES, _PIECE = 256, 65_536

_CODE_BLOCK = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)
_TOKEN = re.compile(r"\w+|[<>]=?|[!=]=")

_NUMBER = r"\d+(?:[.,]\d+)?(?:e-\d+)?"
_UNIT = r"(?:[nuµμm]?s|(?:nano|micro|milli|m)?sec(?:ond)?s?|min(?:ute)?s?|hours?|hrs?|it/s|[kmg]i?b/s)(?![a-z])"
_ASSIGNED = r"""\\?["']?\s?[:=]?\s?\\?["']?"""
_STARTING_WITH_A_DIGIT = [
    rf"(?:\d+[hm] ?){{0,2}}{_NUMBER} ?(?:{_UNIT}|毫?秒|分钟)(?! (?:remaining|left|to go))",  # 0.12s, 1m 3s, 15 ms
    r"\d{4}[-/]\d\d[-/]\d\d[t ](?!00:00:00(?!\.\d*[1-9]))\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?",
    r"\d\d?:\d\d:\d\d(?:[.,]\d+)?|\d\d:\d\d<(?:\d\d:\d\d|\?)",  # a time of day; a progress bar's times
    r"(?:(?<=\[)|(?<=\bat ))1[5-9]\d{8}(?:\d{3}|\.\d+)?\b",  # seconds since 1970, where no count would stand
    r"0x[0-9a-f]{6,16}\b",
]
_STARTING_WITH_A_NAME = [
    rf"(?:elapsed|duration|latency|took|time(?:stamp)?|\bts|_at)(?:_?(?:[nm]?s|sec(?:ond)?s?))?{_ASSIGNED}"
    rf"{_NUMBER}(?![\d:/-]|\.\d| ?%|[hm] ?\d)",
    rf"(?:request|req|trace|span|correlation|\bray)[-_ ]?id{_ASSIGNED}[\w-]+",
    r"time\(\d{4}(?:, \d+){4,6}|tmp/tmp\w{8}\b",  # a datetime's repr; a temporary file
    r"\b(?:req|chatcmpl)[-_](?=[a-z]*\d)\w{6,}",
]
# The lookaheads only save time.
_VOLATILE = re.compile(
    rf"(?=\d)(?:(?<![a-z\d.])|(?<=\dt))(?:{'|'.join(_STARTING_WITH_A_DIGIT)})"
    rf"|(?=el|du|la|t[imors]|_a|r[ea]|sp|c[oh])(?:{'|'.join(_STARTING_WITH_A_NAME)})",
    re.IGNORECASE,
)
_UUID = re.compile(r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b", re.IGNORECASE)
_FAILURE = re.compile(r"error|fail|exception|denied|time[d ]*out|unavailable|request", re.IGNORECASE)
_ERROR = re.compile(r"error(?!s)|traceback|exception|invalid|not found|could not|no such", re.IGNORECASE)
_ERROR_WITHIN = 120
_AT_WORK = "running|pending|queued|in[ _-]?progress|(?:process|wait|start|build|creat|deploy|provision)ing"
#: As a status, and not as in "running the tests" or "no pending orders".
_PENDING = re.compile(
    rf"\b(?:still|is|are|currently) (?:{_AT_WORK})\b"
    rf"|(?<!\bnot )(?<!\b0 )(?<!already )(?:{_AT_WORK})\b(?!\?| (?!for )[a-z])"
    r"|\bnot (?:yet )?(?:ready|finished|complete|done)\b|\b(?:done|ready|finished)\W{1,4}false"
    r"|进行中|处理中|运行中|排队|等待",
    re.IGNORECASE,
)
#: An `error` field that is empty, as a job's status often has.
_NO_ERROR = re.compile(r"""error\w*["']?\s?[:=]\s?(?:null|none|false|""|'')""", re.IGNORECASE)
_LONGEST_STATUS = 1000


def checksum(text: str, start: int = 0) -> int:
    return crc32(text.encode("utf-8", "surrogatepass"), start)


def abridged(text: str) -> tuple[str, int]:
    """Give the two ends of a long text, and a checksum of the rest. A short text gives itself and 0."""
    if len(text) <= 2 * _END:
        return text, 0
    # At line ends, so that a longer duration near the start does not shift the middle.
    start = text.rfind("\n", _END // 2, _END) + 1 or _END
    end = text.find("\n", -_END, -_END // 2) + 1 or len(text) - _END
    rest = end - start
    for position in range(start, end, max(_PIECE, rest // _PIECES)):
        rest = checksum(text[position : min(position + _PIECE, end)], rest)
    return f"{text[:start]}\n{text[end:]}", rest


def of_call(name: str, arguments: str, ignored: Collection[str] = ()) -> int:
    """Reduce a call, without regard to case, the order of JSON keys, or punctuation other than comparisons."""

    def without_ignored(fields: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in fields.items() if key not in ignored}

    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.dumps(json.loads(arguments, object_hook=without_ignored)) if ignored else arguments
    text, rest = abridged(arguments)
    with contextlib.suppress(ValueError, RecursionError):
        text = " ".join(_strings_in(json.loads(text)))
    return checksum(" ".join([name, *_TOKEN.findall(text.casefold())]), rest)


def _strings_in(value: object) -> list[str]:
    if isinstance(value, dict):
        value = sorted(value.items())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings_in(item)]
    return [value if isinstance(value, str) else repr(value).replace("-", "minus")]


def of_code_in(message: str) -> int | None:
    """Reduce the fenced code of a chat message, as if it were a call. Gives None if the message has none."""
    text, rest = abridged(message)
    blocks = _CODE_BLOCK.findall(text)
    return checksum(str(of_call("", "\n".join(blocks))), rest) if blocks else None


def of_result(content: str, *, failed: bool = False) -> int:
    """Reduce a result, without regard to durations, timestamps, memory addresses and request ids."""
    text, rest = abridged(content)
    text = _VOLATILE.sub("", text)
    if _UUID.search(text) and (failed or _FAILURE.search(text)):  # elsewhere it names what was found or made
        text = _UUID.sub("", text)
    return checksum(text.strip(), rest)


def tells_of_failure(content: str) -> bool:
    return bool(_ERROR.search(content, 0, _ERROR_WITHIN))


def tells_of_pending_work(content: str) -> bool:
    """Say whether a result is a short status which says that a job has yet to end."""
    is_status = len(content) <= _LONGEST_STATUS and not tells_of_failure(_NO_ERROR.sub("", content))
    return is_status and bool(_PENDING.search(content))


def of_image(image: object) -> int:
    """Reduce AutoGen's `Image`, or whatever stands for one in a message without AutoGen."""
    pixels = getattr(image, "image", None)
    return crc32(pixels.tobytes()) if pixels is not None else checksum(*abridged(str(image)))
