"""Carry our context variables into thread pools, and keep them out of forked children."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._context import Variable
from .._policy._handles import entered

#: All that says whose work the running code is, each with its value outside any run. Their modules add them.
CONTEXT: dict[Variable[Any], object] = {entered: ()}


def may_patch() -> bool:
    return os.environ.get("STOPWHEN_PATCH", "").strip().lower() not in ("0", "false", "no", "off")


@functools.cache
def follow_into_pools(is_followed: Callable[[], bool]) -> None:
    """Patch `ThreadPoolExecutor`, whose threads Python gives none of the caller's context."""
    original: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if is_followed():
            function = functools.partial(_in_context, [variable.get() for variable in CONTEXT], function)
        return original(self, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _in_context(values: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tokens = [(variable, variable.set(value)) for variable, value in zip(CONTEXT, values, strict=False)]
    try:
        return function(*args, **kwargs)
    finally:
        for variable, token in tokens:
            variable.reset(token)


def _leave_all_runs() -> None:
    """Free a forked child. Its copy of a run would never end, and a pool's worker goes on to serve other requests."""
    for variable, outside in CONTEXT.items():
        variable.set(outside)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_runs)
