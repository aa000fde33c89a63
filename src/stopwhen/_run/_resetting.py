"""Reset users' conditions after a run. A reset that raises or hangs costs a warning, not the result."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from .._policy import _reset
from .._policy._node import Node
from .._policy._plan import Wait
from .._warn import warn
from ._interrupt import Interrupter

#: How long a run that is past its deadline, or was told to end, still waits.
_GRACE_SECONDS = 0.25


async def reset_in_time(nodes: list[Node], is_overdue: Callable[[], bool], wait: Wait) -> None:
    """Reset the nodes, and wait for their asynchronous resets until the run `is_overdue`."""
    errors: dict[Node, Exception] = {}
    for node in nodes:
        try:
            if not node.state.resets:  # or it has not been asked since
                node.reset()
        except Exception as error:
            errors[node] = error
            _reset.Reset(node.condition.reset, node.state.resets)
    if waiting := [node for node in nodes if node.state.resets and node not in errors]:
        await wait(_finish(waiting, errors, is_overdue))
    for node in nodes:
        if node.state.resets:
            problem = f"raised {errors[node]!r:.200}" if node in errors else "did not return in time"
            warn(
                f"The reset() of {type(node.condition).__name__} {problem}. The run's result is kept, and the next "
                "run tries the reset again before it starts. Make reset() quick, and handle its errors."
            )


async def _finish(nodes: list[Node], errors: dict[Node, Exception], is_overdue: Callable[[], bool]) -> None:
    loop, patience = asyncio.get_running_loop(), Interrupter()
    timer: asyncio.Handle

    async def finish(node: Node) -> None:
        try:
            await _reset.finish(node.state.resets)
        except Exception as error:
            errors[node] = error

    def look() -> None:
        nonlocal timer
        timer = loop.call_later(_GRACE_SECONDS, look)
        if is_overdue():
            patience.interrupt()

    timer = loop.call_later(_GRACE_SECONDS, look)
    try:
        with patience.block():
            await (finish(nodes[0]) if len(nodes) == 1 else asyncio.gather(*map(finish, nodes)))
    finally:
        timer.cancel()
