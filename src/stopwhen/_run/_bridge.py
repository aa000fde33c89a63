"""Let synchronous callers use asynchronous code, on an event loop that the process keeps for them.

anyio's portal cannot serve here: its thread is a greenlet under gevent, so every other greenlet would see its loop.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

_Result = TypeVar("_Result")
#: Where a caller waits: on an event loop, or with None by blocking its thread.
Loop = asyncio.AbstractEventLoop | None

#: The shared loops, by depth. They last for good: a client such as Redis's stays tied to the loop that first used it.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_depths: dict[Loop, int] = {}
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_loops.clear)


def inline(step: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine that does all its waiting by blocking."""
    try:
        step.send(None)
    except StopIteration as done:
        result: _Result = done.value
        return result
    step.close()
    raise RuntimeError("A step of a synchronous run waited for an event loop.")


def running_loop() -> Loop:
    return asyncio._get_running_loop()


async def outcome_of(work: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """Await `work`, and give its result and its error, one of which is None."""
    try:
        return await work, None
    except BaseException as error:  # in a task, SystemExit would end the loop and not the caller
        return None, error


def depth_here() -> int:
    """Give how many shared loops are waiting for the running code.

    A condition on one shared loop that starts a synchronous run needs the next loop, or it would wait for itself.
    """
    return _depths.get(running_loop(), 0)


def is_shared_loop() -> bool:
    """Say whether the running code is on one of the shared loops."""
    return running_loop() in _depths


def shared_loop(depth: int | None = None) -> asyncio.AbstractEventLoop:
    """Give the shared loop for that depth, by default the running code's, and start the loop if need be."""
    depth = depth_here() if depth is None else depth
    if depth not in _loops:
        created: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()
        _start_thread(lambda: _serve(depth, created))
        return _result_of(created)
    return _loops[depth]


def _result_of(future: concurrent.futures.Future[_Result]) -> _Result:
    """Block for a future's result in short spells, since gevent takes an endless wait on a thread for a deadlock."""
    while not concurrent.futures.wait([future], timeout=1).done:
        pass
    return future.result()


def _start_thread(function: Callable[[], None]) -> None:
    """Start a real thread that is part of no run, also under gevent."""
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        gevent.get_original("_thread", "start_new_thread")(function, ())
    else:
        Context().run(threading.Thread(target=function, name="stopwhen", daemon=True).start)  # it is part of no run


def _serve(depth: int, created: concurrent.futures.Future[asyncio.AbstractEventLoop]) -> None:
    """Create the loop for that depth and run it, unless another thread has just done so."""
    loop = Context().run(asyncio.new_event_loop)  # the loop would keep its first caller's context for good
    if _loops.setdefault(depth, loop) is loop:
        _depths[loop] = depth + 1
    else:
        loop.close()
    created.set_result(_loops[depth])
    while not loop.is_closed():
        with contextlib.suppress(KeyboardInterrupt, SystemExit):  # from a task that a condition started
            loop.run_forever()


def on_shared_loop(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Run `work` on the shared loop, and block until it is done."""
    future: concurrent.futures.Future[tuple[_Result, BaseException | None]]
    future = asyncio.run_coroutine_threadsafe(outcome_of(work), shared_loop())
    try:
        result, error = _result_of(future)
    finally:
        future.cancel()  # after Ctrl+C
    if error is not None:
        raise error
    return result


def drained(queue: deque[_Result]) -> list[_Result]:
    """Empty a queue that other threads may add to and take from, and give what it held."""
    taken: list[_Result] = []
    while queue:
        try:
            taken.append(queue.popleft())
        except IndexError:
            break
    return taken
