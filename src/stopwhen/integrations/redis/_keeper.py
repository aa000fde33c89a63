"""Renew and release holds on time, even while the event loops of the runs are blocked or closed."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable
from typing import Any

from ..._run._bridge import shared_loop
from ._link import Link


def loop_for(link: Link) -> asyncio.AbstractEventLoop:
    """Give the event loop for a link's keeper: the shared one of depth -1, which runs no user's code.

    A client that cannot be cloned works only on its own loop, so its holds lapse if that loop stalls for 20 s.
    """
    return shared_loop(-1) if link.can_clone_client else asyncio.get_running_loop()


class Keeper:
    """A keeper starts `work` on `loop` at each monotonic time that `due` gives.

    While `due` gives None, no timer keeps the keeper alive.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, due: Callable[[], float | None], work: Callable[[], asyncio.Future[Any]]
    ) -> None:
        self.loop, self._due, self._work = loop, due, work
        self._timer: asyncio.TimerHandle | None = None
        self._is_woken = self._is_working = False

    def wake(self) -> None:
        """Have the keeper ask `due` again. This takes no lock, so any thread or finalizer may call it."""
        if not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._plan, context=contextvars.Context())

    def _plan(self) -> None:
        self._is_woken = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._is_working or (due := self._due()) is None:
            return
        if (delay := due - time.monotonic()) > 0:
            self._timer = self.loop.call_later(delay, self._plan)
        else:
            self._is_working = True
            self._work().add_done_callback(self._worked)

    def _worked(self, work: asyncio.Future[Any]) -> None:
        self._is_working = False
        if not work.cancelled():
            work.exception()  # what failed falls due again
            self._plan()
