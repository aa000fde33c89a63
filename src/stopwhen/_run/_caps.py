"""A run's hard caps. Each cap keeps a count of its own, because a condition learns of a call only at its next check."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Awaitable, Hashable
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

from .._compat import Message
from .._ledger._forecast import Guess
from .._ledger._holds import Amount, Hold, Holds, Limits, Need
from .._ledger._pricing import Pricing
from .._ledger._usage import cleaned
from .._policy._node import Node
from .._policy._plan import Plan
from .._policy._state import warn_once

_Cap = TypeVar("_Cap", bound="Cap")

#: Two conditions may share a tool call, and it starts only if both have room.
_tools_lock = threading.Lock()
#: What each run in this process needs for its next step and its last call, by account.
_promised: weakref.WeakKeyDictionary[SpendCap, Amount] = weakref.WeakKeyDictionary()
_promises_lock = threading.RLock()
#: The output that is kept for a last answer: a twentieth of the cap, within these bounds, and at most 15% of it.
_LEAST_ANSWER, _MOST_ANSWER = 300, 2000
_NOTE_TOKENS = 100
#: How much larger than any so far the next step may be.
_STEP_MARGIN = 1.1


def pricing_of(leaf: Node) -> Pricing | None:
    """Give the prices of a condition, or None if the condition has no limit in dollars."""
    if leaf.share is None:
        return leaf.traits.pricing
    return leaf.share.payer.priced() if leaf.share.payer.account._limits()[1] is not None else None


class Cap:
    def __init__(self, leaf: Node) -> None:
        self.leaf = leaf
        self.condition: Any = leaf.condition

    def end(self, why: str) -> None:
        """Have the cap's condition fire at its next check, with `why` in its reason."""
        self.condition.no_room = why

    def warn_once(self, topic: str, text: str) -> None:
        warn_once(self.condition, topic, f"{self.condition!r:.200} {text}")


