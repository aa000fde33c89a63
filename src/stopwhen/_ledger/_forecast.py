"""A request's input tokens, before it is sent. It errs high, and learns from what the provider has counted."""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass

from ._estimate import ATTACHMENT_TOKENS, parts_of, tokens_in_text

_MARGIN = 1.1
_BYTES_PER_TOKEN = 3
#: For what a chat template puts around the messages.
_TEMPLATE = 32
#: No tokenizer is further from the rule than this, and no hidden prompt longer. Beyond them, the cause was another.
_MOST_SCALE, _MOST_HIDDEN = 3, 2000
_REMEMBERED_REQUESTS, _REMEMBERED_LESSONS = 64, 8


@dataclass
class Guess:
    tokens: int
    #: Hashes, so that no text is kept.
    parts: frozenset[int]
    #: The provider's count for the part that it has seen before, and our rule's for the rest.
    known: int
    new: int
    has_attachment: bool


class Forecast:
    """For one model at one address. A conversation's request holds the one before, whose count is known."""

    def __init__(self) -> None:
        self._requests: deque[tuple[frozenset[int], int]] = deque(maxlen=_REMEMBERED_REQUESTS)
        self._lessons: deque[tuple[Guess, int]] = deque(maxlen=_REMEMBERED_LESSONS)

    def guess(self, request: object, *, hidden: int, history: int) -> Guess:
        """`hidden` is the prompt that the provider adds, and `history` the conversation that it keeps."""
        seen: Counter[str | None] = Counter()
        parts = {}
        for part in parts_of(request):
            seen[part] += 1
            parts[hash((part, seen[part]))] = part
        own = frozenset(parts)
        earlier = (one for one in list(self._requests) if one[0] <= own)
        base, known = max(earlier, key=lambda one: len(one[0]), default=(frozenset[int](), 0))
        added = [parts[key] for key in own - base]
        new = sum(map(_tokens_in, added)) + (0 if base else hidden)
        scale, overhead = self._corrections()
        known = known or history
        tokens = known + _TEMPLATE + math.ceil(new * scale + (0 if known else overhead))
        return Guess(tokens, own, known, new, None in added)

    def _corrections(self) -> tuple[float, float]:
        """How many tokens the provider counts for each of ours, and how many it adds to a conversation."""
        lessons = list(self._lessons)
        ours, theirs = sum(guess.new for guess, _ in lessons), sum(added for _, added in lessons)
        scale = min(_MOST_SCALE, max(1, _MARGIN * theirs / ours)) if ours else 1
        return scale, max([0, *(_MARGIN * added - guess.new * scale for guess, added in lessons if not guess.known)])

    def learn(self, guess: Guess, counted: int) -> None:
        added = max(0, counted - guess.known)
        self._requests.append((guess.parts, counted))
        if not guess.has_attachment and added <= _MOST_SCALE * guess.new + _MOST_HIDDEN:
            self._lessons.append((guess, added))


def _tokens_in(part: str | None) -> int:
    if part is None:
        return ATTACHMENT_TOKENS
    size = len(part.encode(errors="replace")) + 3  # with its quotes and its comma
    return math.ceil(max(tokens_in_text(part) * _MARGIN, size / _BYTES_PER_TOKEN))
