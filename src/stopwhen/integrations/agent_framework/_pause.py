"""Carry a run's state across a pause for approvals.

The state waits in the session. It is also put on the requests, because their responses carry it to a workflow.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from agent_framework import AgentSession, Content, Message

from ..._run._driven import DrivenRun
from .._recounting import recount
from ._messages import answered_calls, task_of

_KEY = "stopwhen_paused"


async def pause_if_asked(run: DrivenRun, contents: Iterable[Content], session: AgentSession | None) -> None:
    """Save the run's state, if any of the contents asks the user for input."""
    requests = [content for content in contents if content.user_input_request]
    if requests:
        states = dict(requests[-1].additional_properties.get(_KEY, {}))  # another policy's
        await run.pause(states)
        for request in requests:
            request.additional_properties[_KEY] = states
        if session is not None:
            session.state[_KEY] = states


async def resume_if_answered(
    run: DrivenRun, messages: Sequence[Message], history: Sequence[Message], session: AgentSession | None
) -> None:
    """Restore the run's state if the new `messages`, with which `history` ends, only answer tool calls."""
    if task_of(messages) is None and answered_calls(messages):
        latest = history[max(0, len(history) - len(messages) - 1) :]
        carried = (content.additional_properties.get(_KEY) for message in latest for content in message.contents)
        if states := (session and session.state.get(_KEY)) or next(filter(None, carried), None):
            await run.resume(states)
        else:
            await recount(run, history)
    elif session is not None:
        session.state.pop(_KEY, None)
