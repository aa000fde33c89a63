"""The stop button."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from .._compat import Message
from .._policy._builtin import BuiltIn
from .._policy._record import Answer, Reason
from .._policy._reset import Done
from .._policy._state import family_lock, state_of, users_own, with_copies
from .._policy._traits import Traits

#: How long a press waits for a run to start. It covers a click that overtakes its own request, and no later message.
PRESS_WAITS_SECONDS = 2.0


class ExternalTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when `set()` is called, as by a stop button. `set()` and `clear()` are safe from any thread.

    A press from inside a run, as by a tool, stops that run alone. Any other stops every run in progress under this
    button or a copy of it, and one that starts within two seconds. An AutoGen team's next run is stopped however late.
    """

    mid_turn = True
    traits = Traits(cuts=True, is_asked_anew=True, follows_runs=True)

    _setted = False
    __after_turn = False
    #: When it was pressed from outside any run, while that press may still stop a run that starts.
    __pressed_at: float | None = None
    #: Whether the press came after a subclass's asynchronous `reset()` was called, and before that had run.
    __came_after_reset = False

    def __init__(self) -> None:
        pass

    def set(self, *, after_turn: bool = False) -> None:
        """Ask for a stop. A run that can be cut in mid-turn stops at once, unless `after_turn` is true."""
        with family_lock:
            own = self.__in_the_callers_run()
            for button in own or with_copies(self):
                button.__press(after_turn, None if own else monotonic())

    def set_termination(self) -> None:
        """Ask for a stop, as `set()` does."""
        self.set()

    def clear(self) -> None:
        """Withdraw a request that has not been honoured yet."""
        with family_lock:
            for button in self.__in_the_callers_run() or with_copies(self):
                button.__release()

    def check(self, messages: Sequence[Message]) -> Answer:
        if not self._setted or (self.__after_turn and self.is_within_turn):
            return None
        with family_lock:
            original = users_own(self)
            original.__pressed_at = None  # the press is used up
            if original is not self and state_of(original).claim is None:
                original.__release()
        return Reason("External termination requested")

    def reset(self) -> Done:
        if not (self.__came_after_reset and state_of(self).resets):
            self.__release()
        self.__came_after_reset = False

    def start_run(self) -> None:
        """Take over a press that is waiting on the user's own button, if this is a run's copy of it."""
        with family_lock:
            original, claim = users_own(self), state_of(self).claim
            if original is self or original.__pressed_at is None:
                return
            waits_for_ever = claim is not None and claim.is_team and state_of(original).claim is None
            if waits_for_ever or monotonic() - original.__pressed_at <= PRESS_WAITS_SECONDS:
                self.__press(original.__after_turn, None)

    async def end_run(self) -> None:
        pass

    def __in_the_callers_run(self) -> list[ExternalTermination]:
        claims = ((button, state_of(button).claim) for button in with_copies(self))
        return [button for button, claim in claims if claim is not None and claim.is_current()]

    def __press(self, after_turn: bool, pressed_at: float | None) -> None:
        self.__after_turn = after_turn and (self.__after_turn or not self._setted)  # it never softens an urgent one
        self._setted, self.__pressed_at, self.__came_after_reset = True, pressed_at, bool(state_of(self).resets)
        if not after_turn and (waker := state_of(self).waker) is not None:
            waker(0)

    def __release(self) -> None:
        self._setted, self.__after_turn, self.__pressed_at = False, False, None
