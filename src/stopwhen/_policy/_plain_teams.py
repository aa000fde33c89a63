"""Give each run of a plain AutoGen team a clean policy of its own, and patch nothing to do so.

A team tells its condition neither that a run has begun nor that one has failed, and several teams may share one
condition. So we look at who is calling:

- The manager's first read of `terminated` is made while it handles a `GroupChatStart`. That begins the run, which
  claims the policy: the user's own object if it is free, or else a copy.
- AutoGen's message context names the team in every later call, which is passed to that team's policy.
- The run ends at the manager's `reset()`. After an error or a cancel there is none, and it ends when the team's runtime
  stops.

A policy that limits money also gets a meter, and the run's `RunHandle`s are asked at each check.

`_message_in_hand` and `_start` read private parts of AutoGen's runtime, which are the same from 0.4.5 to 0.7.5.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import logging
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from .._compat import Message, current_agent_id, inside_a_team
from . import _reset, _styles
from ._claim import Claim, is_in_use
from ._handles import entered
from ._last_stop import current_task
from ._progress import Progress
from ._record import StopRecord
from ._reporting import report
from ._state import state_of, warn_once
from ._traits import traits_of
from ._tree import below_autogens_operators, conditions_in


class PlainRun:
    """One run of one plain team, under one of our conditions.

    The condition `decides` if its firing is enough to stop the team. It is not if AutoGen's And holds the condition.
    """

    def __init__(
        self, condition: Any, team_id: str, caller: asyncio.Future[Any] | None, *, decides: bool = True
    ) -> None:
        self._team_id, self._runs = team_id, state_of(condition).team_runs
        #: The manager, and the tasks that began the run and that last as long as it does, where AutoGen drives it.
        self.manager: object = None
        self.start_task: asyncio.Task[Any] | None = None
        self._runtime_task: asyncio.Task[Any] | None = None
        self._claim = Claim(condition, caller, self._is_current, is_team=True, is_plain_team=True)
        self.policy: Any = self._claim.policy
        self._runs[team_id] = self
        self.last_stop: StopRecord | None = None
        #: Whether the next batch is the task.
        self.expects_task = False
        #: The run that stands for the team before its handles. Each of our conditions in AutoGen's Or has a run.
        self.leader = self
        self._handles = [handle for handle in entered.get() if decides and handle.binds_caller()]
        for handle in self._handles:
            handle.attach(self, is_inner=None)
        parts = [(part, traits_of(part)) for part in conditions_in(self.policy)]
        for part, traits in parts:
            if traits.follows_runs:
                part.start_run()  # type: ignore[attr-defined]
        self.meter: Any = None
        if any(traits.pricing or traits.payer for _, traits in parts):
            # The one place where the core loads a layer above it.
            self.meter = import_module("stopwhen._http._team_meter").TeamMeter(self._claim.plan, team_id)

    def billed(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Give the batch with the bill of the calls behind it, if the run has a meter."""
        is_task, self.expects_task = self.expects_task, False
        return messages if self.meter is None else self.meter.billed(messages, is_task=is_task)

    def conclude(self, record: StopRecord | None) -> StopRecord | None:
        """Give the stop for this check: the policy's `record`, or else that of a handle which has been pressed."""
        for handle in self._handles:
            if record is None and (record := handle.pressed(within_turn=False)) and handle.is_first_to_hear():
                report("stop", record)
        if record is not None:
            self.leader.last_stop = record
            for handle in self._handles:
                handle.record(self.leader)
        return record

    def progress(self) -> Progress:
        return self._claim.plan.progress() if self._claim.plan.root.children else self.policy.progress()

    def wake(self) -> None:
        pass

    def note_activity(self, waits: int = 0, *, in_parents: bool = True) -> None:
        pass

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
        for handle in self._handles:
            handle.detach(self)
        meter, self.meter = self.meter, None
        try:
            writes = [] if meter is None else meter.close()
            charged = _reset.Reset(functools.partial(asyncio.wait, writes) if writes else None)
            return _reset.all_of([charged, _styles.reset_condition(self.policy)])
        finally:
            self._claim.release()

    def abandon(self, *_: object) -> None:
        """End a run that has failed. Its own error is the caller's, so that of a reset is only logged."""
        try:
            self.end()
        except Exception:
            logging.getLogger("stopwhen").exception("A condition's reset() has failed after a team's run did.")


def run_of_this_team(condition: Any) -> PlainRun | None:
    """Give the calling team's run under that condition, or None if the caller is no team. May begin that run."""
    agent = current_agent_id()
    if agent is None:
        return None
    run: PlainRun | None = state_of(condition).team_runs.get(agent.key)
    is_known = run is not None and run.start_task in (None, current_task())
    if not is_known and (start := _message_in_hand("GroupChatStart")) is not None:
        _start(agent, *start)
        run = state_of(condition).team_runs.get(agent.key)
    return run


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
    instance = runtime._instantiated_agents.get(manager)
    root = getattr(instance, "_termination_condition", None)
    if root is None:
        return
    deciding, leader = below_autogens_operators(root, only="|"), None
    for condition in below_autogens_operators(root):
        if _styles.is_foreign(condition):
            continue
        if (earlier := state_of(condition).team_runs.get(manager.key)) is not None:
            if earlier.start_task is current_task():
                continue
            earlier.abandon()  # on a runtime of the user's own, which outlasts a failed run
        # After an error or a cancel, AutoGen still waits for that turn, and ends each later run after one reply.
        getattr(instance, "_active_speakers", []).clear()
        run = PlainRun(condition, manager.key, envelope.future, decides=any(condition is one for one in deciding))
        run.leader = leader = leader or run
        run.manager, run.start_task, run.expects_task = manager, current_task(), envelope.message.messages is not None
        if run.meter is not None:
            run.meter.follow(runtime)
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
    if not inside_a_team():
        return
    for condition in conditions_in(policy):
        if problem := _problem_between_replies(condition):
            warn_once(condition, "plain team", f"{problem}. Use supervise(team).")


def _problem_between_replies(condition: Any) -> str | None:
    traits = traits_of(condition)
    if traits.note is not None or traits.grace is not None:
        return (
            "wrap_up() and nudge() cannot reach the model in a plain team, so a wrap_up() is a plain stop and a "
            "nudge() does nothing"
        )
    if traits.is_hard and traits.limits_spend:
        return f"{condition!r:.200} is asked only between replies here, so it acts after the turn that passes it"
    if traits.watches_activity:
        return (
            f"{condition!r:.200} is asked only between replies here, so it cannot tell a busy turn from a hung one, "
            "and never fires"
        )
    return None
