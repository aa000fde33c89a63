"""What the library asks of its own conditions.

Users subclass every one of them, and choose private names freely. So each name here starts with `_stopwhen`, as does
every other private member of a condition but those in docs/migration.md.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from .._compat import AnyCondition, Message
from .._ledger._ledger import Ledger
from .._ledger._pricing import Pricing
from ._chunks import Listener
from ._nodes import Node
from ._record import Verdict, operands_of
from ._reset import Reset
from ._state import State

#: Used, limit and unit.
Gauge = tuple[float | None, float | None, str]


class Hooks:
    _stopwhen: State
    _terminated: bool = False

    #: Which of `__call__`, `check`, `reset` and `terminated` a user's subclass overrides.
    _stopwhen_overrides: ClassVar[frozenset[str]] = frozenset()
    #: The built-in that this class is or extends.
    _stopwhen_builtin: ClassVar[Any] = None
    #: Makes `_stopwhen_state`, the one value that holds what a built-in has seen of a run.
    _stopwhen_new_state: ClassVar[Callable[[], Any] | None] = None
    #: False for a mid-turn rule that only messages can fire, whose subclasses may not expect an empty batch.
    _stopwhen_fires_unprompted: ClassVar[bool] = True
    #: True for a deadline or a button: once it has fired, nothing starts and what is in flight is cut.
    _stopwhen_cuts: ClassVar[bool] = False
    #: True for a condition on spend: it also counts the calls of runs inside its own, and stops those.
    _stopwhen_meters: ClassVar[bool] = False
    _stopwhen_pricing: Pricing | None = None
    #: False for a nudge or a notification, and for what is made of those alone.
    _stopwhen_can_stop = True
    #: True for a limit that acts before the call that would pass it.
    _stopwhen_hard = False
    #: True if it gets streamed text.
    _stopwhen_listens: ClassVar[bool] = False
    #: Whether a built-in's rule calls a function that it was given.
    _stopwhen_calls_users_code: ClassVar[bool] = False
    #: Charges its account when it is awaited directly.
    _stopwhen_ledger: Ledger | None = None
    #: Attributes that a `fresh()` copy shares with its original.
    _stopwhen_shared: ClassVar[tuple[str, ...]] = ()
    #: Whether the rule talks to a server, through a client that belongs to one event loop.
    _stopwhen_is_remote = False
    #: True for a button or an account, whose state is not the run's to save.
    _stopwhen_is_asked_anew: ClassVar[bool] = False

    def _stopwhen_rule(self, messages: Sequence[Message]) -> Verdict:
        """A built-in's rule. It does not latch."""
        return None

    def _stopwhen_judge(self, messages: Sequence[Message]) -> Verdict:
        """Set for each class: its `check` if it has one, else its rule."""
        raise NotImplementedError

    def _stopwhen_rule_offline(self, messages: Sequence[Message]) -> Verdict:
        """The rule without a round trip to any server."""
        return self._stopwhen_rule(messages)

    def _stopwhen_has_fired(self) -> bool:
        """Set for each class, like `_stopwhen_judge`."""
        raise NotImplementedError

    def _stopwhen_reached(self) -> bool:
        return self._terminated

    def _stopwhen_gauge(self) -> Gauge:
        return None, None, ""

    def _stopwhen_clear(self) -> Iterable[Reset] | None:
        """Forget what the rule has seen."""
        new_state = type(self)._stopwhen_new_state
        if new_state is not None:
            vars(self)["_stopwhen_state"] = new_state()
        return None

    def _stopwhen_state_now(self) -> Any:
        return vars(self).get("_stopwhen_state")

    def _stopwhen_stored(self, state: Any) -> Any:
        """`state` without any text of the conversation."""
        return state

    def _stopwhen_restore(self, state: Any) -> None:
        vars(self)["_stopwhen_state"] = state

    def _stopwhen_listen(self, source: str) -> Listener:
        """A stream begins."""
        raise NotImplementedError

    def _stopwhen_stir(self, waits: int) -> None:
        """Something has happened that no message tells of. `waits` is 1 as a wait for a person begins, then -1."""

    def _stopwhen_begin(self, *, is_copy: bool) -> None:
        """A run starts. `is_copy` if the run made this copy for itself."""

    async def _stopwhen_end(self, *, is_copy: bool) -> None:
        """The run has ended, and the reset comes next."""

    def _stopwhen_copied(self, original: Any) -> None:
        """Finish a `fresh()` copy, which starts with the very attributes of `original`."""

    def _stopwhen_rehearse(self) -> None:
        """Cut this copy off from anything outside it, such as a shared budget, for a replay."""


class CompositeHooks(Hooks):
    _conditions: tuple[AnyCondition, ...]

    def _stopwhen_node(self, children: Sequence[Node]) -> Node:
        raise NotImplementedError

    def _stopwhen_has_own_timeline(self, index: int) -> bool:
        """Whether that child starts later than this composite, or is reset on its own."""
        return False

    def _stopwhen_sources(self) -> frozenset[str] | None:
        """Whose messages its children see."""
        return None


def children_of(condition: Any) -> Sequence[AnyCondition]:
    return condition._conditions if isinstance(condition, CompositeHooks) else operands_of(condition)
