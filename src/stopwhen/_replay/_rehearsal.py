"""Show a past run to a policy in the order, and the two lanes, in which a live run would."""

from __future__ import annotations

from collections.abc import Sequence

from .._compat import (
    AnyCondition,
    CodeExecutionEvent,
    CodeGenerationEvent,
    Message,
    ModelUsageEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    ToolCallSummaryMessage,
    autogen_name,
)
from .._ledger._calls import Call
from .._ledger._ledger import Ledger
from .._ledger._pricing import Pricing
from .._policy._copy import fresh_copy, rehearsing
from .._policy._tree import conditions_in
from .._run import _call_notes
from .._run._lanes import Lanes
from .._run._responses import as_usage_event, without_usage
from .._warn import warn
from ..conditions import IdleTermination, TimeoutTermination
from ._autogen import batches
from ._transcript import Transcript

#: What a turn still gives after a gentle stop, since no model call is needed for it.
_AFTERMATH = (ToolCallExecutionEvent, ToolCallSummaryMessage, CodeExecutionEvent, ModelUsageEvent)


def calls_before(message: Message) -> list[Message]:
    """The model calls since the message before, as usage events."""
    own: list[Message] = [] if message.models_usage is None else [as_usage_event(message, Call())]
    return own if (noted := _call_notes.noted(message, _call_notes.BEFORE)) is None else noted


def calls_after(message: Message) -> list[Message]:
    return _call_notes.noted(message, _call_notes.AFTER) or []


class Rehearsal(Lanes):
    """It has no part in any run around it, and reports nothing."""

    def __init__(self, policy: AnyCondition, transcript: Transcript) -> None:
        with rehearsing.holding(True):
            super().__init__(fresh_copy(policy), copies=False, on_cut=None)
        self._messages, self._is_dated, self._now = transcript.messages, transcript.is_dated, 0.0
        self._ledger = Ledger(self._plan.shares)
        #: The last message that is kept, and the calls that are made.
        self.kept = -1
        self.calls: list[Message] = []
        for condition in {
            id(part): part for leaf in self._plan.leaves for part in conditions_in(leaf.condition)
        }.values():
            self._set_clock(condition)

    def _set_clock(self, condition: AnyCondition) -> None:
        if isinstance(condition, TimeoutTermination) and self._is_dated:
            condition.use_clock(lambda: self._now)
        elif isinstance(condition, TimeoutTermination) or autogen_name(type(condition)) == "TimeoutTermination":
            warn(
                "A timeout cannot be replayed here, so it is left out of the result. It needs stopwhen's "
                "TimeoutTermination, and `created_at` on every message."
            )
        elif isinstance(condition, IdleTermination):
            warn("IdleTermination is left out of the result, because a record does not say when its chunks came.")

    @property
    def pricing(self) -> Pricing | None:
        return next(filter(None, (leaf.traits.pricing for leaf in self._plan.leaves)), None)

    @property
    def is_spent(self) -> bool:
        stop = self.last_stop
        return stop is not None and any(
            leaf.traits.limits_spend and leaf.condition in stop for leaf in self._plan.leaves
        )

    async def play(self, *, mid_turn: bool) -> None:
        if self._messages:
            self._move_to(0)
        await self._start_clocks()
        for batch in batches(self._messages):
            if not self.stopped:
                await (self._play_events(batch) if mid_turn else self._play_whole(batch))
        if self.error is not None:
            raise self.error

    def _move_to(self, index: int) -> Message:
        message = self._messages[index]
        self._now = message.created_at.timestamp() if self._is_dated else 0
        return message

    def _count(self, calls: Sequence[Message]) -> None:
        for event in calls:
            self.calls.append(event)
            self._unheard.append(event)
            self._ledger.enter(event, Call())

    async def _play_whole(self, batch: list[int]) -> None:
        """A plain team's condition gets only what the messages themselves report."""
        messages = list(map(self._move_to, batch))
        self.kept = batch[-1]
        self.calls += (call for message in messages for call in (*calls_before(message), *calls_after(message)))
        self._ledger.enter_batch(messages)
        await self.end_turn(messages, messages)

    async def _play_events(self, batch: list[int]) -> None:
        is_task = batch[0] == 0 and self._messages[0].source == "user"
        for index in batch:
            message = self._messages[index]
            calls = [] if is_task else calls_before(message)
            # A reply's call may be noted on the thought before it.
            needs_no_call = isinstance(message, _AFTERMATH) or (message.models_usage is not None and not calls)
            if self.stopped and (self.is_cut() or not needs_no_call):
                return
            self._move_to(index)
            is_own = bool(calls) and calls[-1].source == message.source and not needs_no_call
            for call in calls[: len(calls) - is_own]:  # such as a selector's, which may leave nothing for the reply
                if not self.is_spent:
                    self._count([call])
                    await self.observe(())
            if self.stopped and not needs_no_call:
                return
            self._count(calls[-1:] if is_own else [])
            self.kept, event = index, without_usage(message)
            if index == batch[-1]:
                whole = [self._messages[index] for index in batch]
                await self.end_turn(whole, list(map(without_usage, whole)) if is_task else _heard([event]))
            elif not is_task:
                is_request = isinstance(message, ToolCallRequestEvent | CodeGenerationEvent)
                await self.observe(_heard([event]), may_veto=is_request and self.may_veto)
            if after := calls_after(message):
                self._count(after)
                await self.observe(())
            if not self.stopped and isinstance(message, ToolCallExecutionEvent) | (index == batch[-1]):
                await self.observe(())  # as before the next model call


def _heard(events: list[Message]) -> list[Message]:
    """A usage event has been counted as a call."""
    return [event for event in events if not isinstance(event, ModelUsageEvent)]
