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

    mid_turn = True
    _kept_in_copies = ("_copies", "_original")
    _setted = False  # AutoGen's name, which subclasses use
    _after_turn = False
    _copies: "WeakValueDictionary[int, ExternalTermination] | None" = None
    _original: "ExternalTermination | None" = None

    def __init__(self) -> None:
        pass

    def set(self, *, after_turn: bool = False) -> None:
        """Ask for a stop. A run that can be cut in mid-turn stops at once, unless `after_turn` is true."""
        with _lock:
            for button in self._family():
                # A gentler request never softens an urgent one.
                button._after_turn = after_turn and (button._after_turn or not button._setted)
                button._setted = True
                if not after_turn:
                    button.check_again()

    def set_termination(self) -> None:
        """An alias of `set()`."""
        self.set()

    def clear(self) -> None:
        """Withdraw a request that has not been honoured yet."""
        with _lock:
            for button in self._family():
                button._clear()

    def _family(self) -> "list[ExternalTermination]":
        return [self, *(self._copies or {}).values()]

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        if not self._setted or (self._after_turn and self._stopwhen.within_turn):
            return None
        return self._stop("External termination requested")

    def _clear(self) -> None:
        self._setted = self._after_turn = False

    def _copy_from(self, original: "ExternalTermination") -> None:
        self._copies, self._original = None, original
        with _lock:
            ancestor: ExternalTermination | None = original
            while ancestor is not None:
                if ancestor._copies is None:
                    ancestor._copies = WeakValueDictionary()
                ancestor._copies[id(self)] = self
                ancestor = ancestor._original

    # Only copies run in an integration, so they take over the original's part: honour a waiting request, and use it up.
    def _begin_run(self, *, is_copy: bool) -> None:
        with _lock:
            if is_copy and self._original is not None and self._original._setted:
                self._after_turn, self._setted = self._original._after_turn, True

    async def _end_run(self, *, is_copy: bool) -> None:
        if is_copy and self._original is not None and self._setted:
            self._original._clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._kept_in_copies}
