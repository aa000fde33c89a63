import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from .._compat import AnyCondition, Message
from .._policy._builtin import BuiltIn, fired
from .._policy._record import StopRecord, Verdict
from .._validate import shown


class FunctionalTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when `func(messages)`, plain or async, gives something truthy."""

    _stopwhen_shared = ("_func",)

    _stopwhen_calls_users_code = True

    def __init__(self, func: Callable[[Sequence[Message]], object]) -> None:
        if not callable(func):
            raise TypeError(f"func must be callable, got {shown(func)}. Pass a function that takes the new messages.")
        if isinstance(func, AnyCondition):
            raise TypeError(f"func is a condition, {shown(func)}, which would never be reset here. Use it directly.")
        try:
            inspect.signature(func).bind([])
        except TypeError:
            raise TypeError(f"func must take one argument, got {shown(func)}. Write `lambda messages: ...`.") from None
        except ValueError:
            pass  # some C functions have no signature
        self._func = func

    def _stopwhen_rule(self, messages: Sequence[Message]) -> Verdict:
        result = self._func(messages)
        if result is False or result is None:
            return None
        return _verdict_later(self, result) if inspect.isawaitable(result) else _verdict(self, result)

    def _to_config(self) -> NoReturn:
        raise NotImplementedError(
            f"Cannot dump {self!r}: a function has no config. Write a TerminationCondition subclass with "
            "`component_config_schema`, `_to_config` and `_from_config`."
        )


async def _verdict_later(condition: FunctionalTermination, result: Awaitable[object]) -> StopRecord | None:
    return _verdict(condition, await result)


def _verdict(condition: FunctionalTermination, result: object) -> StopRecord | None:
    return fired(condition, "Functional termination condition met", observed=result) if result else None
