"""Count each model call once, in its run and in every run around that.

A call may be seen twice: in HTTP, and in its driver's report. HTTP's figures win, then the framework's, and an estimate
is the last resort. A driver that did not see the call made is matched to it by those figures.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._compat import Message, RequestUsage
from .._ledger._calls import Call, HttpAttempt, call_behind
from .._ledger._estimate import tokens_in_text
from .._ledger._ledger import Ledger
from .._ledger._totals import Totals, Usage
from .._ledger._usage import Bill, bill_of, detailed
from .._policy._plan import Plan
from ._bridge import drained
from ._caps import Caps, pricing_of
from ._responses import as_usage_event, usage_event

_NOT_IN_HTTP = (
    "did not see a call in HTTP, as with a model in this process or STOPWHEN_PATCH=0, so it acts after the call that "
    "passes it. Set the model's own output limit, or leave out hard=True."
)


@dataclass
class _Streamed:
    """What a model that is not behind HTTP has streamed since the last report of any output."""

    source: str
    input_tokens: int
    pieces: list[str] = field(default_factory=list)


class Meter:
    """Counts one run's calls, from any thread. `on_error` gets the error of a call that cannot be charged."""

    def __init__(self, plan: Plan, on_error: Callable[[Exception], None], totals: Totals | None) -> None:
        self.ledger, self.caps = Ledger(plan.shares, of_a_run=True), Caps(plan)
        self._on_error, self._totals, self._lock = on_error, totals, threading.RLock()
        #: The conditions that price its calls.
        self.priced = [leaf for leaf in plan.leaves if leaf.traits.limits_spend]
        #: The meters of the runs around this one.
        self.outer: Sequence[Meter] = ()
        #: The usage events that the conditions have yet to see.
        self.pending_usage: deque[Message] = deque()
        #: The same events again, once `keep_log` has been called.
        self._log: deque[Message] | None = None
        #: The HTTP attempts that are not counted yet, and of those, the ones that are over.
        self.attempts: set[HttpAttempt] = set()
        self.ended_attempts: deque[HttpAttempt] = deque()
        #: Who made the latest call. Those of its tools count as its own.
        self.speaker = "assistant"
        #: Gives the agent that is running, where a framework can tell.
        self.find_speaker: Callable[[], str | None] | None = None
        #: Whether a stream is to be asked for its usage, and whether a warning has told of a call that was unreadable.
        self.needs_usage = totals is not None or bool(self.priced)
        self.has_unread_call = False
        self._streamed: _Streamed | None = None
        #: The conversation so far, as a guess at the next call's input: its tokens, or at first its text.
        self._history: int | str = ""

    @property
    def usage(self) -> RequestUsage:
        """The tokens of every call so far, those of the runs inside included."""
        return RequestUsage(self.ledger.usage.prompt_tokens, self.ledger.usage.completion_tokens)

    def totals(self) -> Usage:
        """Give the totals that a block shows, with the calls that are over but not counted yet."""
        assert self._totals is not None
        with self._lock:
            over = (attempt for attempt in list(self.attempts) if attempt.is_over or not self.ledger.is_running)
            return self._totals.read(attempt.event() for attempt in over)

    @property
    def calls(self) -> int:
        return 0 if self._totals is None else self._totals.calls

    def go_on_from(self, **totals: Any) -> None:
        """Start a block's totals at those of the block that it resumes."""
        assert self._totals is not None
        self._totals.go_on_from(**totals)

    def require_price(self, source: str, model: str | None, usage: RequestUsage) -> None:
        """Raise ValueError if a limit in dollars could not price another call like that one."""
        for leaf in self.priced:
            if leaf.admits(source) and (pricing := pricing_of(leaf)) is not None:
                pricing.price_of(source, model, bill_of(usage) or Bill())

    def keep_log(self) -> None:
        self._log = deque()

    @property
    def has_log(self) -> bool:
        return bool(self._log)

    def take_log(self) -> list[Message] | None:
        """Give the usage events since the last time, or None if no log is kept."""
        return None if self._log is None else drained(self._log)

    def count(self, event: Message, call: Call, *, is_unclaimed: bool = False) -> None:
        """Count a call in this run, unless it has been, and charge the accounts.

        If the call `is_unclaimed` by a driver, a message may yet tell of it.
        """
        with self._lock:
            if not self.ledger.is_running or self.ledger.serial in call.counted_by:
                return
            # A call that outlives the run stays among the attempts, so that the totals get its final figures.
            if self._totals is not None and call.attempt not in self.attempts:
                self._totals.add(event)
            for cap in self.caps.on_spend(event.source):
                cap.count(event)
            self.pending_usage.append(event)
            if self._log is not None:
                self._log.append(event)
            if is_unclaimed:
                self.ledger.unclaimed.append(call)
            try:
                self.ledger.enter(event, call)
            except Exception as error:
                self._on_error(error)

    def collect(self) -> None:
        """Count the attempts that ended where they could not be counted, such as a stream that was dropped."""
        for attempt in drained(self.ended_attempts):
            attempt.count()

    def report(self, message: Message, call: Call) -> None:
        """Take a driver's report of a call, whose usage is on `message`, and count the call up the chain."""
        assert message.models_usage is not None
        usage, self.speaker = message.models_usage, message.source
        call.attach(message)
        call.reported_to.add(self.ledger.serial)
        call.streams, call.notes = None, ()
        if call.attempt is not None:
            call.become(call.attempt.reported(message))
        elif not call.counted_by and (seen := self.seen_in_http(usage, since=call)):
            seen.reported_to.add(self.ledger.serial)  # it was made outside the driver's span, as in another task
            call.become(seen)
        self.collect()
        self._note_report(usage)
        event = None
        for meter in (self, *self.outer):
            if call.is_free:
                call.counted_by.add(meter.ledger.serial)
            elif meter.ledger.serial not in call.counted_by:
                meter.count(event := event or as_usage_event(message, call), call)
                for cap in () if call.is_in_http else meter.caps.on_spend(message.source):
                    cap.warn_once("http", _NOT_IN_HTTP)

    def call_behind(
        self, message: object, usage: RequestUsage | None, *, made_inside: bool = True, in_http: bool = True
    ) -> Call:
        """Give the call that a message with that usage tells of, for a driver that did not see the call made.

        The call is a new one unless HTTP has shown it, or a run inside this one has reported it. Without `made_inside`,
        the report of any run that has gone on beside this one counts too.
        """
        call, serial = call_behind(message), self.ledger.serial
        if call is not None and serial not in call.reported_to:
            is_recent = call.serial > serial or call.is_in_a_live_run
            if serial in call.counted_by or (is_recent and not made_inside):
                return call
        return (self.seen_in_http(usage) if in_http else None) or Call()

    def seen_in_http(self, usage: RequestUsage | None, since: Call | None = None) -> Call | None:
        """Find a call with those figures that HTTP has shown, and that no driver of this run has reported."""
        for meter in (self, *self.outer):
            meter.collect()
            if call := meter.ledger.unclaimed.match(usage, self.ledger.serial, (since or self.ledger).serial):
                return call
        return None

    def note_task(self, text: str) -> None:
        """Keep the task as a guess at the first call's input."""
        self._history = self._history or text

    def note_chunk(self, text: str, source: str, input_tokens: int = 0) -> None:
        """Keep a piece of a stream that is not behind HTTP, in case it is cut before it reports its usage."""
        if self._streamed is None:
            history = self._history
            self._streamed = _Streamed(source, history if isinstance(history, int) else tokens_in_text(history))
        self._streamed.pieces.append(text)
        self._streamed.input_tokens = input_tokens or self._streamed.input_tokens

    def _note_report(self, usage: RequestUsage) -> None:
        """Drop the streamed pieces that a driver's report has now counted."""
        if usage.completion_tokens:
            self._streamed, self._history = None, (usage.prompt_tokens or 0) + usage.completion_tokens
        elif usage.prompt_tokens and self._streamed is not None:
            self._streamed.input_tokens = 0  # that much is counted now

    def count_unfinished(self, *, was_cut: bool) -> None:
        """Count what is known of the calls that have not ended, because the run is ending."""
        self.collect()
        for attempt in list(self.attempts):
            attempt.count_so_far(self)
        streamed, self._streamed = self._streamed, None
        if was_cut and streamed is not None:
            usage = detailed(streamed.input_tokens, tokens_in_text("".join(streamed.pieces)), estimated=True)
            event, call = usage_event(streamed.source, usage, None), Call()
            for meter in (self, *self.outer):
                meter.count(event, call)

    def close(self) -> None:
        self.ledger.close()
        self.outer = ()
