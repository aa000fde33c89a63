"""Judge talk by its words: a message is progress if it says anything that the latest ones did not."""

from dataclasses import dataclass, field
from itertools import pairwise
from zlib import crc32

from .._wording import content_words, is_pleasantry
from ._fingerprints import abridged, checksum

REMEMBERED_STEPS = 40
_NEW_WORDS_FOR_PROGRESS = 0.25
_OVERLAP_OF_A_REVISION = 0.7
_OVERLAP_OF_A_POLL = 0.4
_FIGURES_IN_AN_OFFER = 3
#: With this many new words, a text is work in its own right, and no remark on a tool's result.
_NEW_WORDS_IN_A_PIECE_OF_WORK = 30


@dataclass
class _Said:
    """One message, reduced to checksums so that no text is kept."""

    speaker: str
    words: frozenset[int]
    pairs: frozenset[int]
    #: The checksum of its words without the numbers.
    wording: int
    #: The checksum of its images, and of what was too long to read.
    unread: int
    #: The checksum of all the figures in it, or 0 if it has too few for an offer.
    offer: int = 0


@dataclass
class Talk:
    """The latest messages of one conversation, against which a new one is judged."""

    recent: list[_Said] = field(default_factory=list)
    #: For each word in them, the number of the last message that had it.
    last_heard: dict[int, int] = field(default_factory=dict)
    heard: int = 0

    def hear(self, speaker: str, message: str, images: int = 0, *, beside_action: bool = False) -> bool:
        """Remember a message, and say whether it is progress."""
        text, rest = abridged(message)
        words = content_words(text)
        sums = list(map(crc32, map(str.encode, words)))
        pairs = frozenset([first << 16 ^ second for first, second in pairwise(sums)])
        said = _Said(speaker, frozenset(sums), pairs, checksum(" ".join(filter(str.isalpha, words))), rest ^ images)
        figures = sorted({word for word in words if not word.isalpha()})
        said.offer = checksum(" ".join(figures)) if len(figures) >= _FIGURES_IN_AN_OFFER else 0
        new_words = said.words.difference(self.last_heard)
        if beside_action:
            is_progress = len(new_words) >= _NEW_WORDS_IN_A_PIECE_OF_WORK
        elif said.unread and all(said.unread != earlier.unread for earlier in self.recent):
            is_progress = True
        elif speaker != "user" and is_pleasantry(text, words):
            is_progress = False
        else:
            numbers = {total for word, total in zip(words, sums, strict=True) if not word.isalpha()}
            is_progress = self._is_progress(said, new_words, numbers)
        self._remember(said)
        return is_progress

    def _remember(self, said: _Said) -> None:
        self.heard += 1
        self.recent.append(said)
        self.last_heard.update(dict.fromkeys(said.words, self.heard))
        if len(self.recent) > REMEMBERED_STEPS:
            for word in self.recent.pop(0).words:
                if self.last_heard[word] == self.heard - REMEMBERED_STEPS:
                    del self.last_heard[word]

    def _is_progress(self, said: _Said, new_words: frozenset[int], numbers: set[int]) -> bool:
        if new_words and len(new_words) >= _NEW_WORDS_FOR_PROGRESS * len(said.words):
            return True
        # Known figures in a new combination are an offer that nobody has made.
        if said.offer and not numbers & new_words and all(said.offer != earlier.offer for earlier in self.recent):
            return True
        last = next((earlier for earlier in reversed(self.recent) if earlier.speaker == said.speaker), None)
        if last is not None and numbers & new_words and _overlap(said.words, last.words) >= _OVERLAP_OF_A_POLL:
            return True
        is_revision = last is not None and _overlap(said.pairs, last.pairs) >= _OVERLAP_OF_A_REVISION
        # Old numbers in a new place: "8 of 10 done, 2 left" after "2 of 10 done, 8 left".
        is_revision |= last is not None and bool(numbers) and said.wording == last.wording
        # A person's short "yes, cancel it" moves a run on, though it has no new word.
        if is_revision or said.speaker == "user":
            return bool(new_words or said.pairs.difference(*(earlier.pairs for earlier in self.recent)))
        return False


def _overlap(first: frozenset[int], second: frozenset[int]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0
