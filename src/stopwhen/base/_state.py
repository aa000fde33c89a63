"""The library's own state on a condition, kept in one attribute so that it cannot clash with a subclass's."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from ._record import StopRecord
    from ._reset import Reset

_MAX_LINEAGE = 16


class Latch(enum.Enum):
    OPEN = enum.auto()
    OWN = enum.auto()  # fired, and the subclass's own `terminated` says so
    HELD = enum.auto()  # fired, and only we remember it


@dataclass(slots=True, eq=False)
class State:
    latch: Latch = Latch.OPEN
    last_stop: StopRecord | None = None
    #: What the inherited rule said during the current call of an override.
    inherited_stop: StopRecord | None = None
    #: How many overrides of `__call__` or `check` are running.
    depth: int = 0
    #: Asynchronous resets that must finish before the next check.
    resets: list[Reset] = field(default_factory=list)
    #: Whether a run has claimed the condition.
    in_run: bool = False
    #: Set by that run: asks it for another check in so many seconds.
    waker: Callable[[float], None] | None = None
    #: Whether the check in progress is one in the middle of a turn.
    within_turn: bool = False
    #: A token for each condition that this one is a `fresh()` copy of, then its own.
    lineage: tuple[object, ...] = field(default_factory=lambda: (object(),))

    def for_copy(self) -> State:
        lineage = (*self.lineage, object())
        if len(lineage) > _MAX_LINEAGE:
            lineage = lineage[:1] + lineage[2:]
        return State(lineage=lineage)


def state_of(condition: Any) -> State:
    """The state of any condition. One of AutoGen's gets it on first use."""
    state: State | None = vars(condition).get("_stopwhen")
    if state is None:
        state = vars(condition)["_stopwhen"] = State()
    return state


def filled_slots(condition: object) -> list[MemberDescriptorType]:
    """State that is not in `__dict__`, as with `@dataclass(slots=True)`."""
    return [slot for slot in _slots_of(cast(Hashable, type(condition))) if hasattr(condition, slot.__name__)]


@functools.lru_cache(maxsize=512)
def _slots_of(kind: type) -> tuple[MemberDescriptorType, ...]:
    members = (member for parent in kind.__mro__ for member in vars(parent).values())
    return tuple(member for member in members if isinstance(member, MemberDescriptorType))
