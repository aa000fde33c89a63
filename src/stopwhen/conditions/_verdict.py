"""Tell a verdict from a mention. Each occurrence is judged on a bounded context, so time is linear in the text."""

import re
from collections.abc import Sequence

from ._wording import UNSPACED

_CONTEXT = 200
_LETTER = f"[^\\W_{UNSPACED}]"

_THINK_TAG = re.compile(r"(?<!`)<(/?)think(?:ing)?>", re.IGNORECASE)
_FENCE = re.compile(r"[ \t>]*(?:[-*+] |\d+[.)] )?(`{3,}(?=[^`]*$)|~{3,}(?=[^~]*$))(.*)")

_SENTENCE_BREAK = re.compile(r"\.(?!\d)|[!?;。！？；…\n]")
_CLAUSE_BREAK = re.compile(r"[,:，：、—–|(（]|\s-+\s|\b(?:so|therefore|thus|hence)\b|所以|因此")
#: From the word to the end of its clause there may be only markup, emoji and a Chinese particle.
_CLAUSE_END = re.compile(
    r"[了啦]?(?:</?\w+>|:\w+:|[^\w\n/.,:;!?。，：；！？、—–|(（-]|_)*(?:$|[\n.,:;!?。，：；！？、—–|(（-])"
)
_FIRST_PERSON = re.compile(r"\b(?:i|we)(?: hereby| fully| gladly| happily| do| now)?\W*$")

_NOT_NOW = re.compile(
    r"\b(?:not|no|never|cannot|cant|dont|wont|nor|neither|unable|without|hardly|almost|nearly|partly|partially|half|yet"
    r"|or|will|would|could|should|might|may|maybe|must|shall|please|awaiting|pending|needs?|can (?:you|we|i)|you can)\b"
    r"|n['’]t\b|['’](?:ll|d)\b"
    r"|未|难以|部分|没|沒|不|无法|無法|是否|能否|(?<![已经])将|將|明天|稍后|我会|需要|必须|正在|预计|尽快|(?<![申邀])请|(?:[会要待才快能]|可以|准备|计划)\W*$"
)
_ASKS_FOR_THE_WORD = re.compile(
    r"(?:\b(?:says?|said|saying|reply|respond|write|type|output|print|return|send|with|word|keyword|for|than|of|from"
    r"|(?<!happy )(?<!glad )(?<!pleased )to)"
    r"(?:\s+(?:the|a|an|your|only|just|exactly|back|following|me|us))*|回复|回答|输出|说)[\s:：\"'`*_“‘「『\[<]*$"
    r"|(?<!final )(?<!my )\banswer\s+[\s\"'`*“‘]*$|\[ \]\W*$|[=]\s*[\"']?$"
)
_LABELS_THE_VERDICT = re.compile(
    r"(?:\b(?:my|final) (?:reply|output|word)[\s*]*[:：]|\b(?:decision|verdict) is to|\bi have to say:)\W*$"
)
_DENIED_BY_LABEL = re.compile(r"(?:\b(?:not|cannot|never)|n['’]t)(?:,[^,]*,)?[\s:,*_—–-]*$")
_CONDITION = re.compile(
    r"\b(?:if|when|once|unless|until|whether|as soon as|provided|assuming|before (?:i|we)|after you|and then)\b"
    r"|如果|若|一旦|只要"
)
_CONDITION_FOLLOWS = re.compile(
    r"\W*(?:(?:but )?(?:only )?(?:if|when|once|unless|until|after|provided|assuming|pending|as soon as|subject to)\b"
    r"|or\b|not yet|(?:no|false)\s*(?:,|\W*$)|如果|前提)"
)
_QUESTION = re.compile(r"[^.!;。！；\n]*[?？]")


class VerdictFinder:
    def __init__(self, words: Sequence[str], ignore_case: bool) -> None:
        flags = re.IGNORECASE if ignore_case else 0
        self._patterns = [(word, re.compile(_whole(word), flags)) for word in words]

    def find(self, text: str) -> str | None:
        """The first of the words that `text` gives as its verdict."""
        prose = None
        for word, pattern in self._patterns:
            if pattern.search(text):
                prose = _without_code(_without_thoughts(text)) if prose is None else prose
                if any(_is_verdict(prose, *match.span()) for match in pattern.finditer(prose)):
                    return word
        return None


def _whole(word: str) -> str:
    before = f"(?<!{_LETTER})(?<!{_LETTER}[-_/])" if re.match(_LETTER, word[0]) else ""
    after = f"(?![-_./]?{_LETTER})" if re.match(_LETTER, word[-1]) else ""
    return before + re.escape(word) + after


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


def _without_code(text: str) -> str:
    kept, fence = [], None
    for line in text.splitlines():
        marker = _FENCE.match(line[:_CONTEXT])
        if fence is None:
            fence = marker[1] if marker else None
            kept.append("." if marker else line)
        elif line.rstrip().endswith(fence):  # models often close a block on its last line of code
            fence = None
    return "\n".join(kept)


def _is_verdict(text: str, start: int, end: int) -> bool:
    after = text[end : end + _CONTEXT].lower()
    # A line that ends in a colon introduces the next one.
    before = re.sub(r"(?<=[:：])[*_\s]*\n\s*", " ", text[max(0, start - _CONTEXT) : start].lower())
    sentence = _SENTENCE_BREAK.split(before.replace("_", " "))[-1]
    clause = _CLAUSE_BREAK.split(sentence)[-1]
    rest = _SENTENCE_BREAK.split(after, maxsplit=1)[0]
    if _CLAUSE_END.match(after):
        hedged = _CONDITION_FOLLOWS.match(rest) or _QUESTION.match(_CLAUSE_BREAK.split(after, maxsplit=1)[0])
    elif _FIRST_PERSON.search(clause):  # "I APPROVE this draft"
        hedged = (
            _CONDITION.search(rest)
            or re.search(r"\b(?:after (?!\w+ing\b)|nothing|none)", rest)
            or _QUESTION.match(after)
        )
    else:
        return False
    return not (
        hedged
        or _NOT_NOW.search(clause)
        or _CONDITION.search(sentence)
        or (_ASKS_FOR_THE_WORD.search(sentence) and not _LABELS_THE_VERDICT.search(sentence))
        or _DENIED_BY_LABEL.search(sentence)
    )
