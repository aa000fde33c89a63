"""Tell a parent agent that the run in its tool was stopped, where the tool would give it nothing."""

from __future__ import annotations

import weakref
from typing import Any

import agents

from ..._policy._record import StopRecord
from ..._run._responses import stopped_subagent
from ._internals import Step, wrap_once

#: The stops, by their tool call's tracing span. The SDK opens that with tracing off too, and under a plain `Runner`.
_stops: weakref.WeakKeyDictionary[agents.Span[Any], StopRecord] = weakref.WeakKeyDictionary()


def tracing_span_of_tool() -> agents.Span[Any] | None:
    """Give the tracing span of the function tool that the running code is in, or None."""
    span = agents.get_current_span()
    return span if span is not None and span.span_data.type == "function" else None


def note_stop(span: agents.Span[Any] | None, stop: StopRecord | None) -> None:
    """Remember that a run was stopped in the tool call with that span, so that its result can say so."""
    if span is not None and stop is not None:
        _stops[span] = stop
        wrap_once(agents.ItemHelpers, "tool_call_output_item", _explaining)


def explained(result: object) -> object:
    """Give a tool's result, or the stop's reason if that is the missing output of a run in this tool call."""
    if not _stops or (span := tracing_span_of_tool()) is None or (stop := _stops.get(span)) is None:
        return result
    if result is not None and not (isinstance(result, str) and result in ("", "None")):
        return result
    span.set_error({"message": "The agent was stopped", "data": None})
    return stopped_subagent(stop.reason)


def _explaining(make_item: Step) -> Step:
    def explaining(tool_call: Any, output: Any, **options: Any) -> Any:
        return make_item(tool_call, output if options.get("output_json_schema") else explained(output), **options)

    return explaining
