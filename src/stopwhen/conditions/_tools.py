"""Conditions on the tools that have run."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from .. import _validate
from .._compat import Message
from .._policy._builtin import BuiltIn
from .._policy._copy import rehearsing
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done
from .._policy._state import state_of, warn_once
from .._policy._traits import Traits
from ._cap import Cap
from ._tool_results import ToolResults

#: Stands in the place of the fingerprint of an open call that has been counted.
_COUNTED = 1
_WHY_PASSED = (
    "Only supervise(team) or a framework's integration can refuse a call, and only of a tool that runs here. "
    "Use one of those, turn parallel tool calls off, or pass hard=False."
)


class FunctionCallTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when the tool `function_name` has been executed. With `successful_only`, a failed call is ignored."""

    mid_turn = True
    traits = Traits(needs_messages=True)
    _successful_only = False

    def __init__(self, function_name: str, *, successful_only: bool = False) -> None:
        self._function_name = _validate.text("function_name", function_name)
        self._successful_only = _validate.flag("successful_only", successful_only)
        self.__results = ToolResults()

    def check(self, messages: Sequence[Message]) -> Answer:
        for result in self.__results.of(messages):
            if result.name == self._function_name and result.has_run and not (self._successful_only and result.failed):
                reason = f"Function '{self._function_name}' was executed."
                return Reason(reason, observed=result.name, source=result.source)
        return None

    def reset(self) -> Done:
        self.__results = ToolResults()

    def save_state(self) -> dict[str, Any]:
        return {"count": 0, "results": self.__results.as_json()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.__results = ToolResults.from_json(state["results"])


class MaxToolCallTermination(Cap, module="stopwhen.conditions"):
    """Stop once `max_calls` tool calls have run, counting all tools or only those in `tools`.

    Under `supervise` or an integration, parallel calls past the limit are not run, unless `hard=False`.
    """

    #: Whether the run has refused a call for lack of room. The run sets it.
    has_refused = False

    def __init__(self, max_calls: int, tools: str | Iterable[str] | None = None, *, hard: bool = True) -> None:
        self._max_calls = _validate.count("max_calls", max_calls)
        self._tools = _validate.optional_names("tools", tools)
        self._hard = _validate.flag("hard", hard)
        self.__count, self.__results = 0, ToolResults()

    @property
    def traits(self) -> Traits:
        return Traits(needs_messages=True, is_hard=self._hard)

    def check(self, messages: Sequence[Message]) -> Answer:
        results = self.__results.of(messages)
        uncounted = (result for result in results if result.call != _COUNTED)
        self.__count += sum(result.has_run and self.counts_tool(result.name) for result in uncounted)
        # A call that was let in may go uncounted, as when its result ends with a sub-agent's `NOT_RUN`.
        # One of the latest response that is still open, as at a pause, has yet to run.
        is_full = self.has_refused and bool(results) and self.__results.open.keys().isdisjoint(self.__results.latest)
        if self.__count < self._max_calls and not (is_full or self.no_room):
            return None
        outputs = sum("output" in getattr(message, "metadata", ()) for message in messages)  # a typed answer's call
        if self._hard and self.__count - outputs > self._max_calls and self.__stops_a_run_alone():
            warn_once(self, "passed", f"{self!r:.200} was passed, by {self.__count} calls. {_WHY_PASSED}")
        which = "" if self._tools is None else f" for {', '.join(map(repr, self._tools))}"
        reason = (
            f"Maximum number of tool calls {self._max_calls} reached{which}, current tool call count: {self.__count}"
        )
        return Reason(self.with_no_room(reason), limit=self._max_calls, observed=self.__count)

    def count_unanswered(self, calls: Iterable[tuple[str, str]]) -> None:
        """Count calls now, by their source and id, because their results may never be seen."""
        waiting = self.__results.open
        for key in (f"{source} {call_id}" for source, call_id in calls):
            if key in waiting and waiting[key][1] != _COUNTED:
                self.__count += self.counts_tool(waiting[key][0])
                waiting[key] = waiting[key][0], _COUNTED

    def __stops_a_run_alone(self) -> bool:
        claim = state_of(self).claim
        return claim is not None and claim.is_decisive(self) and not rehearsing.get()

    def counts_tool(self, name: str | None) -> bool:
        return self._tools is None or name in self._tools

    def reset(self) -> Done:
        self.__count, self.__results = 0, ToolResults()
        self.no_room, self.has_refused = "", False

    def progress(self) -> Progress:
        return replace(super().progress(), used=self.__count, limit=self._max_calls, unit="tool calls")

    def save_state(self) -> dict[str, Any]:
        return {"count": self.__count, "results": self.__results.as_json()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.__count, self.__results = state["count"], ToolResults.from_json(state["results"])


class ToolErrorTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop when the last `max_consecutive` tool calls have all failed, counting all tools or only those in `tools`.

    One success among a response's parallel calls ends the row. A result in which `error_pattern` is found has failed.
    """

    mid_turn = True
    traits = Traits(needs_messages=True)
    _error_pattern: str | None = None

    def __init__(
        self,
        max_consecutive: int,
        tools: str | Iterable[str] | None = None,
        *,
        error_pattern: str | re.Pattern[str] | None = None,
    ) -> None:
        self._max_consecutive = _validate.count("max_consecutive", max_consecutive)
        self._tools = _validate.optional_names("tools", tools)
        if error_pattern is not None:
            self._error_pattern = _with_inline_flags(_validate.regex("error_pattern", error_pattern))
        self.__in_a_row, self.__results = 0, ToolResults()

    def check(self, messages: Sequence[Message]) -> Answer:
        pattern, reason = self._error_pattern, None
        for message in messages:
            results = [each for each in self.__results.of([message]) if each.has_run]
            results = [each for each in results if self._tools is None or each.name in self._tools]
            failed = all(result.failed or (pattern and re.search(pattern, result.content)) for result in results)
            count = self.__in_a_row = self.__in_a_row + len(results) if failed else 0
            if reason is None and results and count >= self._max_consecutive:
                last = results[-1]
                text = f"{count} consecutive tool errors, the last from '{last.name}'"
                reason = Reason(text, limit=self._max_consecutive, observed=count, tool=last.name, error=last.content)
        return reason

    def reset(self) -> Done:
        self.__in_a_row, self.__results = 0, ToolResults()

    def progress(self) -> Progress:
        return replace(super().progress(), used=self.__in_a_row, limit=self._max_consecutive, unit="errors in a row")

    def save_state(self) -> dict[str, Any]:
        return {"count": self.__in_a_row, "results": self.__results.as_json()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.__in_a_row, self.__results = state["count"], ToolResults.from_json(state["results"])


def _with_inline_flags(regex: re.Pattern[str]) -> str:
    """Write a pattern with its flags inside it, so that one string holds all of it in a repr and a config."""
    start = re.match(r"(?:\(\?[a-z]+\))+", regex.pattern)
    inline = start[0] if start else ""
    letters = "".join(one for one in "aimsx" if regex.flags & re.RegexFlag[one.upper()] and one not in inline)
    return f"(?{letters}){regex.pattern}" if letters else regex.pattern
