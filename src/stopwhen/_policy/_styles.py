"""Ask, latch and reset a condition, in whichever style it is written.

| style | its rule is |
|---|---|
| a built-in, or a subclass that leaves the rule alone | the built-in's `check` |
| a user's subclass with `check` | that method, plain or async |
| a user's subclass with `__call__`, as AutoGen has them | that method, which returns a StopMessage |
| a condition on AutoGen's own base class | its `__call__` |

`_wrapping.py` keeps each class's methods as they were written in `_stopwhen_methods`, and the names of those that a
user wrote in `_stopwhen_overrides`. `_stopwhen_rule` is the function that the table picks.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from types import MethodType
from typing import Any

from .._compat import AnyCondition, BaseTerminatedException, Message, StopMessage, autogen_name
from . import _reset
from ._record import Reason, StopRecord, Verdict, record_of, resolved
from ._state import originals_of, state_of, with_copies


class TerminatedException(BaseTerminatedException, RuntimeError):
    """A condition that has fired was called again before `reset()`."""


def already_fired() -> TerminatedException:
    return TerminatedException("Termination condition has already been reached")


def is_foreign(condition: object) -> bool:
    """Whether the condition is on AutoGen's base class, and not on ours."""
    return not hasattr(type(condition), "_stopwhen_methods")


def overrides_of(condition: object) -> frozenset[str]:
    """Give which of `__call__`, `check`, `reset` and `terminated` a user has written, on our base class."""
    return getattr(type(condition), "_stopwhen_overrides", frozenset())


def builtin_of(condition: object) -> Any:
    """Give the built-in class that the condition is or extends, or None."""
    return getattr(type(condition), "_stopwhen_builtin", None)


def has_stock_rule(condition: object) -> bool:
    """Whether the condition's rule is a built-in's, which no user has overridden."""
    return builtin_of(condition) is not None and not overrides_of(condition) & {"check", "__call__"}


def is_autogens_button(condition: object) -> bool:
    return any(autogen_name(kind) == "ExternalTermination" for kind in type(condition).__mro__)


def rule_of(condition: Any) -> Callable[[Sequence[Message]], object]:
    """Give the function that asks the condition about a batch. `as_verdict` reads its answer. Neither latches."""
    if is_foreign(condition):
        return functools.partial(_ask_foreign, condition)
    return MethodType(type(condition)._stopwhen_rule, condition)


def choose_rule(kind: Any) -> Callable[[Any, Sequence[Message]], object]:
    """Give the function that asks a condition of that class, whose methods have just been wrapped."""
    if "__call__" in kind._stopwhen_overrides:
        return _ask_users_call
    is_stock = "check" in kind._stopwhen_methods and "check" not in kind._stopwhen_overrides
    return kind._stopwhen_methods["check"] if is_stock else ask_check


def as_verdict(condition: Any, answer: object) -> Verdict:
    """Turn what a rule has answered into a record, into None, or into an awaitable of either."""
    if not answer:
        return None
    if isinstance(answer, StopRecord):
        return answer
    if isinstance(answer, str):
        kind = builtin_of(condition) if has_stock_rule(condition) else type(condition)
        return _record(condition, answer, kind.__name__)
    if isinstance(answer, StopMessage):
        return _record(condition, answer.content, answer.source)
    if inspect.isawaitable(answer):
        return _Later(condition, answer)
    raise TypeError(
        f"{type(condition).__name__}.check returned {answer!r:.100}. Return the reason as a str, or None to go on."
    )


class _Later:
    """An answer that has yet to be awaited. Unlike a coroutine, it can close the one inside if that never begins."""

    def __init__(self, condition: Any, answer: Awaitable[object]) -> None:
        self._condition, self._answer = condition, answer

    def __await__(self) -> Any:
        state = state_of(self._condition)
        state.depth += 1
        try:
            answer = yield from self._wait().__await__()
        finally:
            state.depth -= 1
        return as_verdict(self._condition, answer)

    async def _wait(self) -> object:
        return await self._answer

    def close(self) -> None:
        getattr(self._answer, "close", lambda: None)()


def _record(condition: Any, reason: str, source: str) -> StopRecord:
    """Make the record. A subclass that rewords a built-in's reason keeps the built-in's figures."""
    inherited = state_of(condition).inherited
    if inherited is None or isinstance(reason, Reason):
        return record_of(condition, reason, source)
    if inherited.composites:
        return StopRecord(reason=reason, source=source, firings=inherited.firings, composites=inherited.composites)
    first = inherited.firings[0]
    return record_of(condition, Reason(reason, limit=first.limit, observed=first.observed, **first.details), source)


