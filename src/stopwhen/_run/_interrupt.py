"""Cut the blocks of code that are waiting, and only those."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from .._policy._record import StopRecord

#: How long cancelled code may clean up before it is cancelled again.
CLEANUP_SECONDS = 0.1


class Interrupted(Exception):
    """The error of a model or tool call that a stop has refused or cut.

    Attributes:
        last_stop: The `StopRecord` that says why, or None if a condition raised an error.
        started: False if the call never began, so that it cannot have had any effect.
        messages: The history to go on from, if the error stands for the output of a typed Pydantic AI run.
    """

    started = True
    last_stop: StopRecord | None = None
    messages: Sequence[Any] = ()


def silence_chunk_task() -> None:
    """Keep asyncio from logging the error of a task that reads one chunk.

    Nobody takes that error once the same cut has cancelled the task's caller.
    """
    task = asyncio.current_task()
    if task is not None and type(task.get_coro()).__name__ == "async_generator_asend":
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())


class Interrupter:
    """Interrupts all its `with` blocks at once, and each that is entered later. Safe from any thread."""

    def __init__(self) -> None:
        self.interrupted = False
        self._blocks: set[Interruptible] = set()

    def block(self, other: Interrupter | None = None, is_spared: Callable[[], bool] = bool) -> Interruptible:
        """Give a block that this interrupter or the `other` ends, except while it `is_spared`."""
        return Interruptible(self, other, is_spared)

    def interrupt(self) -> None:
        if not self.interrupted:
            self.interrupted = True
            for block in list(self._blocks):
                block.cancel_soon()


class Interruptible:
    """A `with` block that ends quietly, with `cut` set, when it is interrupted.

    The block cancels the current task as `asyncio.timeout` does, so it costs no task and keeps context variables.
    Unlike an anyio scope, it lets `finally` clauses await.
    """

    def __init__(self, owner: Interrupter, other: Interrupter | None, is_spared: Callable[[], bool]) -> None:
        self.cut = False
        self._owner, self._other, self._is_spared = owner, other or owner, is_spared
        self._cancels = 0
        self._timer: asyncio.Handle | None = None

    def __enter__(self) -> Interruptible:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._cancelling_before: int = getattr(task, "cancelling", int)()  # Python 3.10 does not count
        self._owner._blocks.add(self)
        self._other._blocks.add(self)
        if self._owner.interrupted or self._other.interrupted:
            self.cancel_soon()
        return self

    def cancel_soon(self) -> None:
        # Not at once: a task that cancels itself would carry the cancellation out of the block.
        self._timer = self._task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self in self._owner._blocks:
            if not self._is_spared():
                self._cancels += 1
                self._task.cancel()
            self._timer = self._task.get_loop().call_later(CLEANUP_SECONDS, self._cancel)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._owner._blocks.discard(self)
        self._other._blocks.discard(self)
        if self._timer is not None:
            self._timer.cancel()
        if not self._cancels:
            return False
        cancelling = [getattr(self._task, "uncancel", int)() for _ in range(self._cancels)][-1]
        self.cut = kind is asyncio.CancelledError and cancelling <= self._cancelling_before
        return self.cut
