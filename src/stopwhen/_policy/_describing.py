"""Describe a user's condition, whose class does not say how."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable

from ._state import state_of
from ._tree import is_ours

_SECRETS = ("password", "secret", "api_key")


def as_call(condition: object, may_show: Callable[[object], bool] = lambda value: True) -> str:
    """Write the call that would build the condition, if it keeps each argument under that name or `_name`."""
    name, attributes, shown = type(condition).__name__, vars(condition), []
    for parameter in list(inspect.signature(type(condition).__init__).parameters.values())[1:]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        key = next((key for key in (parameter.name, f"_{parameter.name}") if key in attributes), None)
        if key is None or any(word in key.lower() for word in _SECRETS) or not may_show(attributes[key]):
            return f"{name}(...)"
        shown.append(f"{parameter.name}={attributes[key]!r}")
    return f"{name}({', '.join(shown)})"


def label(condition: object) -> str:
    """Give the condition's repr, unless that is a generated one which could show what it has kept of a conversation."""
    writer = next(kind for kind in type(condition).__mro__ if "__repr__" in vars(kind))
    takes_our_arguments = is_ours(type(condition).__init__)
    if takes_our_arguments or not (is_ours(writer) or dataclasses.is_dataclass(writer)):
        return repr(condition)
    given = state_of(condition).arguments or ()

    def is_setting(value: object) -> bool:
        was_given = isinstance(value, str) and any(value is argument for argument in given)
        return was_given or isinstance(value, int | float | None)

    return as_call(condition, is_setting)
