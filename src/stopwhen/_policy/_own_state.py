"""What a user's condition keeps of a run: what its `save_state` gives, or else its plain attributes."""

from __future__ import annotations

import inspect
import itertools
import json
import math
from collections import deque
from typing import Any

from .._compat import autogen_name
from .._validate import shown
from ._copy import is_shared, own_attributes, passed_objects
from ._styles import builtin_of
from ._tree import is_ours

_AUTOGENS_COUNTERS = {"MaxMessageTermination", "TokenUsageTermination", "TimeoutTermination"}
_FLAGS = {"_terminated", "_conditions"}
#: A built-in's state that is not under a mangled name. The built-in saves it, also for a subclass.
_BUILTIN_STATE = {
    "_message_count",
    "_total_token_count",
    "_prompt_token_count",
    "_completion_token_count",
    "_start_time",
    "_setted",
    "no_room",
    "has_refused",
    "outage",
}
_MOST_PARTS = 500


def is_custom(condition: object) -> bool:
    """Whether the condition's class is anything but one of our built-ins, as a subclass of one is."""
    return type(condition) is not builtin_of(condition)


def saves_itself(condition: object) -> bool:
    """Whether a user has given the condition `save_state` and `load_state`. A built-in's own are saved apart."""
    methods = [getattr(type(condition), name, None) for name in ("save_state", "load_state")]
    return all(map(callable, methods)) and not all(map(is_ours, methods))


def save_own(condition: Any) -> Any:
    """Call a custom condition's `save_state`. Raises TypeError if that is async, or gives what JSON cannot hold."""
    name = type(condition).__name__
    if any(map(inspect.iscoroutinefunction, (condition.save_state, condition.load_state))):
        raise TypeError(f"{name}.save_state and load_state must be plain methods. Remove `async`.")
    state = condition.save_state()
    try:
        return json.loads(json.dumps(state, allow_nan=False))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name}.save_state returned {shown(state)}, which JSON cannot hold. Return lists, dicts, text and numbers."
        ) from None


def outline(condition: object) -> dict[str, object]:
    """Give a value that changes when the condition's own attributes do. Those that it was passed are not its own."""
    prefixes = tuple(f"_{kind.__name__.lstrip('_')}__" for kind in type(condition).__mro__ if is_ours(kind))
    passed = set(map(id, passed_objects(condition)))
    return {
        name: _outline(value, passed)
        for name, value in own_attributes(condition).items()
        if not (name.startswith(prefixes) or name in _FLAGS or (builtin_of(condition) and name in _BUILTIN_STATE))
    }


def _outline(root: object, passed: set[int]) -> object:
    """Walk an attribute breadth first and only so far, since it may lead to a whole program's objects."""
    if isinstance(root, bool):
        return root
    found: list[object] = []
    pending = deque([root])
    while pending and len(found) < _MOST_PARTS:
        value = pending.popleft()
        if value is None or isinstance(value, str | bytes | int | float):
            found.append(value)
        elif id(value) in passed:
            found.append(id(value))
        elif isinstance(value, dict | list | tuple | deque | set):
            found.append(len(value))
            parts = value.values() if isinstance(value, dict) else value
            pending += list(itertools.islice(parts, _MOST_PARTS))
        else:
            found.append(id(value))
            if not (is_shared(value) or callable(value)):
                pending += list(getattr(value, "__dict__", {}).values())
    return found


def changed_attributes(condition: object, at_start: dict[str, object]) -> dict[str, Any]:
    """Give the attributes that have changed since `outline` gave `at_start`."""
    attributes = own_attributes(condition)
    return {name: attributes[name] for name, now in outline(condition).items() if now != at_start.get(name)}


def is_plain(value: object) -> bool:
    """Say whether a value is a number, a flag, None or a list of those. Text may quote the conversation, and is not."""
    if type(value) is list:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))


def unsavable(condition: object, changed: dict[str, Any]) -> TypeError | None:
    """Give the error for a condition whose `changed` attributes are not all plain, or None."""
    name = type(condition).__name__
    if autogen_name(type(condition)) in _AUTOGENS_COUNTERS:
        return TypeError(f"The state of AutoGen's own {name} cannot be saved. Import {name} from stopwhen.conditions.")
    if all(map(is_plain, changed.values())):
        return None
    return TypeError(
        f"{name} keeps state that cannot be saved. Give it `save_state(self)`, which returns JSON data, and "
        "`load_state(self, state)`."
    )
