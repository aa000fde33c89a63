"""How close a condition is to firing."""

from __future__ import annotations

import math
import re
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic_core import core_schema

from .._compat import AnyCondition
from .._plain import plain
from ._state import state_of

#: The titles for which a class's name would not do.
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
class Progress:
    """A snapshot of how close a condition is to firing. Print it for a tree, or use `to_dict()` for JSON.

    - `condition` and `fired`: the condition, and whether it has fired.
    - `label` and `title`: a description that may show its arguments, and a short name for people.
    - `used`, `limit` and `unit`: how far it has come. The first two are None where there is no such figure.
    - `fraction`: from 0 to 1, for a progress bar. It follows from `used` and `limit`, unless there are children. For
      `|` it is that of the nearest limit, and for `&` that of the furthest.
    - `children`: the progress of a composite's conditions.
    """

    if TYPE_CHECKING:
        condition: AnyCondition
        label: str
        fired: bool
    else:  # The condition is no field, because FastAPI would take it apart, down to its clients and keys.
        condition: InitVar[Any] = None
        label: str = ""
        fired: bool = False
    used: float | None = None
    limit: float | None = None
    unit: str = ""
    children: tuple[Progress, ...] = ()
    title: str = field(default="", repr=False)
    fraction: float = field(default=0.0, repr=False)

    def __post_init__(self, condition: AnyCondition) -> None:  # type: ignore[override]
        limit = None if self.limit == math.inf else self.limit
        fraction = 1.0 if self.fired else self.fraction if self.children else _share(self.used, limit)
        vars(self).update(condition=condition, limit=limit, fraction=fraction, title=self.title or _title_of(condition))

    def __deepcopy__(self, memo: object) -> Progress:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> core_schema.CoreSchema:
        """Let a FastAPI route declare that it returns a Progress. Some releases have made a dict of it by then."""
        as_dict = core_schema.plain_serializer_function_ser_schema(
            lambda value: value.to_dict() if isinstance(value, Progress) else value,
            return_schema=core_schema.dict_schema(),
        )
        return core_schema.is_instance_schema((cls, dict), cls_repr=cls.__name__, serialization=as_dict)

    def to_dict(self) -> dict[str, Any]:
        """Give JSON data, without the condition itself. `label` may show its arguments, and `title` never does."""
        names = ("label", "fired", "used", "limit", "unit", "title", "fraction")
        own = {name: plain(getattr(self, name)) for name in names}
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
    if label := state_of(condition).label or getattr(kind, "component_label", None):
        return str(label)
    name = re.sub("(Termination)?(Condition)?$", "", kind.__name__).strip("_") or kind.__name__
    return _TITLES.get(name) or re.sub("(?<=[a-z])(?=[A-Z])", " ", name).capitalize()


def _number(value: float) -> str:
    return f"{value:,.0f}" if math.isinf(value) or value == int(value) or value >= 1000 else f"{value:.4g}"
