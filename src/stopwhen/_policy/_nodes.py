"""The parts of a plan. Nodes hold who has fired, so a composite never has to trust a child's `terminated`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .._compat import AnyCondition, Message
from .._ledger._ledger import Share
from .._ledger._pricing import Pricing
from ._chunks import Listener
from ._fold import fold
from ._progress import Progress
from ._record import ALREADY_TERMINATED, StopRecord, Verdict, joined, record_of
from ._reset import Reset
from ._state import state_of


class Node:
    #: Stands for a composite whose class overrides `reset`. That resets the conditions inside it.
    resetter: Leaf | None = None
    has_custom_reset = False

    def __init__(self, condition: AnyCondition, children: Sequence[Node] = ()) -> None:
        self.condition = condition
        self.children = children
        self.state = state_of(condition)
        self.record: StopRecord | None = None
        self.can_stop = getattr(condition, "_stopwhen_can_stop", True)

    @property
    def is_open(self) -> bool:
        """Whether its children may yet change its record. A plain stop overtakes one that waits for a last call."""
        return self.record is None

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
        nearness = [part.fraction * child.can_stop for part, child in zip(children, self.children, strict=True)]
        has_fired, own = self.record is not None, self.fraction(nearness)
        return Progress(self.condition, label, has_fired, used, limit, children=(*children,), _nearness=own)

    def fraction(self, children: list[float]) -> float:
        return sum(children) / len(children)

    def publish(self) -> None:
        """Let an inner composite show that it has fired."""
        if self.record and self.record.firings:
            self.state.last_stop = self.record
            vars(self.condition)["_terminated"] = True

    def forget(self) -> None:
        self.record = None

    def clear(self) -> None:
        self.forget()
        if self.children:
            vars(self.condition).pop("_terminated", None)

    def reset(self) -> Reset:
        return Reset() if self.resetter is None else self.resetter.reset()


class Quorum(Node):
    """Fires once `needed` children have: one for an Or, all for an And. Reasons keep the order of firing."""

    def __init__(self, condition: AnyCondition, children: Sequence[Node], needed: int) -> None:
        super().__init__(condition, children)
        self.needed = needed
        self.fired: dict[int, StopRecord] = {}

    @property
    def is_open(self) -> bool:
        return self.record is None or self.record._wrap_up is not None

    def settle(self) -> None:
        for index, child in enumerate(self.children):
            if child.record is not None:
                self.fired[index] = child.record
        if len(self.fired) >= self.needed:
            self.record = _joined(self.condition, list(self.fired.values()), self.needed)

    def fraction(self, children: list[float]) -> float:
        return sorted(children)[-self.needed]

    def forget(self) -> None:
        super().forget()
        self.fired.clear()

    def gauge(self) -> tuple[str, int | None, int | None]:
        label = "any of" if self.needed == 1 else "all of" if self.needed == len(self.children) else "quorum"
        return label, len(self.fired), self.needed


class OnlyFrom(Quorum):
    def __init__(self, condition: AnyCondition, children: Sequence[Node], sources: list[str]) -> None:
        super().__init__(condition, children, 1)
        self.sources = sources

    def gauge(self) -> tuple[str, int | None, int | None]:
        return f"only from {', '.join(self.sources)}", None, None


class Then(Node):
    def waiting_on(self) -> Sequence[Node]:
        return self.children[:1] if self.children[0].record is None else self.children[1:]

    def settle(self) -> None:
        records = [child.record for child in self.children if child.record is not None]
        if len(records) == len(self.children):
            self.record = _joined(self.condition, records, len(records))

    def gauge(self) -> tuple[str, int | None, int | None]:
        return "in order", sum(child.record is not None for child in self.children), len(self.children)


class Times(Node):
    def __init__(self, condition: AnyCondition, children: Sequence[Node], needed: int) -> None:
        super().__init__(condition, children)
        self.needed = needed
        self.firings = 0

    def settle(self) -> None:
        child = self.children[0]
        if child.record is None or child.record is ALREADY_TERMINATED:
            self.record = child.record
            return
        self.firings += 1
        if self.firings < self.needed:
            fold(child, lambda node: node.children, _rearm)
            return
        record = _joined(self.condition, [child.record], 1)
        times = "" if self.needed == 1 else f" ({self.needed} times)"
        self.record = dataclasses.replace(record, reason=record.reason + times)

    def forget(self) -> None:
        super().forget()
        self.firings = 0

    def gauge(self) -> tuple[str, int | None, int | None]:
        return "times", self.firings, self.needed

    def fraction(self, children: list[float]) -> float:
        return (self.firings + children[0]) / self.needed


class WrapUp(Quorum):
    def __init__(self, condition: AnyCondition, children: Sequence[Node], text: str, grace: float) -> None:
        super().__init__(condition, children, 1)
        self.text, self.grace = text, grace

    @property
    def is_open(self) -> bool:
        return self.record is None

    def settle(self) -> None:
        super().settle()
        if self.record is not None and self.record is not ALREADY_TERMINATED:
            self.record = dataclasses.replace(self.record, _wrap_up=self.text)

    def gauge(self) -> tuple[str, int | None, int | None]:
        return "wrap up", None, None


class Action(Node):
    """A nudge, which has a `text`, or a notification. It never fires. Whoever carries it out takes what is `due`."""

    def __init__(
        self, condition: AnyCondition, children: Sequence[Node], repeats: bool, text: str | None = None
    ) -> None:
        super().__init__(condition, children)
        self.repeats, self.text = repeats, text
        self.times = 0
        self.due: list[StopRecord] = []
        #: The nudges that have yet to be logged.
        self.unreported: list[StopRecord] = []

    def waiting_on(self) -> Sequence[Node]:
        return self.children if self.repeats or not self.times else ()

    def settle(self) -> None:
        child = self.children[0]
        if child.record is None or not self.waiting_on() or (self.times and child.record is ALREADY_TERMINATED):
            return
        self.times += 1
        if child.record is ALREADY_TERMINATED:
            self.due.append(record_of(child.condition, "The condition was met before the run began", "stopwhen"))
            return
        self.due.append(child.record)
        self.unreported += [child.record] if self.text else []
        if self.repeats:
            fold(child, lambda node: node.children, _rearm)

    def take(self) -> list[StopRecord]:
        due, self.due = self.due, []
        return due

    def forget(self) -> None:
        self.times, self.due, self.unreported = 0, [], []

    def progress(self, children: list[Progress]) -> Progress:
        label, limit = "notify" if self.text is None else "nudge", None if self.repeats else 1
        is_done, own = not self.waiting_on(), children[0].fraction
        return Progress(self.condition, label, is_done, self.times, limit, children=(*children,), _nearness=own)


def _joined(composite: AnyCondition, records: list[StopRecord], needed: int) -> StopRecord:
    """It waits for a last call unless the plain stops among them are enough."""
    record, texts = joined(composite, records), [one._wrap_up for one in records if one._wrap_up is not None]
    return record if len(records) - len(texts) >= needed else dataclasses.replace(record, _wrap_up=texts[0])


def _rearm(node: Node, _: list[None]) -> None:
    node.clear()
    node.reset()


class Leaf(Node):
    """One condition, whatever style it is written in. The adapter has a kind of leaf for each."""

    #: Whether its rule is a built-in's as it stands.
    has_stock_rule = False
    has_custom_reset = True
    #: Whether a composite's own `reset` sees to this one's.
    is_reset_from_above = False
    #: Whether it is a deadline or a button, or a condition on spend.
    cuts = meters = False
    #: Whether it is a hard cap, and whether it gets streamed text.
    is_hard = listens = False
    is_remote = False
    fires_unprompted = True
    #: Whether asking it runs code that is not ours.
    runs_users_code = True
    share: Share | None = None
    pricing: Pricing | None = None

    def __init__(self, condition: AnyCondition, sources: frozenset[str] | None = None) -> None:
        super().__init__(condition)
        self.mid_turn = bool(getattr(condition, "mid_turn", False))
        self.wants_empty_batches = self.mid_turn and self.fires_unprompted
        #: Whether it has been checked by a run since its last reset, and whether it has been one to ask.
        self.begun = self.was_active = False
        self._sources = sources
        self._bind()

    def _bind(self) -> None:
        self.judge: Callable[[Sequence[Message]], Verdict] = (
            self._judge_some if self._sources is not None else self.rule()
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "judge"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._bind()

    def admits(self, source: str) -> bool:
        return self._sources is None or source in self._sources

    def admitted(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [message for message in messages if self._sources is None or message.source in self._sources]

    def _judge_some(self, messages: Sequence[Message]) -> Verdict:
        messages = self.admitted(messages)
        return self.rule()(messages) if messages or self.wants_empty_batches else None

    def forget(self) -> None:
        super().forget()
        self.was_active = False

    def rule(self) -> Callable[[Sequence[Message]], Verdict]:
        raise NotImplementedError

    def judge_offline(self, messages: Sequence[Message]) -> Verdict:
        raise NotImplementedError

    def fire(self, record: StopRecord) -> None:
        self.record = record

    def is_terminated(self) -> bool:
        raise NotImplementedError

    def reset(self) -> Reset:
        self.begun = False
        return Reset() if self.is_reset_from_above else self.reset_condition()

    def reset_condition(self) -> Reset:
        raise NotImplementedError

    def listen(self, source: str) -> Listener:
        raise NotImplementedError

    def stir(self, waits: int) -> None:
        pass

    def begin_run(self, *, is_copy: bool) -> None:
        pass

    async def end_run(self, *, is_copy: bool) -> None:
        pass
