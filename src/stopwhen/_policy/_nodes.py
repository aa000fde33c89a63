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
from ._record import ALREADY_TERMINATED, StopRecord, Verdict, joined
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
            self.record = joined(self.condition, records)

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
        record = joined(self.condition, [child.record])
        times = "" if self.needed == 1 else f" ({self.needed} times)"
        self.record = dataclasses.replace(record, reason=record.reason + times)

    def forget(self) -> None:
        super().forget()
        self.firings = 0

    def gauge(self) -> tuple[str, int | None, int | None]:
        return "times", self.firings, self.needed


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
