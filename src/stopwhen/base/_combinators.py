"""`then`, `times`, `only_from` and the quorum."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from .. import _validate
from .._compat import AnyCondition
from ._composite import Composite, bracketed, checked, checked_list
from ._fold import fold
from ._nodes import Leaf, Node, Quorum
from ._record import ALREADY_TERMINATED, joined


class ThenTermination(Composite, module="stopwhen.base"):
    """`first.then(second)`: `second` starts with the batch after the one in which `first` fired."""

    _stored_as: ClassVar = {"first": None, "second": None}

    def __init__(self, first: AnyCondition, second: AnyCondition) -> None:
        self._conditions = (checked("first", first), checked("The argument of then()", second))

    def _node(self, children: Sequence[Node]) -> Node:
        return _Then(self, children)

    def _has_own_timeline(self, index: int) -> bool:
        return index == 1

    def _expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.then({operands[1]})"


class _Then(Node):
    def waiting_on(self) -> Sequence[Node]:
        return self.children[:1] if self.children[0].record is None else self.children[1:]

    def settle(self) -> None:
        records = [child.record for child in self.children if child.record is not None]
        if len(records) == len(self.children):
            self.record = joined(self.condition, records)

    def gauge(self) -> tuple[str, int | None, int | None]:
        return "in order", sum(child.record is not None for child in self.children), len(self.children)


class TimesTermination(Composite, module="stopwhen.base"):
    """`condition.times(count)`: its `count`-th firing. It is reset between firings."""

    _stored_as: ClassVar = {"condition": None}

    def __init__(self, condition: AnyCondition, count: int) -> None:
        self._conditions = (checked("condition", condition),)
        self._count = _validate.count("count", count)

    def _node(self, children: Sequence[Node]) -> Node:
        return _Times(self, children, self._count)

    def _has_own_timeline(self, index: int) -> bool:
        return True

    def _expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.times({self._count})"


class _Times(Node):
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
    if isinstance(node, Leaf):
        node.reset()


class OnlyFromTermination(Composite, module="stopwhen.base"):
    """`condition.only_from(sources)`: it sees only those sources' messages."""

    _stored_as: ClassVar = {"condition": None}

    def __init__(self, condition: AnyCondition, sources: str | Iterable[str]) -> None:
        self._conditions = (checked("condition", condition),)
        self._sources = _validate.names("sources", sources)

    def _node(self, children: Sequence[Node]) -> Node:
        return _OnlyFrom(self, children, self._sources)

    def _admitted_sources(self) -> frozenset[str]:
        return frozenset(self._sources)

    def _expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.only_from({', '.join(map(repr, self._sources))})"


class _OnlyFrom(Quorum):
    def __init__(self, condition: AnyCondition, children: Sequence[Node], sources: list[str]) -> None:
        super().__init__(condition, children, 1)
        self.sources = sources

    def gauge(self) -> tuple[str, int | None, int | None]:
        return f"only from {', '.join(self.sources)}", None, None


class QuorumTermination(Composite, module="stopwhen.conditions"):
    """Fires once at least `needed` of its conditions have, in the same batch or in different ones."""

    _stored_as: ClassVar = {"conditions": None}

    def __init__(self, needed: int, conditions: Iterable[AnyCondition]) -> None:
        self._needed = _validate.count("needed", needed)
        self._conditions = checked_list(conditions)
        if needed > len(self._conditions):
            raise ValueError(
                f"needed is {needed}, but there are only {len(self._conditions)} conditions, so it could never fire. "
                "Lower it, or add conditions."
            )
        if len(set(map(id, self._conditions))) < len(self._conditions):
            raise ValueError(
                f"conditions lists one instance twice, which would give it two votes: {self._conditions!r:.200}. "
                "Make each voter its own, as in `approve.only_from(name)`."
            )

    @classmethod
    def _build(cls, conditions: Sequence[AnyCondition], options: dict[str, Any]) -> QuorumTermination:
        return cls(conditions=conditions, **options)

    def _node(self, children: Sequence[Node]) -> Node:
        return Quorum(self, children, self._needed)

    def _expression(self, operands: list[str]) -> str:
        return f"{type(self).__name__}({self._needed}, [{', '.join(operands)}])"
