"""`a | b` and `a & b`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeVar

from .._compat import AnyCondition
from ._composite import Composite, checked, checked_list
from ._nodes import Node, Quorum
from ._record import operands_of, operator_of

_Self = TypeVar("_Self", bound="_Operator")


class _Operator(Composite):
    _operator: ClassVar[str]
    _infix = True

    def __init__(self, *conditions: AnyCondition) -> None:
        flat: list[AnyCondition] = []
        stack = list(reversed(checked_list(conditions)))
        while stack:
            condition = stack.pop()
            if operator_of(condition) != self._operator:
                flat.append(condition)
            elif isinstance(condition, _Operator):
                flat.extend(condition._conditions)
            else:  # AutoGen's composites nest
                stack.extend(reversed(operands_of(condition)))
        self._conditions = tuple(flat)

    @classmethod
    def _of(cls: type[_Self], left: AnyCondition, right: object) -> _Self:
        return cls(left, checked(f"The right side of {cls._operator}", right))

    def _node(self, children: Sequence[Node]) -> Node:
        return Quorum(self, children, 1 if self._operator == "|" else len(children))


class OrTerminationCondition(_Operator, module="stopwhen.base"):
    """Fires when any of its conditions does."""

    _operator = "|"


class AndTerminationCondition(_Operator, module="stopwhen.base"):
    """Fires when all of its conditions have, in the same batch or in different ones."""

    _operator = "&"


class OrTermination(OrTerminationCondition):
    """`OrTerminationCondition`, given a list."""

    _operator = "|"

    def __init__(self, conditions: Iterable[AnyCondition]) -> None:
        super().__init__(*checked_list(conditions))


class AndTermination(AndTerminationCondition):
    """`AndTerminationCondition`, given a list."""

    _operator = "&"

    def __init__(self, conditions: Iterable[AnyCondition]) -> None:
        super().__init__(*checked_list(conditions))
