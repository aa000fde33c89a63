from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True)
class Progress(Served):
    """A snapshot of how close a condition is to firing. `used` and `limit` are None if it measures nothing."""

    condition: AnyCondition = field(repr=False, hash=False)
    label: str
    fired: bool
    used: float | None = None
    limit: float | None = None
    unit: str = ""
    children: tuple[Progress, ...] = ()
    #: A short name for people.
    title: str = field(default="", repr=False)
    #: A composite's children decide its fraction.
    _nearness: float | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "title", self.title or _title_of(self.condition))

    @property
    def fraction(self) -> float:
        """From 0 to 1, for a progress bar."""
        return 1.0 if self.fired else _share(self.used, self.limit) if self._nearness is None else self._nearness

    def __deepcopy__(self, memo: object) -> Progress:
        return self

    def to_dict(self) -> dict[str, Any]:
        """JSON data, without the condition itself. `label` may quote its arguments, and `title` never does."""
        own = {
            name: plain(getattr(self, name))
            for name in ("label", "fired", "used", "limit", "unit", "title", "fraction")
        }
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
