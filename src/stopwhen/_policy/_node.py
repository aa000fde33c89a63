"""A node is one place of one condition in a plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .._compat import Message
from .._ledger._ledger import BilledBatch, Share, charged_in
from . import _styles
from ._progress import Progress
from ._record import StopRecord, Verdict
from ._reset import Reset
from ._state import state_of
from ._traits import traits_of
from ._tree import Branch, fold


class Measure(NamedTuple):
    """A composite's part of its `Progress`."""

    label: str
    used: int | None
    limit: int | None
    fraction: float


class Rule(Protocol):
    """What a plan asks of a composite. `Composite` says what each method means."""

    def settle(self, node: Node) -> None: ...
    def waiting_on(self, node: Node) -> Sequence[Node]: ...
    def deciding(self, node: Node, *, so_far: bool) -> Sequence[Node]: ...
    def restarts(self, index: int) -> bool: ...
    def narrow(self, sources: frozenset[str] | None) -> frozenset[str] | None: ...
    def measure(self, node: Node, fractions: list[float]) -> Measure: ...


class Node:
    """A node holds the record of its condition's firing, so a composite never has to trust a child's `terminated`.

    A leaf sees the messages of `sources`, or of all if that is None. Any other node has a `rule` and `children`.
    """

    def __init__(
        self,
        condition: Any,
        sources: frozenset[str] | None = None,
        rule: Rule | None = None,
        children: Sequence[Node] = (),
    ) -> None:
        self.condition, self.sources, self.rule, self.children = condition, sources, rule, children
        self.state, self.traits = state_of(condition), traits_of(condition)
        self.mid_turn = bool(getattr(condition, "mid_turn", False))
        self.wants_empty_batches = self.mid_turn and not self.traits.needs_messages
        #: Whether it is a leaf with a built-in's rule as it stands.
        self.has_stock_rule = _styles.has_stock_rule(condition) and not isinstance(condition, Branch)
        self.has_users_reset = _styles.is_foreign(condition) or "reset" in _styles.overrides_of(condition)
        #: Whether the plan resets its condition. A composite with a `reset` of the user's resets those inside it.
        self.is_reset_by_plan = rule is None
        self.share = None if self.traits.payer is None else Share(self.traits.payer, sources, active=False)
        #: Whether a run has asked it since its last reset.
        self.begun = False
        self._bind()
        self.forget()

    def forget(self) -> None:
        """Forget what the node has recorded in this run."""
        self.record: StopRecord | None = None
        #: The places of the children that have fired, in that order.
        self.order: list[int] = []
        #: How often its child has fired, under `times` or an action.
        self.count = 0
        #: An action's firings that have yet to be acted on, and a nudge's that have yet to be logged.
        self.due: list[StopRecord] = []
        self.unreported: list[StopRecord] = []
        #: Whether it has been among the leaves to ask.
        self.was_active = False

    def _bind(self) -> None:
        """Set `ask`, the function that shows a leaf a batch. It is chosen once, to keep a check fast."""
        # The plan itself charges a stock budget, so that is only read.
        is_charged = self.share is not None and self.has_stock_rule
        self._ask_all = self.condition.read_account if is_charged else _styles.rule_of(self.condition)
        self.ask: Callable[[Sequence[Message]], object] = self._ask_all if self.sources is None else self._ask_admitted

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("ask", "_ask_all")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._bind()

    def admits(self, source: str) -> bool:
        return self.sources is None or source in self.sources

    def admitted(self, messages: Sequence[Message]) -> list[Message]:
        """Give those of the messages, and of a plain team's bill, whose source the node sees."""
        own = [message for message in messages if self.admits(message.source)]
        return BilledBatch(own, self.admitted(messages.bill)) if isinstance(messages, BilledBatch) else own

    def _ask_admitted(self, messages: Sequence[Message]) -> object:
        messages = self.admitted(messages)
        return self._ask_all(messages) if messages or self.wants_empty_batches or self._is_billed(messages) else None

    def _is_billed(self, messages: Sequence[Message]) -> bool:
        return self.traits.pricing is not None and bool(charged_in(messages))

    def judge(self, messages: Sequence[Message]) -> Verdict:
        """Ask a leaf about a batch, without latching it."""
        answer = self.ask(messages)
        return None if answer is None else _styles.as_verdict(self.condition, answer)

    def judge_offline(self, messages: Sequence[Message]) -> Verdict:
        """Ask a leaf with a stock rule, without a round trip to any server."""
        if self.share is not None:
            return _styles.as_verdict(self.condition, self.condition.recall_account())
        return _styles.as_verdict(self.condition, self._ask_all(self.admitted(messages)))

    def fire(self, record: StopRecord) -> None:
        self.record = record
        _styles.latch(self.condition, record)

    @property
    def is_open(self) -> bool:
        """Whether its children may yet change its record. A plain stop overtakes one that waits for a last call."""
        return self.record is None or self.record.instruction is not None

    def publish(self, record: StopRecord) -> None:
        """Set `terminated` and `last_stop` of a composite inside the plan, which has fired."""
        self.state.outcome.stop, self.state.has_fired = record, True
        vars(self.condition)["_terminated"] = True

    def take_due(self) -> list[StopRecord]:
        due, self.due = self.due, []
        return due

    def clear(self) -> None:
        """Forget the run, and undo `publish`."""
        self.forget()
        self.begun = False
        if self.children:
            vars(self.condition).pop("_terminated", None)
            self.state.is_checked = self.state.has_fired = self.state.is_held = False

    def reset(self) -> Reset:
        return _styles.reset_condition(self.condition) if self.is_reset_by_plan else Reset()

    def rearm(self) -> None:
        """Reset this part of the plan in the middle of a run, so that it can fire again."""

        def rearm_one(node: Node, _: list[None]) -> None:
            node.clear()
            node.reset()

        fold(self, lambda node: node.children, rearm_one)

    def progress(self, children: list[Progress]) -> Progress:
        if self.rule is not None:
            parts = zip(children, self.children, strict=True)
            measure = self.rule.measure(self, [part.fraction * child.traits.can_stop for part, child in parts])
            has_fired = self.record is not None or not self.rule.waiting_on(self)
            return Progress(self.condition, fired=has_fired, children=tuple(children), **measure._asdict())
        report = getattr(self.condition, "progress", None)  # a subclass may use this name for something of its own
        own = report() if callable(report) and not _styles.is_foreign(self.condition) else None
        if not isinstance(own, Progress):
            own = Progress(self.condition, type(self.condition).__name__, False)
        return dataclasses.replace(own, fired=self.record is not None)
