from __future__ import annotations

import math
import re
from dataclasses import InitVar, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from .._compat import AnyCondition
from .._plain import Served, plain

#: Where a class's name would not do.
_TITLES = {
    "MaxMessage": "Messages",
    "TokenUsage": "Tokens",
    "Timeout": "Time",
    "Idle": "Idle time",
    "MaxToolCall": "Tool calls",
    "ToolError": "Tool errors",
    "Loop": "Repeats",
    "Keyword": "Verdict",
    "Regex": "Pattern",
    "Functional": "Custom rule",
    "External": "Stop button",
    "RedisExternal": "Stop button",
    "Or": "Any of",
    "And": "All of",
    "Then": "In order",
}


class _Unlimited(float):
    """Infinity, which JSON lacks. FastAPI encodes a dataclass by `asdict`, which takes a deep copy of each value."""

    def __deepcopy__(self, memo: object) -> None:
        return None


@dataclass(frozen=True, init=False)
class Progress(Served):
    """A snapshot of how close a condition is to firing. `used` and `limit` are None if it measures nothing."""

    if TYPE_CHECKING:
        condition: AnyCondition = field(init=True)
    else:  # `replace` passes these on, and `asdict` leaves them out
        condition: InitVar[AnyCondition] = None
        _nearness: InitVar[float | None] = None
    label: str
    fired: bool
    used: float | None = None
    limit: float | None = None
    unit: str = ""
    children: tuple[Progress, ...] = ()
    #: A short name for people.
    title: str = field(default="", repr=False)
    #: From 0 to 1, for a progress bar.
    fraction: float = field(init=False, repr=False)

    def __init__(
        self,
        condition: AnyCondition,
        label: str,
        fired: bool,
        used: float | None = None,
        limit: float | None = None,
        unit: str = "",
        children: tuple[Progress, ...] = (),
        title: str = "",
        _nearness: float | None = None,
    ) -> None:
        """A composite's children decide its `_nearness`."""
        fraction = 1.0 if fired else _share(used, limit) if _nearness is None else _nearness
        limit = _Unlimited(limit) if limit == math.inf else limit
        vars(self).update(condition=condition, label=label, fired=fired, used=used, limit=limit, unit=unit)
        vars(self).update(
            children=children, title=title or _title_of(condition), fraction=fraction, _nearness=_nearness
        )

    def __deepcopy__(self, memo: object) -> Progress:
        return self

    def to_dict(self) -> dict[str, Any]:
        """JSON data, without the condition itself. `label` may quote its arguments, and `title` never does."""
        own = {one.name: plain(getattr(self, one.name)) for one in fields(self) if one.name != "children"}
        return {**own, "children": [child.to_dict() for child in self.children]}

    def __str__(self) -> str:
        lines = []
        stack = [(self, "", "")]
        while stack:
            node, branch, indent = stack.pop()
            amount = "" if node.used is None else f": {_number(node.used)}"
            amount += "" if node.limit is None else f"/{_number(node.limit)}"
            lines.append(f"{branch}[{'x' if node.fired else ' '}] {node.label}{amount} {node.unit}".rstrip())
            for index, child in reversed(list(enumerate(node.children, 1))):
                last = index == len(node.children)
                stack.append((child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  ")))
        return "\n".join(lines)


def _share(used: float | None, limit: float | None) -> float:
    if used is None or limit is None:
        return 0.0
    return min(1.0, float(used) / float(limit)) if limit else 1.0


def _title_of(condition: Any) -> str:
    kind = type(condition)
    if label := getattr(condition, "_stopwhen_label", None) or getattr(kind, "component_label", None):
        return str(label)
    name = re.sub("(Termination)?(Condition)?$", "", kind.__name__).strip("_") or kind.__name__
    return _TITLES.get(name) or re.sub("(?<=[a-z])(?=[A-Z])", " ", name).capitalize()


def _number(value: float) -> str:
    return f"{value:,.0f}" if math.isinf(value) or value == int(value) or value >= 1000 else f"{value:.4g}"
