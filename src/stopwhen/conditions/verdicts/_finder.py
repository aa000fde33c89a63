"""Find the verdict that a message concludes with, in its prose or in its typed fields."""

import re
from collections.abc import Iterator, Sequence

from .._wording import UNSPACED
from ._blocks import Block, parsed, split
from ._cues import APPROVAL, CONTEXT, NEGATION, REJECTION, Statement, statement

_LETTER = f"[^\\W_{UNSPACED}]"
_MARKUP = r"(?:[*_`]|</?(?:b|i|em|strong|code)>){0,6}"
#: These end the talk whatever its outcome, so a rejection does not contradict them.
_ENDING = re.compile(r"\b(?:terminate|stop|exit|quit|end)\b|结束|终止", re.IGNORECASE)
_STATED_VERDICT = re.compile(r"(?:verdict|decision|overall (?:status|result)|结论)[*_]{0,2}[:：]\s*(.+)", re.IGNORECASE)

#: Names of fields that hold a verdict, weakest first.
_VERDICT_FIELDS = [
    re.compile(r"(?:verdict|decision|status|state|result|outcome|action|answer|vote|结论|结果|状态)$"),
    re.compile(
        r"^(?:review ?)?(?:verdict|decision|recommendation|conclusion|judge?ment)$"
        r"|^(?:审核|评审)?(?:结论|决定)$|^(?:审核|评审)结果$"
    ),
    re.compile(
        r"^(?:final|overall) ?(?:verdict|decision|recommendation|status|result)$"
        r"|^overall$|^(?:最终|总体)(?:结论|结果|决定)$"
    ),
]
_NO_VERDICT_FIELD = re.compile(
    r"^(?:enum|const|default|properties|\$defs|options|choices|history|format|template)$"
    r"|^(?:prev|prior|earlier|old\b|expected|example|allowed|possible|if\b|on\b|上一?[轮次]|示例)|schema$"
)
_UNFINISHED = re.compile(r"pending|progress|running|continue|hold|waiting|needs|待|进行中", re.IGNORECASE)


class VerdictFinder:
    def __init__(self, words: Sequence[str], ignore_case: bool) -> None:
        self._keywords = [_Keyword(word, ignore_case) for word in words]

    def find(self, text: str, typed: str | None = None) -> str | None:
        """The word given as the verdict of a message with this `text` and, as JSON, these `typed` fields."""
        present = [k for k in self._keywords if k.may_be_in(text) or (typed and k.may_be_in(typed))]
        if not present:
            return None
        prose, blocks = split(text)
        fields = parsed(typed) if typed else None
        found = None
        for keyword in present:
            said = keyword.in_fields(fields) or keyword.in_reply(prose, blocks)
            if said and said.gives:
                if said.concludes:
                    return keyword.word
                found = found or keyword.word
        return found


