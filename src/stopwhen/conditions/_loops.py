from collections.abc import Iterable, Sequence
from typing import Any

from .. import _validate
from .._compat import Message
from .._policy._builtin import BuiltIn, fired
from .._policy._record import StopRecord
from ._repetition import Repetition


class LoopTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop a run that has ceased to make progress.

    It takes `repeats` repeated actions close together, or as many steps in a row that bring nothing new. Calls of
    `ignore_tools`, such as one that polls, never count.
    """

    mid_turn = True
    _stopwhen_fires_unprompted = False
    _stopwhen_state: Repetition
    _ignore_tools: list[str] | None = None

    def __init__(self, repeats: int = 3, *, ignore_tools: str | Iterable[str] | None = None) -> None:
        self._repeats = _validate.count("repeats", repeats, least=2)
        self._ignore_tools = _validate.optional_names("ignore_tools", ignore_tools or None)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls._stopwhen_overrides & {"check", "__call__"}:
            owner = next(parent for parent in cls.__mro__ if "mid_turn" in vars(parent))
            cls.mid_turn &= owner is not LoopTermination  # its own code expects whole turns, unless it says otherwise

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        seen = self._stopwhen_state
        seen.see(messages, self._repeats, self._ignore_tools or ())
        if (count := seen.in_a_row) >= self._repeats:
            summary, repeated = f"no progress in {seen.stale_steps} steps", tuple(seen.parties.values())
        elif (count := len(seen.near_repeats)) >= self._repeats:
            summary = f"{count} of the last {len(seen.near)} steps were repeats"
            repeated = tuple(dict.fromkeys(seen.near_repeats))
        else:
            return None
        reason = f"Loop detected, {summary}: {'; '.join(repeated)}"
        return fired(self, reason, limit=self._repeats, observed=count, repeated=repeated)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        seen = self._stopwhen_state
        return max(seen.in_a_row, len(seen.near_repeats)), self._repeats, "repeats"
