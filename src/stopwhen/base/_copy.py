"""`fresh()`: copy a tree, keeping shared leaves shared."""

from __future__ import annotations

import copy
import types
from collections import deque
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from .._compat import AnyCondition
from . import _composite
from ._builtin import BuiltIn
from ._condition import TerminationCondition
from ._fold import fold
from ._nodes import Leaf
from ._state import filled_slots, state_of

_Condition = TypeVar("_Condition", bound=AnyCondition)

# A copy of an event, queue or client would be cut off from whoever holds the other end.
_SHARED_PACKAGES = frozenset(
    {"asyncio", "_asyncio", "anyio", "trio", "threading", "queue", "multiprocessing", "concurrent", "logging"}
    | {"httpx", "openai", "anthropic", "redis"}
)
_SHARED_CLASSES = frozenset({"ChatCompletionClient", "CancellationToken"})

#: True while a replay makes its copy.
rehearsing: ContextVar[bool] = ContextVar("stopwhen_rehearsing", default=False)


def fresh(condition: _Condition) -> _Condition:
    twin = _Copier(condition).condition(condition)
    Leaf(twin).reset()
    return cast(_Condition, twin)


def fresh_copy(condition: AnyCondition) -> AnyCondition:
    """`fresh()` for any condition, honouring an override."""
    return condition.fresh() if isinstance(condition, TerminationCondition) else fresh(condition)


class _Copier:
    def __init__(self, root: AnyCondition) -> None:
        self._root = root
        self._memo: dict[int, Any] = {}

    def condition(self, condition: AnyCondition) -> AnyCondition:
        def children_of(part: AnyCondition) -> Any:
            return () if id(part) in self._memo or self._has_own_fresh(part) else _composite.children_of(part)

        return fold(condition, children_of, self._copy)

    def _has_own_fresh(self, condition: AnyCondition) -> bool:
        own = getattr(type(condition), "fresh", TerminationCondition.fresh)
        return own is not TerminationCondition.fresh and condition is not self._root

    def _copy(self, original: Any, children: list[AnyCondition]) -> AnyCondition:
        if id(original) not in self._memo:
            twin = original.fresh() if self._has_own_fresh(original) else self._rebuild(original, children)
            state_of(twin).lineage = state_of(original).for_copy().lineage
            self._memo[id(original)] = twin
        return cast(AnyCondition, self._memo[id(original)])

    def _rebuild(self, original: Any, children: list[AnyCondition]) -> AnyCondition:
        twin = self._memo[id(original)] = copy.copy(original)
        attributes = vars(twin)
        attributes["_stopwhen"] = state_of(original).for_copy()
        done = {"_stopwhen"}
        if children:
            attributes["_conditions"] = tuple(children)
            attributes.pop("_compiled", None)
            done.add("_conditions")
        if isinstance(twin, BuiltIn):
            twin._copy_from(original)
            if rehearsing.get():
                twin._rehearse()
            if type(twin) is twin._builtin:
                return twin
            done.update(twin._kept_in_copies)
        for name in attributes.keys() - done:
            attributes[name] = self._value(attributes[name])
        for slot in filled_slots(twin):
            slot.__set__(twin, self._value(slot.__get__(twin)))
        return cast(AnyCondition, twin)

    def _value(self, value: Any) -> Any:
        if id(value) in self._memo:
            return self._memo[id(value)]
        if isinstance(value, AnyCondition):
            return self.condition(value)
        if isinstance(value, types.MethodType) and id(value.__self__) not in self._memo:
            return value
        if _is_shared(value):
            return value
        # Item by item, so that one lock in a list does not make the whole list shared.
        if type(value) in (list, dict, deque):
            twin = self._memo[id(value)] = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                twin[key] = self._value(value[key])
            return twin
        if type(value) is tuple:
            return tuple(self._value(item) for item in value)
        memo = dict(self._memo)  # a failed deepcopy leaves half-built objects in its memo
        try:
            twin = copy.deepcopy(value, memo)
        except Exception:
            return value
        self._memo = memo
        return twin


def _is_shared(value: object) -> bool:
    return any(
        kind.__module__.partition(".")[0] in _SHARED_PACKAGES or kind.__name__ in _SHARED_CLASSES
        for kind in type(value).__mro__
    )
