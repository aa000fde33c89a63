"""Reduce a text to the words that carry its content."""

import re

UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
_WORD = re.compile(f"[{UNSPACED}]|[^\\W_{UNSPACED}]+")
_WORD_OR_OPERATOR = re.compile(f"{_WORD.pattern}|[-+*/%<>=!&|^]+")
_CHARACTER = re.compile(f"[{UNSPACED}]")
_STEM_LETTERS = 5
_WORDS_IN_A_PLEASANTRY = 4
_PLEASANTRY = re.compile(
    r"\b(?:thanks?|welcome|pleasure|appreciate|grateful|glad|happy to|likewise|(?:good)?bye|farewell|take care|you too"
    r"|feel free|all the best|have a \w+ (?:day|one))\b"
    r"|[谢謝]|客[气氣]|再[见見会會]|拜拜|晚安|保重|辛苦了|祝[你您]|不胜感激|荣幸",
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
_CHINESE_COURTESIES = re.compile(
    "欢迎|歡迎|随时|隨時|提问|问题|問題|联系|帮助|幫助|帮忙|支持|服务|服務|高兴|高興|开心|愉快|快乐|顺利|順利|美好|一切|一天|期待"
    "|下次|如果|还有|其他|任何|需要|告诉|可以|希望|能够|再次|再[見会會]|拜拜|晚安|保重|辛苦|荣幸|[祝也我很请請有为到能謝]"
)
_FILLER = frozenset((_FUNCTION_WORDS + _COURTESIES).split())


def content_words(text: str) -> list[str]:
    """List a text's words in order, without case, punctuation, filler or word endings.

    Each character of an unspaced script is a word.
    """
    pattern = _WORD_OR_OPERATOR if "```" in text else _WORD  # in code, `>` to `>=` is a change
    if not text.isascii():
        text = _CHINESE_COURTESIES.sub(" ", text)
    return [
        word[:_STEM_LETTERS] if word.isalpha() else word
        for word in pattern.findall(text.casefold())
        if word not in _FILLER
    ]


def is_pleasantry(text: str, words: list[str]) -> bool:
    """Say whether a text is a few words around a thank-you or a goodbye. Those vary without end, and say nothing."""
    if len(words) > 2 * _WORDS_IN_A_PLEASANTRY or not all(map(str.isalpha, words)):
        return False
    # Two characters of an unspaced script make about one word.
    length = sum(0.5 if _CHARACTER.match(word) else 1 for word in words)
    return length <= _WORDS_IN_A_PLEASANTRY and bool(_PLEASANTRY.search(text))
