"""Context variables that finalizers cannot spoil. The collector runs those at any moment, and in any context."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, Token, copy_context  # noqa: TID251
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


def _guarded(change: Callable[[_Value], _Result]) -> Callable[[_Value], _Result]:
    """Protect a change of a context variable from the garbage collector.

    Before 3.12 the collector can run in the middle of `change`. If a finalizer then sets any variable, as those of
    litellm's streams do, Python goes on to use freed memory (CPython's gh-148891).
    """
    if sys.version_info >= (3, 12):
        return change

    def guarded(argument: _Value) -> _Result:
        Context()  # the copy reuses its memory, and so cannot start a collection itself
        kept = copy_context()  # shares the mapping that the finalizer would free
        result = change(argument)
        kept.run(bool)  # a switch of context makes variables forget a value that only the finalizer's mapping held
        return result

    return guarded


class Variable(Generic[_Value]):
    """A `ContextVar` that is safe to set and reset while finalizers run."""

    def __init__(self, plain: ContextVar[_Value]) -> None:
        self.get: Callable[[], _Value] = plain.get
        self.set: Callable[[_Value], Token[_Value]] = _guarded(plain.set)
        self._reset = _guarded(plain.reset)

    def reset(self, token: Token[_Value]) -> bool:
        """Restore the value from before `token`, and say whether that was possible.

        The running context may be another than the token's, as when abandoned work is collected. It is then left alone.
        """
        try:
            self._reset(token)
        except ValueError:
            return False
        return True

    def holding(self, value: _Value) -> _Holding[_Value]:
        """Set the variable to `value` for the length of a `with` block."""
        return _Holding(self, value)


class _Holding(Generic[_Value]):
    # Not a generator, which costs more: this is entered for each chunk of a stream.
    def __init__(self, variable: Variable[_Value], value: _Value) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


def new_variable(name: str, *, default: _Value) -> Variable[_Value]:
    return Variable(ContextVar(name, default=default))
