"""Copy a tree of conditions for a run of its own, as `fresh()` does.

A copy shares what the user passed to a condition, since the rest of the program holds that too. It gets its own of the
conditions inside, and of whatever the condition made itself. A leaf that is in two branches stays one leaf.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

from .._compat import AnyCondition
from .._context import Variable, new_variable
from . import _styles
from ._last_stop import Outcome
from ._state import Identity, State, adopt, originals_of, state_of
from ._tree import Branch, below_autogens_operators, children_of, fold, is_ours

_Condition = TypeVar("_Condition", bound=AnyCondition)

# A copy of an event, queue or client would be cut off from whoever holds the other end.
_SHARED_PACKAGES = frozenset(
    {"asyncio", "_asyncio", "anyio", "trio"}
    | {"threading", "_thread", "queue", "multiprocessing", "concurrent"}
    | {"logging", "httpx", "openai", "anthropic", "redis", "stopwhen"}
)
_SHARED_CLASSES = frozenset({"ChatCompletionClient", "CancellationToken"})
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (list, tuple, dict, deque)

#: True while a replay makes its copy. `__copy__` then cuts it off from real budgets, buttons and callbacks.
rehearsing: Variable[bool] = new_variable("stopwhen_rehearsing", default=False)


def shallow(condition: _Condition) -> _Condition:
    """Do `copy.copy`: the twin has the same attributes, and belongs to no run."""
    twin, state = object.__new__(type(condition)), state_of(condition)
    own = State(Identity(state.identity.lineage), state.arguments, state.label, outcome=Outcome(state.outcome.stop))
    own.has_fired, own.is_held = state.has_fired, state.is_held
    vars(twin).update(vars(condition), _stopwhen=own)
    for slot in _filled_slots(condition):
        slot.__set__(twin, slot.__get__(condition))
    return twin


def fresh(condition: _Condition) -> _Condition:
    """Give a reset copy of a tree of conditions. This is `TerminationCondition.fresh`."""
    twin = _Copier(condition).copy_tree(condition)
    for part in below_autogens_operators(twin):
        _styles.reset_condition(part)
    return cast(_Condition, twin)


def fresh_copy(condition: Any) -> AnyCondition:
    """Do `fresh()` for any condition, AutoGen's included. A user's override has the last word."""
    twin: AnyCondition = condition.fresh() if _overrides_fresh(type(condition)) else fresh(condition)
    if twin is not condition and not any(original is condition for original in originals_of(twin)):
        adopt(condition, twin)
    return twin


class _Copier:
    def __init__(self, root: AnyCondition) -> None:
        self._root = root
        #: The twin of each object so far, as `copy.deepcopy` keeps them.
        self._memo: dict[int, Any] = {}

    def copy_tree(self, root: AnyCondition) -> AnyCondition:
        def parts_to_copy(part: AnyCondition) -> Any:
            return () if id(part) in self._memo or self._copies_itself(part) else children_of(part)

        return fold(root, parts_to_copy, self._copy_condition)

    def _copies_itself(self, condition: AnyCondition) -> bool:
        return condition is not self._root and _overrides_fresh(type(condition))

    def _copy_condition(self, original: Any, children: list[AnyCondition]) -> AnyCondition:
        if id(original) not in self._memo:
            if self._copies_itself(original):
                self._memo[id(original)] = fresh_copy(original)
            else:
                self._rebuild(original, children)
        return cast(AnyCondition, self._memo[id(original)])

    def _rebuild(self, original: Any, children: list[AnyCondition]) -> None:
        """Make the twin of one condition, given the twins of its children, and put it in the memo."""
        twin = self._memo[id(original)] = copy.copy(original)
        state, attributes = state_of(original), vars(twin)
        attributes["_stopwhen"] = State(arguments=state.arguments, label=state.label)
        adopt(original, twin)
        builtin = _styles.builtin_of(twin)
        if builtin is not None and not isinstance(twin, Branch) and "reset" in builtin._stopwhen_methods:
            _styles.reset_as_written(twin, builtin)  # its state is new, also if a subclass's `reset` forgets that
        for value in passed_objects(original):
            if not _holds_conditions(value):
                self._memo.setdefault(id(value), value)
        for name, value in attributes.items():
            if name == "_conditions" and children:
                attributes[name] = tuple(children)
            elif name != "_stopwhen":
                attributes[name] = self._copy_value(value)
        for slot in _filled_slots(twin):
            slot.__set__(twin, self._copy_value(slot.__get__(twin)))

    def _copy_value(self, value: Any) -> Any:
        """Copy an attribute's value. What cannot or must not be copied is shared."""
        if type(value) in _IMMUTABLE:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)]
        if isinstance(value, AnyCondition):
            return self.copy_tree(value)
        if isinstance(value, types.MethodType):  # only a condition's own method is bound anew
            return types.MethodType(value.__func__, self._memo.get(id(value.__self__), value.__self__))
        if isinstance(value, types.FunctionType):
            return self._rebound(value)
        if is_shared(value):
            return value
        # Item by item, so that one lock in a list does not make the whole list shared.
        if type(value) is tuple:
            return tuple(map(self._copy_value, value))
        if type(value) in _CONTAINERS:
            twin = self._memo[id(value)] = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                twin[key] = self._copy_value(value[key])
            return twin
        for part in _parts_of(value):  # so that a helper's lock does not make its counts shared
            if is_shared(part):
                self._memo.setdefault(id(part), part)
        known = len(self._memo)
        try:
            return copy.deepcopy(value, self._memo)
        except Exception:
            while len(self._memo) > known:  # it has left half-built objects there
                self._memo.popitem()
            return value

    def _rebound(self, function: types.FunctionType) -> types.FunctionType:
        """Give a function that closes over a condition, such as `lambda: self.count`, that condition's twin."""
        cells = tuple(map(self._cell_for_twin, function.__closure__ or ()))
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def _cell_for_twin(self, cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):  # the variable has no value yet
            if isinstance(cell.cell_contents, AnyCondition) and id(cell.cell_contents) in self._memo:
                return types.CellType(self._memo[id(cell.cell_contents)])
        return cell


