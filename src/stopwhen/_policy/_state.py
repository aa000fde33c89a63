"""The library's bookkeeping on a condition, kept in one attribute so that it cannot clash with a subclass's."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary, ref

from .._context import Variable, new_variable
from .._unique import unique_id

if TYPE_CHECKING:
    from ._record import StopRecord
    from ._reset import Reset

_MAX_LINEAGE = 16

#: Guards `State.copies`, and what is done to all of them. Reentrant, for signal handlers.
family_lock = threading.RLock()
#: Which of a block's conversations the messages of the running check belong to.
conversation: Variable[Hashable] = new_variable("stopwhen_conversation", default=None)


class Latch(enum.Enum):
    OPEN = enum.auto()
    OWN = enum.auto()  # fired, and the subclass's own `terminated` says so
    HELD = enum.auto()  # fired, and only we remember it


class Identity:
    """Finds a condition in the stop record of its copy, in any process."""

    __slots__ = ("lineage",)

    def __init__(self, copy_of: tuple[str, ...] = ()) -> None:
        kept = copy_of if len(copy_of) < _MAX_LINEAGE else copy_of[:1] + copy_of[2:]
        #: A token for each condition that this one is a copy of, then its own.
        self.lineage = (*kept, unique_id())

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, (self.lineage,)


@dataclass(slots=True, eq=False)
class State:
    identity: Identity = field(default_factory=Identity)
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
    #: The timeout for which it has been asked, until that check comes.
    waking_for: float | None = None
    #: Whether the check in progress is one in the middle of a turn.
    within_turn: bool = False
    #: The conditions that this one is a `fresh()` copy of, the nearest last, and its own such copies.
    originals: tuple[ref[Any], ...] = ()
    copies: WeakValueDictionary[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle belongs to no run, and is not reached through the original."""
        return {"identity": self.identity, "latch": self.latch, "last_stop": self.last_stop, "resets": [*self.resets]}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        State.__init__(self, **kept)


def state_of(condition: Any) -> State:
    """The state of any condition. One of AutoGen's gets it on first use."""
    state: State | None = vars(condition).get("_stopwhen")
    if state is None:
        state = vars(condition)["_stopwhen"] = State()
    return state


def adopt(original: Any, twin: Any) -> None:
    """Let `original`, and whatever it is a copy of, reach `twin`."""
    originals = [*originals_of(original), original]
    state_of(twin).originals = tuple(map(ref, originals))
    with family_lock:
        for state in map(state_of, originals):
            if state.copies is None:
                state.copies = WeakValueDictionary()
            state.copies[id(twin)] = twin


def originals_of(condition: Any) -> list[Any]:
    return [original for reference in state_of(condition).originals if (original := reference()) is not None]


def with_copies(condition: Any) -> list[Any]:
    with family_lock:
        return [condition, *(state_of(condition).copies or {}).values()]
