"""Call a `notify`'s callback. Its error is logged, and ends nothing."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any

from ._nodes import Action


def notify(actions: Iterable[Action]) -> list[Coroutine[Any, Any, None]]:
    """Call the callbacks that are due. Gives what is left of the asynchronous ones."""
    pending = []
    for action in actions:
        for record in action.take() if action.text is None and action.due else ():
            try:
                result = action.condition._callback(record)  # type: ignore[attr-defined]
            except Exception:
                _log()
            else:
                pending += [_finish(result)] if inspect.isawaitable(result) else []
    return pending


async def _finish(result: Awaitable[object]) -> None:
    try:
        await result
    except Exception:
        _log()


def _log() -> None:
    logging.getLogger("stopwhen").exception("The callback of a notify() has failed. The run goes on.")
