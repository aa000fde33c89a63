"""Let synchronous callers use asynchronous conditions. Plain code stays in the caller's thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")
#: Where a caller waits: on an event loop, or with None by blocking its thread.
Loop = asyncio.AbstractEventLoop | None
_POLL_SECONDS = 0.01
_loop_lock = threading.RLock()  # a finalizer may ask
#: On a shared loop's own thread, how many such loops are waiting for its code.
_here = threading.local()


def inline(step: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine that does all its waiting through `on_shared_loop`."""
    try:
        step.send(None)
    except StopIteration as done:
        result: _Result = done.value
        return result
    step.close()
    raise RuntimeError("A step of a synchronous run waited for an event loop.")


def running_loop() -> Loop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


async def outcome_of(work: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    try:
        return await work, None
    except BaseException as error:  # in a task, SystemExit would end the loop and not the caller
        return None, error


def shared_loop() -> asyncio.AbstractEventLoop:
    with _loop_lock:
        return _shared_loop(os.getpid(), getattr(_here, "depth", 0))


def is_shared_loop() -> bool:
    """Whether that is where the running code is."""
    return hasattr(_here, "depth")


def on_shared_loop(work: Coroutine[Any, Any, _Result], meanwhile: Callable[[], object] | None = None) -> _Result:
    """Block until `work` is done, and call `meanwhile` now and then."""
    future = asyncio.run_coroutine_threadsafe(outcome_of(work), shared_loop())
    try:
        while not concurrent.futures.wait([future], _POLL_SECONDS if meanwhile else None).done:
            if meanwhile is not None:
                meanwhile()
    finally:
        future.cancel()  # after Ctrl+C
    result: _Result
    result, error = future.result()
    if error is not None:
        raise error
    return result


@functools.cache
def _shared_loop(pid: int, depth: int) -> asyncio.AbstractEventLoop:
    """One for each process, and for good: a client such as Redis's stays tied to the loop that first used it.

    A condition on it that starts a synchronous run of its own gets the next `depth`, or it would wait for itself.
    """
    loop = contextvars.Context().run(asyncio.new_event_loop)  # it would keep its first caller's context for good

    def serve() -> None:
        _here.depth = depth + 1
        while not loop.is_closed():
            with contextlib.suppress(KeyboardInterrupt, SystemExit):  # from a task that a condition started
                loop.run_forever()

    threading.Thread(target=serve, name="stopwhen", daemon=True).start()
    return loop
