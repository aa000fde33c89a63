"""Fit the methods that a subclass writes onto the one mechanism, whichever style it is written in.

Each wrapper acts only as the outermost call. Reached through `super()`, it is the method as written.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..messages import Message, StopMessage
from . import _reset
from ._record import StopRecord, record_of
from ._state import Latch

if TYPE_CHECKING:
    from ._condition import TerminationCondition, Verdict


def adapt(cls: type[TerminationCondition], base: type[TerminationCondition]) -> None:
    """Wrap the overrides that `cls` defines or takes from a mixin, and note which it has."""
    overridden = set()
    for name, wrap in _WRAPPERS.items():
        owner = next(parent for parent in cls.__mro__ if name in vars(parent))
        if owner is base:
            continue
        overridden.add(name)
        if owner is cls or not issubclass(owner, base):
            setattr(cls, name, wrap(vars(owner)[name]))
    cls._overridden = frozenset(overridden)
    judge = _judge if "check" in overridden else cls._rule
    cls._judge = judge  # type: ignore[method-assign]


def _wrap_call(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def call(self: TerminationCondition, messages: Sequence[Message], *args: Any, **kwargs: Any) -> Any:
        state = self._stopwhen
        if state.depth:
            return await _resolved(method(self, messages, *args, **kwargs))
        await _reset.finish(state.resets)
        if state.latch is not Latch.OPEN and self.terminated:
            raise self._already_fired()
        previous, state.inherited_stop = state.last_stop, None
        state.depth += 1
        try:
            stop = await _resolved(method(self, messages, *args, **kwargs))
        finally:
            # The override has the last word, whatever the inherited rule said.
            state.depth -= 1
            state.last_stop, state.latch = previous, Latch.OPEN
        if stop is None:
            return None
        if not isinstance(stop, StopMessage):
            raise TypeError(
                f"{type(self).__name__}.__call__ returned {stop!r}. Return a StopMessage or None, "
                "or write `check`, which returns a reason."
            )
        state.last_stop = record_of(self, stop.content, stop.source, state.inherited_stop)
        state.latch = Latch.OWN if self.terminated else Latch.HELD
        return stop

    return call


async def _resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _wrap_check(method: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def check(self: TerminationCondition, messages: Sequence[Message], *args: Any, **kwargs: Any) -> Any:
        if self._stopwhen.depth:
            return method.__get__(self, type(self))(messages, *args, **kwargs)
        return self._reason_from_call(messages)

    return check


def _judge(self: TerminationCondition, messages: Sequence[Message]) -> Verdict:
    """The verdict of a subclass's `check`."""
    state = self._stopwhen
    state.inherited_stop = None
    state.depth += 1
    try:
        result = self.check(messages)
    finally:
        state.depth -= 1
    if result is None:
        return None
    return _judge_later(self, result) if inspect.isawaitable(result) else _record(self, result)


async def _judge_later(self: TerminationCondition, pending: Any) -> StopRecord | None:
    self._stopwhen.depth += 1
    try:
        return _record(self, await pending)
    finally:
        self._stopwhen.depth -= 1


def _record(self: TerminationCondition, result: object) -> StopRecord | None:
    if not result:
        return None
    inherited = self._stopwhen.inherited_stop
    if isinstance(result, str):
        return record_of(self, result, type(self).__name__, inherited)
    if isinstance(result, StopMessage):
        return record_of(self, result.content, result.source, inherited)
    raise TypeError(f"{type(self).__name__}.check returned {result!r}. Return the reason as a str, or None to go on.")


def _wrap_reset(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def reset(self: TerminationCondition) -> _reset.Reset:
        state = self._stopwhen
        state.latch = Latch.OPEN
        earlier = len(state.resets)
        _reset.start(method, self, state.resets)
        # Also waits for what an un-awaited `super().reset()` left to do.
        return _reset.all_of(state.resets[earlier:])

    return reset


def _wrap_terminated(attribute: Any) -> Any:
    if inspect.isfunction(attribute):
        raise TypeError(f"{attribute.__qualname__} is a method, which is always truthy. Decorate it with @property.")
    if not isinstance(attribute, property) or attribute.fget is None:
        return attribute
    own = attribute.fget

    @functools.wraps(own)
    def terminated(self: TerminationCondition) -> bool:
        # AutoGen's And trusts `terminated`, so it must stay true after a firing even if the subclass forgets.
        state = self._stopwhen
        return not state.resets and (state.latch is Latch.HELD or bool(own(self)))

    return attribute.getter(terminated)


_WRAPPERS: dict[str, Callable[[Any], Any]] = {
    "__call__": _wrap_call,
    "check": _wrap_check,
    "reset": _wrap_reset,
    "terminated": _wrap_terminated,
}
