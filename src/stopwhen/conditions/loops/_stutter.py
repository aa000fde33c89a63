"""Notice that a streamed text has begun to repeat itself."""

import re

#: In characters: how often to look, the ending that is searched for, and the longest unit.
_STEP, _ENDING, _LONGEST = 128, 256, 2_000
#: The bytes of repetition that pass, besides three rounds. Bytes follow tokens across scripts better than characters.
_PROSE, _DATA = 800, 6_000

# The patterns also read JSON's escapes, since tool arguments arrive in them.
_BLANK = re.compile(r"[nrt]?((?:\s|\\[nrt])*)\\?")
_LIST_NUMBER = re.compile(r"(?:\n|\\n) *[*#]* ?\d{1,4}(?:[.)][ *]|、|\\u3001)")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nr])")
_WORD = re.compile(r"(?<=[^\w/+\\])[a-z]{2,24}(?=[^\w/+])|[^\W\d\x00-\x7f]{2}")  # Base64 has none.
_MARKUP = re.compile(r"""[][{}<>|=\t]|\\t|\w\(|[ -~],[!#-~]|["'], ?\\?["']""")
_TABLE_ROW = re.compile(r"\n\|.*\|(?=\n)")
_LITERALS = frozenset({"null", "none", "nil", "nan", "true", "false"})


class Stutter:
    """Follows one kind of text of one stream."""

    def __init__(self) -> None:
        self._seen = self._new = ""

    def feed(self, piece: str) -> str | None:
        """Add a piece, and give the repeated unit once the text is a loop. The next piece then starts a new text."""
        new = self._new = self._new + piece
        if len(new) < _STEP:
            return None
        # Looks fall on fixed offsets of the text, so its pieces have no say in the verdict.
        whole = len(new) - len(new) % _STEP
        self._new = new[whole:]
        for start in range(0, whole, _STEP):
            self._seen = self._seen[-_DATA - 3 * _LONGEST :] + new[start : start + _STEP]
            if unit := _loop(self._seen):
                self._seen = self._new = ""
                return unit
        return None


def _loop(text: str) -> str | None:
    """Give the unit that the end of a text keeps repeating: a passage, white space, or items of a numbered list."""
    if unit := _repeated(text, numbered=False):
        return unit
    if len(text) >= _PROSE and (blank := _BLANK.fullmatch(text, len(text) - _PROSE)):
        return blank[1]  # White space needs no pattern.
    if not (number := _LIST_NUMBER.search(text, len(text) - 2 * _ENDING)):
        return None
    item = _LIST_NUMBER.split(text[: number.start()][-_ENDING:])[-1]
    if text.count(item, -2 * _LONGEST) < 2:  # Spares most lists the rest.
        return None
    # The text may end inside a number, so only whole items are compared.
    items = "\0".join(_LIST_NUMBER.split(text)[:-1])
    if not (count := (_repeated(items, numbered=True) or "").count("\0")):
        return None
    starts = [match.start() for match in _LIST_NUMBER.finditer(text)][-count - 1 :]
    return text[starts[0] : starts[-1]] or None


def _repeated(text: str, *, numbered: bool) -> str | None:
    """Give the passage that a text ends in, if it comes more often in a row than text of its kind should."""
    found = text.rfind(text[-_ENDING:], -_ENDING - _LONGEST, -1)
    period = len(text) - _ENDING - found
    if found < 0 or not text.endswith(text[-3 * period : -period]):
        return None
    unit = text[-period:]
    plain = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "\n", unit * 3).lower()
    words = {word for word in _WORD.findall(plain) if len(set(word)) > 1} - _LITERALS
    if numbered and len(words) < 4:  # It may be an answer key, or a form to fill in.
        allowed = _DATA
    # A good table may have equal rows, but it does not go round a cycle of different ones.
    elif not _MARKUP.search(plain) or (len(words) >= 4 and len(set(_TABLE_ROW.findall(plain))) >= 3):
        allowed = _PROSE if words else _DATA
    else:  # Placeholder records and cards come by the dozen, the cells of a grid by the hundred.
        allowed = min(_PROSE + 12 * period, _DATA) if len(words) >= 4 else _DATA
    start = len(text) - 3 * period - allowed * period // len(unit.encode(errors="replace"))
    if start < 0 or not text.endswith(text[start:-period]):
        return None
    while start and text[start - 1] == text[start - 1 + period]:  # The unit reads best from where the loop began.
        start -= 1
    return text[start : start + period]