class _Keyword:
    def __init__(self, word: str, ignore_case: bool) -> None:
        self.word = word
        flags = re.IGNORECASE if ignore_case else 0
        phrase = _with_markup(word)
        before = f"(?<!{_LETTER})(?<!{_LETTER}[-_/])" if re.match(_LETTER, word[0]) else ""
        after = f"(?![-_./]?{_LETTER})" if re.match(_LETTER, word[-1]) else ""
        self._anywhere = re.compile(phrase, flags)
        self._whole = re.compile(before + phrase + after, flags)
        self._ends_talk = bool(_ENDING.search(word))
        if self._ends_talk:
            alike, opposite = phrase, r"\bcontinue\b(?-i:(?<=CONTINUE))"
        elif re.search(REJECTION, word, re.IGNORECASE):
            alike, opposite = REJECTION, APPROVAL
        else:
            alike, opposite = APPROVAL, REJECTION
        # Next to Chinese, \b does not see where an English word ends.
        self._alike = re.compile(f"{phrase}|{alike}", re.IGNORECASE | re.ASCII)
        self._opposite = re.compile(rf"(?:{NEGATION}{phrase}|{opposite})(?![-./]?[a-z])", re.IGNORECASE | re.ASCII)

    def may_be_in(self, text: str) -> bool:
        return bool(self._anywhere.search(text)) or (not self.word.isascii() and "\\u" in text)  # JSON's escapes

    def in_reply(self, prose: str, blocks: Sequence[Block] = ()) -> Statement | None:
        """The last conclusion. Without one, the last statement, but a passed item does not outweigh a failed one."""
        said = [s for match in self._whole.finditer(prose) if (s := statement(prose, *match.span(), gives=True))]
        for block in blocks:
            inner = self.in_fields(block.value)
            if inner and (inner.concludes or not isinstance(block.value, str)):
                said.append(inner._replace(at=block.at))
        if said or len(prose) <= CONTEXT:
            said += [s for m in self._opposite.finditer(prose) if (s := statement(prose, *m.span(), gives=False))]
        last = max(said, key=lambda s: (s.concludes, s.at, s.gives), default=None)
        if last and last.item:
            other = _STATED_VERDICT.search(prose, last.at)
            if other and not self._ends_talk and not self._alike.search(other[1]):
                return Statement(other.start(), gives=False, concludes=True)
            return next((s for s in said if not s.gives), last)
        return last

    def in_fields(self, value: object) -> Statement | None:
        """What the foremost fields agree on: verdict fields before others, outer before inner, lists last."""
        if isinstance(value, str):
            return self.in_reply(split(value)[0])
        best: tuple[bool, bool, int, int] | None = None
        gives = False
        for key, leaf, depth, listed in _leaves(value):
            name = key.lower().replace("_", " ")
            weight = max((n for n, field in enumerate(_VERDICT_FIELDS, 1) if field.search(name)), default=0)
            if isinstance(leaf, bool):
                weight, says = 2, self._in_flag(key, leaf)
            else:
                says = self._in_field(leaf, weight, nested=listed or depth > 2)
            rank = (not listed, weight > 0, -depth, weight)
            if says is not None and (best is None or rank >= best):
                gives = says and (gives or rank != best)
                best = rank
        return None if best is None else Statement(0, gives, concludes=best[0] and best[3] > 1)

    def _in_flag(self, key: str, value: bool) -> bool | None:
        key = re.sub(r"^(?:is_|是否)", "", key)
        if self._anywhere.fullmatch(key):
            return value
        return False if (self._opposite if value else self._alike).fullmatch(key) else None

    def _in_field(self, text: str, weight: int, *, nested: bool) -> bool | None:
        if (said := self.in_fields(text)) and (said.gives or said.concludes or weight):
            return said.gives
        if not weight or self._alike.fullmatch(text) or self.word.endswith(text):
            return None
        if self._ends_talk:
            return False if text.lower() == "continue" else None
        return False if weight > 1 or nested or _UNFINISHED.search(text) else None


def _with_markup(word: str) -> str:
    """A pattern for `word` that allows emphasis between its parts."""
    first, *others = re.findall(rf"\s*(?:(?:{_LETTER}|_)+|\S)", word)
    pattern: str = re.escape(first)
    for part in others:
        gap = rf"(?:{re.escape(part[: -len(part.lstrip())])}|[ \t\xa0]{{1,4}}){_MARKUP}" if part[0].isspace() else ""
        pattern += _MARKUP + gap + re.escape(part.lstrip())
    return pattern


def _leaves(value: object) -> Iterator[tuple[str, str | bool, int, bool]]:
    """Each text or flag with its key, its depth and whether it is in a list."""
    stack = [("", value, 0, False)]
    while stack:
        key, value, depth, listed = stack.pop()
        if isinstance(value, dict):
            stack += [
                (name, inner, depth + 1, listed)
                for name, inner in value.items()
                if not _NO_VERDICT_FIELD.search(name.lower().replace("_", " "))
            ]
        elif isinstance(value, list):
            stack += [(key[:CONTEXT], inner, depth + 1, True) for inner in value]
        elif isinstance(value, str | bool):
            yield key, value, depth, listed
