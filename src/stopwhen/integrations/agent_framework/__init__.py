"""A policy for Microsoft Agent Framework: middleware for an agent, and one call for a group chat or a handoff."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from ..._compat import AnyCondition
from ..._run._coverage import warn_of_idle_conditions, warn_of_late_limits
from ..._validate import condition as checked
from ...conditions import HandoffTermination
from .._extras import requires

with requires("agent-framework", "agent-framework-core", "'agent-framework-orchestrations>=1.4,<2'"):
    from agent_framework import AgentContext, AgentMiddleware, Workflow

    from . import _internals
    from ._messages import answered_calls, new_input
    from ._turn import AgentTurn, check_watchable, start_run

__all__ = ["TerminationMiddleware", "with_termination"]


class TerminationMiddleware(AgentMiddleware):
    """Runs each `agent.run(...)` under its own copy of `policy`. Pass it in `Agent(..., middleware=[...])`."""

    def __init__(self, policy: AnyCondition) -> None:
        self._policy = checked("policy", policy)
        warn_of_late_limits(policy)
        warn_of_idle_conditions(policy, "a single Agent Framework agent", HandoffTermination)

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        check_watchable(context.agent)
        messages = new_input(context.messages)
        async with AsyncExitStack() as ending:
            run = await start_run(self._policy, messages, ending, context)
            turn = AgentTurn(run, context, answers=answered_calls(messages), has_parent=_internals.is_inside_an_agent())
            await turn.take(context, call_next, ending)


def with_termination(workflow: Workflow, policy: AnyCondition) -> Workflow:
    """Put each run of a built group chat or handoff workflow under its own copy of `policy`.

    Changes `workflow` and returns it. Its agents are not changed.
    """
    # A single agent needs only the core package.
    with requires("agent-framework", "'agent-framework-orchestrations>=1.4,<2'"):
        from ._workflow import Watcher

    Watcher(workflow, checked("policy", policy)).install()
    warn_of_late_limits(policy)
    warn_of_idle_conditions(policy, "Agent Framework")
    return workflow
