import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from .._compat import AnyCondition
from ..base import StopRecord
from ..base._builtin import BuiltIn
from ..base._condition import Verdict
from ..messages import Message


class FunctionalTermination(BuiltIn, module=__package__):
    """Stop when `func(messages)`, plain or async, gives something truthy."""

    _may_wait = True
    _kept_in_copies = ("_func",)

    def __init__(self, func: Callable[[Sequence[Message]], object]) -> None:
        if not callable(func):
            raise TypeError(f"func must be callable, got {func!r}. Pass a function that takes the new messages.")
        if isinstance(func, AnyCondition):
            raise TypeError(f"func is a condition, {func!r}, which would never be reset here. Use it directly.")
        try:
            inspect.signature(func).bind([])
        except TypeError:
            raise TypeError(f"func must take one argument, got {func!r}. Write `lambda messages: ...`.") from None
        except ValueError:
            pass  # some C functions have no signature
        self._func = func

    def _rule(self, messages: Sequence[Message]) -> Verdict:
        result = self._func(messages)
        if result is False or result is None:
            return None
        return self._verdict_later(result) if inspect.isawaitable(result) else self._verdict(result)

    async def _verdict_later(self, result: Awaitable[object]) -> StopRecord | None:
        return self._verdict(await result)

    def _verdict(self, result: object) -> StopRecord | None:
        return self._stop("Functional termination condition met", observed=result) if result else None

    def _to_config(self) -> NoReturn:
        raise NotImplementedError(
            f"Cannot dump {self!r}: a function has no config. Write a TerminationCondition subclass with "
            "`component_config_schema`, `_to_config` and `_from_config`."
        )
