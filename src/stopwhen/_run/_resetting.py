"""Reset users' conditions after a run. One that raises or hangs costs a warning, not the result."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from .._policy import _reset
from .._policy._nodes import Leaf
from .._warn import warn
from ._bridge import on_shared_loop
from ._interrupt import Interrupter

#: How long a run that is past its deadline, or was told to end, still waits.
_GRACE_SECONDS = 0.25


async def reset_in_time(leaves: list[Leaf], is_overdue: Callable[[], bool], *, blocking: bool) -> None:
    errors: dict[Leaf, Exception] = {}
    for leaf in leaves:
        try:
            if not leaf.state.resets:  # or it has not been asked since
                leaf.reset()
        except Exception as error:
            errors[leaf] = error
            _reset.Reset(leaf.condition.reset, leaf.state.resets, tried=True)
    if waiting := [leaf for leaf in leaves if leaf.state.resets and leaf not in errors]:
        work = _finish(waiting, errors, is_overdue)
        on_shared_loop(work) if blocking else await work
    for leaf in leaves:
        if leaf.state.resets:
            problem = f"raised {errors[leaf]!r:.200}" if leaf in errors else "did not return in time"
            warn(
                f"The reset() of {type(leaf.condition).__name__} {problem}. The run's result is kept, and the next "
                "run tries the reset again before it starts. Make reset() quick, and handle its errors."
            )


async def _finish(leaves: list[Leaf], errors: dict[Leaf, Exception], is_overdue: Callable[[], bool]) -> None:
    loop, patience = asyncio.get_running_loop(), Interrupter()
    timer: asyncio.Handle

    async def finish(leaf: Leaf) -> None:
        try:
            await _reset.finish(leaf.state.resets)
        except Exception as error:
            errors[leaf] = error

    def look() -> None:
        nonlocal timer
        timer = loop.call_later(_GRACE_SECONDS, look)
        if is_overdue():
            patience.interrupt()

    timer = loop.call_later(_GRACE_SECONDS, look)
    try:
        with patience.block():
            await (finish(leaves[0]) if len(leaves) == 1 else asyncio.gather(*map(finish, leaves)))
    finally:
        timer.cancel()