class SpendCap(Cap):
    """A hard limit on tokens or dollars, either the run's own or a shared budget's."""

    def __init__(self, leaf: Node) -> None:
        super().__init__(leaf)
        self._payer = None if leaf.share is None else leaf.share.payer
        self._holds = Holds()
        self._spent: Amount = Amount() if self._payer else self.condition.standing()[1]
        #: The most that one step has written, and added to a prompt.
        self._output = self._growth = 0
        self.identity: Hashable = self._payer.account._identity() if self._payer else id(self)

    @property
    def pricing(self) -> Pricing | None:
        return pricing_of(self.leaf)

    @property
    def is_shared(self) -> bool:
        return self._payer is not None

    def count(self, event: Message) -> None:
        """Add a finished call to what has been spent."""
        if event.models_usage is None:
            return
        usage = cleaned(event.models_usage)
        self._output = max(self._output, usage.completion_tokens)
        if self._payer is None and self.leaf.admits(event.source):
            usd = Decimal(0)
            if (pricing := self.leaf.traits.pricing) is not None:
                with contextlib.suppress(ValueError):  # the condition raises it
                    usd = pricing.cost(event)
            self._spent += Amount(usage.prompt_tokens, usage.completion_tokens, usd)

    def reserve(self, need: Need, *, is_patient: bool) -> Hold | Awaitable[Hold | None] | None:
        """Set room aside for a call.

        Gives None if a patient call should wait, and an awaitable for a remote account.
        """
        if self._payer is not None:
            return self._payer.account._reserve(need, is_patient=is_patient)
        return self._holds.reserve(need, self.condition.standing()[0], lambda: self._spent, is_patient=is_patient)

    def _standing(self) -> tuple[Limits, Amount]:
        if self._payer is None:
            return self.condition.standing()[0], self._spent
        status = self._payer.account._as_known()
        return Limits(status.max_total_token, status.max_usd), Amount(status.tokens, 0, status.usd)

    def has_room_for(self, need: Need) -> bool:
        """Say whether a call fits with all its output, going by what is last known."""
        return need.output_within(*self._standing()) == need.most

    def has_room_to_go_on(self, need: Need, guess: Guess, least_thinking: int) -> bool:
        """Say whether there is room for this call and a last one after it, if steps are like those so far.

        This call is taken at its likely cost. The last call is not, since it will be admitted by an estimate that errs
        high.
        """
        limits, spent = self._standing()
        whole = Need(0, 0, 10**9, usd_per_output=need.usd_per_output).output_within(limits, Amount())
        answer = min(_MOST_ANSWER, max(_LEAST_ANSWER, whole // 20), int(whole * 0.15))
        answer = max(need.least, min(need.most, answer + least_thinking))
        self._growth = max(self._growth, guess.tokens - guess.known if guess.known else 0)
        seen_output, seen_growth = int(self._output * _STEP_MARGIN), int(self._growth * _STEP_MARGIN)
        likely = need.with_input(guess.likely)

        def last_call(added: int) -> Need:
            return replace(need.with_input(guess.likely + added + _NOTE_TOKENS), least=answer, most=answer)

        output = min(need.most, seen_output or answer)
        with _promises_lock:
            others = [amount for cap, amount in list(_promised.items()) if cap is not self and cap.is_beside(self)]
            after = sum(others, spent + likely.with_output(output))
            has_room = last_call(seen_growth or output + answer).output_within(limits, after) > 0
            # Others are held only to what has been seen. Guesses about every run would add up to the whole budget.
            step = need.with_output(min(need.most, seen_output)) + last_call(seen_growth).with_output(answer)
            _promised[self] = step if has_room else need.with_output(answer)
        return has_room

    def is_beside(self, other: SpendCap) -> bool:
        """Say whether this cap's run is going on, and draws on the same account as the other's."""
        return self.identity == other.identity and self.leaf.state.in_run

    def end_in_outage(self, cause: str) -> None:
        """Have the cap's condition fire at its next check, because its account cannot be reached."""
        self.condition.outage = cause


class ToolCap(Cap):
    """A hard limit on tool calls, which counts each call as it starts."""

    def __init__(self, leaf: Node) -> None:
        super().__init__(leaf)
        self.started: int = self.condition.progress().used
        #: The keys of the started calls. A block's cap outlives a pause, after which they are asked about again.
        self.admitted: set[Hashable] = set()

    @property
    def is_full(self) -> bool:
        return bool(self.started >= self.condition._max_calls)


class Caps:
    """The hard caps of one policy. The value is false if the policy has none."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._leaves = [leaf for leaf in plan.leaves if leaf.traits.is_hard]
        self._caps: dict[Node, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._leaves)

    def _in_force(self, kind: type[_Cap], source: str) -> list[_Cap]:
        """List the caps of that kind that could stop the run for that source.

        A cap begins with its condition's count when it is first needed, which is after a resumed state is in.
        """
        leaves = [leaf for leaf in self._leaves if leaf.traits.limits_spend is (kind is SpendCap)]
        if not leaves:
            return []
        decisive = self._plan.decisive(so_far=True)
        in_force = (leaf for leaf in leaves if leaf in decisive and leaf.admits(source))
        return [self._caps.get(leaf) or self._caps.setdefault(leaf, kind(leaf)) for leaf in in_force]

    def on_spend(self, source: str) -> list[SpendCap]:
        caps = self._in_force(SpendCap, source)
        for cap in caps:
            if not cap.leaf.has_stock_rule:
                cap.warn_once("own", "has a check of its own, so it acts after the call that passes it.")
        return [cap for cap in caps if cap.leaf.has_stock_rule]

    def on_tool(self, tool: str, source: str) -> list[ToolCap]:
        caps = self._in_force(ToolCap, source)
        return [cap for cap in caps if cap.leaf.has_stock_rule and cap.condition.counts_tool(tool)]


def admit_tool(caps: list[ToolCap], key: Hashable, *, is_resumed: bool) -> bool:
    """Count a tool call under all the caps and say True, or under none if one of them is full."""
    with _tools_lock:
        caps = [cap for cap in caps if not (is_resumed and key in cap.admitted)]
        if full := [cap.condition for cap in caps if cap.is_full]:
            for condition in full:
                condition.has_refused = True
            return False
        for cap in caps:
            cap.started += 1
            cap.admitted.add(key)
        return True
