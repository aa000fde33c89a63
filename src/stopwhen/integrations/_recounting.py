"""Count a run's earlier turns again, when it resumes from a pause whose saved state is missing."""

from __future__ import annotations

from collections.abc import Sequence

from .._compat import Message
from .._replay._autogen import batches
from .._replay._transcript import read
from .._run._driven import DrivenRun
from .._warn import warn

_MISSING = (
    "The run is resuming without its saved state, so {}. Store the framework's own state whole, with its metadata."
)


async def recount(run: DrivenRun, history: Sequence[object], usage: Sequence[Message] = ()) -> None:
    """Show the policy the turns since the user's latest message in `history`, which is in any form that `replay` reads.

    `usage` has the events for their model calls, where the messages carry none.
    """
    try:
        messages = read(list(history)).messages
    except (TypeError, ValueError):
        messages = []
    start = max((index for index, message in enumerate(messages) if message.source == "user"), default=0)
    messages = messages[start:]
    if all(message.source == "user" for message in messages):
        warn(_MISSING.format("its limits start again"))
        return
    if run.evaluator.limits_spend and not (usage or any(message.models_usage for message in messages)):
        warn(_MISSING.format("its limits on spend start again"))
    turns = [[messages[index] for index in batch] for batch in batches(messages)]
    turns[-1][:0] = usage
    await run.recount(turns)
