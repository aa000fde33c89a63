import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .. import _validate
from .._compat import Message
from .._policy._builtin import BuiltIn, fired
from .._policy._record import StopRecord
from ._cap import Cap
from ._tool_results import ToolResults


@dataclass
class _Calls:
    count: int = 0
    results: ToolResults = field(default_factory=ToolResults)


class _ToolCondition(BuiltIn):
    mid_turn = True
    _stopwhen_fires_unprompted = False
    _stopwhen_state: _Calls


class FunctionCallTermination(_ToolCondition, module="stopwhen.conditions"):
    """Stop when the tool `function_name` has been executed. With `successful_only`, a failed call is ignored."""

    _successful_only = False

    def __init__(self, function_name: str, *, successful_only: bool = False) -> None:
        self._function_name = _validate.text("function_name", function_name)
        self._successful_only = _validate.flag("successful_only", successful_only)

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        calls = self._stopwhen_state
        for result in calls.results.of(messages):
            if result.name == self._function_name and result.has_run and not (self._successful_only and result.failed):
                reason = f"Function '{self._function_name}' was executed."
                return fired(self, reason, observed=result.name, source=result.source)
        return None


class MaxToolCallTermination(_ToolCondition, Cap, module="stopwhen.conditions"):
    """Stop once `max_calls` tool calls have run, counting all tools or only those in `tools`.

    If it is `hard`, parallel calls past the limit are not run.
    """

    #: The state of the run in which it has refused a call.
    _stopwhen_refused_in: _Calls | None = None

    def __init__(self, max_calls: int, tools: str | Iterable[str] | None = None, *, hard: bool = False) -> None:
        self._max_calls = _validate.count("max_calls", max_calls)
        self._tools = _validate.optional_names("tools", tools)
        self._stopwhen_hard = _validate.flag("hard", hard)

    def _stopwhen_counts(self, tool: str | None) -> bool:
        return self._tools is None or tool in self._tools

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        if self._stopwhen_hard:
            self._stopwhen_require_a_run()
        calls = self._stopwhen_state
        results = calls.results.of(messages)
        calls.count += sum(result.has_run and self._stopwhen_counts(result.name) for result in results)
        # A call that was let in may go uncounted, as when its result ends with a sub-agent's `NOT_RUN`.
        # One that is still open, as at a pause, has yet to run.
        has_refused = bool(results) and self._stopwhen_refused_in is calls and not calls.results.open
        if calls.count < self._max_calls and not (has_refused or self._stopwhen_no_room):
            return None
        which = "" if self._tools is None else f" for {', '.join(map(repr, self._tools))}"
        reason = (
            f"Maximum number of tool calls {self._max_calls} reached{which}, current tool call count: {calls.count}"
        )
        reason += self._stopwhen_no_room and f". {self._stopwhen_no_room}"
        return fired(self, reason, limit=self._max_calls, observed=calls.count)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        return self._stopwhen_state.count, self._max_calls, "tool calls"


class ToolErrorTermination(_ToolCondition, module="stopwhen.conditions"):
    """Stop when the last `max_consecutive` tool calls have all failed, counting all tools or only those in `tools`.

    One success among a response's parallel calls ends the row. A result in which `error_pattern` is found has failed.
    """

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

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        calls, pattern, stop = self._stopwhen_state, self._error_pattern, None
        for message in messages:
            results = [each for each in calls.results.of([message]) if each.has_run]
            results = [each for each in results if self._tools is None or each.name in self._tools]
            failed = all(result.failed or (pattern and re.search(pattern, result.content)) for result in results)
            calls.count = calls.count + len(results) if failed else 0
            if stop is None and results and calls.count >= self._max_consecutive:
                last = results[-1]
                reason = f"{calls.count} consecutive tool errors, the last from '{last.name}'"
                stop = fired(
                    self, reason, limit=self._max_consecutive, observed=calls.count, tool=last.name, error=last.content
                )
        return stop

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        return self._stopwhen_state.count, self._max_consecutive, "errors in a row"


def _with_inline_flags(regex: re.Pattern[str]) -> str:
    """So that one string holds all of it, in a repr and a config."""
    given = regex.flags & ~re.compile(regex.pattern).flags
    letters = "".join(letter for letter in "aimsx" if given & re.RegexFlag[letter.upper()])
    return f"(?{letters}){regex.pattern}" if letters else regex.pattern
