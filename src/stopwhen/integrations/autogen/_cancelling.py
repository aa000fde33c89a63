"""Cancel other people's code without breaking it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from autogen_core import CancellationToken

_SECONDS_FOR_AN_ANSWER = 0.05


class TurnToken(CancellationToken):
    """One callback's error neither ends the run nor keeps the later callbacks from being called."""

    def __init__(self) -> None:
        super().__init__()
        self._streams: list[Any] = []

    def add_callback(self, callback: Callable[[], Any]) -> None:
        def guarded() -> None:
            try:
                callback()
            except Exception:
                logging.getLogger("stopwhen").warning("A cancellation callback failed.", exc_info=True)

        super().add_callback(guarded)

    def link_future(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        # McpWorkbench links a coroutine, which ends with the task that awaits it.
        if hasattr(future, "add_done_callback"):
            self.add_callback(lambda: future.cancel())
            future.add_done_callback(self._note_stream)
        return future

    def _note_stream(self, future: asyncio.Future[Any]) -> None:
        if not future.cancelled() and future.exception() is None:
            kind = type(future.result())
            if kind.__name__ == "AsyncStream" and kind.__module__.partition(".")[0] in ("openai", "anthropic"):
                self._streams.append(future.result())

    async def close_streams(self) -> None:
        """AutoGen's clients leave a stream open, and the provider writing, if the cut falls between two reads."""
        for stream in self._streams:
            with contextlib.suppress(Exception):  # the connection is given up either way
                await stream.close()


async def shielded_mcp_command(actor: object, call: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """An MCP session dies for good if a command is cancelled in its queue. The answer is a request, not yet sent."""
    command = asyncio.ensure_future(call(*args, **kwargs))
    try:
        request = await asyncio.shield(command)
    except asyncio.CancelledError:
        command.add_done_callback(_drop_request)
        raise
    return _cancelled_late(request) if asyncio.iscoroutine(request) else request


async def _cancelled_late(request: Coroutine[Any, Any, Any]) -> Any:
    """The session dies too if a request is cancelled just as its answer arrives, so a quick one may finish."""
    answer = asyncio.ensure_future(request)
    answer.add_done_callback(lambda _: answer.cancelled() or answer.exception())
    try:
        return await asyncio.shield(answer)
    except asyncio.CancelledError:
        await asyncio.wait([answer], timeout=_SECONDS_FOR_AN_ANSWER)
        raise
    finally:
        if answer.cancel():
            await asyncio.wait([answer])


def _drop_request(command: asyncio.Future[Any]) -> None:
    if not command.cancelled() and command.exception() is None and asyncio.iscoroutine(command.result()):
        command.result().close()
