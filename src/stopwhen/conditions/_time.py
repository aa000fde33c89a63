"""The limit on time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic

from .. import _validate
from .._compat import Message
from .._policy._builtin import BuiltIn
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done
from .._policy._traits import Traits


class TimeoutTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop after `timeout_seconds`. The clock starts at the first check after construction or reset.

    Under `supervise`, `stop_when` or an integration, the deadline cuts what is in flight. A plain AutoGen team stops
    after the turn.
    """

    mid_turn = True

    _start_time: float | None = None
    #: The seconds that the run had taken before it was paused.
    __earlier = 0.0
    #: The deadline for which the run has been asked to check again.
    __alarm: float | None = None
    __clock: Callable[[], float] | None = None

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = _validate.limit("timeout_seconds", timeout_seconds)

    @property
    def traits(self) -> Traits:
        return Traits(cuts=True, outlasts_reset=not self._timeout_seconds)

    def check(self, messages: Sequence[Message]) -> Answer:
        now = (self.__clock or monotonic)()
        if self._start_time is None:
            self._start_time = now - self.__earlier
        deadline = self._start_time + float(self._timeout_seconds)
        if now >= deadline:
            reason = f"Timeout of {self._timeout_seconds} seconds reached"
            return Reason(reason, limit=self._timeout_seconds, observed=now - self._start_time)
        if deadline != self.__alarm:
            self.__alarm = deadline
            self.check_again(after=deadline - now)
        return None

    def reset(self) -> Done:
        self._start_time, self.__earlier, self.__alarm = None, 0.0, None

    def progress(self) -> Progress:
        return replace(super().progress(), used=self.__elapsed(), limit=self._timeout_seconds, unit="seconds")

    def save_state(self) -> dict[str, float]:
        """Give the seconds so far, and no instant: another process has another clock."""
        return {"seconds": round(self.__elapsed(), 6)}

    def load_state(self, state: dict[str, float]) -> None:
        self._start_time, self.__earlier = None, float(state["seconds"])

    def use_clock(self, clock: Callable[[], float]) -> None:
        """Read the time from `clock`, as a replay does from the dates of its messages."""
        self.__clock = clock

    def __elapsed(self) -> float:
        return self.__earlier if self._start_time is None else (self.__clock or monotonic)() - self._start_time
