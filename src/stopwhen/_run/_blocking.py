"""Drive a `Run` from synchronous code. Nothing can be cut there: stops take effect between calls."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..base import TerminationCondition
from ..base._builtin import BuiltIn
from ..base._nodes import Leaf
from ._run import Run

_Result = TypeVar("_Result")
_loop_lock = threading.Lock()


class Blocking:
    """Starts `run`. Then `wait(run.may_continue())` and so on, from any thread, and `close()` at the end."""

    def __init__(self, run: Run) -> None:
        self.run = run
        core = run._prepare(blocking=True)
        self._inline = all(_never_waits(leaf) for leaf in core.plan.leaves)
        self._lock = threading.RLock()
        self.wait(run._start(core))

    def wait(self, step: Coroutine[Any, Any, _Result]) -> _Result:
        with self._lock:
            if not self._inline:
                with _loop_lock:
                    loop = _shared_loop(os.getpid())
                return asyncio.run_coroutine_threadsafe(step, loop).result()
            try:
                step.send(None)
            except StopIteration as done:
                result: _Result = done.value
                return result
            step.close()
            raise TypeError("A condition's plain `check` or `reset` returned something to await. Make it `async def`.")

    def close(self, *, failed: bool = False) -> None:
        self.wait(self.run._close(failed=failed))


def _never_waits(leaf: Leaf) -> bool:
    condition = leaf.condition
    if not isinstance(condition, TerminationCondition) or "__call__" in condition._overridden:
        return False
    if isinstance(condition, BuiltIn) and condition._may_wait:
        return False
    return not any(
        inspect.iscoroutinefunction(inspect.unwrap(getattr(type(condition), name))) for name in ("check", "reset")
    )


@functools.cache
def _shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, and for good: a client such as Redis's stays tied to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stopwhen", daemon=True).start()
    return loop
