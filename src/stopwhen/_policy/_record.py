"""What is known about a stop after it happened."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .._compat import AnyCondition, StopMessage, autogen_name
from .._context import Variable, new_variable
from .._plain import Served, plain
from .._validate import shown
from ._fold import fold
from ._state import Identity, State, state_of

_trying_to_pickle: Variable[bool] = new_variable("stopwhen_trying_to_pickle", default=False)


class FrozenMapping(Mapping[str, Any]):
    """Read-only like MappingProxyType, which cannot be copied or pickled."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Any:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True)
class Firing(Served):
    """One condition's part in a stop. `limit` and `observed` are None where the condition has no such value."""

    condition: AnyCondition = field(hash=False)
    reason: str
    limit: Any = None
    observed: Any = None
    details: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "details", FrozenMapping(self.details))

    def to_dict(self) -> dict[str, Any]:
        """JSON data. The condition is given by the name of its class."""
        name = self.condition._name if isinstance(self.condition, _Absent) else type(self.condition).__name__
        return {key: plain(value) for key, value in {**vars(self), "condition": name}.items()}

    def __getstate__(self) -> dict[str, Any]:
        """What cannot be pickled, such as a lambda or a client, is described instead."""
        if _trying_to_pickle.get():  # a condition holds its own last stop
            return {}
        details = FrozenMapping({key: _or_its_repr(value) for key, value in self.details.items()})
        values = {"limit": _or_its_repr(self.limit), "observed": _or_its_repr(self.observed), "details": details}
        return {**vars(self), **values, "condition": self.condition if _pickles(self.condition) else _Absent(self)}

    def __copy__(self) -> Firing:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Firing:
        twin = memo[id(self)] = object.__new__(Firing)
        vars(twin).update(vars(self))
        with contextlib.suppress(Exception):  # one that holds a lock or a client is shared
            vars(twin)["condition"] = copy.deepcopy(self.condition, memo)
        return twin


class _Absent:
    """Stands for a condition in a pickled record, so that `condition in record` still finds it."""

    def __init__(self, firing: Firing) -> None:
        self._stopwhen = State(state_of(firing.condition).identity)
        self._name = type(firing.condition).__name__

    def __repr__(self) -> str:
        return f"{self._name}(...)"


def _pickles(value: object) -> bool:
    try:
        with _trying_to_pickle.holding(True):
            pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _or_its_repr(value: object) -> object:
    return value if _pickles(value) else shown(value)


@dataclass(frozen=True)
class StopRecord(Served):
    """An immutable record of one stop. `condition in record` says whether that condition helped to cause it."""

    reason: str
    source: str
    firings: tuple[Firing, ...]
    _composites: tuple[Identity, ...] = field(default=(), repr=False, compare=False)
    #: The instruction for a last call, while a stop may still wait for one.
    _wrap_up: str | None = field(default=None, repr=False, compare=False)
    #: Whether the run's last reply is the answer that a `wrap_up` asked for.
    wrapped_up: bool = False

    def to_dict(self) -> dict[str, Any]:
        """JSON data."""
        firings = [firing.to_dict() for firing in self.firings]
        return {"reason": plain(self.reason), "source": self.source, "firings": firings, "wrapped_up": self.wrapped_up}

    def __contains__(self, condition: object) -> bool:
        if not isinstance(condition, AnyCondition):
            raise TypeError(f"A StopRecord holds conditions, got {shown(condition)}. For its text, use `.reason`.")
        members = (*(state_of(firing.condition).identity for firing in self.firings), *self._composites)
        tokens = {token for member in members for token in member.lineage}

        def fired(part: AnyCondition, children: list[bool]) -> bool:
            # Flattening dissolves `a | b` in `(a | b) | c`, so an operator is also judged by its operands.
            if state_of(part).identity.lineage[-1] in tokens:
                return True
            return bool(children) and (any if operator_of(part) == "|" else all)(children)

        return fold(condition, operands_of, fired)

    def __getitem__(self, condition: AnyCondition) -> Firing:
        """The firing of `condition`, or of a `fresh()` copy of it."""
        if not isinstance(condition, AnyCondition):
            raise TypeError(
                f"A StopRecord is indexed by condition, got {shown(condition)}. For a list, use `.firings`."
            )
        token = state_of(condition).identity.lineage[-1]
        for firing in self.firings:
            if token in state_of(firing.condition).identity.lineage:
                return firing
        raise KeyError(f"{condition!r} did not fire in this stop: {self.reason}")

    def __str__(self) -> str:
        return self.reason


#: A rule's answer. It is an awaitable only when the rule really has to wait.
Verdict: TypeAlias = StopRecord | Awaitable[StopRecord | None] | None


async def resolved(verdict: Verdict) -> StopRecord | None:
    return verdict if verdict is None or isinstance(verdict, StopRecord) else await verdict


#: Stands for a condition that was terminated before we asked it. As in AutoGen, it adds no reason.
ALREADY_TERMINATED = StopRecord("", "", ())

_AUTOGEN_OPERATORS = {"OrTerminationCondition": "|", "AndTerminationCondition": "&"}


def operator_of(condition: AnyCondition) -> str | None:
    """ "|" or "&" for a plain Or or And, ours or AutoGen's. None for all else, a user's subclass of them too."""
    return vars(type(condition)).get("_stopwhen_operator") or _AUTOGEN_OPERATORS.get(
        autogen_name(type(condition)) or ""
    )


def operands_of(condition: Any) -> Sequence[AnyCondition]:
    return condition._conditions if operator_of(condition) else ()


def record_of(condition: AnyCondition, reason: str, source: str, inherited: StopRecord | None = None) -> StopRecord:
    """The record of a custom condition's stop. It keeps the values from the built-in rule that it extends."""
    if inherited is None:
        return StopRecord(reason, source, (Firing(condition, reason),))
    if inherited._composites:
        return StopRecord(reason, source, inherited.firings, inherited._composites)
    first = inherited.firings[0]
    return StopRecord(reason, source, (Firing(condition, reason, first.limit, first.observed, first.details),))


def joined(composite: AnyCondition, records: Iterable[StopRecord]) -> StopRecord:
    parts = [record for record in records if record is not ALREADY_TERMINATED]
    if not parts:
        return ALREADY_TERMINATED
    firings = {id(firing): firing for part in parts for firing in part.firings}
    composites = {id(inner): inner for part in parts for inner in part._composites}
    return StopRecord(
        ", ".join(part.reason for part in parts),
        ", ".join(part.source for part in parts),
        tuple(firings.values()),
        (*composites.values(), state_of(composite).identity),
    )


def as_message(record: StopRecord) -> StopMessage:
    return StopMessage(content=record.reason, source=record.source)
