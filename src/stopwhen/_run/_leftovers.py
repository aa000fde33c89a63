"""Tell the work that a stopped block has left running from code that has merely inherited its context.

A server may hand a request's context on to a later request, as uvicorn does on a connection that is kept alive. So when
such a block ends, we mark the context of each task that was started in it. The tasks that those start inherit the mark,
and a later request has none.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Iterable
from contextvars import Context
from typing import Any

from .._context import Variable, new_variable
from .._policy._handles import Handle, entered
from .._policy._last_stop import current_task
from ._bridge import running_loop

_marks: Variable[tuple[Leftovers, ...]] = new_variable("stopwhen_left_running_by", default=())
#: By event loop, the blocks that have ended in its latest step. They share one look at its tasks.
_unmarked: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Handle, Leftovers]] = weakref.WeakKeyDictionary()
_MOST_LOOKS = 10


class Leftovers:
    """The work that the block with that handle has left running. Create this as the block ends."""

    def __init__(self, handle: Handle) -> None:
        self._loop = running_loop()
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._is_marked = False
        if self._loop is not None:
            if self._loop not in _unmarked:
                self._loop.call_soon(_mark_tasks, self._loop, context=Context())
            _unmarked.setdefault(self._loop, {})[handle] = self

    def include_caller(self) -> bool:
        """Say whether the running code, which has the block's context, is part of that work."""
        if not self._is_marked or self in _marks.get():
            return True
        # A thread's context cannot be reached, so it counts while any task that might have started it lives.
        is_elsewhere = running_loop() is not self._loop or current_task() is None
        return is_elsewhere and any(not task.done() for task in list(self._tasks))


def _mark_tasks(loop: asyncio.AbstractEventLoop) -> None:
    _look(asyncio.all_tasks(loop), _unmarked.pop(loop), _MOST_LOOKS)


def _look(tasks: Iterable[asyncio.Task[Any]], blocks: dict[Handle, Leftovers], looks: int) -> None:
    """Mark the tasks that were started in the blocks. A task whose context is out of reach gets more `looks`."""
    unknown = []
    for task in tasks:
        if (context := _context_of(task)) is None:
            unknown.append(task)
        elif own := [blocks[handle] for handle in context.run(entered.get) if handle in blocks]:
            context.run(_marks.set, (*context.run(_marks.get), *own))
            for leftovers in own:
                leftovers._tasks.add(task)
    if (unknown := [task for task in unknown if not task.done()]) and looks:
        asyncio.get_running_loop().call_soon(_look, unknown, blocks, looks - 1)
    else:
        for leftovers in blocks.values():
            leftovers._is_marked = True


def _context_of(task: Any) -> Context | None:
    """Give a task's context. Before Python 3.12, only the future that it waits for has that, and only meanwhile."""
    if hasattr(task, "get_context"):
        context: Context = task.get_context()
        return context
    callbacks = getattr(task._fut_waiter, "_callbacks", None) or ()
    return next((context for callback, context in callbacks if getattr(callback, "__self__", None) is task), None)
