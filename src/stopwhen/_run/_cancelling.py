"""Cancel a run's work when its state says so: the tools once it is urgent, and everything at a cut."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from ._interrupt import CLEANUP_SECONDS, Interrupter, Interruptible


class Canceller:
    """Holds a run's two interrupters: one for its tools, and one for all its work."""

    def __init__(self) -> None:
        self.everything, self.tools = Interrupter(), Interrupter()
        #: The checks that are being awaited, each with a future for its end.
        self._checks: dict[Interruptible, asyncio.Future[None]] = {}

    def block(self, *, is_tool: bool = False, is_spared: Callable[[], bool] = bool) -> Interruptible:
        """Give a `with` block that the run's cut ends. A tool's block also ends when the run becomes urgent."""
        return self.everything.block(self.tools if is_tool else None, is_spared)

    async def await_check(self, work: Coroutine[Any, Any, None]) -> None:
        """Await a condition until it ends or the run is cut."""
        block = self.block()
        self._checks[block] = asyncio.get_running_loop().create_future()
        try:
            with block:
                await work
        finally:
            self._checks.pop(block).set_result(None)

    @property
    def has_checks(self) -> bool:
        return bool(self._checks)

    async def end_checks(self) -> None:
        """Cancel the checks that background jobs are awaiting. A charge gets a moment to land, and the jobs go on."""
        if self._checks:
            await asyncio.wait(self._checks.values(), timeout=CLEANUP_SECONDS)
        if self._checks:
            for block in self._checks:
                block.cancel_soon()
            await asyncio.wait(self._checks.values(), timeout=CLEANUP_SECONDS)
