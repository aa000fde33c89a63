"""Forecast a request's input tokens before it is sent. A forecast errs high, and learns from the provider's counts."""

from __future__ import annotations

import marshal
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._estimate import parts_of, tokens_in_text

_MARGIN = 1.1
_BYTES_PER_TOKEN = 3
#: For what a chat template puts around the messages.
_TEMPLATE = 32
#: No tokenizer is further from the rule than this, and no hidden prompt longer. Beyond them, the cause was another.
_MOST_SCALE, _MOST_HIDDEN = 3, 2000
_REMEMBERED_REQUESTS, _REMEMBERED_SAMPLES = 256, 8


class _Shape(NamedTuple):
    """A shape recognises a request when a later one repeats it. It keeps no text."""

    messages: int
    #: A hash of its first and its last message.
    ends: int
    size: int


@dataclass
class Guess:
    #: A figure that errs high, and one that does not.
    tokens: int
    likely: int
    #: The provider's count for the part that it has seen before, and our rule's for the rest.
    known: int
    new: int
    shape: _Shape
    is_all_text: bool


class Forecast:
    """Forecasts the requests to one model at one address.

    A conversation's request holds the one before it, whose count is known, so only the new part is estimated.
    """

    def __init__(self, identify: Callable[[Any], object]) -> None:
        self._identify = identify
        #: The latest requests, each with the provider's count of its input.
        self._requests: deque[tuple[_Shape, int]] = deque(maxlen=_REMEMBERED_REQUESTS)
        #: The latest guesses, each with the provider's count of its new part. They calibrate the estimate.
        self._samples: deque[tuple[Guess, int]] = deque(maxlen=_REMEMBERED_SAMPLES)

    def guess(self, settings: Any, messages: Sequence[Any], *, hidden: int, history: int) -> Guess:
        """Estimate a request. `hidden` is the prompt that the provider adds, and `history` the one that it keeps."""
        seen, known, changed = self._repeated_in(settings, messages)
        new, is_all_text = _tokens_in(messages[seen:] if known else [settings, messages])
        new += changed if known else hidden
        scale, overhead = self._corrections()
        known = known or history
        tokens = known + _TEMPLATE + math.ceil(new * scale + (0 if known else overhead))
        likely = min(tokens, known + math.ceil(new * self._usual_scale())) if known else tokens
        shape = _Shape(len(messages), self._ends(messages, len(messages)), _size(settings, messages))
        return Guess(tokens, likely, known, new, shape, is_all_text)

    def _repeated_in(self, settings: Any, messages: Sequence[Any]) -> tuple[int, int, int]:
        """Find the latest request that this one repeats. Gives its length, its count, and the tokens it has gained."""
        ends: dict[int, int] = {}
        for shape, counted in reversed(list(self._requests)):
            if not 0 < shape.messages <= len(messages):
                continue
            if shape.messages not in ends:
                ends[shape.messages] = self._ends(messages, shape.messages)
            if ends[shape.messages] == shape.ends:
                gained = _size(settings, messages[: shape.messages]) - shape.size
                is_alike = abs(gained) < max(shape.size / 10, 200)  # or it was trimmed, or has other tools
                return (shape.messages, counted, max(0, gained) // 2) if is_alike else (0, 0, 0)
        return 0, 0, 0

    def _ends(self, messages: Sequence[Any], count: int) -> int:
        return hash((self._identify(messages[0]), self._identify(messages[count - 1]))) if count else 0

    def _corrections(self) -> tuple[float, float]:
        """Give how many tokens the provider counts for each of ours, and how many it adds to a conversation."""
        samples = list(self._samples)
        ours, theirs = sum(guess.new for guess, _ in samples), sum(added for _, added in samples)
        scale = min(_MOST_SCALE, max(1, _MARGIN * theirs / ours)) if ours else 1
        return scale, max([0, *(_MARGIN * added - guess.new * scale for guess, added in samples if not guess.known)])

    def _usual_scale(self) -> float:
        """Give the most that the provider has lately counted for each of our tokens in a step."""
        steps = [added / guess.new for guess, added in list(self._samples) if guess.known and guess.new]
        return max(steps, default=_MOST_SCALE)

    def learn(self, guess: Guess, counted: int) -> None:
        """Take note of the input tokens that the provider has `counted` for a request."""
        added = max(0, counted - guess.known)
        self._requests.append((guess.shape, counted))
        if guess.is_all_text and added <= _MOST_SCALE * guess.new + _MOST_HIDDEN:
            self._samples.append((guess, added))


def _size(settings: Any, messages: Sequence[Any]) -> int:
    """Give about the bytes of a request, many times as fast as JSON would."""
    return len(marshal.dumps([settings, messages], 2))


def _tokens_in(value: object) -> tuple[int, bool]:
    """Give the tokens of a request or of some messages, and whether all of them are text."""
    parts = list(parts_of(value))
    texts, others = [part for part in parts if isinstance(part, str)], [part for part in parts if isinstance(part, int)]
    text = "\n".join(texts)
    size = len(text.encode(errors="replace")) + 2 * len(texts)  # with their quotes
    return math.ceil(max(tokens_in_text(text) * _MARGIN, size / _BYTES_PER_TOKEN)) + sum(others), not others
