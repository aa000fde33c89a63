"""A function as a condition."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from .. import _validate
from .._compat import AnyCondition, Message
from .._policy._builtin import BuiltIn
from .._policy._record import Answer, Reason
from .._policy._traits import Traits


class FunctionalTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when `func(messages)`, plain or async, gives something truthy."""

    traits = Traits(calls_users_code=True)

    def __init__(self, func: Callable[[Sequence[Message]], object]) -> None:
        if not callable(func):
            raise TypeError(
                f"func must be callable, got {_validate.shown(func)}. Pass a function that takes the new messages."
            )
        if isinstance(func, AnyCondition):
            raise TypeError(
                f"func is a condition, {_validate.shown(func)}, which would never be reset here. Use it directly."
            )
        self._func = _validate.function("func", func, "messages")

    def check(self, messages: Sequence[Message]) -> Answer:
        result = self._func(messages)
        return _reason_later(result) if inspect.isawaitable(result) else _reason_for(result)

    def _to_config(self) -> NoReturn:
        raise NotImplementedError(
            f"Cannot dump {self!r}: a function has no config. Write a TerminationCondition subclass with "
            "`component_config_schema`, `_to_config` and `_from_config`."
        )


async def _reason_later(result: Awaitable[object]) -> Reason | None:
    return _reason_for(await result)


def _reason_for(result: object) -> Reason | None:
    return Reason("Functional termination condition met", observed=result) if result else None
