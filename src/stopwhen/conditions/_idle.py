"""The limit on silence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

from .. import _validate
from .._compat import Message, UserInputRequestedEvent, inside_a_team
from .._kinds import IS_CHAT
from .._policy._builtin import BuiltIn
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done
from .._policy._state import state_of
from .._policy._traits import Traits


class IdleTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when there has been no chunk, message or tool result for `seconds`.

    A wait for a person does not count. A plain AutoGen team asks only between replies, so there the condition never
    fires: use `supervise(team)`.
    """

    mid_turn = True
    traits = Traits(cuts=True, is_asked_anew=True, watches_activity=True)

    __last_activity: float | None = None
    #: The longest silence so far. A run that is blocked hears no alarm, so a silence may be over before it is checked.
    __longest = 0.0
    #: The agents that have asked a person, and how many other such waits there are.
    __asking: frozenset[str] = frozenset()
    __waits = 0
    #: When the run will next check of its own accord.
    __alarm = -math.inf

    def __init__(self, seconds: float) -> None:
        self._seconds = _validate.limit("seconds", seconds)

    def check(self, messages: Sequence[Message]) -> Answer:
        if not state_of(self).in_run and inside_a_team():
            return None  # between replies, a busy turn looks like a hung one
        now = monotonic()
        if self.__last_activity is None:
            self.__last_activity = now
        if messages:
            self.note_activity()
        for message in messages:
            if type(message) is UserInputRequestedEvent:
                self.__asking |= {message.source}
            elif self.__asking and IS_CHAT[type(message)]:
                self.__asking -= {message.source}
        silence = self.__silence()
        if (longest := max(silence, self.__longest)) >= self._seconds:
            return Reason(f"Nothing happened for {self._seconds} seconds", limit=self._seconds, observed=longest)
        if now >= self.__alarm:
            self.__alarm = now + float(self._seconds) - silence
            self.check_again(after=float(self._seconds) - silence)
        return None

    def note_activity(self, waits: int = 0) -> None:
        """Start the silence anew. `waits` is 1 as a wait for a person begins, and -1 as it ends."""
        self.__longest = max(self.__longest, self.__silence())
        self.__last_activity = None if self.__last_activity is None else monotonic()
        self.__waits += waits

    def reset(self) -> Done:
        self.__last_activity, self.__longest, self.__alarm = None, 0.0, -math.inf
        self.__asking, self.__waits = frozenset(), 0

    def progress(self) -> Progress:
        return replace(super().progress(), used=self.__silence(), limit=self._seconds, unit="idle seconds")

    def __silence(self) -> float:
        if self.__last_activity is None or self.__asking or self.__waits > 0:
            return 0
        return monotonic() - self.__last_activity
