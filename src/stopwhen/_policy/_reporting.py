"""Tell whoever is on call of a stop, a nudge or a wrap-up: one line in the log, and an event in the trace."""

from __future__ import annotations

import logging
import sys
from contextlib import AbstractContextManager
from typing import Any, Literal

from .._compat import RequestUsage
from .._context import Variable, new_variable
from .._plain import one_line
from ._handles import entered
from ._record import StopRecord

_logger = logging.getLogger("stopwhen")
_HEADS = {"stop": "Stopped", "nudge": "Nudging", "wrap_up": "Wrapping up"}
_LONGEST_VALUE = 200

_is_inside_a_condition: Variable[bool] = new_variable("stopwhen_is_inside_a_condition", default=False)


def as_a_part() -> AbstractContextManager[None]:
    """Keep a condition that fires in this block out of the log. It is part of another, which decides."""
    return _is_inside_a_condition.holding(True)


def report_direct_stop(record: StopRecord) -> None:
    """Report the stop of a policy that is awaited directly, as by a plain AutoGen team."""
    if not _is_inside_a_condition.get():
        report("stop", record)
        for handle in entered.get():
            handle.list_stop(record)


def current_span() -> Any:
    """Give the current OpenTelemetry span, or None unless the program itself uses that and is recording."""
    get_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = get_span and get_span()
    return span if span is not None and span.is_recording() else None


def report(
    event: Literal["stop", "nudge", "wrap_up"], record: StopRecord, usage: RequestUsage | None = None, span: Any = None
) -> None:
    """Log the event, and add it to `span`, in which the run began. A deadline fires where another is current."""
    span = span if span is not None and span.is_recording() else current_span()
    if span is None and not _logger.isEnabledFor(logging.INFO):
        return
    first = record.firings[0].to_dict() if record.firings else {}
    fields = {
        "event": event,
        "reason": one_line(record.reason),
        "condition": one_line(record.source, _LONGEST_VALUE),
        "limit": _scalar(first.get("limit")),
        "observed": _scalar(first.get("observed")),
        "wrapped_up": record.wrapped_up,
        "input_tokens": usage and usage.prompt_tokens,
        "output_tokens": usage and usage.completion_tokens,
    }
    extra = {f"stopwhen_{name}": value for name, value in fields.items()}
    _logger.info("%s: %s", _HEADS[event], fields["reason"], extra=extra)
    if span is not None:
        span.add_event(
            f"stopwhen.{event}", {f"stopwhen.{k}": v for k, v in fields.items() if v is not None and k != "event"}
        )


def _scalar(value: object) -> object:
    return value if isinstance(value, int | float | None) else one_line(str(value), _LONGEST_VALUE)
