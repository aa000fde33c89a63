"""Find the verdict that a message concludes with, in its prose or in its typed fields."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._wording import UNSPACED
from ._places import OPPOSITE, VERDICT_LABEL, WORD, Place
from ._replies import parsed, prose_of, without_markup

_APPROVAL = r"\b(?:approved?|accept(?:ed)?|pass(?:ed)?|lgtm)\b|通过|批准|合格"
_REJECTION = (
    r"\b(?:reject(?:ed)?|denied|declined|fail(?:ed)?|blocked|incomplete|hold|(?:please )?revise(?: and resubmit)?"
    r"|request[ _]changes|changes[ _](?:requested|required)|needs[ _](?:more[ _])?(?:changes|work|revisions?)"
    r"|pending(?! \w)|in[ _]progress|not[ _]started)\b|驳回|拒绝|打回|需要?修改|进行中"
)
#: These end the talk whatever its outcome, so a rejection does not contradict them.
_ENDING = re.compile(r"\b(?:terminate|stop|exit|quit|end)\b|结束|终止", re.IGNORECASE)
_SPACE_FOR_A_COMMA = re.compile(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")
_VERDICT_FIELD = re.compile(VERDICT_LABEL)
_OTHERS_FIELD = re.compile(
    r"prev|prior|old\b|expected|example|default|const|properties|options|history|(?:on|if|when)_|上一|示例"
)


class _Conclusion(NamedTuple):
    at: int
    #: For the keyword, or against it.
    gives: bool


class VerdictFinder:
    def __init__(self, words: Sequence[str], ignore_case: bool) -> None:
        self._keywords = [_Keyword(word, ignore_case) for word in words]

    def find(self, text: str, typed: str | None = None) -> str | None:
        """Give the word that is the verdict of a message with this `text` and, as JSON, these `typed` fields."""
        given = {}
        for keyword in self._keywords:
            if keyword.may_be_in(text) or (typed and keyword.may_be_in(typed)):
                conclusion = keyword.in_fields(parsed(typed or "")) or keyword.in_reply(text)
                if conclusion and conclusion.gives:
                    given[keyword.word] = conclusion.at
        return max(given, key=given.__getitem__, default=None)


class _Keyword:
    def __init__(self, word: str, ignore_case: bool) -> None:
        self.word = word
        # Emphasis may come between its parts, as in "**RESULT:** PASS".
        parts = (r"\s{1,4}" if part.isspace() else re.escape(part) for part in re.findall(r"\w+|\s+|.", word))
        self._pattern = re.compile("[*_`]{0,6}".join(parts), re.IGNORECASE if ignore_case else 0)
        self._ends_talk = bool(_ENDING.search(word))
        is_rejection = re.search(_REJECTION, word, re.IGNORECASE)
        opposite = r"(?-i:\bCONTINUE\b)" if self._ends_talk else _APPROVAL if is_rejection else _REJECTION
        # Next to Chinese, \b does not see where an English word ends.
        self._opposite = re.compile(opposite, re.IGNORECASE | re.ASCII)
        #: A word such as DONE, which is as often said of one step.
        self._tells_of_progress = not (self._ends_talk or is_rejection or re.search(_APPROVAL, word, re.IGNORECASE))

    def may_be_in(self, text: str) -> bool:
        return bool(self._pattern.search(text)) or (not self.word.isascii() and "\\u" in text)  # JSON's escapes

    def in_reply(self, reply: str) -> _Conclusion | None:
        """Give the last statement that stands as a verdict, or that denies the word."""
        prose = _SPACE_FOR_A_COMMA.sub("，", prose_of(re.sub(f"[{WORD}{OPPOSITE}]", "", reply), self._as_line))
        text = without_markup(self._opposite.sub(OPPOSITE, self._pattern.sub(WORD, prose)))
        for at in reversed([found.start() for found in re.finditer(f"[{WORD}{OPPOSITE}]", text)]):
            place, is_keyword = Place(text, at), text[at] == WORD
            if place.is_verdict():
                is_void = place.is_taken_back() or (self._tells_of_progress and place.is_before_more_work())
                return _Conclusion(at, is_keyword and not is_void)
            if is_keyword and place.is_denied():
                return _Conclusion(at, gives=False)
        return None

    def in_fields(self, fields: object) -> _Conclusion | None:
        """Give what the foremost fields agree on: those named like a verdict before others, and outer before inner."""
        said: dict[tuple[bool, int], list[bool]] = {}
        for name, value, depth in _fields_in(fields):
            is_named_so = bool(_VERDICT_FIELD.fullmatch(name.lower().replace("_", " "))) and not self._ends_talk
            if isinstance(value, bool):
                is_named_so, gives = True, self._in_flag(name, value)
            else:
                conclusion = self.in_reply(value)
                gives = conclusion.gives if conclusion else False if is_named_so else None
            if gives is not None:
                said.setdefault((is_named_so, -depth), []).append(gives)
        return _Conclusion(0, all(said[max(said)])) if said else None

    def _in_flag(self, name: str, value: bool) -> bool | None:
        name = re.sub("^(?:is_|是否)", "", name)
        if self._pattern.fullmatch(name):
            return value
        return False if not value and re.fullmatch(_APPROVAL, name) and not self._ends_talk else None

    def _as_line(self, fields: object) -> str:
        conclusion = self.in_fields(fields)
        return "." if conclusion is None else WORD if conclusion.gives else OPPOSITE


def _fields_in(value: object) -> Iterator[tuple[str, str | bool, int]]:
    """Yield each text or flag with its name and its depth. What is in a list is about one item, and is left out."""
    pending = [("", value, 0)]
    while pending:
        name, value, depth = pending.pop()
        if isinstance(value, dict):
            pending += [(key, inner, depth + 1) for key, inner in value.items() if not _OTHERS_FIELD.match(key.lower())]
        elif isinstance(value, str | bool):
            yield name, value, depth
