"""Give each run of a plain AutoGen team a clean policy of its own, without patching anything.

A team tells its condition neither that a run has begun nor that one has failed, and several teams may share one
condition. So we look at who is calling:

- The manager's first read of `terminated` is made while it handles a `GroupChatStart`. That begins the run, which
  claims the policy: the user's own object if it is free, or else a copy.
- AutoGen's message context names the team in every later call, which is passed to that team's policy.
- The run ends at the manager's `reset()`. After an error or a cancel there is none, and it ends when the team's runtime
  stops.

`_message_in_hand` and `_start` read private parts of AutoGen's runtime, which are the same from 0.4.5 to 0.7.5.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
from typing import Any

from .._compat import current_agent_id
from . import _reset, _styles
from ._claim import Claim, is_in_use
from ._last_stop import current_task
from ._state import state_of, warn_once
from ._traits import traits_of
from ._tree import below_autogens_operators, conditions_in, is_ours


class PlainRun:
    """One run of one plain team, under one of our conditions."""

    def __init__(self, condition: Any, team_id: str, caller: asyncio.Future[Any] | None) -> None:
        self._team_id, self._runs = team_id, state_of(condition).team_runs
        #: The manager, and the tasks that began the run and that last as long as it does, where AutoGen drives it.
        self.manager: object = None
        self.start_task: asyncio.Task[Any] | None = None
        self._runtime_task: asyncio.Task[Any] | None = None
        self._claim = Claim(condition, caller, self._is_current, is_team=True, is_plain_team=True)
        self.policy: Any = self._claim.policy
        self._runs[team_id] = self
        for part in conditions_in(self.policy):
            if traits_of(part).follows_runs:
                part.start_run()  # type: ignore[attr-defined]

    def _is_current(self) -> bool:
        agent = current_agent_id()
        return agent is not None and agent.key == self._team_id

    def end_with(self, runtime_task: asyncio.Task[Any]) -> None:
        self._runtime_task = runtime_task
        runtime_task.add_done_callback(self.abandon, context=contextvars.Context())

    def end(self) -> _reset.Reset:
        """Reset the policy and let go of it."""
        self._runs.pop(self._team_id, None)
        if self._runtime_task is not None:
            self._runtime_task.remove_done_callback(self.abandon)
        try:
            return _styles.reset_condition(self.policy)
        finally:
            self._claim.release()

    def abandon(self, *_: object) -> None:
        """End a run that has failed. Its own error is the caller's, so that of a reset is only logged."""
        try:
            self.end()
        except Exception:
            logging.getLogger("stopwhen").exception("A condition's reset() has failed after a team's run did.")


def policy_of_this_team(condition: Any) -> Any:
    """Give the object that judges the calling team's run: `condition`, or a copy of it. May begin that run."""
    agent = current_agent_id()
    if agent is None:
        return condition
    run: PlainRun | None = state_of(condition).team_runs.get(agent.key)
    is_known = run is not None and run.start_task in (None, current_task())
    if not is_known and (start := _message_in_hand("GroupChatStart")) is not None:
        _start(agent, *start)
        run = state_of(condition).team_runs.get(agent.key)
    return condition if run is None else run.policy


def _message_in_hand(kind: str) -> tuple[Any, Any] | None:
    """Give the runtime and the envelope, if the running task is delivering a direct message of that kind."""
    task = current_task()
    coroutine = task and task.get_coro()
    if getattr(coroutine, "__name__", None) != "_process_send":
        return None
    variables = inspect.getcoroutinelocals(coroutine)  # type: ignore[arg-type]
    envelope = variables.get("message_envelope")
    return (variables["self"], envelope) if type(getattr(envelope, "message", None)).__name__ == kind else None


def _start(manager: Any, runtime: Any, envelope: Any) -> None:
    """Begin a run under the team's own condition, and not under one that a user's condition keeps inside it."""
    root = getattr(runtime._instantiated_agents.get(manager), "_termination_condition", None)
    for condition in [] if root is None else below_autogens_operators(root):
        if _styles.is_foreign(condition):
            continue
        if (earlier := state_of(condition).team_runs.get(manager.key)) is not None:
            if earlier.start_task is current_task():
                continue
            earlier.abandon()  # on a runtime of the user's own, which outlasts a failed run
        run = PlainRun(condition, manager.key, envelope.future)
        run.manager, run.start_task = manager, current_task()
        if runtime._run_context is not None:
            run.end_with(runtime._run_context._run_task)


def reset_for_this_team(condition: Any) -> _reset.Reset | None:
    """Reset the calling team's policy, and no other team's. Gives None if the caller is no team that shares it."""
    agent = current_agent_id()
    if agent is None:
        return None
    run: PlainRun | None = state_of(condition).team_runs.get(agent.key)
    if run is not None:
        return run.end() if agent == run.manager else _styles.reset_condition(run.policy)
    if _message_in_hand("GroupChatReset") is not None and is_in_use(condition):
        return _reset.Reset()  # `team.reset()` of an idle team has nothing to clear
    return None


def warn_of_missing_features(policy: Any) -> None:
    """Warn once of each part of a policy that cannot work between replies, if a team is what asks it."""
    for condition in conditions_in(policy) if current_agent_id() is not None else ():
        if problem := _problem_between_replies(condition):
            warn_once(condition, "plain team", f"{problem}. Use supervise(team).")


def _problem_between_replies(condition: Any) -> str | None:
    traits, check_chunk = traits_of(condition), getattr(type(condition), "check_chunk", None)
    if traits.note is not None or traits.grace is not None:
        return (
            "wrap_up() and nudge() cannot reach the model in a plain team, so a wrap_up() is a plain stop and a "
            "nudge() does nothing"
        )
    if traits.is_hard:
        return f"{condition!r:.200} is asked only between replies here, so it acts after the turn that passes it"
    if traits.watches_activity:
        return (
            f"{condition!r:.200} is asked only between replies here, so it cannot tell a busy turn from a hung one, "
            "and never fires"
        )
    if callable(check_chunk) and not is_ours(check_chunk):
        return f"{type(condition).__name__}.check_chunk gets no chunks in a plain team"
    return None
