"""Carry our context variables into threads and their pools, and keep them out of forked children."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._context import Variable, new_variable
from .._policy._handles import entered

#: All that says whose work the running code is, each with its value outside any run. Their modules add them.
CONTEXT: dict[Variable[Any], object] = {entered: ()}
#: What a thread has of its starter's context. Such a thread may serve others later, so none of it outlasts its run.
inherited: Variable[tuple[object, ...]] = new_variable("stopwhen_inherited", default=())
CONTEXT[inherited] = ()
_is_in_pool: Variable[bool] = new_variable("stopwhen_starting_a_worker", default=False)
_THREAD_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


def may_patch() -> bool:
    return os.environ.get("STOPWHEN_PATCH", "").strip().lower() not in ("0", "false", "no", "off")


@functools.cache
def follow_into_pools(is_followed: Callable[[], bool]) -> None:
    """Patch `ThreadPoolExecutor`, whose threads Python gives none of the caller's context."""
    original: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not is_followed():
            return original(self, function, *args, **kwargs)
        with _is_in_pool.holding(True):
            return original(self, _with_context(function), *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def follow_into_thread_pool(pool: Any, is_followed: Callable[[], bool]) -> None:
    """Patch multiprocessing's `ThreadPool`, so that its jobs are part of the run that submits them."""

    def carrying(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def submit(self: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return method(self, _with_context(func) if is_followed() else func, *args, **kwargs)

        return submit

    def create(self: Any, *args: Any, **kwargs: Any) -> None:
        with _is_in_pool.holding(True):
            original(self, *args, **kwargs)

    original, pool.__init__ = pool.__init__, functools.wraps(pool.__init__)(create)
    for name in _THREAD_POOL_METHODS:
        setattr(pool, name, carrying(getattr(pool, name)))


@functools.cache
def follow_into_threads(is_followed: Callable[[], bool]) -> None:
    """Patch `Thread`, so that a thread which starts in a run is part of that run, unless it is a pool's worker."""
    original = threading.Thread.start

    @functools.wraps(original)
    def start(self: threading.Thread) -> None:
        if is_followed() and not _is_in_pool.get():
            values = {variable: variable.get() for variable in CONTEXT}
            blocks = values[entered] = tuple(handle for handle in entered.get() if handle.block)  # a button never ends
            values[inherited] = (*blocks, *values.values())
            run = self.run

            def run_in_context() -> None:
                del self.run
                _in_context(list(values.values()), run)

            self.run = run_in_context  # type: ignore[method-assign]
        original(self)

    threading.Thread.start = start  # type: ignore[method-assign]


def is_inherited(value: object) -> bool:
    """Say whether the running thread has a span or a block's handle only because it was started there."""
    return any(value is one for one in inherited.get())


def _with_context(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_in_context, [variable.get() for variable in CONTEXT], function)


def _in_context(values: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tokens = [(variable, variable.set(value)) for variable, value in zip(CONTEXT, values, strict=False)]
    try:
        return function(*args, **kwargs)
    finally:
        for variable, token in tokens:
            variable.reset(token)


def _leave_all_runs() -> None:
    """Take a forked child out of all runs. Its copies would never end, and a pool's worker serves other requests."""
    for variable, outside in CONTEXT.items():
        variable.set(outside)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_runs)
