"""Break off one HTTP call from any thread, whether its caller is waiting on an event loop or on a socket."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from types import TracebackType

from .._run._bridge import Loop
from .._run._interrupt import Interrupter, Interruptible


class Connection:
    """The caller's wait for one call, which `cut` ends by cancelling the task or shutting the socket down."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.was_cut = self._is_over = False
        self.lock = threading.RLock()
        self._interrupter = None if loop is None else Interrupter()
        self._wait: Interruptible | None = None
        self._hang_up: Callable[[], object] | None = None

    def cut(self) -> None:
        with self.lock:
            if not (self._is_over or self.was_cut):
                self.was_cut = True
                if self._interrupter is not None:
                    self._interrupter.interrupt()
                if self._hang_up is not None:
                    with contextlib.suppress(OSError, RuntimeError):  # the socket or the loop has closed
                        self._hang_up()

    def end(self) -> bool:
        """Let go of the socket, which may serve another call next. Gives True to the one caller that ends it."""
        with self.lock:
            was_over, self._is_over, self._hang_up = self._is_over, True, None
        return not was_over

    def use_socket(self, sock: socket.socket) -> None:
        """Have a cut shut that socket down, which wakes a blocked reader as `close` does not, and spares its pool."""
        self._hang_up_with(lambda: socket.socket.shutdown(sock, socket.SHUT_RDWR))  # not TLS's own
        if self.was_cut:
            raise ConnectionAbortedError

    def close_on_loop(self, close: Callable[[], object]) -> None:
        """Have a cut call `close`, if the stream's reader is busy with something else then."""
        if (loop := self.loop) is not None:
            self._hang_up_with(lambda: loop.call_soon_threadsafe(lambda: self._wait is None and close()))

    def _hang_up_with(self, hang_up: Callable[[], object]) -> None:
        with self.lock:
            self._hang_up = None if self._is_over else hang_up

    def begin_wait(self) -> None:
        """Have a cut cancel the running task, until `end_wait`."""
        if self._interrupter is not None:
            self._wait = self._interrupter.block().__enter__()

    def end_wait(self, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """Say whether `error` is the cancellation of a cut."""
        wait, self._wait = self._wait, None
        return wait is not None and wait.__exit__(None if error is None else type(error), error, traceback)
