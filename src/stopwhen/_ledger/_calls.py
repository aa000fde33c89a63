"""A model call's identity. Several runs and policies may see one call, and each counts it once."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable
from typing import Any, Protocol
from weakref import ref

from .._compat import Message, RequestUsage

#: Puts calls and ledgers in the order in which they were opened.
serials = itertools.count()

_behind: dict[int, tuple[ref[Any], Call]] = {}


class Flight(Protocol):
    """A call as the wire sees it."""

    is_over: bool

    def event(self) -> Message:
        """Its usage so far."""

    def enter(self) -> None:
        """Count it in all its runs."""

    def enter_so_far(self, run: Any) -> None:
        """Count it in a run that ends before it does."""

    def reported(self, message: Message) -> Call:
        """End it, because a driver has reported its response. Gives its identity."""

    def hurry(self) -> None:
        """A deadline has left time only for a last call."""

    def cut(self) -> None:
        """Safe from any thread."""


class Call:
    __slots__ = (
        "counted_by",
        "cut_text",
        "flight",
        "is_free",
        "is_narrated",
        "is_steered_on_wire",
        "notes",
        "output_tools",
        "paid",
        "reported_to",
        "serial",
        "steered_in",
        "stream",
        "usage",
        "was_tried",
    )

    def __init__(self) -> None:
        self.serial = next(serials)
        #: The accounts that have been charged.
        self.paid: set[Hashable] = set()
        #: The ledgers that have it, and of those, the ones whose own driver has told of it.
        self.counted_by: set[Any] = set()
        self.reported_to: set[Any] = set()
        #: Its latest attempt on the wire, until that is counted, and then the figures that the wire gave.
        self.flight: Flight | None = None
        self.usage: RequestUsage | None = None
        #: Whether the wire has let an attempt at it through, billed or not.
        self.was_tried = False
        #: Whether a local cache answered it.
        self.is_free = False
        #: Whether the blocks around it have been told what was said.
        self.is_narrated = False
        #: None unless the wire or a hard cap has cut its reply short. Then it is the text of that reply.
        self.cut_text: str | None = None
        #: None unless a driver has offered it for steering. Then these are the tools that give a typed answer.
        self.output_tools: Collection[str] | None = None
        #: The conversations of the runs that may steer it. An agent may have two policies.
        self.steered_in: tuple[str, ...] = ()
        #: The nudges that it carries, each with its record, and whether the wire has made it a last call.
        self.notes: list[Any] = []
        self.is_steered_on_wire = False
        #: Who listens to its chunks, if a driver reports them.
        self.stream: Any = None

    def become(self, attempt: Call) -> None:
        self.paid, self.counted_by, self.flight = attempt.paid, attempt.counted_by, None
        self.is_free, self.is_narrated = False, self.is_narrated or attempt.is_narrated

    def attach(self, message: object) -> None:
        """Note that `message` carries this call's usage, for whoever sees it later. The message is not changed."""
        key, behind = id(message), _behind
        behind[key] = ref(message, lambda _: behind.pop(key, None)), self


def call_behind(message: object) -> Call | None:
    found = _behind.get(id(message))
    return None if found is None else found[1]
