"""Cancel other people's code without breaking it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from autogen_core import CancellationToken


class TurnToken(CancellationToken):
    """One callback's error neither ends the run nor keeps the later callbacks from being called."""

    def add_callback(self, callback: Callable[[], Any]) -> None:
        def guarded() -> None:
            try:
                callback()
            except Exception:
                logging.getLogger("stopwhen").warning("A cancellation callback failed.", exc_info=True)

        super().add_callback(guarded)

    def link_future(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        # McpWorkbench links a coroutine, which ends with the task that awaits it.
        if hasattr(future, "cancel"):
            self.add_callback(lambda: future.cancel())
        return future


async def shielded_mcp_command(actor: object, call: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """An MCP session dies for good if a command is cancelled in its queue. The answer is a request, not yet sent."""
    command = asyncio.ensure_future(call(*args, **kwargs))
    try:
        return await asyncio.shield(command)
    except asyncio.CancelledError:
        command.add_done_callback(_drop_request)
        raise


def _drop_request(command: asyncio.Future[Any]) -> None:
    if not command.cancelled() and command.exception() is None and asyncio.iscoroutine(command.result()):
        command.result().close()
