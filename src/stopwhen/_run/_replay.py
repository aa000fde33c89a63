"""Replay a past run against a policy."""

from __future__ import annotations

from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from .._compat import AnyCondition, Message, autogen_name
from .._ledger._usage import cleaned
from .._policy._composite import Composite, own_plan, plan_of
from .._policy._copy import fresh_copy, rehearsing
from .._policy._plan import Plan
from .._policy._record import StopRecord, resolved
from .._validate import condition as checked
from .._warn import warn
from ..conditions import IdleTermination, TimeoutTermination
from . import _transcript
from ._bridge import inline, on_shared_loop


@dataclass(frozen=True)
class Replay:
    """Where a policy would have stopped a run. `index` is that of the last message kept, or None if it never stops."""

    stop: StopRecord | None
    index: int | None
    messages_saved: int
    tokens_saved: int

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def reason(self) -> str | None:
        return None if self.stop is None else self.stop.reason


def replay(policy: AnyCondition, messages: object) -> Replay:
    """Run a copy of `policy` over a `TaskResult`, a list of messages, or their JSON (parsed, as text, or a file)."""
    recorded, dated = _transcript.read(messages)
    token = rehearsing.set(True)
    try:
        plan = plan_of(fresh_copy(checked("policy", policy)))
    finally:
        rehearsing.reset(token)
    clock = _RecordedClock()
    for condition in _leaves(plan):
        if isinstance(condition, TimeoutTermination) and dated:
            condition._stopwhen_clock = clock
        elif isinstance(condition, TimeoutTermination) or autogen_name(type(condition)) == "TimeoutTermination":
            warn(
                "A timeout cannot be replayed here, so it is left out of the result. It needs stopwhen's "
                "TimeoutTermination, and `created_at` on every message."
            )
        elif isinstance(condition, IdleTermination):
            warn("IdleTermination is left out of the result, because a record does not say when its chunks came.")
    stop, index = inline(_first_stop(plan, recorded, clock if dated else None))
    saved = [] if index is None else recorded[index + 1 :]
    usages = [cleaned(message.models_usage) for message in saved if message.models_usage is not None]
    return Replay(stop, index, len(saved), sum(usage.prompt_tokens + usage.completion_tokens for usage in usages))


class _RecordedClock:
    now = 0.0

    def __call__(self) -> float:
        return self.now


def _leaves(plan: Plan) -> list[AnyCondition]:
    found = []
    for leaf in plan.leaves:
        condition = leaf.condition
        found += _leaves(own_plan(condition)) if isinstance(condition, Composite) else [condition]
    return found


async def _wait(work: Coroutine[Any, Any, None]) -> None:
    on_shared_loop(work)


async def _first_stop(
    plan: Plan, messages: list[Message], clock: _RecordedClock | None
) -> tuple[StopRecord | None, int | None]:
    await plan.finish_resets(_wait)
    if plan.is_terminated():
        return plan.stop_before_start(), -1
    for index, batch in _transcript.batches(messages):
        if clock is not None:
            clock.now = batch[-1].created_at.timestamp()
        stop = await resolved(plan.step(batch, _wait))
        if stop is not None:
            return stop, index
    return None, None