def passed_objects(condition: object) -> Iterator[object]:
    """Yield what the condition's constructor was given, and the items and attributes of those.

    Where the call was not seen, as on AutoGen's base class or after pickling, they are the attributes that are named
    after its parameters.
    """
    arguments = state_of(condition).arguments
    if arguments is None:
        names = inspect.signature(type(condition).__init__).parameters
        arguments = tuple(value for name, value in own_attributes(condition).items() if name.lstrip("_") in names)
    for argument in arguments:
        if type(argument) not in _IMMUTABLE and not isinstance(argument, AnyCondition):
            yield argument
            yield from (part for part in _parts_of(argument) if type(part) not in _IMMUTABLE)


def _parts_of(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, _CONTAINERS):
        return list(value)
    attributes = None if callable(value) else getattr(value, "__dict__", None)
    return list(attributes.values()) if isinstance(attributes, Mapping) else []


def _holds_conditions(value: object) -> bool:
    parts = _parts_of(value) if type(value) in _CONTAINERS else ()
    return any(isinstance(part, AnyCondition) for part in (value, *parts) if type(part) not in _IMMUTABLE)


def is_shared(value: object) -> bool:
    """Whether the value is of a kind that is never copied, such as a client, an event or a price list."""
    kind: type = type(value)
    return _is_shared_class(kind)


@functools.lru_cache(maxsize=512)
def _is_shared_class(kind: type) -> bool:
    return any(
        parent.__module__.partition(".")[0] in _SHARED_PACKAGES or parent.__name__ in _SHARED_CLASSES
        for parent in kind.__mro__
    )


def _overrides_fresh(kind: type) -> bool:
    method = getattr(kind, "fresh", None)
    return inspect.isfunction(method) and not is_ours(method)


def own_attributes(condition: object) -> dict[str, Any]:
    slots = {slot.__name__: slot.__get__(condition) for slot in _filled_slots(condition)}
    return {name: value for name, value in {**vars(condition), **slots}.items() if name != "_stopwhen"}


def _filled_slots(condition: object) -> list[types.MemberDescriptorType]:
    """List the state that is not in `__dict__`, as with `@dataclass(slots=True)`."""
    kind: type = type(condition)
    return [slot for slot in _slots_of(kind) if hasattr(condition, slot.__name__)]


@functools.lru_cache(maxsize=512)
def _slots_of(kind: type) -> tuple[types.MemberDescriptorType, ...]:
    members = (member for parent in kind.__mro__ for member in vars(parent).values())
    return tuple(member for member in members if isinstance(member, types.MemberDescriptorType))
