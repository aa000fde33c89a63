"""Argument checks. Each error names the argument, the value and the fix."""

import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, TypeVar, cast

_Item = TypeVar("_Item")
_Number = TypeVar("_Number")


def limit(argument: str, value: _Number) -> _Number:
    """A number from 0 to infinity."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise TypeError(f"{argument} must be a number, got {value!r}. Pass an int or a float.")
    if math.isnan(value) or cast(float, value) < 0:
        raise ValueError(f"{argument} must be 0 or more, got {value!r}. Pass the limit at which to stop.")
    return cast(_Number, value)


def optional_limit(argument: str, value: _Number | None) -> _Number | None:
    return None if value is None else limit(argument, value)


def count(argument: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{argument} must be a whole number, got {value!r}. Pass an int.")
    if value < least:
        raise ValueError(f"{argument} must be {least} or more, got {value!r}. Pass a larger number.")
    return value


def flag(argument: str, value: bool) -> bool:
    if value not in (True, False, None):
        raise TypeError(f"{argument} must be a bool, got {value!r}. Pass True or False.")
    return bool(value)


def text(argument: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, got {value!r}. Pass one str.")
    if not value:
        raise ValueError(f"{argument} must not be empty, got ''. Pass at least one character.")
    return value


def names(argument: str, value: str | Iterable[str]) -> list[str]:
    """One or more strings. A bare string is one name, never a sequence of letters."""
    if isinstance(value, str):
        return [text(argument, value)]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{argument} must be a string or a list of strings, got {value!r}. Pass names as str.")
    listed = [text(f"{argument}[{index}]", name) for index, name in enumerate(value)]
    if not listed:
        raise ValueError(f"{argument} is empty ({value!r}), so nothing could ever match. Pass at least one.")
    return sorted(listed) if isinstance(value, set | frozenset) else listed


def optional_names(argument: str, value: str | Iterable[str] | None) -> list[str] | None:
    return None if value is None else names(argument, value)


def optional_mapping(
    argument: str, value: Mapping[str, Any] | None, check_item: Callable[[str, Any], _Item], example: str
) -> dict[str, _Item] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{argument} must be a dict, got {value!r}. For example: {argument}={example}.")
    return {text(f"A key of {argument}", key): check_item(f"{argument}[{key!r}]", item) for key, item in value.items()}
