"""What a user's condition keeps of a run: through its `save_state` and `load_state`, or where we cannot reach it."""

from __future__ import annotations

import inspect
import itertools
import json
from collections import deque
from typing import Any

from .._compat import autogen_name
from .._validate import shown
from ._copy import is_shared, own_attributes

_AUTOGENS_COUNTERS = {"MaxMessageTermination", "TokenUsageTermination", "TimeoutTermination"}
_MOST_PARTS = 500


def is_users(condition: object) -> bool:
    return type(condition) is not getattr(condition, "_stopwhen_builtin", None)


def has_pair(condition: object) -> bool:
    return all(callable(getattr(type(condition), name, None)) for name in ("save_state", "load_state"))


def save_own(condition: Any) -> Any:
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
    """Changes when the condition's own attributes do."""
    ours = ("_terminated", "_start_time", "_conditions")
    return {name: _outline(value) for name, value in own_attributes(condition).items() if name not in ours}


def _outline(root: object) -> object:
    """Breadth first and only so far, since an attribute may lead to a whole program's objects."""
    if isinstance(root, bool):
        return root
    found: list[object] = []
    pending = deque([root])
    while pending and len(found) < _MOST_PARTS:
        value = pending.popleft()
        if value is None or isinstance(value, str | bytes | int | float):
            found.append(value)
        elif isinstance(value, dict | list | tuple | deque | set):
            found.append(len(value))
            parts = value.values() if isinstance(value, dict) else value
            pending += list(itertools.islice(parts, _MOST_PARTS))
        else:
            found.append(id(value))
            if not (is_shared(type(value)) or callable(value)):
                pending += list(getattr(value, "__dict__", {}).values())
    return found


def unsavable(condition: object, at_start: dict[str, object], *, has_fired: bool) -> TypeError | None:
    """For a condition without the pair. A `reset` beside a `check` says that it keeps state, and AutoGen's form needs
    one anyway, so that is judged by what has changed. We save the flag that says that it has fired.
    """
    name, overrides = type(condition).__name__, getattr(condition, "_stopwhen_overrides", ())
    if autogen_name(type(condition)) in _AUTOGENS_COUNTERS:
        return TypeError(f"The state of AutoGen's own {name} cannot be saved. Import {name} from stopwhen.conditions.")
    now = outline(condition)
    changed = any(
        value != at_start.get(key) and not (has_fired and isinstance(value, bool)) for key, value in now.items()
    )
    if not (changed or ("reset" in overrides and "check" in overrides and "terminated" not in overrides)):
        return None
    return TypeError(
        f"{name} keeps state that cannot be saved. Give it `save_state(self)`, which returns JSON data, and "
        "`load_state(self, state)`."
    )
