"""A run's hard caps. They count for themselves, because a condition hears of a call only at its next check."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Callable, Hashable
from decimal import Decimal
from typing import Any

from .._compat import Message
from .._ledger._holds import Amount, Hold, Holds, Need
from .._ledger._pricing import Pricing
from .._ledger._usage import cleaned
from .._policy._nodes import Leaf
from .._policy._plan import Plan

#: Two conditions may share a tool call, and it starts only if both have room.
_tools_lock = threading.Lock()


class Cap:
    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.condition: Any = leaf.condition

    def end(self, why: str) -> None:
        """Its condition fires at its next check."""
        self.condition._stopwhen_no_room = why

    def warn_once(self, topic: str, text: str) -> None:
        self.condition._stopwhen_warn_once(topic, text)


class SpendCap(Cap):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._payer = None if leaf.share is None else leaf.share.payer
        self._holds = Holds()
        self._spent: Amount = Amount() if self._payer else self.condition._stopwhen_cap()[1]
        self.identity: Hashable = self._payer.account._identity() if self._payer else self

    @property
    def pricing(self) -> Pricing | None:
        """None unless it has a limit in dollars."""
        if self._payer is None:
            return self.leaf.pricing
        return self._payer.priced() if self._payer.account._limits()[1] is not None else None

    def count(self, event: Message) -> None:
        if self._payer is None and event.models_usage is not None and self.leaf.admits(event.source):
            usage, usd = cleaned(event.models_usage), Decimal(0)
            with contextlib.suppress(ValueError):  # the condition raises it
                usd = usd if self.leaf.pricing is None else self.leaf.pricing.cost(event)
            self._spent += Amount(usage.prompt_tokens, usage.completion_tokens, usd)

    def reserve(self, need: Need, *, is_patient: bool) -> Hold | Awaitable[Hold | None] | None:
        if self._payer is not None:
            return self._payer.account._reserve(need, is_patient=is_patient)
        return self._holds.reserve(need, self.condition._stopwhen_cap()[0], lambda: self._spent, is_patient=is_patient)

    def end_in_outage(self, cause: str) -> None:
        self.condition._stopwhen_outage = cause


class ToolCap(Cap):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.started: int = self.condition._stopwhen_gauge()[0]
        #: The keys of those calls. A block's cap outlives a pause, after which they are asked about again.
        self.admitted: set[Hashable] = set()

    @property
    def is_full(self) -> bool:
        return bool(self.started >= self.condition._stopwhen_gauge()[1])


class Caps:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._leaves = [leaf for leaf in plan.leaves if leaf.is_hard]
        self._caps: dict[Leaf, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._leaves)

    def _in_force(self, kind: Callable[[Leaf], Cap], source: str, *, meters: bool) -> list[Any]:
        """Each begins with its condition's count when it is first needed, which is after a resumed state is in."""
        decisive = self._plan.decisive(so_far=True)
        leaves = (leaf for leaf in self._leaves if leaf.meters is meters and leaf in decisive and leaf.admits(source))
        caps = [self._caps.get(leaf) or self._caps.setdefault(leaf, kind(leaf)) for leaf in leaves]
        for cap in caps:
            if not cap.leaf.has_stock_rule:
                cap.warn_once("own", "has a check of its own, so it acts after the call that passes it.")
        return [cap for cap in caps if cap.leaf.has_stock_rule]

    def on_spend(self, source: str) -> list[SpendCap]:
        return self._in_force(SpendCap, source, meters=True) if self._leaves else []

    def on_tool(self, tool: str, source: str) -> list[ToolCap]:
        caps = self._in_force(ToolCap, source, meters=False) if self._leaves else []
        return [cap for cap in caps if cap.condition._stopwhen_counts(tool)]


def admit_tool(caps: list[ToolCap], key: Hashable = None, *, is_resumed: bool = False) -> bool:
    with _tools_lock:
        caps = [cap for cap in caps if not (is_resumed and key in cap.admitted)]
        if full := [cap.condition for cap in caps if cap.is_full]:
            for condition in full:
                condition._stopwhen_refused_in = condition._stopwhen_state
            return False
        for cap in caps:
            cap.started += 1
            cap.admitted.add(key)
        return True
