"""A model call's identity. Several runs and policies may see one call, and each counts it once.

A message that carries a call's usage keeps the call alive, so a call refers to no run or account once it is counted.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary, ref

from .._compat import Message, RequestUsage
from ._usage import cleaned

#: Puts calls and ledgers in the order in which they were opened, and names the ledgers.
serials = itertools.count()
#: The ledgers of the runs that are going on, by their serials.
live_ledgers: WeakValueDictionary[int, Any] = WeakValueDictionary()

_REMEMBERED_CALLS = 256
_behind: dict[int, tuple[ref[Any], Call]] = {}


class HttpAttempt(Protocol):
    """One try at a call, as HTTP shows it. `_http/_attempt.py` has the class."""

    is_over: bool
    is_blocking: bool

    def event(self) -> Message:
        """Give an event with the attempt's usage so far."""

    def count(self) -> None:
        """Count the attempt in all its runs."""

    def count_so_far(self, meter: Any) -> None:
        """Count the attempt in a run that ends before it does."""

    def reported(self, message: Message) -> Call:
        """End the attempt, because a driver has reported its response, and give its call."""

    def hurry(self) -> None:
        """Have the request sent again as the last call, if a deadline has left time only for that."""

    def cut(self) -> None:
        """Break off the attempt's connection. Safe from any thread."""


class Figures(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    is_estimated: bool


class Call:
    """One model call, with what the runs, drivers and accounts that see it must know of each other."""

    #: Its latest attempt, until that is counted, and then the figures that HTTP gave.
    attempt: HttpAttempt | None = None
    figures: Figures | None = None
    #: Whether an attempt at it has been let through, billed or not.
    is_in_http = False
    #: Whether a local cache answered it.
    is_free = False
    #: Whether the blocks around it have been told what was said.
    is_narrated = False
    #: None unless a cut or a hard cap has ended its reply early. Then it is the text of that reply.
    cut_text: str | None = None
    #: None unless a driver has offered it for steering. Then these are the tools that give a typed answer.
    output_tools: Collection[str] | None = None
    #: The conversations of the runs that may steer it. An agent may have two policies.
    steered_in: tuple[str, ...] = ()
    #: The nudges that it carries, each with its record, and whether HTTP has made it a last call.
    notes: tuple[Any, ...] = ()
    is_steered_in_http = False
    #: Each run's view of its chunks, if a driver reports them.
    streams: dict[Any, Any] | None = None

    def __init__(self) -> None:
        self.serial = next(serials)
        #: The accounts that have been charged.
        self.paid: set[Hashable] = set()
        #: The serials of the ledgers that have it, and of those, the ones whose own driver has told of it.
        self.counted_by: set[int] = set()
        self.reported_to: set[int] = set()

    @property
    def is_in_a_live_run(self) -> bool:
        return any(serial in live_ledgers for serial in list(self.counted_by))

    def become(self, other: Call) -> None:
        """Take over the identity under which HTTP has counted this call."""
        self.paid, self.counted_by, self.attempt = other.paid, other.counted_by, None
        self.is_free, self.is_narrated = False, self.is_narrated or other.is_narrated

    def attach(self, message: object) -> None:
        """Note that `message` carries this call's usage, for whoever sees it later. The message is not changed."""
        key, behind = id(message), _behind
        behind[key] = ref(message, lambda _: behind.pop(key, None)), self


def call_behind(message: object) -> Call | None:
    """Give the call that was attached to a message or to a usage, if any."""
    found = _behind.get(id(message))
    return None if found is None else found[1]


class UnclaimedCalls(deque[Call]):
    """The latest calls that HTTP has shown outside any driver's model call. A message may tell of them again."""

    def __init__(self, calls: Collection[Call] = (), maxlen: int = _REMEMBERED_CALLS) -> None:
        super().__init__(calls, maxlen)

    def match(self, usage: RequestUsage | None, asker: int, since: int) -> Call | None:
        """Find the call after `since` that best fits a message's usage, of those that `asker` has not been told of.

        Only the figures can tell. Frameworks differ on cached input and on reasoning, so one of the two will do.
        """
        if not self:
            return None
        best, best_score, told = None, 0, cleaned(usage or RequestUsage(0, 0))
        for call in reversed(list(self)):
            if call.serial > since and asker not in call.reported_to and (seen := call.figures) is not None:
                score = 2 * (seen.prompt_tokens == told.prompt_tokens)
                score += 2 * (seen.completion_tokens == told.completion_tokens)
                if score == 4:
                    return call
                score += seen.is_estimated or not (told.prompt_tokens or told.completion_tokens)
                if score > best_score:
                    best, best_score = call, score
        return best
