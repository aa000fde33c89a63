"""Cancel a turn's tasks without breaking the clients and sessions that they use.

Code that blocks the event loop is cut only when it returns, and a function in a thread is left to finish.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from autogen_core import CancellationToken

from ..._run._interrupt import CLEANUP_SECONDS
from ._scope import Scope, Step, enclosing

_WAITS_FOR_CANCELLED_TASKS = (CLEANUP_SECONDS, CLEANUP_SECONDS / 2, CLEANUP_SECONDS / 2)
_SECONDS_FOR_AN_ANSWER = 0.05


class TurnTasks:
    """A turn's tasks are its main one and those that are in its calls. A cut cancels them, and the turn's token.

    Both are needed: an agent may ignore its token, and the token alone deadlocks an `AssistantAgent` in a tool call.
    """

    def __init__(self, turn: Scope) -> None:
        self.token = TurnToken()
        self._turn, self._run = turn, turn.run
        self._main: asyncio.Task[None]
        #: Each task, with the steps that it is in.
        self._steps: dict[asyncio.Task[Any], tuple[Step, ...]] = {}
        self._cancelled: set[asyncio.Task[Any]] | None = None

    def __contains__(self, task: object) -> bool:
        return task in self._steps

    @property
    def are_cancelled(self) -> bool:
        return self._cancelled is not None

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._main = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # an exit has been raised already
        self._steps[task] = ()
        return task

    @contextlib.contextmanager
    def including_current(self) -> Iterator[None]:
        task = asyncio.current_task()
        if task is None or task in self._steps:
            yield
            return
        self._steps[task] = enclosing.get()
        try:
            yield
        finally:
            del self._steps[task]

    def _to_cancel(self) -> set[asyncio.Task[Any]]:
        tasks = (task for task in self._steps if not task.done())
        return {task for task in tasks if not (self._run.spares_jobs and self._turn.is_job(self._steps[task]))}

    def cancel(self) -> set[asyncio.Task[Any]]:
        """Cancel the tasks, except the background jobs that the run spares, and give those that were cancelled."""
        tasks = self._cancelled = self._to_cancel()
        if self._main in tasks and len(tasks) > 1:  # its calls hear of it first
            self._main.get_loop().call_soon(self._main.cancel)
        for task in tasks:
            if task is not self._main or len(tasks) == 1:
                task.cancel()
        return tasks

    def cancel_with_token(self) -> set[asyncio.Task[Any]]:
        """Cancel the tasks, and also the token unless a job goes on, which may have been given it."""
        tasks = self.cancel()
        if all(run.is_cut for run in self._turn.inner_runs) and all(task.done() for task in self._steps.keys() - tasks):
            self.token.cancel()
        return tasks

    async def wind_down(self) -> None:
        """Cancel the tasks until they end. One that keeps catching that is left behind, and its calls are refused."""
        pending = self.cancel_with_token() if self._cancelled is None else self._cancelled
        for seconds in _WAITS_FOR_CANCELLED_TASKS:
            if inner_runs := [run.task for run in self._turn.inner_runs if run.is_cut]:
                await asyncio.wait(inner_runs)
            pending = {task for task in pending if not task.done()} | self._to_cancel()
            if not pending:
                break
            _, pending = await asyncio.wait(pending, timeout=seconds)
            for task in pending:
                task.cancel()
        if pending:
            self._run.stragglers |= pending
            outermost = [self._turn, *self._turn.live()][-1]
            outermost.run.stuck_turns.append(self._turn.name)
        await self.token.close_streams()


class TurnToken(CancellationToken):
    """A turn's token logs a callback's error, which would otherwise end the run and skip the later callbacks."""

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
        """Close the providers' streams that the turn has opened.

        AutoGen's clients leave a stream open, and the provider writing, if the cut falls between two reads.
        """
        for stream in self._streams:
            with contextlib.suppress(Exception):  # the connection is given up either way
                await stream.close()


async def shielded_mcp_command(actor: object, call: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """Give an MCP session a command that a cut does not cancel. The result is a request that is not yet sent.

    A session dies for good if a command is cancelled in its queue.
    """
    command = asyncio.ensure_future(call(*args, **kwargs))
    try:
        request = await asyncio.shield(command)
    except asyncio.CancelledError:
        command.add_done_callback(_drop_request)
        raise
    return _cancelled_late(request) if asyncio.iscoroutine(request) else request


async def _cancelled_late(request: Coroutine[Any, Any, Any]) -> Any:
    """Await an MCP request, and give it a moment to finish before a cut cancels it.

    A session also dies if a request is cancelled just as its answer arrives.
    """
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
