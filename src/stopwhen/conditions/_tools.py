from collections.abc import Iterable, Sequence
from functools import cached_property

from .. import _validate
from ..base import StopRecord
from ..base._builtin import BuiltIn
from ..messages import Message
from ._tool_results import ToolResults


class _ToolCondition(BuiltIn):
    mid_turn = True
    _fires_without_messages = False
    _calls = 0

    @cached_property
    def _results(self) -> ToolResults:
        return ToolResults()

    def _clear(self) -> None:
        self._calls = 0
        self.__dict__.pop("_results", None)


class FunctionCallTermination(_ToolCondition, module=__package__):
    """Stop when the tool `function_name` has been executed. With `successful_only`, a failed call is ignored."""

    _successful_only = False

    def __init__(self, function_name: str, *, successful_only: bool = False) -> None:
        self._function_name = _validate.text("function_name", function_name)
        self._successful_only = _validate.flag("successful_only", successful_only)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        for result in self._results.of(messages):
            if result.name == self._function_name and not (self._successful_only and result.failed):
                reason = f"Function '{self._function_name}' was executed."
                return self._stop(reason, observed=result.name, source=result.source)
        return None


class MaxToolCallTermination(_ToolCondition, module=__package__):
    """Stop once `max_calls` tool calls have run, counting all tools or only those in `tools`."""

    def __init__(self, max_calls: int, tools: str | Iterable[str] | None = None) -> None:
        self._max_calls = _validate.count("max_calls", max_calls)
        self._tools = _validate.optional_names("tools", tools)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        self._calls += sum(self._tools is None or result.name in self._tools for result in self._results.of(messages))
        if self._calls < self._max_calls:
            return None
        which = "" if self._tools is None else f" for {', '.join(map(repr, self._tools))}"
        reason = (
            f"Maximum number of tool calls {self._max_calls} reached{which}, current tool call count: {self._calls}"
        )
        return self._stop(reason, limit=self._max_calls, observed=self._calls)

    def _gauge(self) -> tuple[float, float, str]:
        return self._calls, self._max_calls, "tool calls"


class ToolErrorTermination(_ToolCondition, module=__package__):
    """Stop when the last `max_consecutive` tool calls have all failed, counting all tools or only those in `tools`."""

    def __init__(self, max_consecutive: int, tools: str | Iterable[str] | None = None) -> None:
        self._max_consecutive = _validate.count("max_consecutive", max_consecutive)
        self._tools = _validate.optional_names("tools", tools)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        stop = None
        for result in self._results.of(messages):
            if self._tools is not None and result.name not in self._tools:
                continue
            self._calls = self._calls + 1 if result.failed else 0
            if stop is None and self._calls >= self._max_consecutive:
                reason = f"{self._calls} consecutive tool errors, the last from '{result.name}'"
                stop = self._stop(
                    reason, limit=self._max_consecutive, observed=self._calls, tool=result.name, error=result.content
                )
        return stop

    def _gauge(self) -> tuple[float, float, str]:
        return self._calls, self._max_consecutive, "errors in a row"
