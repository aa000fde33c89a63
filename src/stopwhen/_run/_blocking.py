"""Drive a `Run` from synchronous code. No model or tool call can be cut there: stops take effect between calls."""

from __future__ import annotations

import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from ._bridge import inline
from ._run import Run

_Result = TypeVar("_Result")


class Blocking:
    """Starts `run`. Then `wait(run.may_continue())` and so on, from any thread, and `close()` at the end."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._lock = threading.RLock()
        self.wait(run._start(run._prepare(blocking=True)))

    def wait(self, step: Coroutine[Any, Any, _Result]) -> _Result:
        with self._lock:
            return inline(step)

    def close(self, *, failed: bool = False) -> None:
        self.wait(self.run._close(failed=failed))
