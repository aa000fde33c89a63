"""Count a model call once, though it is seen twice: at the client, and again on a message."""

from __future__ import annotations

from dataclasses import dataclass

from ..._compat import Message, RequestUsage
from ..._ledger._calls import Call
from ..._ledger._usage import cleaned
from ..._run._live_run import LiveRun
from ..._run._responses import without_usage


@dataclass
class Metered:
    """A metered call is one that was counted at its client."""

    call: Call
    event: Message
    #: The part of its usage that no message has reported yet.
    unreported: RequestUsage | None

    def as_event(self) -> Message:
        self.call.attach(event := self.event.model_copy(update={"models_usage": self.unreported}))
        return event


async def counted_once(run: LiveRun, message: Message, metered: list[Metered]) -> Message:
    """Count the usage on `message` that no client has counted, and give the message for the mid-turn conditions.

    Such usage comes from clients that `discover` could not find.
    """
    if message.models_usage is None:
        return message
    is_at_client = any(one.unreported is message.models_usage for one in metered)
    call = run.meter.call_behind(message, message.models_usage, in_http=not is_at_client)
    if call.counted_by:  # by the HTTP layer, or by a run inside this one
        return await report_call(run, message, call)
    metered[:] = [one for one in metered if one.unreported is not None]
    # An agent that has not passed on a call's own usage has copied it, or added up that of its calls.
    same = [one for one in metered if one.unreported is message.models_usage]
    rest: RequestUsage | None = message.models_usage
    for one in same[:1] or metered:
        if rest is not None and one.unreported is not None:
            left = _minus(one.unreported, rest)
            rest, one.unreported = _minus(rest, one.unreported), left
            one.call.attach(message)
    if rest is None:
        return without_usage(message)
    call.attach(message)
    return await report_call(run, message.model_copy(update={"models_usage": cleaned(rest)}), call)


async def report_call(run: LiveRun, message: Message, call: Call) -> Message:
    """Count the usage on `message` in the run and those around it, and give the message without its usage."""
    run.meter.report(message, call)
    await run.parents.tell_of_usage()
    return without_usage(message)


def _minus(usage: RequestUsage, other: RequestUsage) -> RequestUsage | None:
    usage, other = cleaned(usage), cleaned(other)
    left = max(0, usage.prompt_tokens - other.prompt_tokens), max(0, usage.completion_tokens - other.completion_tokens)
    return RequestUsage(*left) if any(left) else None
