"""Place the notes in one request, each in the form that its API takes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator

from .._run._notes import marked
from .._run._steering import Steerer
from .apis import Json, Reading
from .apis._reading import identity_of, items, words_in

_UNBOUND_THINKING = re.compile(r"messages\.(\d+)\.content.{0,200}bound to a different conversation", re.DOTALL)
_MOST_GUESSES = 7


class RequestNotes:
    """Holds a request's messages and its notes apart, and joins them again in the API's form.

    `drivers` are the notes that drivers may have added. A user's text that only looks like a note stays as it is.
    """

    def __init__(self, reading: Reading, steerer: Steerer, drivers: Collection[str]) -> None:
        self._reading, self._steerer = reading, steerer
        #: The messages without any note, and the notes by the number of those before them.
        self._messages: list[Json] = []
        self._drivers: dict[int, str] = {}
        for message in reading.messages():
            self._take(message, () if reading.takes_note_from_user else drivers)
        self._ours = steerer.notes.places_in(self._messages, identity_of)
        self._guesses: dict[int, Iterator[str]] = {}

    def _take(self, message: Json, drivers: Collection[str]) -> None:
        """Keep a message, and apart from it a driver's note, which is its only text or its last block."""
        content = message.get("content")
        *blocks, last = items(content) or [{"text": content}]
        if not (self._messages or blocks) or message.get("role") != "user" or last.get("text") not in drivers:
            self._messages.append(message)
            return
        self._messages += [{**message, "content": blocks}] if blocks else []
        count = len(self._messages)
        self._drivers[count] = "\n".join(filter(None, [self._drivers.get(count), last["text"]]))

    def __bool__(self) -> bool:
        return bool(self._ours or self._drivers)

    def add(self, text: str) -> None:
        """Put a note at the end, unless it is there: the request may have come through the app's own gateway."""
        count = len(self._messages) - self._reading.ends_in_prefill()
        if not "".join(words_in(self._messages[count - 1 : count])).endswith(marked(text)):
            self._ours[count] = marked(text)

    def keep(self) -> None:
        """Have the run's later requests repeat the notes, which the provider has now seen."""
        for count, note in self._ours.items():
            self._steerer.notes.put(note, self._messages[:count], identity_of)

    def applied(self, request: Json) -> Json:
        if not self:
            return request
        messages = list(self._messages)
        for count in sorted({*self._ours, *self._drivers}, reverse=True):
            note = "\n".join(filter(None, [self._drivers.get(count), self._ours.get(count)]))
            before = messages[count - 1] if count else {}
            messages[max(0, count - 1) : count] = filter(None, self._reading.noted(before, note))
        return {**request, self._reading.messages_key: messages}

    def without_any(self, request: Json) -> Json:
        return {**request, self._reading.messages_key: self._messages} if self._drivers else request

    def restore(self, error: str) -> bool:
        """Put back the note of an earlier run, if Claude rejects the thinking that it may have written under one.

        No history has the note, and this process may never have seen it. But it can only be one of the policy's texts,
        and a rejected request is free. Gives False if there is nothing more to try.
        """
        if not (found := _UNBOUND_THINKING.search(error)) or (count := int(found[1])) > len(self._messages):
            return False
        texts = self._steerer.possible_texts()
        groups = (group for size in range(len(texts)) for group in itertools.combinations(texts, size + 1))
        guesses = self._guesses.setdefault(count, map("\n\n".join, itertools.islice(groups, _MOST_GUESSES)))
        if (guess := next(guesses, None)) is None:
            self._ours.pop(count, None)
            return False
        self._ours[count] = marked(guess)
        return True
