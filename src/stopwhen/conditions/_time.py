from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from .. import _validate
from .._compat import Message
from .._policy._builtin import BuiltIn, fired
from .._policy._record import StopRecord


@dataclass
class _Elapsed:
    seconds: float = 0


class TimeoutTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop after `timeout_seconds`. The clock starts at the first check after construction or reset."""

    mid_turn = _stopwhen_cuts = True
    _stopwhen_state: _Elapsed
    #: Ties the state to this process's clock.
    _start_time: float | None = None
    _stopwhen_clock: Callable[[], float] | None = None

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = _validate.limit("timeout_seconds", timeout_seconds)

    @property
    def _stopwhen_outlasts_reset(self) -> bool:
        return not self._timeout_seconds

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        now = (self._stopwhen_clock or monotonic)()
        if self._start_time is None:
            self._start_time = now - self._stopwhen_state.seconds
        elapsed = self._stopwhen_state.seconds = now - self._start_time
        if elapsed < self._timeout_seconds:
            state = self._stopwhen
            if state.waker is not None and state.waking_for != self._timeout_seconds:
                state.waking_for = self._timeout_seconds
                state.waker(float(self._timeout_seconds) - elapsed)
            return None
        reason = f"Timeout of {self._timeout_seconds} seconds reached"
        return fired(self, reason, limit=self._timeout_seconds, observed=elapsed)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        start = self._start_time
        elapsed = self._stopwhen_state.seconds if start is None else (self._stopwhen_clock or monotonic)() - start
        return elapsed, self._timeout_seconds, "seconds"

    def _stopwhen_state_now(self) -> _Elapsed:
        return _Elapsed(round(self._stopwhen_gauge()[0], 6))

    def _stopwhen_restore(self, state: _Elapsed) -> None:
        self._stopwhen_clear()
        self._stopwhen_state = state

    def _stopwhen_clear(self) -> None:
        super()._stopwhen_clear()
        self._start_time = self._stopwhen.waking_for = None
