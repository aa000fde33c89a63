import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from ..base import StopRecord
from ..base._builtin import BuiltIn
from ..messages import Message

# One lock for all buttons keeps them free to be copied and pickled. Reentrant, for signal handlers.
_lock = threading.RLock()


class ExternalTermination(BuiltIn, module=__package__):
    """A stop button. `set()` and `clear()` are safe from any thread.

    A `fresh()` copy starts unset. Later calls of `set()` and `clear()` on the original reach its copies too.
    """

    _kept_in_copies = ("_copies", "_original")
    _setted = False  # AutoGen's name, which subclasses use
    _copies: "WeakValueDictionary[int, ExternalTermination] | None" = None
    _original: "ExternalTermination | None" = None

    def __init__(self) -> None:
        pass

    def set(self) -> None:
        """Ask for a stop."""
        for button in self._family():
            button._setted = True

    def set_termination(self) -> None:
        """An alias of `set()`."""
        self.set()

    def clear(self) -> None:
        """Withdraw a request that has not been honoured yet."""
        for button in self._family():
            button._setted = False

    def _family(self) -> "list[ExternalTermination]":
        with _lock:
            return [self, *(self._copies or {}).values()]

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        return self._stop("External termination requested") if self._setted else None

    def _clear(self) -> None:
        self._setted = False

    def _copy_from(self, original: "ExternalTermination") -> None:
        self._setted, self._copies, self._original = False, None, original
        with _lock:
            ancestor: ExternalTermination | None = original
            while ancestor is not None:
                if ancestor._copies is None:
                    ancestor._copies = WeakValueDictionary()
                ancestor._copies[id(self)] = self
                ancestor = ancestor._original

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._kept_in_copies}
