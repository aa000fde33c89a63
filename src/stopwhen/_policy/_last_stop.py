"""Decide whose run `policy.last_stop` tells of, when one policy serves many runs.

A run's callers are the tasks that are waiting for it, and its thread. A reader who is among them gets that run's
record. Any other reader gets the latest run's, unless an earlier one might be theirs.
"""

from __future__ import annotations

import asyncio
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

_AMBIGUOUS = (
    "This policy has served several callers, so its last_stop might be another's. Ask the run's own handle: "
    "`with RunHandle() as handle:` around the run, and then `handle.last_stop`."
)


@dataclass(slots=True, eq=False)
class Outcome:
    """How one run ended for one condition."""

    stop: Any = None
    #: How many runs the condition had begun when this one ended. None until then.
    ended_after: int | None = None
    was_read: bool = False


class RunHistory:
    """The outcomes of one condition's runs that a caller may still ask for."""

    def __init__(self) -> None:
        self.latest = Outcome(was_read=True)
        self._runs = 0
        self._by_caller: WeakKeyDictionary[object, Outcome] = WeakKeyDictionary()
        #: Whether an unknown caller may have yet to ask for an earlier run's record.
        self._is_contested = False

    def begin(self, tasks: list[asyncio.Task[Any]]) -> Outcome:
        """Note the start of a run that these tasks and this thread wait for, and give its outcome to fill in."""
        has_same_caller = any(self._by_caller.get(task) is self.latest for task in tasks)
        self._is_contested |= not (self.latest.was_read or has_same_caller)
        self._runs += 1
        self.latest = Outcome()
        self._by_caller.update(dict.fromkeys([threading.current_thread(), *tasks], self.latest))
        return self.latest

    def end(self, outcome: Outcome, tasks: list[asyncio.Task[Any]]) -> None:
        """Note the run's end, and the tasks that have come to wait for it since it began."""
        outcome.ended_after = self._runs
        self._by_caller.update(dict.fromkeys(tasks, outcome))

    def read(self) -> Any:
        """Give the stop of the running code's own run. Raises RuntimeError if it cannot tell which that is."""
        own = self._by_caller.get(current_task() or threading.current_thread())
        # A caller may have started a later run too, in a task that it was not seen to wait for.
        is_in_doubt = self._is_contested if own is None else own.ended_after not in (None, self._runs)
        if is_in_doubt:
            raise RuntimeError(_AMBIGUOUS)
        outcome = own or self.latest
        outcome.was_read = outcome.ended_after is not None
        return outcome.stop


def current_task() -> asyncio.Task[Any] | None:
    loop = asyncio._get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def tasks_waiting_for(future: asyncio.Future[Any] | None) -> list[asyncio.Task[Any]]:
    """Give `future` if it is a task, then the tasks that await it, directly or through `wait_for`, and so on up.

    asyncio has no public way to ask. Without its `_callbacks` fewer callers are known, which is never a wrong answer.
    """
    found: list[Any] = [] if future is None else [future]
    for awaited in found:
        for callback, _ in getattr(awaited, "_callbacks", None) or ():
            waiters = (getattr(callback, "__self__", None), *getattr(callback, "args", ()))
            found += [waiter for waiter in waiters if asyncio.isfuture(waiter) and waiter not in found]
    return [waiter for waiter in found if hasattr(waiter, "get_coro")]  # also the tasks that are written in Python
