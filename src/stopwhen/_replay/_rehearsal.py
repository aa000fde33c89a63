"""Show a past run to a policy in the order, and the batches, in which a live run would."""

from __future__ import annotations

from collections import deque
from collections.abc import Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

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
from .._policy._claim import Claim
from .._policy._copy import fresh_copy, rehearsing
from .._policy._node import Node
from .._policy._reporting import as_a_part
from .._policy._tree import conditions_in
from .._run import _call_notes
from .._run._bridge import on_shared_loop
from .._run._evaluator import Evaluator
from .._run._responses import as_usage_event, without_usage
from .._run._state import RunState
from .._warn import warn
from ..conditions import IdleTermination, TimeoutTermination
from ._autogen import batches
from ._transcript import Transcript

#: What a turn still gives after a gentle stop, since no model call is needed for it.
_AFTERMATH = (ToolCallExecutionEvent, ToolCallSummaryMessage, CodeExecutionEvent, ModelUsageEvent)


def calls_before(message: Message) -> list[Message]:
    """Give the model calls since the message before, as usage events."""
    own: list[Message] = [] if message.models_usage is None else [as_usage_event(message, Call())]
    return own if (noted := _call_notes.noted(message, _call_notes.BEFORE)) is None else noted


def calls_after(message: Message) -> list[Message]:
    return _call_notes.noted(message, _call_notes.AFTER) or []


class Rehearsal:
    """A run's state and evaluator without its shell: no timers, no part in any run around it, and no reports."""

    def __init__(self, policy: AnyCondition, transcript: Transcript) -> None:
        with rehearsing.holding(True):
            self._claim = Claim(fresh_copy(policy), None, self._is_current, is_team=True)
        self._plan, self.state, self._pending_usage = self._claim.plan, RunState(), deque[Message]()
        self.evaluator = Evaluator(self._plan, self, self._pending_usage)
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

    def _is_current(self) -> bool:
        return False

    def in_condition(self) -> AbstractContextManager[object]:
        return nullcontext()

    async def await_condition(self, work: Coroutine[Any, Any, None]) -> None:
        with as_a_part():
            on_shared_loop(work)

    def react(self) -> None:
        pass

    def confirm_soon(self) -> None:
        pass

    def fail(self, error: BaseException) -> None:
        raise error

    def _begin(self, leaf: Node) -> None:
        if leaf.traits.follows_runs:
            leaf.condition.start_run()

    def _is_cut(self) -> bool:
        self.evaluator.read_clocks()
        return self.state.is_cut

    async def play(self, *, mid_turn: bool) -> None:
        if self._messages:
            self._move_to(0)
        await self.evaluator.start(self._begin)
        for batch in batches(self._messages):
            if not self.state.stopped:
                await (self._play_events(batch) if mid_turn else self._play_whole(batch))

    def _move_to(self, index: int) -> Message:
        message = self._messages[index]
        self._now = message.created_at.timestamp() if self._is_dated else 0
        return message

    def _count(self, calls: Sequence[Message]) -> None:
        for event in calls:
            self.calls.append(event)
            self._pending_usage.append(event)
            self._ledger.enter(event, Call())

    async def _play_whole(self, batch: list[int]) -> None:
        """Show a batch as a plain team does, with only the usage that its messages report."""
        messages = list(map(self._move_to, batch))
        self.kept = batch[-1]
        self.calls += (call for message in messages for call in (*calls_before(message), *calls_after(message)))
        self._ledger.enter_batch(messages)
        await self.evaluator.end_turn(messages, messages)
        await self.evaluator.confirm()

    async def _play_events(self, batch: list[int]) -> None:
        is_task = batch[0] == 0 and self._messages[0].source == "user"
        for index in batch:
            message = self._messages[index]
            calls = [] if is_task else calls_before(message)
            # A reply's call may be noted on the thought before it.
            needs_no_call = isinstance(message, _AFTERMATH) or (message.models_usage is not None and not calls)
            if self.state.stopped and (self._is_cut() or not needs_no_call):
                return
            self._move_to(index)
            is_own = bool(calls) and calls[-1].source == message.source and not needs_no_call
            for call in calls[: len(calls) - is_own]:  # such as a selector's, which may leave nothing for the reply
                if not self.state.is_spent:
                    self._count([call])
                    await self.evaluator.observe(())
            if self.state.stopped and not needs_no_call:
                return
            self._count(calls[-1:] if is_own else [])
            self.kept, event = index, without_usage(message)
            if index == batch[-1]:
                whole = [self._messages[index] for index in batch]
                await self.evaluator.end_turn(whole, list(map(without_usage, whole)) if is_task else _heard([event]))
            elif not is_task:
                is_request = isinstance(message, ToolCallRequestEvent | CodeGenerationEvent)
                await self.evaluator.observe(_heard([event]), may_veto=is_request)
            if after := calls_after(message):
                self._count(after)
                await self.evaluator.observe(())
            if not self.state.stopped and isinstance(message, ToolCallExecutionEvent) | (index == batch[-1]):
                await self.evaluator.observe(())  # as before the next model call
                await self.evaluator.confirm()


def _heard(events: list[Message]) -> list[Message]:
    """Leave out the usage events, which have been counted as calls."""
    return [event for event in events if not isinstance(event, ModelUsageEvent)]
