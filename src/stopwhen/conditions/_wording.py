"""Reduce a text to the words that carry its content."""

import re

UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
_WORD = re.compile(f"[{UNSPACED}]|[^\\W_{UNSPACED}]+")
_WORD_OR_OPERATOR = re.compile(f"{_WORD.pattern}|[-+*/%<>=!&|^]+")
_STEM_LETTERS = 5
_WORDS_IN_A_PLEASANTRY = 4
_PLEASANTRY = re.compile(
    r"\b(?:thanks?|welcome|pleasure|appreciate|grateful|glad|happy to|likewise|(?:good)?bye|farewell|take care|you too"
    r"|feel free|all the best|have a \w+ (?:day|one))\b",
    re.IGNORECASE,
)

_FUNCTION_WORDS = """
a about again all also am an and any anything are as at be been but by can could d did do does else
for from had has have he her here his how i if in is it its just let ll m may me might more much my
now of on once or other our out re really s shall she should so some still such t than that the
their them then there these they this those to too truly up us ve very was we well were what when
which while who will with would you your yours
"""
_COURTESIES = """
absolutely anytime appreciate appreciated appreciation ask assist assistance awesome best bye care
certainly cheers course day delighted enjoy evening excellent fantastic farewell feel free future
glad good goodbye grateful gratitude great happy hear help helpful helping hesitate hope indeed kind
kindness likewise lot lovely luck many mention need nice ok okay perfect please pleased pleasure
problem questions reach same see soon support sure take talk thank thanks time welcome wish wishes
wishing wonderful words worries always 谢 感 客 气 不 用 您 你 再 见 好 的 了 非 常 多
"""
_FILLER = frozenset((_FUNCTION_WORDS + _COURTESIES).split())


def content_words(text: str) -> list[str]:
    """In order, without case, punctuation, filler or word endings. Each character of an unspaced script is a word."""
    pattern = _WORD_OR_OPERATOR if "```" in text else _WORD  # in code, `>` to `>=` is a change
    return [
        word[:_STEM_LETTERS] if word.isalpha() else word
        for word in pattern.findall(text.casefold())
        if word not in _FILLER
    ]


def is_pleasantry(text: str, words: list[str]) -> bool:
    """A few words around a thank-you or a goodbye. They can vary without end, and still say nothing."""
    return len(words) <= _WORDS_IN_A_PLEASANTRY and all(map(str.isalpha, words)) and bool(_PLEASANTRY.search(text))
