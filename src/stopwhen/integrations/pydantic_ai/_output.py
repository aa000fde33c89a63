"""Choose the output of a run that was stopped before it had one."""

from __future__ import annotations

from typing import Any

from pydantic_ai import RunContext

from ..._policy._record import StopRecord
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import NO_ANSWER, stopped_subagent
from . import _internals as internals


class Stopped(str):
    """The output of a text run that was stopped before its answer: a `str` that is false.

    It reads "I had to stop before I could finish." A run in another agent's tool gives one whatever its `output_type`,
    and there the text has the stop's reason, so that the tool can return it to that agent's model.
    """

    __module__ = "stopwhen.integrations.pydantic_ai"  # the path that pickles store
    __slots__ = ()

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Stopped({super().__repr__()})"


def default_output(run: DrivenRun, ctx: RunContext[Any], stop: StopRecord, *, is_in_a_tool: bool) -> object:
    """Give a stopped run's output, or the `Interrupted` to raise if its `output_type` has no value for that."""
    if is_in_a_tool:
        is_own = all(parent.last_stop is not stop for parent in run.parents.live())
        return Stopped(stopped_subagent(stop.reason) if is_own else stop.reason)
    if internals.may_output_str(ctx):
        return Stopped(NO_ANSWER)
    if internals.may_output_none(ctx):
        return None
    error = Interrupted(stop.reason)
    error.last_stop = stop
    return error
