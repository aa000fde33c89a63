"""The composites beyond `|` and `&`: `then`, `times`, `only_from` and the quorum."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from .. import _validate
from .._compat import AnyCondition
from ._composite import Composite, bracketed, can_stop, require_stops
from ._node import Measure, Node
from ._record import ALREADY_TERMINATED
from ._traits import Traits

_Self = TypeVar("_Self", bound="Combinator")


class Combinator(Composite):
    """A composite that a method of its first condition builds, as in `a.times(3)`."""

    #: How many conditions it takes.
    arity: ClassVar[int] = 1

    def as_method_call(self, operands: list[str], call: str) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.{call}"

    @classmethod
    def from_parts(cls: type[_Self], conditions: list[AnyCondition], options: dict[str, Any]) -> _Self:
        if len(conditions) != cls.arity:
            raise ValueError(f"{cls.__name__} takes {cls.arity} in `conditions`, got {len(conditions)}.")
        return cls(*conditions, **options)


class ThenTermination(Combinator, module="stopwhen.base"):
    """Stop when `second` fires, which starts with the batch after the one in which `first` did. See `then()`."""

    arity = 2

    def __init__(self, first: AnyCondition, second: AnyCondition) -> None:
        self._conditions = (_validate.condition("first", first), _validate.condition("The argument of then()", second))
        require_stops([first], "then()")
        self.traits = Traits(can_stop=can_stop(second))

    def waiting_on(self, node: Node) -> Sequence[Node]:
        first, second = node.children
        return [first] if first.record is None else [second]

    def deciding(self, node: Node, *, so_far: bool) -> Sequence[Node]:
        first, second = node.children
        return [second] if so_far and first.record is not None else ()

    def restarts(self, index: int) -> bool:
        return index == 1

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        return Measure("in order", len(node.order), 2, sum(fractions) / 2)

    def express(self, operands: list[str]) -> str:
        return self.as_method_call(operands, f"then({operands[1]})")


class TimesTermination(Combinator, module="stopwhen.base"):
    """Stop at the `count`-th firing of a condition, which is reset between firings. `times()` builds this."""

    def __init__(self, condition: AnyCondition, count: int) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        require_stops([condition], "times()")
        self._count = _validate.count("count", count)

    def settle(self, node: Node) -> None:
        (child,) = node.children
        if child.record is None or child.record is ALREADY_TERMINATED:
            node.record = child.record
        elif node.record is None:
            node.count += 1
            if node.count < self._count:
                child.rearm()
                return
            super().settle(node)
            if node.record is not None and self._count > 1:
                node.record = node.record.replace(reason=f"{node.record.reason} ({self._count} times)")

    def deciding(self, node: Node, *, so_far: bool) -> Sequence[Node]:
        return ()

    def restarts(self, index: int) -> bool:
        return True

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        return Measure("times", node.count, self._count, (node.count + fractions[0]) / self._count)

    def express(self, operands: list[str]) -> str:
        return self.as_method_call(operands, f"times({self._count})")


class OnlyFromTermination(Combinator, module="stopwhen.base"):
    """Show a condition only the messages of `sources`, and stop when it fires. `only_from()` builds this."""

    def __init__(self, condition: AnyCondition, sources: str | Iterable[str]) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        self._sources = _validate.names("sources", sources)
        self.traits = Traits(can_stop=can_stop(condition))

    def narrow(self, sources: frozenset[str] | None) -> frozenset[str]:
        return frozenset(self._sources) if sources is None else sources.intersection(self._sources)

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        return Measure(f"only from {', '.join(self._sources)}", None, None, fractions[0])

    def express(self, operands: list[str]) -> str:
        return self.as_method_call(operands, f"only_from({', '.join(map(repr, self._sources))})")


class QuorumTermination(Composite, module="stopwhen.conditions"):
    """Stop once at least `needed` of the conditions have fired, in the same batch or in different ones."""

    def __init__(self, needed: int, conditions: Iterable[AnyCondition]) -> None:
        self._needed = _validate.count("needed", needed)
        self._conditions = _validate.conditions(conditions)
        if needed > len(self._conditions):
            raise ValueError(
                f"needed is {needed}, but there are only {len(self._conditions)} conditions, so it could never fire. "
                "Lower it, or add conditions."
            )
        if sum(map(can_stop, self._conditions)) < needed:
            require_stops(self._conditions, "a quorum")
        if len(set(map(id, self._conditions))) < len(self._conditions):
            raise ValueError(
                f"conditions lists one instance twice, which would give it two votes: {self._conditions!r:.200}. "
                "Make each voter its own, as in `approve.only_from(name)`."
            )

    def is_met(self, fired: Sequence[bool]) -> bool:
        return sum(fired) >= self._needed

    def express(self, operands: list[str]) -> str:
        return f"{type(self).__name__}({self._needed}, [{', '.join(operands)}])"

    @classmethod
    def from_parts(cls, conditions: list[AnyCondition], options: dict[str, Any]) -> QuorumTermination:
        return cls(conditions=conditions, **options)
