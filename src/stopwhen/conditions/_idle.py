from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from .. import _validate
from .._compat import Message, UserInputRequestedEvent
from .._kinds import IS_CHAT
from .._policy._builtin import fired
from .._policy._chunks import Listener
from .._policy._record import StopRecord
from ._cap import NeedsARun


@dataclass
class _Quiet:
    since: float | None = None
    #: The longest time in which nothing has happened.
    longest: float = 0
    #: The agents that have asked a person, and how many other such waits there are.
    asking: set[str] = field(default_factory=set)
    waits: int = 0


class IdleTermination(NeedsARun, module="stopwhen.conditions"):
    """Stop when there has been no chunk, message or tool result for `seconds`. A wait for a person does not count."""

    mid_turn = _stopwhen_cuts = _stopwhen_listens = _stopwhen_is_asked_anew = True
    _stopwhen_state: _Quiet

    def __init__(self, seconds: float) -> None:
        self._seconds = _validate.limit("seconds", seconds)

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        if self._stopwhen_is_in_a_plain_team("it cannot tell a busy turn from a hung one, and never fires"):
            return None
        quiet, state = self._stopwhen_state, self._stopwhen
        if quiet.since is None:
            quiet.since = monotonic()
        if messages:
            self._stopwhen_stir(0)
            _note_who_waits(quiet.asking, messages)
        seconds = self._stopwhen_gauge()[0]
        if (longest := max(seconds, quiet.longest)) >= self._seconds:
            return fired(self, f"Nothing happened for {self._seconds} seconds", limit=self._seconds, observed=longest)
        if state.waker is not None and state.waking_for is None:
            state.waking_for = self._seconds
            state.waker(float(self._seconds) - seconds)
        return None

    def _stopwhen_stir(self, waits: int) -> None:
        quiet = self._stopwhen_state
        quiet.longest = max(quiet.longest, self._stopwhen_gauge()[0])  # a blocked run hears no alarm
        quiet.since = None if quiet.since is None else monotonic()
        quiet.waits += waits

    def _stopwhen_listen(self, source: str) -> Listener:
        return lambda kind, text: self._stopwhen_stir(0)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        quiet = self._stopwhen_state
        if quiet.since is None or quiet.asking or quiet.waits > 0:
            return 0, self._seconds, "idle seconds"
        return monotonic() - quiet.since, self._seconds, "idle seconds"

    def _stopwhen_clear(self) -> None:
        super()._stopwhen_clear()
        self._stopwhen.waking_for = None


def _note_who_waits(asking: set[str], messages: Iterable[Message]) -> None:
    for message in messages:
        if type(message) is UserInputRequestedEvent:
            asking.add(message.source)
        elif asking and IS_CHAT[type(message)]:
            asking.discard(message.source)
