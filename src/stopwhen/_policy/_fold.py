from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def fold(
    root: _Item,
    children_of: Callable[[_Item], Sequence[_Item]],
    combine: Callable[[_Item, list[_Result]], _Result],
    key: Callable[[_Item], Hashable] = id,
) -> _Result:
    """Combine a tree from the leaves up, left to right, once per key, and without recursion."""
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
