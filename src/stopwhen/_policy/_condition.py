"""The base class of every condition."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from .. import _validate
from .._compat import AnyCondition, ComponentModel, Message, StopMessage
from . import _calling, _config, _copy, _describing, _reset, _styles, _wrapping
from ._progress import Progress
from ._record import StopRecord
from ._state import State, family_lock, with_copies

_Self = TypeVar("_Self", bound="TerminationCondition")
_Expected = TypeVar("_Expected")


class TerminationCondition(AnyCondition):
    """A stateful rule that says when a run should stop.

    Give a condition to a team or a run, or await it with each batch of new messages. Once it has fired, it stays
    `terminated` until `reset()`, and `last_stop` says why. `a | b` fires when either has, and `a & b` when both have.

    To write one, define `check(self, messages)`, plain or async. That gets the messages since the last check, and
    returns the reason to stop, or None. A subclass may also define:

    - `reset(self)`, if it keeps state.
    - `mid_turn = True`, to be checked in the middle of a turn where the run allows it. `check` then gets each event as
      it happens, and often an empty batch.
    - `check_chunk(self, chunk)`, to watch streamed text. See `Chunk`.
    - `save_state(self)` and `load_state(self, state)`, to go on after a pause. The state is JSON data.
    - `traits`, to tell a run how to treat it. See `Traits`.
    """

    mid_turn: bool = False

    _terminated: bool = False
    _stopwhen: State
    _stopwhen_methods: ClassVar[dict[str, Any]] = {}
    _stopwhen_overrides: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.iscoroutinefunction(getattr(cls, "check_chunk", None)):
            raise TypeError(f"{cls.__name__}.check_chunk is async, which would hold up the stream. Use a plain def.")
        _wrapping.wrap_methods(cls, TerminationCondition)

    if not TYPE_CHECKING:  # a type checker would take this signature for every subclass's

        def __new__(cls, *args, **kwargs):
            if not (cls._stopwhen_methods.keys() & {"check", "__call__"} or hasattr(cls, "check_chunk")):
                raise TypeError(
                    f"Can't instantiate abstract class {cls.__name__}: it has no rule. Define "
                    "`def check(self, messages)`, which returns the reason to stop or None, "
                    "or AutoGen's `async def __call__(self, messages)`."
                )
            if (args or kwargs) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes no arguments")
            # Here and not in __init__, because subclasses rarely call super().__init__().
            self = super().__new__(cls)
            vars(self)["_stopwhen"] = State(arguments=(*args, *kwargs.values()))
            return self

    if TYPE_CHECKING:

        async def __call__(self, messages: Sequence[Message]) -> StopMessage | None:
            return await _calling.call(self, messages)

    else:

        def __call__(self, messages: Sequence[Message]) -> Coroutine[Any, Any, StopMessage | None]:
            """Take the messages since the last call. Awaiting the result gives a StopMessage to stop, or else None.

            Raises TerminatedException if the condition has fired since its last reset.
            """
            if type(messages) is dict:  # AG2 would not await the result, and would take it for "stop"
                _calling.require_messages(messages)
            return _calling.call(self, messages)

    # In each of the next three, the first branch serves a subclass's `super()` call, and the second any other caller.

    def check(self, messages: Sequence[Message]) -> Any:
        """Give the reason to stop, or None, for the messages since the last check.

        From outside, `await condition.check(messages)` does what `await condition(messages)` does, and gives the reason
        as a string. The return type is Any so that an override may be plain or async.
        """
        if self._stopwhen.depth:
            return _wrapping.inherited_answer(self, None)
        return _calling.call_for_reason(self, messages)

    def reset(self) -> Any:
        """Make the condition as new, except that `last_stop` stays. This works with or without `await`."""
        if "reset" in self._stopwhen_methods:
            vars(self).pop("_terminated", None)
            return _reset.Reset()
        return _calling.reset(self)

    @property
    def terminated(self) -> bool:
        """Whether the condition has fired since the last reset."""
        if "terminated" in self._stopwhen_methods:
            return self._terminated
        return _calling.is_terminated(self)

    if not TYPE_CHECKING:  # subclasses may assign it, or override it with a read-only property
        terminated = terminated.setter(_wrapping.set_terminated)

    @property
    def last_stop(self) -> StopRecord | None:
        """The stop of the caller's latest run, or None if something else ended that. It survives `reset()`.

        Raises RuntimeError if the policy has served several callers, and it cannot tell whose run is meant.
        """
        state = self._stopwhen
        with family_lock:
            stop: StopRecord | None = state.outcome.stop if state.history is None else state.history.read()
        return stop

    @property
    def is_within_turn(self) -> bool:
        """Whether the check in progress is one in the middle of a turn, which only a `mid_turn` condition gets."""
        return self._stopwhen.within_turn

    def check_again(self, after: float = 0.0) -> None:
        """Ask the run to check this `mid_turn` condition in `after` seconds. If it fires then, the turn is cut.

        Safe from any thread. On a condition that is not in a run itself, it asks the runs of its copies. Does nothing
        where no run can act in mid-turn.
        """
        seconds = float(_validate.limit("after", after))
        is_own_check = self._stopwhen.in_run and self._stopwhen.depth
        for condition in [self] if is_own_check else with_copies(self):
            if (waker := condition._stopwhen.waker) is not None:
                waker(seconds)

    def fresh(self: _Self) -> _Self:
        """Give an independent, unfired copy. It shares the objects that the constructor was given."""
        return _copy.fresh(self)

    def __or__(self, other: AnyCondition) -> TerminationCondition:
        return _composite("OrTerminationCondition", self, _validate.condition("The right side of |", other))

    def __and__(self, other: AnyCondition) -> TerminationCondition:
        return _composite("AndTerminationCondition", self, _validate.condition("The right side of &", other))

    def then(self, other: AnyCondition) -> TerminationCondition:
        """Fire when `other` does. `other` starts with the batch after the one in which this condition fired."""
        return _composite("ThenTermination", self, other)

    def times(self, count: int) -> TerminationCondition:
        """Fire at this condition's `count`-th firing. It is reset between firings."""
        return _composite("TimesTermination", self, count)

    def only_from(self, sources: str | Iterable[str], *more: str) -> TerminationCondition:
        """Show this condition only the messages of these sources."""
        return _composite("OnlyFromTermination", self, [*_validate.names("sources", sources), *more])

    def confirmed_by(
        self, ask: Callable[[StopRecord, list[Message]], object], *, last: int = 20
    ) -> TerminationCondition:
        """Fire only if `ask(stop, messages)`, plain or async, agrees. Otherwise reset this condition and go on.

        `ask` gets this condition's record and the `last` messages. If it gives a string, that is the reason.
        """
        return _composite("ConfirmedTermination", self, ask, last)

    def wrap_up(self, text: str | None = None, *, grace: float = 30) -> TerminationCondition:
        """Give the model one last call to answer in, before this condition stops a run.

        That call has no tools, and carries `text`, or by default a request for a final answer. After a deadline or a
        button, it may take `grace` seconds. In a plain AutoGen team, a wrap-up is a plain stop.
        """
        return _composite("WrapUpTermination", self, text, grace)

    def nudge(self, text: str, *, repeat: bool = False) -> TerminationCondition:
        """Add `text` to the next model call when this condition fires, and let the run go on.

        That happens once in a run. With `repeat`, the condition is reset after each firing, and may fire again.
        """
        return _composite("NudgeTermination", self, text, repeat)

    def notify(self, callback: Callable[[StopRecord], object], *, repeat: bool = False) -> TerminationCondition:
        """Give the record to `callback`, plain or async, when this condition fires, and let the run go on.

        That happens once in a run, or with `repeat` at each firing. An error in the callback is only logged.
        """
        return _composite("NotifyTermination", self, callback, repeat)

    def progress(self) -> Progress:
        """Say how close the condition and its children are to firing. Print the result for a tree."""
        return Progress(self, _describing.label(self), _styles.is_terminated(self))

    def dump_component(self) -> ComponentModel:
        """Give the condition's arguments, without its state, in AutoGen's component format.

        Raises NotImplementedError if the condition holds a function or an in-process `Budget`, or has no `_to_config`.
        """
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
        """Build a condition from what `dump_component()` gave, ours or AutoGen's. No module is imported.

        A custom class loads only if it is in `allow`, or if it is or extends the custom class on which this is called.
        Raises ValueError for a bad config, and TypeError if the result is not of the `expected` class.
        """
        return _config.load(model, expected or (AnyCondition if cls is TerminationCondition else cls), allow)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return _describing.as_call(self)

    def __copy__(self: _Self) -> _Self:
        return _copy.shallow(self)


def _composite(name: str, *arguments: object) -> TerminationCondition:
    """Build a composite by its name in configs. Its class extends the one above, so this file cannot import it."""
    composite: TerminationCondition = _config.PROVIDERS[f"stopwhen.base.{name}"](*arguments)
    return composite
