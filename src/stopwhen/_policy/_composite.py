"""Conditions made of other conditions: their base class, and `|` and `&`."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel

from .. import _validate
from .._compat import AnyCondition, Message, autogen_name
from . import _config, _reset
from ._builtin import BuiltIn, config_of
from ._node import Measure, Node
from ._plan import own_plan
from ._progress import Progress
from ._record import joined
from ._styles import builtin_of
from ._traits import Traits, traits_of
from ._tree import Branch, children_of, fold, operands_of, operator_of

_Self = TypeVar("_Self", bound="Composite")


class Composite(BuiltIn, Branch):
    """A composite states when it is met. Its plan asks the leaves, and keeps in a `Node` who has fired.

    Like every condition's, its `check`, `reset` and `terminated` are reached through `_calling.py`.
    The methods from `is_met` to `measure` are the `Rule` that a plan follows. A subclass overrides what differs.
    """

    not_in_config: ClassVar[tuple[str, ...]] = ("condition", "conditions", "first", "second")

    def check(self, messages: Sequence[Message]) -> Any:
        return (self._stopwhen.plan or own_plan(self)).step(messages)

    def reset(self) -> Any:
        return _reset.all_of(own_plan(self).reset())

    @property
    def terminated(self) -> bool:
        return self._terminated or own_plan(self).is_terminated()

    def progress(self) -> Progress:
        return own_plan(self).progress()

    def is_met(self, fired: Sequence[bool]) -> bool:
        """Say whether the composite fires, given which of its conditions have."""
        return all(fired)

    def needed(self, count: int) -> int:
        """Give how many of its `count` conditions must fire."""
        return bisect.bisect_left(range(count + 1), True, key=lambda k: self.is_met([True] * k + [False] * (count - k)))

    def settle(self, node: Node) -> None:
        """Give the node a record if its children that have fired are enough. Reasons keep the order of firing."""
        records = [child.record for child in node.children]
        known = set(node.order)
        node.order += [index for index, record in enumerate(records) if record is not None and index not in known]
        if self.is_met([record is not None for record in records]):
            fired = [record for index in node.order if (record := records[index]) is not None]
            node.record = joined(node.condition, fired)
            # The stop waits for a wrap-up's last call, unless the plain stops among them are enough.
            if not self.is_met([record is not None and record.instruction is None for record in records]):
                node.record = node.record.replace(instruction=next(filter(None, (one.instruction for one in fired))))

    def waiting_on(self, node: Node) -> Sequence[Node]:
        """Give the children that see the next batch, unless they have fired."""
        return node.children

    def deciding(self, node: Node, *, so_far: bool) -> Sequence[Node]:
        """Give the children whose firing would be enough by itself. With `so_far`, a part that is over may count."""
        return node.children if self.is_met([True] + [False] * (len(node.children) - 1)) else ()

    def restarts(self, index: int) -> bool:
        """Say whether that child starts later than the composite, or is reset on its own."""
        return False

    def narrow(self, sources: frozenset[str] | None) -> frozenset[str] | None:
        """Give the sources whose messages its children see, of those that the composite does. None stands for all."""
        return sources

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        """Say how far the node is, given how far each of its children is."""
        needed = self.needed(len(fractions))
        label = "any of" if needed == 1 else "all of" if needed == len(fractions) else "quorum"
        return Measure(label, len(node.order), needed, sorted(fractions)[-needed])

    def express(self, operands: list[str]) -> str | None:
        """Write the composite as an expression, given those of its conditions. None stands for a call of its class."""
        return None

    def __repr__(self) -> str:
        root: AnyCondition = self
        return fold(root, children_of, _express)

    def _to_config(self) -> BaseModel:
        children = [_config.dump_child(child) for child in self._conditions]
        return config_of(self, BuiltIn if operator_of(self) else Composite, conditions=children)

    @classmethod
    def _from_config(cls: type[_Self], config: Any) -> _Self:
        options = dict(config)
        return cls.from_parts([_config.load_child(child) for child in options.pop("conditions")], options)

    @classmethod
    def from_parts(cls: type[_Self], conditions: list[AnyCondition], options: dict[str, Any]) -> _Self:
        """Build the composite from its config's conditions and other arguments."""
        return cls(*conditions, **options)


class _Operator(Composite):
    def __init__(self, *conditions: AnyCondition) -> None:
        """Take the operands. A chain of one operator is kept flat."""
        flat: list[AnyCondition] = []
        stack = list(reversed(_validate.conditions(conditions)))
        while stack:
            condition = stack.pop()
            if operator_of(condition) != self.symbol:
                flat.append(condition)
            elif isinstance(condition, _Operator):
                flat.extend(condition._conditions)
            else:  # AutoGen's composites nest
                stack.extend(reversed(operands_of(condition)))
        self._conditions = tuple(flat)
        if self.symbol == "&":
            require_stops(conditions, "`&`")
        self.traits = Traits(can_stop=any(map(can_stop, conditions)))


class OrTerminationCondition(_Operator, module="stopwhen.base"):
    """Stop when any of the conditions fires. `a | b` builds this.

    Every condition sees each batch, and the reason names all that fired in it.
    """

    symbol = "|"

    def is_met(self, fired: Sequence[bool]) -> bool:
        return any(fired)


class AndTerminationCondition(_Operator, module="stopwhen.base"):
    """Stop when all of the conditions have fired, in the same batch or in different ones. `a & b` builds this.

    A condition that has fired is not asked again until the reset.
    """

    symbol = "&"

    def is_met(self, fired: Sequence[bool]) -> bool:
        return all(fired)


class OrTermination(OrTerminationCondition):
    """Stop when any condition in a list fires. `OrTermination([a, b])` means `a | b`."""

    def __init__(self, conditions: Iterable[AnyCondition]) -> None:
        super().__init__(*_validate.conditions(conditions))


class AndTermination(AndTerminationCondition):
    """Stop when all conditions in a list have fired. `AndTermination([a, b])` means `a & b`."""

    def __init__(self, conditions: Iterable[AnyCondition]) -> None:
        super().__init__(*_validate.conditions(conditions))


def can_stop(condition: AnyCondition) -> bool:
    return traits_of(condition).can_stop


def require_stops(conditions: Iterable[AnyCondition], where: str) -> None:
    """Raise ValueError if one of the conditions can never stop a run, since `where` would wait for it for ever."""
    for condition in conditions:
        if not can_stop(condition):
            raise ValueError(
                f"{condition!r:.200} never stops a run, so {where} would wait for it for ever. Join it to the rest "
                "with `|`, as in `a.notify(f) | a.wrap_up()`, or put the action last, as in `(a & b).nudge(text)`."
            )


def _express(condition: AnyCondition, parts: list[str]) -> str:
    """Write a condition as an expression, given the expressions of its children."""
    if not parts:
        name = autogen_name(type(condition))
        return repr(condition) if name is None else f"autogen_agentchat.conditions.{name}(...)"
    if isinstance(condition, Composite) and (expression := condition.express(parts)):
        return expression
    operator = operator_of(condition)
    if operator is None or len(parts) == 1:
        kind = (operator and builtin_of(condition)) or type(condition)  # `OrTermination` would need a list
        return f"{kind.__name__}({', '.join(parts)})"
    return f" {operator} ".join(map(bracketed, children_of(condition), parts))


def bracketed(condition: AnyCondition, expression: str) -> str:
    return f"({expression})" if len(operands_of(condition)) > 1 else expression
