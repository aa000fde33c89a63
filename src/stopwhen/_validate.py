"""Argument checks. Each error names the argument, the value and the fix."""

import difflib
import inspect
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from numbers import Real
from types import MethodType
from typing import Any, TypeVar, cast

from ._compat import AnyCondition, ComponentModel

_Item = TypeVar("_Item")
_Number = TypeVar("_Number")
_Function = TypeVar("_Function", bound=Callable[..., object])

_LONGEST_SHOWN = 120
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _LONGEST_SHOWN
_short.maxlevel = 2


def shown(value: object) -> str:
    """Give a repr for an error message, which is short and quick whatever the value."""
    try:
        return _short.repr(value)[:_LONGEST_SHOWN]
    except ValueError:  # an int of thousands of digits
        return f"a huge {type(value).__name__}"


def did_you_mean(given: object, known: Iterable[str], cutoff: float = 0.8) -> str:
    """Give a sentence that suggests the nearest known name, with a space before it, or "" if none is near."""
    nearest = difflib.get_close_matches(str(given)[:_LONGEST_SHOWN], known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def limit(argument: str, value: _Number, *, fix: str = "Pass the limit at which to stop.") -> _Number:
    """Check that `value` is a number from 0 to infinity."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise TypeError(f"{argument} must be a number, got {shown(value)}. Pass an int or a float.")
    try:
        valid = not math.isnan(value) and cast(float, value) >= 0
    except OverflowError:
        raise ValueError(f"{argument} is too large: {shown(value)}. For no limit, pass float('inf').") from None
    if not valid:
        raise ValueError(f"{argument} must be 0 or more, got {shown(value)}. {fix}")
    return cast(_Number, value)


def optional_limit(argument: str, value: _Number | None) -> _Number | None:
    return None if value is None else limit(argument, value)


def count(argument: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{argument} must be a whole number, got {shown(value)}. Pass an int.")
    if value < least:
        raise ValueError(f"{argument} must be {least} or more, got {shown(value)}. Pass a larger number.")
    if value > 10**308:
        raise ValueError(f"{argument} is too large: {shown(value)}. Pass a smaller number.")
    return value


def flag(argument: str, value: bool) -> bool:
    if value not in (True, False, None):
        raise TypeError(f"{argument} must be a bool, got {shown(value)}. Pass True or False.")
    return bool(value)


def text(argument: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, got {shown(value)}. Pass one str.")
    if not value:
        raise ValueError(f"{argument} must not be empty, got ''. Pass at least one character.")
    return value


def regex(argument: str, pattern: str | re.Pattern[str], flags: int = 0) -> re.Pattern[str]:
    if isinstance(pattern, re.Pattern):
        flags |= pattern.flags & ~int(re.UNICODE)  # `re` adds that one itself, and it would clash with re.ASCII
        pattern = pattern.pattern
    try:
        return re.compile(text(argument, pattern), flags)
    except (re.error, OverflowError, RecursionError) as error:
        problem = "it nests too deeply" if isinstance(error, RecursionError) else f"{error!s:.200}"
        raise ValueError(
            f"{argument} {shown(pattern)} is not valid: {problem}. For literal text, use re.escape."
        ) from None


def names(argument: str, value: str | Iterable[str]) -> list[str]:
    """Check that `value` is one or more strings, and list them. A bare string is one name, never its letters."""
    if isinstance(value, str):
        return [text(argument, value)]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{argument} must be a string or a list of strings, got {shown(value)}. Pass names as str.")
    listed = [text(f"{argument}[{index}]", name) for index, name in enumerate(value)]
    if not listed:
        raise ValueError(f"{argument} is empty ({shown(value)}), so nothing could ever match. Pass at least one.")
    return sorted(listed) if isinstance(value, set | frozenset) else listed


def optional_names(argument: str, value: str | Iterable[str] | None) -> list[str] | None:
    return None if value is None else names(argument, value)


def optional_mapping(
    argument: str, value: Mapping[str, Any] | None, check_item: Callable[[str, Any], _Item], example: str
) -> dict[str, _Item] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{argument} must be a dict, got {shown(value)}. For example: {argument}={example}.")
    return {
        text(f"A key of {argument}", key): check_item(f"{argument}[{shown(key)}]", item) for key, item in value.items()
    }


def function(argument: str, value: _Function, *parameters: str) -> _Function:
    """Check that `value` can be called with those `parameters`, by position."""
    try:
        inspect.signature(value).bind(*parameters)
    except TypeError:
        count = "one argument" if len(parameters) == 1 else f"{len(parameters)} arguments"
        fix = f"Write `lambda {', '.join(parameters)}: ...`."
        raise TypeError(f"{argument} must be a function of {count}, got {shown(value)}. {fix}") from None
    except ValueError:
        pass  # some C functions have no signature
    return value


def condition(argument: str, value: object) -> AnyCondition:
    if isinstance(value, AnyCondition):
        return value
    got = shown(value)
    if isinstance(value, type):
        fix = f"Create an instance: {value.__name__}(...)."
    elif isinstance(value, str):
        fix = f"To stop on a text, use TextMentionTermination({got})."
    elif isinstance(value, ComponentModel) or (isinstance(value, Mapping) and "provider" in value):
        # Not shown: a team's config may hold a key.
        got, fix = "a config", "Build it with TerminationCondition.load_component(config)."
    elif isinstance(value, list | tuple):
        fix = "Join conditions with `|` or `&`."
    elif isinstance(value, MethodType) and isinstance(value.__self__, AnyCondition):
        fix = f"Call it: .{value.__name__}(...)."
    elif callable(value):
        fix = "Wrap a function in FunctionalTermination(...)."
    else:
        fix = "Pass a condition, such as MaxMessageTermination(10)."
    raise TypeError(f"{argument} must be a termination condition, got {got}. {fix}")


def conditions(values: Iterable[object]) -> tuple[AnyCondition, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"conditions must be a list of conditions, got {shown(values)}. Put them in [...].")
    listed = tuple(condition(f"conditions[{index}]", value) for index, value in enumerate(values))
    if not listed:
        raise ValueError("conditions is empty, so there is nothing to stop on. Pass at least one condition.")
    return listed
