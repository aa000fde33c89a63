"""Walk a tree of conditions, ours and AutoGen's alike. Nothing here recurses, so a chain may be thousands deep."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, TypeVar

from .._compat import AnyCondition, autogen_name

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AUTOGEN_OPERATORS = {"OrTerminationCondition": "|", "AndTerminationCondition": "&"}


class Branch:
    """A branch is one of our conditions that is made of others."""

    _conditions: tuple[AnyCondition, ...]
    #: The operator that builds it, if one does.
    symbol: ClassVar[str | None] = None


def operator_of(condition: object) -> str | None:
    """Give the symbol of a plain Or or And, ours or AutoGen's. A user's subclass of one has none."""
    kind = type(condition)
    if issubclass(kind, Branch):
        return kind.symbol if is_ours(kind) else None
    return _AUTOGEN_OPERATORS.get(autogen_name(kind) or "")


def is_ours(definition: object) -> bool:
    """Whether a class or a function is this library's own."""
    return str(getattr(definition, "__module__", "")).startswith("stopwhen.")


def operands_of(condition: Any) -> Sequence[AnyCondition]:
    """Give the conditions of a plain Or or And, and none for any other condition."""
    return condition._conditions if operator_of(condition) else ()


def children_of(condition: Any) -> Sequence[AnyCondition]:
    """Give the conditions of any composite of ours, or of AutoGen's Or or And."""
    return condition._conditions if issubclass(type(condition), Branch) else operands_of(condition)


def conditions_in(root: AnyCondition) -> list[AnyCondition]:
    """List every condition of a tree once, children before their parents."""
    found: list[AnyCondition] = []
    fold(root, children_of, lambda condition, _: found.append(condition))
    return found


def below_autogens_operators(root: AnyCondition, only: str = "|&") -> list[AnyCondition]:
    """List the conditions that AutoGen's own Or and And would call, starting at `root`. Any other root gives itself.

    The walk passes through the operators whose symbols are in `only`.
    """
    found, pending = [], [root]
    while pending:
        condition = pending.pop()
        if (operator := operator_of(condition)) and operator in only and not isinstance(condition, Branch):
            pending += reversed(operands_of(condition))
        else:
            found.append(condition)
    return found


def fold(
    root: _Item,
    children_of: Callable[[_Item], Sequence[_Item]],
    combine: Callable[[_Item, list[_Result]], _Result],
    key: Callable[[_Item], Hashable] = id,
) -> _Result:
    """Combine a tree from the leaves up, left to right, and once for each key."""
    results: dict[Hashable, _Result] = {}
    stack: list[tuple[_Item, Sequence[_Item] | None]] = [(root, None)]
    while stack:
        item, children = stack.pop()
        if children is not None:
            results[key(item)] = combine(item, [results[key(child)] for child in children])
        elif key(item) not in results:
            children = children_of(item)
            stack.append((item, children))
            stack.extend((child, None) for child in reversed(children))
    return results[key(root)]
