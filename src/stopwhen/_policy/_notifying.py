"""Call a `notify`'s callback. Its error is logged, and ends nothing."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any

from ._node import Node


def notify(actions: Iterable[Node]) -> list[Coroutine[Any, Any, None]]:
    """Call the callbacks that are due. Gives what is left of the asynchronous ones."""
    pending = []
    for action in actions:
        callback = action.traits.callback
        if callback is None:
            continue
        for record in action.take_due():
            try:
                result = callback(record)
            except Exception:
                _log()
            else:
                if inspect.isawaitable(result):
                    pending.append(_finish(result))
    return pending


async def _finish(result: Awaitable[object]) -> None:
    try:
        await result
    except Exception:
        _log()


def _log() -> None:
    logging.getLogger("stopwhen").exception("The callback of a notify() has failed. The run goes on.")
