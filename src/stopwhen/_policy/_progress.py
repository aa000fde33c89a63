from __future__ import annotations

import math
from dataclasses import dataclass, field

from .._compat import AnyCondition


@dataclass(frozen=True)
class Progress:
    """A snapshot of how close a condition is to firing. `used` and `limit` are None if it measures nothing."""

    condition: AnyCondition = field(repr=False, hash=False)
    label: str
    fired: bool
    used: float | None = None
    limit: float | None = None
    unit: str = ""
    children: tuple[Progress, ...] = ()
    #: A composite's, which its children decide.
    _fraction: float | None = field(default=None, repr=False, compare=False)

    @property
    def fraction(self) -> float:
        """From 0 to 1, for a progress bar."""
        if self.fired:
            return 1.0
        if self._fraction is not None:
            return self._fraction
        if self.used is None or self.limit is None:
            return 0.0
        return min(1.0, float(self.used) / float(self.limit)) if self.limit else 1.0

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


def _number(value: float) -> str:
    return f"{value:,.0f}" if math.isinf(value) or value == int(value) or value >= 1000 else f"{value:.4g}"
