from collections.abc import Sequence
from dataclasses import dataclass

from .._compat import Message
from .._policy._builtin import BuiltIn, fired, in_state
from .._policy._record import StopRecord
from .._policy._state import family_lock, originals_of, with_copies


@dataclass
class _Press:
    pressed: bool = False
    after_turn: bool = False


class ExternalTermination(BuiltIn, module="stopwhen.conditions"):
    """A stop button. `set()` and `clear()` are safe from any thread.

    A `fresh()` copy starts unset. Later calls of `set()` and `clear()` on the original reach its copies too.
    """

    mid_turn = _stopwhen_cuts = _stopwhen_is_asked_anew = True
    _stopwhen_state: _Press
    _setted = in_state("pressed")

    def __init__(self) -> None:
        pass

    def set(self, *, after_turn: bool = False) -> None:
        """Ask for a stop. A run that can be cut in mid-turn stops at once, unless `after_turn` is true."""
        with family_lock:
            for button in with_copies(self):
                earlier = button._stopwhen_state
                # A gentler request never softens an urgent one.
                button._stopwhen_state = _Press(True, after_turn and (earlier.after_turn or not earlier.pressed))
                if not after_turn and (waker := button._stopwhen.waker) is not None:
                    waker(0)

    def set_termination(self) -> None:
        """An alias of `set()`."""
        self.set()

    def clear(self) -> None:
        """Withdraw a request that has not been honoured yet."""
        with family_lock:
            for button in with_copies(self):
                button._stopwhen_clear()

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        press = self._stopwhen_state
        if not press.pressed or (press.after_turn and self._stopwhen.within_turn):
            return None
        return fired(self, "External termination requested")

    # Only copies run in an integration, so they take over the original's part: honour a waiting request, and use it up.
    def _stopwhen_begin(self, *, is_copy: bool) -> None:
        with family_lock:
            for original in originals_of(self)[-1:]:
                if is_copy and original._stopwhen_state.pressed:
                    self._stopwhen_state = _Press(True, original._stopwhen_state.after_turn)

    async def _stopwhen_end(self, *, is_copy: bool) -> None:
        for original in originals_of(self)[-1:]:
            if is_copy and self._stopwhen_state.pressed:
                original._stopwhen_clear()
