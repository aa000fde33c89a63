from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from .._compat import inside_a_team
from .._policy._builtin import BuiltIn
from .._warn import warn


class NeedsARun(BuiltIn):
    """A condition with a part that only a run can enforce."""

    _stopwhen_shared: ClassVar[tuple[str, ...]] = ("_stopwhen_warned",)

    @cached_property
    def _stopwhen_warned(self) -> set[str]:
        """Shared with copies, because each run of an integration has its own."""
        return set()

    def _stopwhen_copied(self, original: Any) -> None:
        super()._stopwhen_copied(original)
        self._stopwhen_warned = original._stopwhen_warned

    def _stopwhen_warn_once(self, topic: str, text: str) -> None:
        if topic not in self._stopwhen_warned:
            self._stopwhen_warned.add(topic)
            warn(f"{self!r:.200} {text}")

    def _stopwhen_is_in_a_plain_team(self, consequence: str) -> bool:
        if self._stopwhen.in_run or not inside_a_team():
            return False
        self._stopwhen_warn_once("team", f"is asked only between replies here, so {consequence}. Use supervise(team).")
        return True


class Cap(NeedsARun):
    """A limit that may be `hard`."""

    _stopwhen_stored_as: ClassVar[Mapping[str, str | None]] = {"hard": "_stopwhen_hard"}
    #: Why a hard cap has ended the run, which may be short of its limit. The run says so, and the rule then fires.
    _stopwhen_no_room = ""

    def _stopwhen_clear(self) -> None:
        super()._stopwhen_clear()
        vars(self).pop("_stopwhen_no_room", None)

    def _stopwhen_require_a_run(self) -> None:
        self._stopwhen_is_in_a_plain_team("it acts after the turn that passes it")
