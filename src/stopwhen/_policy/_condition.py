"""The contract that every condition keeps."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .. import _validate
from .._compat import AnyCondition, BaseMessage, ComponentModel, Message, StopMessage
from . import _adapter, _config, _copy, _reset
from ._hooks import Hooks
from ._progress import Progress
from ._record import StopRecord, as_message
from ._reporting import as_a_part, report_direct_stop
from ._state import Latch, State, with_copies

_Self = TypeVar("_Self", bound="TerminationCondition")
_Expected = TypeVar("_Expected")


def already_in_run(condition: AnyCondition) -> RuntimeError:
    return RuntimeError(
        f"{condition!r:.200} is in use by another run, and the two would mix their counts. "
        "Give each concurrent run its own copy: `policy.fresh()`."
    )


def require_messages(messages: Any) -> None:
    if isinstance(messages, BaseMessage | str) or not isinstance(messages, Iterable):
        raise TypeError(f"messages must be a list of messages, got {_validate.shown(messages)}. Put it in [...].")
    for index, message in enumerate(messages):
        if not hasattr(message, "source"):
            raise TypeError(
                f"messages[{index}] must be a message, got {_validate.shown(message)}. "
                "Use stopwhen.messages.TextMessage(source=..., content=...)."
            )


def _action(name: str, *arguments: object) -> TerminationCondition:
    """By its name in configs, since its class extends the one below."""
    return _config.PROVIDERS[f"stopwhen.base.{name}Termination"](*arguments)  # type: ignore[no-any-return]


class TerminationCondition(Hooks, AnyCondition):
    """A stateful rule that says when a run should stop.

    To write one, define `check(self, messages)`, plain or async. It gets the messages since the last check, and
    returns the reason to stop, or None. If it keeps state, also define `reset`.
    """

    #: Set to True to be checked in the middle of a turn, where the run allows it. `check` then gets each event as it
    #: happens, and often an empty batch.
    mid_turn: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _adapter.adapt(cls, TerminationCondition)

    if not TYPE_CHECKING:  # a type checker would take this signature for every subclass's

        def __new__(cls, *args, **kwargs):
            if not _adapter.has_rule(cls):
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
            if cls._stopwhen_new_state is not None:
                vars(self)["_stopwhen_state"] = cls._stopwhen_new_state()
            return self

    @property
    def terminated(self) -> bool:
        """Whether the condition has fired since the last reset."""
        state = self._stopwhen
        return not state.resets and (state.latch is Latch.HELD or self._stopwhen_reached())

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
        if self._stopwhen_has_fired():
            raise _adapter.already_fired()
        try:
            if self._stopwhen_ledger is not None and "check" not in self._stopwhen_overrides:
                self._stopwhen_ledger.enter_batch(messages)
            record = self._stopwhen_judge(messages)
        except (AttributeError, TypeError):
            require_messages(messages)  # only now, to keep a check fast
            raise
        if record is not None and not isinstance(record, StopRecord):  # `resolved`, without its coroutine
            with as_a_part():
                record = await record
        if record is None:
            return None
        _adapter.latch(self, record)
        if not state.depth:
            report_direct_stop(record)
        return as_message(record)

    def check(self, messages: Sequence[Message]) -> Any:
        """`await condition.check(messages)` is a call that gives the reason as a `str`, or None.

        The return type is Any so that an override may be plain or async.
        """
        return (_adapter.reason_from_rule if self._stopwhen.depth else _adapter.reason_from_call)(self, messages)

    def reset(self) -> Any:
        """Make the condition as new, but for `last_stop`. Works with or without `await`."""
        self._stopwhen.latch = Latch.OPEN
        self.__dict__["_terminated"] = False
        return _reset.all_of(self._stopwhen_clear() or (), self._stopwhen.resets)

    def check_again(self, after: float = 0.0) -> None:
        """Ask the run to check this `mid_turn` condition in `after` seconds. If it fires then, the turn is cut.

        Safe from any thread. On a condition that is not in a run itself, it asks the runs of its copies. Does nothing
        where no run can act in mid-turn.
        """
        seconds = float(_validate.limit("after", after))
        for condition in [self] if self._stopwhen.in_run else with_copies(self):
            if (waker := condition._stopwhen.waker) is not None:
                waker(seconds)

    def fresh(self: _Self) -> _Self:
        """An independent, unfired copy, for a run of its own."""
        return _copy.fresh(self)

    def __or__(self, other: AnyCondition) -> TerminationCondition:
        from ._composite import OrTerminationCondition

        return OrTerminationCondition(self, _validate.condition("The right side of |", other))

    def __and__(self, other: AnyCondition) -> TerminationCondition:
        from ._composite import AndTerminationCondition

        return AndTerminationCondition(self, _validate.condition("The right side of &", other))

    def then(self, other: AnyCondition) -> TerminationCondition:
        """Fires when `other` does. `other` starts with the batch after the one in which this condition fired."""
        from ._composite import ThenTermination

        return ThenTermination(self, other)

    def times(self, count: int) -> TerminationCondition:
        """Fires at this condition's `count`-th firing. It is reset between firings."""
        from ._composite import TimesTermination

        return TimesTermination(self, count)

    def only_from(self, sources: str | Iterable[str], *more: str) -> TerminationCondition:
        """This condition, seeing only the messages of these sources."""
        from ._composite import OnlyFromTermination

        return OnlyFromTermination(self, [*_validate.names("sources", sources), *more])

    def wrap_up(self, text: str | None = None, *, grace: float = 30) -> TerminationCondition:
        """Before this condition stops a run, the model gets one last call, with `text` and no tools, to answer in.

        After a deadline or a button, that has `grace` seconds.
        """
        return _action("WrapUp", self, text, grace)

    def nudge(self, text: str, *, repeat: bool = False) -> TerminationCondition:
        """When this condition fires, the next model call carries `text`, and the run goes on."""
        return _action("Nudge", self, text, repeat)

    def notify(self, callback: Callable[[StopRecord], object], *, repeat: bool = False) -> TerminationCondition:
        """When this condition fires, `callback`, plain or async, gets the record, and the run goes on."""
        return _action("Notify", self, callback, repeat)

    def progress(self) -> Progress:
        """How close the condition and its children are to firing. Print it for a tree."""
        return _adapter.own_progress(self)

    def dump_component(self) -> ComponentModel:
        """The condition's arguments, without its state, in AutoGen's component format."""
        return _config.dump(self)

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
        """Build a condition from our config or AutoGen's. Custom classes but this one load only if in `allow`."""
        return _config.load(model, expected or (AnyCondition if cls is TerminationCondition else cls), allow)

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
        return _copy.shallow(self)
