"""A run's hold on a policy. A condition keeps the state of one run, so no two runs may use one object."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod, ref

from .._compat import AnyCondition
from ._copy import fresh_copy
from ._last_stop import Outcome, RunHistory, tasks_waiting_for
from ._plan import plan_of
from ._state import family_lock, state_of, users_own
from ._tree import conditions_in


def already_in_run(condition: AnyCondition) -> RuntimeError:
    return RuntimeError(
        f"{condition!r:.200} is in use by another run, and the two would mix their counts. "
        "Give each concurrent run its own copy: `policy.fresh()`."
    )


def is_in_use(policy: AnyCondition) -> bool:
    return any(state_of(condition).claim is not None for condition in conditions_in(policy))


class Claim:
    """A claim reserves a policy's conditions for one run, until it is released.

    An AutoGen team's claim takes the user's own objects, if no run is using one of them. Any other takes a fresh copy.
    `caller` is what the code that started the run is waiting for, and `is_current` is a method of the run.
    """

    def __init__(
        self,
        policy: AnyCondition,
        caller: asyncio.Future[Any] | None,
        is_current: Callable[[], bool],
        *,
        is_team: bool,
        is_plain_team: bool = False,
    ) -> None:
        self.is_team, self.is_plain_team = is_team, is_plain_team
        self._is_current = WeakMethod(is_current)  # a framework may drop a run without ending it
        self._held: list[AnyCondition] = []
        self._outcomes: list[tuple[RunHistory, Outcome]] = []
        with family_lock:
            self.is_copy = not is_team or is_in_use(policy)
            if not self.is_copy:
                self._hold(conditions_in(policy))
        try:
            self.policy = fresh_copy(policy) if self.is_copy else policy
            if self.is_copy:
                self._hold(conditions_in(self.policy))
            self._record_outcomes(tasks_waiting_for(caller))
            self.plan = plan_of(self.policy)
            self._hold([node.condition for node in self.plan.nodes if node.state.claim is not self])
        except BaseException:
            self.release()
            raise

    def _hold(self, conditions: list[AnyCondition]) -> None:
        with family_lock:
            for condition in conditions:
                state = state_of(condition)
                if state.claim is None:
                    state.claim, state.is_checked = self, False
                    self._held.append(condition)
                elif not self.is_plain_team:  # its own `fresh` has given no copy
                    raise already_in_run(condition)

    def _record_outcomes(self, tasks: list[asyncio.Task[Any]]) -> None:
        """Have each condition's stop recorded where `last_stop` of the user's own object finds it."""
        self._caller = ref(tasks[-1]) if tasks else lambda: None
        with family_lock:
            for condition in self._held:
                own = state_of(users_own(condition))
                history = own.history = own.history or RunHistory()
                outcome = state_of(condition).outcome = history.begin(tasks)
                self._outcomes.append((history, outcome))

    def is_current(self) -> bool:
        """Whether the running code is part of this run's work, as a tool is."""
        method = self._is_current()
        return method is not None and method()

    def asks(self, condition: AnyCondition) -> bool:
        """Whether the run asks that condition itself, and not through a user's composite."""
        return any(node.condition is condition for node in self.plan.nodes)

    def is_decisive(self, condition: AnyCondition) -> bool:
        """Say whether that condition's firing is enough to stop the run."""
        return any(leaf.condition is condition for leaf in self.plan.decisive(so_far=True))

    def release(self) -> None:
        with family_lock:
            tasks = tasks_waiting_for(self._caller()) if self._outcomes else []
            for history, outcome in self._outcomes:
                history.end(outcome, tasks)
            for state in map(state_of, self._held):
                state.claim = state.waker = None
                state.within_turn = state.hears_replies = False
            self._held, self._outcomes = [], []


def forget_last_stops(policy: AnyCondition) -> None:
    """Begin a run that is driven by hand. It has no stop yet, and no other caller."""
    for state in map(state_of, conditions_in(policy)):
        if state.claim is None:
            state.outcome, state.history = Outcome(), None
