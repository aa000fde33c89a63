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
    from ._middleware import check_watchable
    from ._turn import AgentTurn, start_run

__all__ = ["TerminationMiddleware", "with_termination"]


class TerminationMiddleware(AgentMiddleware):
    """Ends each `agent.run(...)` gracefully when the run's own copy of `policy` fires.

    Pass it in `Agent(..., middleware=[...])`, and read why a run stopped from a `RunHandle`. List it before middleware
    that runs the agent several times, so that the whole loop is one run, and after middleware that replaces or buffers
    streamed updates.

    A run that is stopped before its final reply gives the messages so far, and its `value` is None. Close a stream that
    you leave early, or its run lasts until garbage collection.
    """

    def __init__(self, policy: AnyCondition) -> None:
        self._policy = checked("policy", policy)
        warn_of_late_limits(policy)
        warn_of_idle_conditions(policy, "a single Agent Framework agent", HandoffTermination)

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        """Run the agent under the policy. Raises `TypeError` if the agent's client runs no chat middleware."""
        check_watchable(context.agent)
        messages = new_input(context.messages)
        async with AsyncExitStack() as ending:
            run = await start_run(self._policy, messages, ending, context)
            turn = AgentTurn(run, context, answers=answered_calls(messages), has_parent=_internals.is_inside_an_agent())
            await turn.take(context, call_next, ending)


def with_termination(workflow: Workflow, policy: AnyCondition) -> Workflow:
    """Put each run of a built group chat or handoff workflow under its own copy of `policy`.

    This changes `workflow` and returns it, but does not change its agents. Each `workflow.run(...)` is then one run
    across the agents, whether it has a message or `responses`. After a stop, a group chat outputs the run's replies and
    a handoff workflow asks for user input. Your `termination_condition` and `max_rounds` still apply.

    Raises `ValueError` for any other kind of workflow, Magentic included, and for one that already has a policy.
    """
    # A single agent needs only the core package.
    with requires("agent-framework", "'agent-framework-orchestrations>=1.4,<2'"):
        from ._workflow import Watcher

    Watcher(workflow, checked("policy", policy)).install()
    warn_of_late_limits(policy)
    warn_of_idle_conditions(policy, "Agent Framework")
    return workflow
