"""Set aside the most that a call can cost before it is sent, so that calls in flight cannot pass a limit together."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

#: On a shared budget, a call with no output limit of its own takes this many tokens, or this part of what is left.
LEAST_SHARE, SHARES = 16_384, 8
#: How long a waiting call keeps its place after it last asked.
PLACE_SECONDS = 0.5


@dataclass(frozen=True)
class Amount:
    input: int = 0
    output: int = 0
    usd: Decimal = Decimal(0)

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.input + other.input, self.output + other.output, self.usd + other.usd)


class Limits(NamedTuple):
    total: float | None = None
    usd: Decimal | None = None
    input: float | None = None
    output: float | None = None


@dataclass(frozen=True)
class Need:
    """A call's input, the least output that it can be sent with, and the most that it can have."""

    input: int
    least: int
    most: int
    input_usd: Decimal = Decimal(0)
    usd_per_output: Decimal = Decimal(0)
    #: Whether it is to leave most of the room to others.
    takes_a_share: bool = False
    #: Orders the calls that wait for room. It is the same each time that one call asks.
    turn: str = ""

    def with_input(self, tokens: int) -> Need:
        """Give the need of the same call with another number of input tokens."""
        return replace(self, input=tokens, input_usd=self.input_usd * tokens / self.input)

    def output_alone(self, limits: Limits, spent: Amount) -> int:
        """Give the output that the call gets if no other holds any room."""
        left = replace(self, most=10**12).output_within(limits, spent)
        return min(left, self.most, max(LEAST_SHARE, left // SHARES) if self.takes_a_share else left)

    def with_output(self, output: int) -> Amount:
        """Give what the call costs if it writes that many tokens."""
        return Amount(self.input, output, self.input_usd + self.usd_per_output * output)

    def output_within(self, limits: Limits, spent: Amount) -> int:
        """Give the most output that keeps the call within the limits, or 0 if not even its least does."""
        after = spent + self.with_output(0)
        rooms: list[float] = [self.most]
        if limits.total is not None:
            rooms.append(limits.total - after.input - after.output)
        if limits.output is not None:
            rooms.append(limits.output - after.output)
        if limits.usd is not None and self.usd_per_output:
            rooms.append(float((limits.usd - after.usd) / self.usd_per_output))
        for used, limit in ((after.input, limits.input), (after.usd, limits.usd)):
            if limit is not None and used > limit:
                return 0
        return int(min(rooms)) if min(rooms) >= self.least else 0


class Hold(NamedTuple):
    """The room that is set aside for one call. An `output` of 0 means that the call does not fit.

    Call `release` after the call's charge, from any thread.
    """

    output: int
    release: Callable[[], object] = lambda: None


class Holds:
    """What the calls in flight may yet cost, in one process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[object, Amount] = {}
        #: By their turns, what the waiting calls want, and when they lose their places.
        self._waiting: dict[str, tuple[Amount, float]] = {}

    def reserve(self, need: Need, limits: Limits, spent: Callable[[], Amount], *, is_patient: bool) -> Hold | None:
        """Hold room for a call. Gives None while other holds, or calls that came first, take room that it would have.

        A call that is not patient does not wait, and takes what is free.
        """
        with self._lock:
            now = time.monotonic()
            self._waiting = {turn: one for turn, one in self._waiting.items() if one[1] > now and turn != need.turn}
            ahead = [amount for turn, (amount, _) in self._waiting.items() if is_patient and turn < need.turn]
            # The holds are read first, so that a call which settles now is not missed.
            held = sum([*self._held.values(), *ahead], Amount())
            settled = spent()
            wanted = need.output_alone(limits, settled)
            output = min(wanted, need.output_within(limits, settled + held))
            if is_patient and output < wanted:
                self._waiting[need.turn] = need.with_output(wanted), now + PLACE_SECONDS
                return None
            if not output:
                return Hold(0)
            self._held[key := object()] = need.with_output(output)
            return Hold(output, functools.partial(self._held.pop, key, None))
