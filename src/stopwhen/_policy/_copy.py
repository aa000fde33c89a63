"""`fresh()`: copy a tree, keeping shared leaves shared."""

from __future__ import annotations

import copy
import functools
import types
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._compat import AnyCondition
from .._context import Variable, new_variable
from ._adapter import is_autogens_button, leaf_for
from ._fold import fold
from ._hooks import Hooks, children_of
from ._state import Identity, State, adopt, state_of

_Answer = TypeVar("_Answer")
_Condition = TypeVar("_Condition", bound=AnyCondition)

# A copy of an event, queue or client would be cut off from whoever holds the other end.
_SHARED_PACKAGES = frozenset(
    {"asyncio", "_asyncio", "anyio", "trio", "threading", "queue", "multiprocessing", "concurrent", "logging"}
    | {"httpx", "openai", "anthropic", "redis"}
)
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_SHARED_CLASSES = frozenset({"ChatCompletionClient", "CancellationToken"})

#: True while a replay makes its copy.
rehearsing: Variable[bool] = new_variable("stopwhen_rehearsing", default=False)


def shallow(condition: _Condition) -> _Condition:
    """`copy.copy`: the twin counts for itself, and belongs to no run."""
    twin = object.__new__(type(condition))
    attributes = vars(twin)
    attributes.update(vars(condition))
    state = state_of(condition)
    attributes["_stopwhen"] = State(Identity(state.identity.lineage), state.latch, state.last_stop)
    if "_stopwhen_state" in attributes:
        attributes["_stopwhen_state"] = copy.copy(attributes["_stopwhen_state"])
    for slot in _filled_slots(condition):
        slot.__set__(twin, slot.__get__(condition))
    return twin


def fresh(condition: _Condition) -> _Condition:
    twin = _Copier(condition).condition(condition)
    leaf_for(twin).reset()
    return cast(_Condition, twin)


def fresh_copy(condition: Any) -> AnyCondition:
    """`fresh()` for any condition, honouring an override."""
    return cast(AnyCondition, condition.fresh() if hasattr(type(condition), "_stopwhen_rule") else fresh(condition))


class _Copier:
    def __init__(self, root: AnyCondition) -> None:
        self._root = root
        self._memo: dict[int, Any] = {}

    def condition(self, condition: AnyCondition) -> AnyCondition:
        def parts_to_copy(part: AnyCondition) -> Any:
            return () if id(part) in self._memo or self._has_own_fresh(part) else children_of(part)

        return fold(condition, parts_to_copy, self._copy)

    def _has_own_fresh(self, condition: AnyCondition) -> bool:
        return condition is not self._root and _overrides_fresh(type(condition))

    def _copy(self, original: Any, children: list[AnyCondition]) -> AnyCondition:
        if id(original) not in self._memo:
            twin = original.fresh() if self._has_own_fresh(original) else self._rebuild(original, children)
            if twin is not original:
                state_of(twin).identity = Identity(state_of(original).identity.lineage)
                if (
                    getattr(twin, "mid_turn", False)
                    or getattr(twin, "_stopwhen_cuts", None)
                    or is_autogens_button(twin)
                ):
                    adopt(original, twin)
            self._memo[id(original)] = twin
        return cast(AnyCondition, self._memo[id(original)])

    def _rebuild(self, original: Any, children: list[AnyCondition]) -> AnyCondition:
        twin = self._memo[id(original)] = copy.copy(original)
        attributes = vars(twin)
        attributes["_stopwhen"] = State(state_of(original).identity)
        kept: tuple[str, ...] = ()
        if isinstance(twin, Hooks):
            twin._stopwhen_copied(original)
            Hooks._stopwhen_clear(twin)
            if rehearsing.get():
                twin._stopwhen_rehearse()
            kept = twin._stopwhen_shared
        if children:
            attributes["_conditions"] = tuple(children)
            kept += ("_conditions",)
        if type(twin) is not getattr(twin, "_stopwhen_builtin", None):
            for name in [name for name in attributes if name not in kept and not name.startswith("_stopwhen")]:
                attributes[name] = self._value(attributes[name])
            for slot in _filled_slots(twin):
                slot.__set__(twin, self._value(slot.__get__(twin)))
        return cast(AnyCondition, twin)

    def _value(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)]
        if isinstance(value, AnyCondition):
            return self.condition(value)
        if isinstance(value, types.MethodType) and id(value.__self__) not in self._memo:
            return value
        if is_shared(type(value)):
            return value
        # Item by item, so that one lock in a list does not make the whole list shared.
        if type(value) in (list, dict, deque):
            twin = self._memo[id(value)] = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                twin[key] = self._value(value[key])
            return twin
        if type(value) is tuple:
            return tuple(self._value(item) for item in value)
        known = len(self._memo)
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:
            while len(self._memo) > known:  # it has left half-built objects there
                self._memo.popitem()
            return value


def _by_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    return functools.lru_cache(maxsize=512)(function)


@_by_class
def is_shared(kind: type) -> bool:
    return any(
        parent.__module__.partition(".")[0] in _SHARED_PACKAGES or parent.__name__ in _SHARED_CLASSES
        for parent in kind.__mro__
    )


@_by_class
def _overrides_fresh(kind: type) -> bool:
    return sum("fresh" in vars(parent) for parent in kind.__mro__) > issubclass(kind, Hooks)


@_by_class
def _slots_of(kind: type) -> tuple[types.MemberDescriptorType, ...]:
    members = (member for parent in kind.__mro__ for member in vars(parent).values())
    return tuple(member for member in members if isinstance(member, types.MemberDescriptorType))


def own_attributes(condition: object) -> dict[str, Any]:
    slots = {slot.__name__: slot.__get__(condition) for slot in _filled_slots(condition)}
    return {name: value for name, value in {**vars(condition), **slots}.items() if not name.startswith("_stopwhen")}


def _filled_slots(condition: object) -> list[types.MemberDescriptorType]:
    """State that is not in `__dict__`, as with `@dataclass(slots=True)`."""
    return [slot for slot in _slots_of(type(condition)) if hasattr(condition, slot.__name__)]
