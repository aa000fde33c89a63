"""What the library keeps on a condition. It is one attribute, so that it cannot clash with a subclass's own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary, ref

from .._context import Variable, new_variable
from .._unique import unique_id
from .._warn import warn
from ._last_stop import Outcome, RunHistory
from ._reset import Reset

_MAX_LINEAGE = 16

#: Guards what a condition and its copies share: `State.copies`, claims and presses. Reentrant, for signal handlers.
family_lock = threading.RLock()
#: Which of a block's conversations the messages of the running check belong to.
conversation: Variable[Hashable] = new_variable("stopwhen_conversation", default=None)


class Identity:
    """An identity finds a condition in the stop record of its copy, in any process."""

    __slots__ = ("lineage",)

    def __init__(self, copy_of: tuple[str, ...] = ()) -> None:
        kept = copy_of if len(copy_of) < _MAX_LINEAGE else copy_of[:1] + copy_of[2:]
        #: A token for each condition that this one is a copy of, then its own.
        self.lineage = (*kept, unique_id())

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, (self.lineage,)


class Holder(Protocol):
    """The run that is using a condition. `_claim.py` has the class."""

    is_copy: bool
    is_team: bool
    is_plain_team: bool

    def is_current(self) -> bool: ...

    def asks(self, condition: Any) -> bool: ...

    def is_decisive(self, condition: Any) -> bool: ...


@dataclass(slots=True, eq=False)
class State:
    """Everything that the library keeps on one condition, in its attribute `_stopwhen`."""

    identity: Identity = field(default_factory=Identity)
    #: What its constructor was given. None where that is not known, as after pickling.
    arguments: tuple[object, ...] | None = None
    #: The title that its config gave it.
    label: str | None = None

    # Since its last reset:
    is_checked: bool = False
    #: Whether `_styles.latch` has noted a firing. AutoGen's `_terminated` is a subclass's to set, so it is not trusted.
    has_fired: bool = False
    #: Whether it has fired though its own `terminated` does not say so.
    is_held: bool = False
    #: The asynchronous resets that must finish before its next check.
    resets: list[Reset] = field(default_factory=list)
    #: A composite's plan, once it has been needed.
    plan: Any = None

    # While a user's `check` or `__call__` is running:
    depth: int = 0
    #: What the built-in rule that it extends has answered.
    inherited: Any = None

    # While a run is using it:
    claim: Holder | None = None
    #: Asks that run for another check in so many seconds.
    waker: Callable[[float], None] | None = None
    #: Whether a run shows the model's replies to its `check_chunk`.
    hears_replies: bool = False
    within_turn: bool = False
    #: The plain AutoGen teams that are running under it or under a copy of it, by the team's id.
    team_runs: dict[str, Any] = field(default_factory=dict)

    #: Where its next stop is recorded, and the outcomes of the runs under it or under copies that runs made of it.
    outcome: Outcome = field(default_factory=Outcome)
    history: RunHistory | None = None

    #: The conditions that it is a `fresh()` copy of, the nearest last, and its own such copies.
    originals: tuple[ref[Any], ...] = ()
    copies: WeakValueDictionary[int, Any] | None = None
    #: The topics of the warnings that it or a copy has given.
    warned: set[str] = field(default_factory=set)

    @property
    def in_run(self) -> bool:
        """Whether a run that can act in the middle of a turn is using the condition."""
        return self.claim is not None and not self.claim.is_plain_team

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the run and the relatives: a deep copy or a pickle belongs to neither."""
        kept = {name: getattr(self, name) for name in ("identity", "label", "has_fired", "is_held", "plan")}
        outcome = self.outcome if self.history is None else self.history.latest
        return {**kept, "resets": [*self.resets], "outcome": Outcome(outcome.stop)}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        State.__init__(self, **kept)


def state_of(condition: Any) -> State:
    """Give the state of any condition. One of AutoGen's gets it on first use."""
    state: State | None = vars(condition).get("_stopwhen")
    if state is None:
        state = vars(condition)["_stopwhen"] = State()
    return state


def adopt(original: Any, twin: Any) -> None:
    """Make `twin` a copy of `original`, which then finds it in records and reaches it with presses and alarms."""
    originals, state = [*originals_of(original), original], state_of(twin)
    state.identity = Identity(state_of(original).identity.lineage)
    state.originals, state.warned = tuple(map(ref, originals)), state_of(original).warned
    with family_lock:
        for ancestor in map(state_of, originals):
            if ancestor.copies is None:
                ancestor.copies = WeakValueDictionary()
            ancestor.copies[id(twin)] = twin


def originals_of(condition: Any) -> list[Any]:
    """List the living conditions that this one is a copy of, the nearest last."""
    return [original for reference in state_of(condition).originals if (original := reference()) is not None]


def users_own(condition: Any) -> Any:
    """Give the object that the user put in the policy: `condition`, or its original if a run made the copy."""
    claim = state_of(condition).claim
    originals = originals_of(condition) if claim is not None and claim.is_copy else []
    return originals[-1] if originals else condition


def with_copies(condition: Any) -> list[Any]:
    """List the condition and its living copies."""
    with family_lock:
        return [condition, *(state_of(condition).copies or {}).values()]


def warn_once(condition: Any, topic: str, text: str) -> None:
    """Warn unless the condition or a copy of it has done so, since each run of an integration has its own copy."""
    warned = state_of(condition).warned
    if topic not in warned:
        warned.add(topic)
        warn(text)
