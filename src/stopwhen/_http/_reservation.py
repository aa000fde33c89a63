"""Fit one call under the hard caps of the runs that it is made in."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Hashable

from .._compat import RequestUsage
from .._ledger._account import Unavailable
from .._ledger._holds import LEAST_SHARE, Hold, Need
from .._ledger._usage import bill_of, billed, is_estimated
from .._run._bridge import Loop, on_shared_loop, running_loop, shared_loop
from .._run._caps import SpendCap
from .._run._live_run import LiveRun
from .._run._state import Phase
from ._edits import Edits
from ._models import model_at
from ._output_limit import OutputLimit
from ._quote import Quote
from ._watchers import Watchers
from .apis import Reading

_FIRST_WAIT, _LONGEST_WAIT = 0.002, 0.05
#: A stream that nobody has read for this long may be waiting for the call that waits for it.
UNREAD_SECONDS = 1.0
_holding: weakref.WeakValueDictionary[int, Reservation] = weakref.WeakValueDictionary()
_Cap = tuple[LiveRun, SpendCap]

_CUT_SHORT = "The last reply was cut short to fit."
_CUT_AT_SHARE = (
    "The last reply was cut short at its share of the budget. Set an output limit on the call to let it be longer."
)
_UNBOUNDED = (
    "cannot bound what a provider does by itself in a call, such as a search or an image, so that may pass it. "
    "Set the tool's own limit, such as max_uses or max_tool_calls, and leave room for it."
)
#: A cap with room for this much more input is in no danger from a provider's own tools.
_MOST_ADDED_INPUT = 1_000_000
_NO_LIMIT = "cannot lower the output limit of {}, so one reply may pass it. Set that limit yourself."


class Reservation:
    """The room that one call holds under each of its caps, and the output limit that keeps the call within that."""

    def __init__(self, caps: list[_Cap], reading: Reading, url: str, watchers: Watchers, edits: Edits) -> None:
        self._caps, self._reading, self._url, self._watchers, self._edits = caps, reading, url, watchers, edits
        self._model = model_at(url, reading.model)
        self._limit = edits.limit = OutputLimit(reading, self._model)
        history, request = self._model.histories.get(reading.follows() or "", 0), dict(edits.request)
        messages = request.pop(reading.messages_key) if isinstance(request.get(reading.messages_key), list) else []
        self._guess = self._model.forecast.guess(request, messages, hidden=reading.hidden_input(), history=history)
        #: The call's place in the queue for room. Earlier calls sort first, also across processes.
        self._turn = f"{time.time_ns():020}{os.urandom(4).hex()}"
        self._holds: list[Hold] = []
        #: The cap that leaves the least room, if that is less than the call could use.
        self._tightest: _Cap | None = None
        self._output = 0
        #: The caller's event loop, and the id of its task or thread.
        self._loop: Loop = None
        self._caller = 0
        #: When the caller last took a piece of the response. None while the caller is waiting for one.
        self.unread_since: float | None = None

    def starts_wrap_up(self) -> bool:
        """Fire a cap that might have no room for a last call after this one, and say whether one has fired."""
        for run, cap in self._caps:
            if not _may_yet_wrap_up(run, cap):
                continue
            if not cap.has_room_to_go_on(self._need(cap), self._guess, self._limit.least_thinking):
                cap.end("The rest was kept for a last answer.")
                run.check_caps(is_final=False)
                return True
        return False

    async def make(self, loop: Loop) -> None:
        """Wait for room, and lower the output limit to fit.

        If no room will come, stop the run and raise `Interrupted`.
        """
        needs = [(run, cap, self._need(cap)) for run, cap in self._caps]
        self._loop, self._caller = loop, threading.get_ident() if loop is None else id(asyncio.current_task())
        for attempt in itertools.count():
            if await self._try(needs, is_patient=not attempt or self._may_wait()):
                _holding[id(self)] = self
                break
            self.release()  # or two calls could each hold what the other waits for
            seconds = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(attempt, 10))
            time.sleep(seconds) if loop is None else await asyncio.sleep(seconds)
            self._watchers.refuse_if_barred_or_cut()
        if self._reading.may_add_input():
            for _, cap, need in needs:
                if not cap.has_room_for(need.with_input(need.input + _MOST_ADDED_INPUT)):
                    cap.warn_once("tools", _UNBOUNDED)
        if self._tightest and self._output and not (self._edits.are_allowed and self._limit.lower_to(self._output)):
            self._warn("limit", _NO_LIMIT.format("this API's calls" if self._edits.are_allowed else "a signed request"))

    def _may_wait(self) -> bool:
        """Say whether waiting can free room. It cannot if the room is held by a call that is waiting for this one."""
        for run in self._watchers.runs:
            run.meter.collect()
        blocked, long_ago = running_loop() if self._loop is None else None, time.monotonic() - UNREAD_SECONDS
        for other in (other for reference in _holding.valuerefs() if (other := reference())):
            if blocked is not None and other._loop is blocked:
                return False
            is_unread = other.unread_since is not None and other.unread_since < long_ago
            if is_unread and (other._caller == self._caller or {*other._watchers.runs} & {*self._watchers.runs}):
                return False
        return True

    async def _try(self, needs: list[tuple[LiveRun, SpendCap, Need]], *, is_patient: bool) -> bool:
        """Take a hold under every cap. Gives False if the call should wait, and raises if a cap has no room."""
        self._output, self._tightest = self._limit.most, None
        held: set[Hashable] = set()
        for run, cap, need in needs:
            if cap.identity in held:
                continue
            held.add(cap.identity)
            try:
                hold = cap.reserve(dataclasses.replace(need, most=self._output), is_patient=is_patient)
                if not isinstance(hold, Hold | None):
                    hold = await _on_clients_loop(hold, run, self._loop)
            except Unavailable as error:
                cap.end_in_outage(str(error))
                hold = Hold(0)
            if hold is None:
                return False
            self._holds.append(hold)
            if hold.output < self._output:
                self._output, self._tightest = hold.output, (run, cap)
            if not hold.output:
                beside = "" if is_patient else " beside an open call that holds the rest and needs an output limit"
                why = f"The next call, of about {need.input} input tokens, would not fit{beside}, so it was not sent."
                _end(run, cap, why)
                run.check_caps()
                self.release()
                raise self._watchers.refusal(started=False, by=run)  # also in a role that a stop lets through
        return True

    def _need(self, cap: SpendCap) -> Need:
        """Give what the call needs under that cap, in tokens and, if the cap has prices, in dollars."""
        takes_a_share = cap.is_shared and self._limit.is_ours_to_set and self._edits.are_allowed
        need = Need(
            self._guess.tokens, self._limit.least, self._limit.most, takes_a_share=takes_a_share, turn=self._turn
        )
        if (pricing := cap.pricing) is None:
            return need
        quote = Quote(pricing, self._reading, self._model, self._url, self._watchers.speaker(), self._guess.tokens)
        try:
            input_usd, whole = quote.most_cost(0), quote.most_cost(need.most)
        except ValueError:
            cap.warn_once(
                "price",
                f"knows no price for {self._reading.model!r:.100} before it answers, so one call may pass the "
                "cap. Pass model=... or prices=....",
            )
            return need
        return dataclasses.replace(need, input_usd=input_usd, usd_per_output=(whole - input_usd) / need.most)

    def note_success(self) -> None:
        if not self._limit.note_success():
            self._warn("limit", _NO_LIMIT.format("this server's calls"))

    def note_usage(self, usage: RequestUsage) -> bool:
        """Learn from a whole reply, and say whether a cap has cut it short, which ends that cap's run."""
        reading, model = self._reading, self._model
        if not is_estimated(usage):
            model.forecast.learn(self._guess, reading.tokens()[0] or usage.prompt_tokens)
            if reading.id is not None:
                model.remember(reading.id, usage.prompt_tokens + usage.completion_tokens)
        if self._tightest is None or self._limit.ours is None:
            return False
        if usage.completion_tokens > self._output and not is_estimated(usage):
            self._warn("limit", "set an output limit that the provider has not kept to, so a reply may pass the cap.")
        if reading.is_at_limit:
            is_at_share = self._tightest[1].is_shared and self._limit.is_ours_to_set and self._output >= LEAST_SHARE
            _end(*self._tightest, _CUT_AT_SHARE if is_at_share else _CUT_SHORT)
        return reading.is_at_limit

    def usage_if_abandoned(self, estimate: RequestUsage) -> RequestUsage:
        """Give the usage of a call whose reply we will not see: all that it reserved, unless the provider stops."""
        if not self._reading.runs_on_if_left():
            return estimate
        return billed(max(estimate.prompt_tokens, self._guess.tokens), self._output, bill_of(estimate))

    def note_rejection(self) -> None:
        """Raise `Interrupted` if the provider has rejected the call because what was left was too little."""
        if self._limit.is_too_low and self._tightest is not None:
            _end(*self._tightest, "The provider would not answer the next call within what was left.")
            raise self._watchers.refusal(started=False, by=self.stop_tightest_run())

    @property
    def is_costly_to_abandon(self) -> bool:
        """Whether abandoning the call would use up a cap, since the provider would go on and bill it."""
        return self._reading.runs_on_if_left() and self._tightest is not None

    def stop_tightest_run(self) -> LiveRun:
        """Stop the run whose cap left the call the least room, and give that run."""
        assert self._tightest is not None
        run, _ = self._tightest
        run.check_caps()
        return run

    def warn_of_broken_reply(self) -> None:
        self._warn(
            "reply",
            "has cut short a reply with a tool call, a typed answer or no text yet. Without an integration, your "
            "framework may raise on that, or use what there is of it. Add its integration, or check `last_stop` first.",
        )

    def _warn(self, topic: str, text: str) -> None:
        assert self._tightest is not None
        self._tightest[1].warn_once(topic, text)

    def release(self) -> None:
        _holding.pop(id(self), None)
        holds, self._holds = self._holds, []
        for hold in holds:
            hold.release()


def _end(run: LiveRun, cap: SpendCap, why: str) -> None:
    """Have a cap fire with `why` in its reason, or add `why` to the reason that the cap has given."""
    cap.end(why)
    if cap.leaf.record is not None:  # it has given its reason already
        run.state.add_remark(why)


def _may_yet_wrap_up(run: LiveRun, cap: SpendCap) -> bool:
    is_early = run.state.can_wrap_up and run.state.phase is Phase.RUNNING
    return is_early and bool(run.plan.wrap_ups) and run.plan.wrap_up_over(cap.leaf) is not None


async def _on_clients_loop(pending: Awaitable[Hold | None], run: LiveRun, loop: Loop) -> Hold | None:
    """Await a reservation on a loop that its Redis client can use. The run's own may be waiting for this caller."""

    async def reserve() -> Hold | None:
        return await pending

    if loop is None:
        return on_shared_loop(reserve())
    if loop is run.loop or (run.loop is None and loop is run.stepper.home()):
        return await pending
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(reserve(), shared_loop()))
