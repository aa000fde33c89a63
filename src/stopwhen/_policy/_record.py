"""Why a run stopped: the `Reason` that a rule gives, and the `StopRecord` that is made of it."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, model_serializer

from .._compat import AnyCondition, StopMessage
from .._plain import picklable, plain, texts_in
from .._validate import shown
from ._state import State, state_of
from ._tree import fold, operands_of, operator_of

#: The details that name a part of the program, and so are no quotes.
_NAMES = ("source", "tool", "argument")


class Reason(str):
    """A reason to stop, with the figures behind it. `check` may return one in place of a plain string.

    The text goes into logs, traces and saved states, so it should not quote the conversation. `observed` and `details`
    may: their text stays on the `Firing`.
    """

    limit: Any
    observed: Any
    details: dict[str, Any]

    def __new__(cls, text: str, *, limit: Any = None, observed: Any = None, **details: Any) -> Reason:
        reason = super().__new__(cls, text)
        reason.limit, reason.observed, reason.details = limit, observed, details
        return reason


#: What a built-in's `check` returns: a `Reason`, None, or an awaitable of either. To a type checker it is Any, because
#: `check` is awaited from outside, and a subclass may make it async.
Answer: TypeAlias = Any


class _Record(BaseModel):
    """A frozen model that pydantic, and so FastAPI, gives as its `to_dict()`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_serializer
    def _serialize(self) -> dict[str, Any]:
        return self.to_dict()

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError


class _Absent:
    """Stands for a condition in a pickled record, so that `condition in record` still finds it."""

    def __init__(self, condition: Any, name: str) -> None:
        self._stopwhen, self.name = State(state_of(condition).identity), name

    def __repr__(self) -> str:
        return f"{self.name}(...)"


class Firing(_Record):
    """One condition's part in a stop.

    - `condition` and `reason`: the condition that fired, and its own reason.
    - `limit` and `observed`: its limit, and what it saw. Each is None where the condition has no such value.
    - `details`: whatever else its `Reason` was given. Like `observed`, this may quote the conversation.
    """

    if TYPE_CHECKING:
        condition: AnyCondition
        details: Mapping[str, Any] = {}
    else:  # pydantic is to take both as they are
        condition: Any = Field(repr=False)  # a custom condition's `repr` may show what it has seen
        details: Any = Field(default_factory=lambda: MappingProxyType({}), repr=False)
    reason: str
    limit: Any = None
    observed: Any = Field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Give JSON data, without any text that the reason does not hold, since that may quote the conversation."""
        observed, details = plain(self.observed), plain(self.details)
        return {
            "condition": self._class_name(),
            "reason": plain(self.reason),
            "limit": plain(self.limit),
            "observed": None if self._may_quote(self.observed) else observed,
            "details": {
                key: details[key] for key in details if key in _NAMES or not self._may_quote(self.details.get(key))
            },
        }

    def _may_quote(self, value: object) -> bool:
        return any(text not in self.reason for text in texts_in(value))

    def _class_name(self) -> str:
        condition: object = self.condition
        if isinstance(condition, str):  # FastAPI may build a record again from its own `to_dict()`
            return condition
        return condition.name if isinstance(condition, _Absent) else type(condition).__name__

    def __hash__(self) -> int:
        return hash(self.reason)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a stand-in for the condition, which may hold a lambda or a client."""
        values = picklable([self.limit, self.observed, dict(self.details)])
        return _unpickled_firing, (_Absent(self.condition, self._class_name()), self.reason, *values)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Firing:
        """Follow a policy that is being copied with its record. Any other condition is shared."""
        return self.model_copy(update={"condition": (memo or {}).get(id(self.condition), self.condition)})


def _unpickled_firing(condition: Any, reason: str, limit: Any, observed: Any, details: dict[str, Any]) -> Firing:
    return Firing(condition=condition, reason=reason, limit=limit, observed=observed, details=MappingProxyType(details))


class StopRecord(_Record):
    """An immutable record of one stop, as `last_stop` gives it.

    - `reason` and `source`: those of the StopMessage.
    - `firings`: a `Firing` for each condition that caused the stop.
    - `wrapped_up`: whether the run's last reply is the answer that a `wrap_up` asked for.

    `condition in record` says whether that condition, or a `fresh()` copy of it, is a cause, and `record[condition]`
    gives its `Firing`. A record always pickles.
    """

    reason: str
    source: str
    firings: tuple[Firing, ...] = ()
    wrapped_up: bool = False
    #: The identities of the composites that fired.
    composites: tuple[Any, ...] = Field(default=(), repr=False)
    #: The instruction for a last call, while the stop may still wait for one.
    instruction: str | None = Field(default=None, repr=False)

    def replace(self, **changes: Any) -> StopRecord:
        """Give a copy with other values for some fields."""
        return self.model_copy(update=changes)

    def to_dict(self) -> dict[str, Any]:
        """Give JSON data that quotes no conversation."""
        firings = [firing.to_dict() for firing in self.firings]
        return {"reason": plain(self.reason), "source": self.source, "firings": firings, "wrapped_up": self.wrapped_up}

    def __contains__(self, condition: object) -> bool:
        if not isinstance(condition, AnyCondition):
            raise TypeError(f"A StopRecord holds conditions, got {shown(condition)}. For its text, use `.reason`.")
        members = (*(state_of(firing.condition).identity for firing in self.firings), *self.composites)
        tokens = {token for member in members for token in member.lineage}

        def has_fired(part: AnyCondition, operands: list[bool]) -> bool:
            # Flattening dissolves `a | b` in `(a | b) | c`, so an operator is also judged by its operands.
            if state_of(part).identity.lineage[-1] in tokens:
                return True
            return bool(operands) and (any if operator_of(part) == "|" else all)(operands)

        return fold(condition, operands_of, has_fired)

    def __getitem__(self, condition: AnyCondition) -> Firing:
        """Give the firing of `condition`, or of a `fresh()` copy of it. Raises KeyError if it did not fire."""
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


#: A condition's answer. It is an awaitable only when the condition really has to wait.
Verdict: TypeAlias = StopRecord | Awaitable[StopRecord | None] | None


async def resolved(verdict: Verdict) -> StopRecord | None:
    return verdict if verdict is None or isinstance(verdict, StopRecord) else await verdict


#: Stands for a condition that was terminated before we asked it. As in AutoGen, it adds no reason.
ALREADY_TERMINATED = StopRecord.model_construct(reason="", source="")


def record_of(condition: AnyCondition, reason: str, source: str) -> StopRecord:
    """Make the record of one condition's stop, with the figures of its reason if that is a `Reason`."""
    text, figures = str.__str__(reason), reason if isinstance(reason, Reason) else Reason("")
    details = MappingProxyType(figures.details)
    firing = Firing(condition=condition, reason=text, limit=figures.limit, observed=figures.observed, details=details)
    return StopRecord(reason=text, source=source, firings=(firing,))


def joined(composite: AnyCondition, records: Iterable[StopRecord]) -> StopRecord:
    """Make a composite's record of its children's, whose reasons keep their order."""
    parts = [record for record in records if record is not ALREADY_TERMINATED]
    if not parts:
        return ALREADY_TERMINATED
    firings = {id(firing): firing for part in parts for firing in part.firings}
    composites = {id(inner): inner for part in parts for inner in part.composites}
    return StopRecord(
        reason=", ".join(part.reason for part in parts),
        source=", ".join(part.source for part in parts),
        firings=tuple(firings.values()),
        composites=(*composites.values(), state_of(composite).identity),
    )


def as_message(record: StopRecord) -> StopMessage:
    return StopMessage(content=record.reason, source=record.source)