def ask_check(condition: Any, messages: Sequence[Message]) -> object:
    """Call `check` as a user wrote it. While `depth` is raised, that name means the method and not the whole call."""
    state = condition._stopwhen
    state.inherited = None
    state.depth += 1
    try:
        return condition.check(messages)
    finally:
        state.depth -= 1


async def _ask_users_call(condition: Any, messages: Sequence[Message]) -> StopMessage | None:
    condition._stopwhen.inherited = None
    stop = condition._stopwhen_methods["__call__"](condition, messages)
    stop = await stop if inspect.isawaitable(stop) else stop
    if stop is None or isinstance(stop, StopMessage):
        return stop
    raise TypeError(
        f"{type(condition).__name__}.__call__ returned {stop!r:.100}. Return a StopMessage or None, "
        "or write `check`, which returns a reason."
    )


async def _ask_foreign(condition: AnyCondition, messages: Sequence[Message]) -> StopMessage | None:
    if is_autogens_button(condition):
        _fetch_press(condition)
    return await condition(messages)


def _fetch_press(button: AnyCondition) -> None:
    """Look for a press on the originals of a copy of AutoGen's button, which tells nobody when it is pressed.

    The first copy to see a press passes it to the others, and uses it up unless a run is using the original.
    """
    for original in originals_of(button):
        if vars(original).get("_setted"):
            for one in with_copies(original):
                one._setted = one is not original or state_of(original).claim is not None


async def call_inherited(condition: Any, messages: Sequence[Message]) -> StopMessage | None:
    """Do what `await super().__call__(messages)` means to a subclass: ask `check`, and set `_terminated`."""
    if "check" not in condition._stopwhen_overrides and is_terminated(condition):
        raise already_fired()
    record = await resolved(as_verdict(condition, ask_check(condition, messages)))
    if record is None:
        return None
    if "check" not in condition._stopwhen_overrides:  # the built-in's own record, with its name as the source
        record = condition._stopwhen.inherited or record
    condition._stopwhen.inherited, vars(condition)["_terminated"] = record, True
    return StopMessage(content=record.reason, source=record.source)


def latch(condition: Any, record: StopRecord) -> None:
    """Note that the condition has fired. Its `terminated` stays true until the reset, whatever a subclass forgets."""
    state = state_of(condition)
    state.outcome.stop = record
    if not is_foreign(condition):
        if has_stock_rule(condition):
            vars(condition)["_terminated"] = True
        state.has_fired = True
        state.is_held = "check" in condition._stopwhen_overrides or not _says_terminated(condition)


def _says_terminated(condition: Any) -> bool:
    """Read the condition's `terminated` as it was written, without the latch."""
    written = condition._stopwhen_methods.get("terminated")
    if written is None:
        return bool(condition._terminated)
    return bool(written.__get__(condition) if isinstance(written, property) else condition.terminated)


def is_terminated(condition: Any) -> bool:
    """Give what `terminated` says, which is false while a reset is pending."""
    state = state_of(condition)
    if state.resets:
        return False
    return bool(condition.terminated) if is_foreign(condition) else state.is_held or _says_terminated(condition)


def is_finished(condition: Any) -> bool:
    """Whether a composite should skip the condition. A user's `check` may set `terminated` as its signal to fire."""
    return state_of(condition).is_held if "check" in overrides_of(condition) else is_terminated(condition)


def reset_condition(condition: Any) -> _reset.Reset:
    """Undo the latch, and begin the condition's `reset`. Gives what is left to wait for."""
    state = state_of(condition)
    state.is_checked = state.has_fired = state.is_held = False
    if autogen_name(type(condition)):  # its `reset` is async in name only
        with contextlib.suppress(StopIteration):
            condition.reset().send(None)
        return _reset.Reset()
    if is_foreign(condition):
        return _reset.begin(condition.reset, state.resets, is_async=inspect.iscoroutinefunction(condition.reset))
    if "reset" in condition._stopwhen_methods:
        return reset_as_written(condition, type(condition))
    vars(condition).pop("_terminated", None)
    return _reset.Reset()


def reset_as_written(condition: Any, kind: Any) -> _reset.Reset:
    """Begin the `reset` that the class `kind` has, as `super().reset()` does."""
    method = kind._stopwhen_methods["reset"]
    if "reset" not in kind._stopwhen_overrides:  # a built-in's, which does not call the base class's
        vars(condition).pop("_terminated", None)
    work = functools.partial(_call_reset, condition, kind)
    return _reset.begin(work, condition._stopwhen.resets, is_async=inspect.iscoroutinefunction(method))


def _call_reset(condition: Any, kind: Any) -> object:
    """Find the method by its class, so that a pending reset can be pickled."""
    return kind._stopwhen_methods["reset"](condition)
