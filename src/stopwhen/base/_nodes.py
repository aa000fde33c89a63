"""The parts of a plan. Nodes hold who has fired, so a composite never has to trust a child's `terminated`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

from .._compat import AnyCondition
from ..messages import Message
from . import _reset
from ._builtin import BuiltIn
from ._condition import TerminationCondition, Verdict
from ._progress import Progress
from ._record import StopRecord, joined, record_of
from ._state import state_of


class Node:
    def __init__(self, condition: AnyCondition, children: Sequence[Node] = ()) -> None:
        self.condition = condition
        self.children = children
        self.record: StopRecord | None = None

    def waiting_on(self) -> Sequence[Node]:
        """The children that see the next batch, unless they have fired."""
        return self.children

    def settle(self) -> None:
        """Set `record` if the children that have fired are enough."""

    def gauge(self) -> tuple[str, int | None, int | None]:
        """Label, used and limit."""
        raise NotImplementedError

    def progress(self, children: list[Progress]) -> Progress:
        label, used, limit = self.gauge()
        return Progress(self.condition, label, self.record is not None, used, limit, children=tuple(children))

    def publish(self) -> None:
        """Let an inner composite show that it has fired."""
        if isinstance(self.condition, TerminationCondition) and self.record and self.record.firings:
            self.condition._latch(self.record)

    def forget(self) -> None:
        self.record = None

    def clear(self) -> None:
        self.forget()
        if self.children and isinstance(self.condition, TerminationCondition):
            self.condition._terminated = False


class Quorum(Node):
    """Fires once `needed` children have: one for an Or, all for an And. Reasons keep the order of firing."""

    def __init__(self, condition: AnyCondition, children: Sequence[Node], needed: int) -> None:
        super().__init__(condition, children)
        self.needed = needed
        self.fired: dict[int, StopRecord] = {}

    def settle(self) -> None:
        for index, child in enumerate(self.children):
            if child.record is not None:
                self.fired.setdefault(index, child.record)
        if len(self.fired) >= self.needed:
            self.record = joined(self.condition, self.fired.values())

    def forget(self) -> None:
        super().forget()
        self.fired.clear()

    def gauge(self) -> tuple[str, int | None, int | None]:
        label = "any of" if self.needed == 1 else "all of" if self.needed == len(self.children) else "quorum"
        return label, len(self.fired), self.needed


class Leaf(Node):
    def __init__(self, condition: AnyCondition, sources: frozenset[str] | None = None) -> None:
        super().__init__(condition)
        self.state = state_of(condition)
        self.mid_turn = bool(getattr(condition, "mid_turn", False))
        self.wants_empty_batches = self.mid_turn and getattr(condition, "_fires_without_messages", True)
        #: Whether it has been checked by a run since its last reset.
        self.begun = False
        #: Set if the rule can be called without a coroutine.
        self._direct = (
            condition
            if isinstance(condition, TerminationCondition) and "__call__" not in condition._overridden
            else None
        )
        self._judge_all = self._call if self._direct is None else self._direct._judge
        self._sources = sources
        #: A shared budget must be charged for the whole run, also after it or its branch has fired.
        self.keeps_counting = bool(getattr(condition, "_keeps_counting", False))
        self.was_active = self.retired = False
        #: Earlier leaves of the plan on the same account. What one of them sees, it charges.
        self.peers: list[Leaf] = []
        plain = sources is None and not self.keeps_counting
        self.judge: Callable[[Sequence[Message]], Verdict] = self._judge_all if plain else self._judge_with_care

    def _judge_with_care(self, messages: Sequence[Message]) -> Verdict:
        if self._sources is not None:
            messages = [message for message in messages if message.source in self._sources]
            if not messages and not self.wants_empty_batches:
                return None
        if self.peers:
            messages = [m.model_copy(update={"models_usage": None}) if self._peer_charges(m) else m for m in messages]
        return cast("BuiltIn", self.condition)._keep_count(messages) if self.retired else self._judge_all(messages)

    def _peer_charges(self, message: Message) -> bool:
        return any(
            peer.was_active and (peer._sources is None or message.source in peer._sources) for peer in self.peers
        )

    def forget(self) -> None:
        super().forget()
        self.was_active = self.retired = False

    def progress(self, children: list[Progress]) -> Progress:
        fired = self.record is not None
        if isinstance(self.condition, TerminationCondition):
            report = self.condition.progress  # a subclass may use this name for something of its own
            own = report() if callable(report) else TerminationCondition.progress(self.condition)
            if isinstance(own, Progress):
                return dataclasses.replace(own, fired=fired)
        return Progress(self.condition, type(self.condition).__name__, fired)

    async def _call(self, messages: Sequence[Message]) -> StopRecord | None:
        stop = await self.condition(messages)
        if stop is None:
            return None
        if isinstance(self.condition, TerminationCondition):
            return self.state.last_stop
        return record_of(self.condition, stop.content, stop.source)

    def fire(self, record: StopRecord) -> None:
        self.record = record
        if self._direct is not None:
            self._direct._latch(record)

    def is_terminated(self) -> bool:
        if isinstance(self.condition, TerminationCondition):
            return self.condition._has_fired()
        return not self.state.resets and self.condition.terminated

    def reset(self) -> _reset.Reset:
        self.begun = False
        condition: Any = self.condition
        if isinstance(condition, TerminationCondition):
            return _reset.all_of([condition.reset()])
        return _reset.start(type(condition).reset, condition, self.state.resets)
