"""Tell which conversation a request belongs to, by how it begins."""

from __future__ import annotations

import zlib
from collections import deque
from typing import NamedTuple

from .apis import Reading
from .apis._reading import words_in

_LATEST_PROMPTS = 8


class Opening(NamedTuple):
    #: What all the requests of one conversation have in common, or the response that this one follows.
    mark: str = ""
    #: What a prompt without any reply in it has gained since the conversation's request before.
    growth: str = ""


class Openings:
    """Finds the mark of a request's conversation.

    Most conversations repeat their first messages. But some agents keep one prompt, and add each step to its end.
    """

    def __init__(self) -> None:
        #: For each of the latest prompts, its length and its hash, with its conversation's mark.
        self._prompts: deque[tuple[int, int, str]] = deque(maxlen=_LATEST_PROMPTS)

    def of(self, reading: Reading) -> Opening:
        if followed := reading.follows():
            return Opening(followed)
        opening = reading.opening()
        text = "\n".join(words_in(opening))
        for length, digest, mark in self._prompts:
            if len(text) >= length > 0 and hash(text[:length]) == digest:
                self._prompts.remove((length, digest, mark))
                growth = text[length:]
                break
        else:
            mark, growth = f"{zlib.crc32(ascii(opening).encode()):08x}", ""
        self._prompts.appendleft((len(text), hash(text), mark))
        return Opening(mark, growth)
