"""The contract that every condition keeps.

Methods that need a subclass of `TerminationCondition` import it when called.
"""

from __future__ import annotations

import dataclasses
import inspect
import reprlib
from collections.abc import Awaitable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, overload

from .. import _validate
from .._compat import AnyCondition, BaseTerminatedException, ComponentModel, ConditionBase
from ..messages import Message, StopMessage
from . import _overrides, _reset
from ._progress import Progress
from ._record import StopRecord, as_message
from ._state import Latch, State, filled_slots

_Self = TypeVar("_Self", bound="TerminationCondition")
_Expected = TypeVar("_Expected")

#: A rule's answer. It is an awaitable only when the rule really has to wait.
Verdict: TypeAlias = StopRecord | Awaitable[StopRecord | None] | None


class TerminatedException(BaseTerminatedException, RuntimeError):
    """A condition that has fired was called again before `reset()`."""


async def resolved(verdict: Verdict) -> StopRecord | None:
    return verdict if verdict is None or isinstance(verdict, StopRecord) else await verdict


def already_in_run(condition: AnyCondition) -> RuntimeError:
    return RuntimeError(
        f"{condition!r:.200} is in use by another run, and the two would mix their counts. "
        "Give each concurrent run its own copy: `policy.fresh()`."
    )


class TerminationCondition(ConditionBase):  # type: ignore[misc]
    """A stateful rule that says when a run should stop.

    To write one, define `check(self, messages)`, plain or async. It gets the messages since the last check, and
    returns the reason to stop, or None. If it keeps state, also define `reset`.
    """

    #: Set to True to be checked in the middle of a turn, where the run allows it. `check` then gets each event as it
    #: happens, and often an empty batch.
    mid_turn: bool = False

    #: False for a mid-turn rule that only messages can fire, whose subclasses may not expect an empty batch.
    _fires_without_messages: ClassVar[bool] = True
    _stopwhen: State
    _terminated: bool = False
    _overridden: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _overrides.adapt(cls, TerminationCondition)

    if not TYPE_CHECKING:  # a type checker would take this signature for every subclass's

        def __new__(cls, *args, **kwargs):
            if cls._rule is TerminationCondition._rule and not cls._overridden & {"check", "__call__"}:
                raise TypeError(
                    f"Can't instantiate abstract class {cls.__name__}: it has no rule. Define "
                    "`def check(self, messages)`, which returns the reason to stop or None, "
                    "or AutoGen's `async def __call__(self, messages)`."
                )
            if (args or kwargs) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes no arguments")
            # Here and not in __init__, because subclasses rarely call super().__init__().
            self = super().__new__(cls)
            vars(self)["_stopwhen"] = State()
            return self

    @property
    def terminated(self) -> bool:
        """Whether the condition has fired since the last reset."""
        state = self._stopwhen
        return not state.resets and (state.latch is Latch.HELD or self._reached())

    if not TYPE_CHECKING:  # subclasses may assign it, or override it with a read-only property

        @terminated.setter
        def terminated(self, value):
            self._terminated = value

    @property
    def last_stop(self) -> StopRecord | None:
        """The latest stop, or None if there was none. It survives `reset()`."""
        return self._stopwhen.last_stop

    async def __call__(self, messages: Sequence[Message]) -> StopMessage | None:
        """Take the messages since the last call, and give a StopMessage if the run should stop."""
        state = self._stopwhen
        if state.in_run and not state.depth:
            raise already_in_run(self)
        if state.resets:
            await _reset.finish(state.resets)
        if self._has_fired():
            raise self._already_fired()
        record = self._judge(messages)
        if record is not None and not isinstance(record, StopRecord):  # `resolved`, without its coroutine
            record = await record
        if record is None:
            return None
        self._latch(record)
        return as_message(record)

    def check(self, messages: Sequence[Message]) -> Any:
        """`await condition.check(messages)` is a call that gives the reason as a `str`, or None.

        The return type is Any so that an override may be plain or async.
        """
        return self._reason_from_rule(messages) if self._stopwhen.depth else self._reason_from_call(messages)

    def reset(self) -> Any:
        """Make the condition as new, but for `last_stop`. Works with or without `await`."""
        self._stopwhen.latch = Latch.OPEN
        self.__dict__["_terminated"] = False
        return _reset.all_of(self._clear() or (), self._stopwhen.resets)

    def check_again(self, after: float = 0.0) -> None:
        """Ask the run to check this `mid_turn` condition in `after` seconds. If it fires then, the turn is cut.

        Safe from any thread. The earliest request wins. Does nothing where no run can act in mid-turn.
        """
        waker = self._stopwhen.waker
        if waker is not None:
            waker(float(_validate.limit("after", after)))

    def fresh(self: _Self) -> _Self:
        """An independent, unfired copy, for a run of its own."""
        from ._copy import fresh

        return fresh(self)

    def __or__(self, other: AnyCondition) -> TerminationCondition:
        from ._operators import OrTerminationCondition

        return OrTerminationCondition._of(self, other)

    def __and__(self, other: AnyCondition) -> TerminationCondition:
        from ._operators import AndTerminationCondition

        return AndTerminationCondition._of(self, other)

    def then(self, other: AnyCondition) -> TerminationCondition:
        """Fires when `other` does. `other` starts with the batch after the one in which this condition fired."""
        from ._combinators import ThenTermination

        return ThenTermination(self, other)

    def times(self, count: int) -> TerminationCondition:
        """Fires at this condition's `count`-th firing. It is reset between firings."""
        from ._combinators import TimesTermination

        return TimesTermination(self, count)

    def only_from(self, sources: str | Iterable[str], *more: str) -> TerminationCondition:
        """This condition, seeing only the messages of these sources."""
        from ._combinators import OnlyFromTermination

        return OnlyFromTermination(self, [*_validate.names("sources", sources), *more])

    def progress(self) -> Progress:
        """How close the condition and its children are to firing. Print it for a tree."""
        used, limit, unit = self._gauge()
        return Progress(self, repr(self), bool(self.terminated), used, limit, unit)

    def dump_component(self) -> ComponentModel:
        """The condition's arguments, without its state, in AutoGen's component format."""
        from ._config import dump

        return dump(self)

    @overload
    @classmethod
    def load_component(
        cls: type[_Self],
        model: ComponentModel | dict[str, Any],
        expected: None = None,
        *,
        allow: Iterable[type[AnyCondition]] = (),
    ) -> _Self: ...

    @overload
    @classmethod
    def load_component(
        cls,
        model: ComponentModel | dict[str, Any],
        expected: type[_Expected],
        *,
        allow: Iterable[type[AnyCondition]] = (),
    ) -> _Expected: ...

    @classmethod
    def load_component(
        cls,
        model: ComponentModel | dict[str, Any],
        expected: type[Any] | None = None,
        *,
        allow: Iterable[type[AnyCondition]] = (),
    ) -> Any:
        """Build a condition from our config or AutoGen's. Custom classes load only if listed in `allow`."""
        from ._config import load

        return load(model, expected or (AnyCondition if cls is TerminationCondition else cls), allow)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = []
        for name, parameter in list(inspect.signature(type(self).__init__).parameters.items())[1:]:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            stored = next((key for key in (name, f"_{name}") if key in vars(self)), None)
            if stored is None or any(word in name.lower() for word in ("password", "secret", "api_key")):
                return f"{type(self).__name__}(...)"
            shown.append(f"{name}={vars(self)[stored]!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(
            vars(self), _stopwhen=dataclasses.replace(self._stopwhen, resets=[], in_run=False, waker=None)
        )
        for slot in filled_slots(self):
            slot.__set__(twin, slot.__get__(self))
        return twin

    def _rule(self, messages: Sequence[Message]) -> Verdict:
        """A built-in's rule. It does not latch."""
        return None

    def _judge(self, messages: Sequence[Message]) -> Verdict:
        """Set for each class: its `check` if it has one, else its `_rule`."""
        raise NotImplementedError

    def _clear(self) -> Iterable[_reset.Reset] | None:
        """Forget what the rule has seen."""
        return None

    def _gauge(self) -> tuple[float | None, float | None, str]:
        """Used, limit and unit."""
        return None, None, ""

    def _reached(self) -> bool:
        return self._terminated

    def _has_fired(self) -> bool:
        # A `check` may use its own `terminated` as the signal to fire, so there only our latch counts.
        return self._stopwhen.latch is not Latch.OPEN if "check" in self._overridden else self.terminated

    def _latch(self, record: StopRecord) -> None:
        state = self._stopwhen
        state.last_stop = state.inherited_stop = record
        if "check" in self._overridden:
            state.latch = Latch.HELD
        else:
            self._terminated = True

    def _already_fired(self) -> TerminatedException:
        return TerminatedException("Termination condition has already been reached")

    async def _reason_from_call(self, messages: Sequence[Message]) -> str | None:
        stop = await self(messages)
        return None if stop is None else stop.content

    async def _reason_from_rule(self, messages: Sequence[Message]) -> str | None:
        record = await resolved(self._rule(messages))
        self._stopwhen.inherited_stop = record
        return None if record is None else record.reason
