"""The tool calls of one response: which may start, what they give, and how they are answered at a cut."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable
from typing import Any

from agents import AgentsException, FunctionTool, RunContextWrapper, RunItem, Tool, ToolApprovalItem

from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import NOT_RUN
from . import _internals as internals
from ._items import field, result_text
from ._subagents import tracing_span_of_tool
from ._turn import Outcome, ResponseTurn


class Stopped(AgentsException):
    """Ends a turn's tools, or the SDK's loop, which adds the history to its own exceptions. No caller ever gets it."""


class ToolCalls:
    """Runs the calls of one response under the policy, and reports their results."""

    def __init__(self, run: DrivenRun, turn: ResponseTurn) -> None:
        self._run, self.turn = run, turn
        #: By the id of each call in flight: a way to tell from its result whether it has failed.
        self._in_flight: dict[str, Callable[[object], bool]] = {}
        self._refused: set[str] = set()
        #: Set once the calls have led to a handoff or to the final output, after which a cut leaves the turn alone.
        self.are_over = False
        self._is_waiting_for_person = False

    async def admit(self, context: RunContextWrapper[Any], *, is_resumed: bool = False) -> None:
        """Give each call its place under the hard caps, and reject the others as a person would.

        Calls that cannot be rejected come first. If a handoff has no room even so, no call runs.
        """
        run, turn, handoff = self._run, self.turn, self.turn.handoff_call()
        if is_resumed:  # an inner agent that has paused goes on without `on_tool_start`
            turn.started = {call_id for call_id in turn.local if internals.has_begun(context, call_id)}
            self._in_flight = dict.fromkeys(turn.started, lambda result: False)
        if not run.may_run_tools():
            return
        computer = {key for key, call in turn.local.items() if field(call, "type") == "computer_call"}
        for call_id in sorted(turn.local, key=lambda key: key not in {*turn.started, *computer, handoff}):
            name = turn.name_of(call_id)
            if is_resumed and context.is_tool_approved(name, call_id) is False:
                continue  # a call that the person has rejected takes no place
            has_room = run.may_start_tool(name, turn.agent.name, call_id, is_resumed=is_resumed)
            if not (has_room or call_id in turn.started or call_id in computer):  # only a screenshot answers those
                self._refused.add(call_id)
                request = ToolApprovalItem(agent=turn.agent, raw_item=turn.local[call_id], tool_name=name)
                context.reject_tool(request, rejection_message=NOT_RUN)
        await self._report(key for key in turn.local if key in self._refused)

    async def start(self, context: RunContextWrapper[Any], tool: Tool, users_hook: Callable[[], Any]) -> None:
        """Let a call start, or raise `Stopped`.

        The SDK lets a response's function calls in together, so a button that one of them presses at once may not stop
        the others.
        """
        call_id = self._call_id(context, tool)
        if call_id in self._refused or not self._run.may_run_tools():
            raise Stopped
        await users_hook()
        if not self._run.may_run_tools():  # the hook may have taken a while
            raise Stopped
        self.turn.started.add(call_id)
        self._in_flight[call_id] = _failure_check(tool)
        self._note_wait()

    async def end(self, context: RunContextWrapper[Any], tool: Tool, result: object) -> None:
        """Note a call's result, and report it."""
        call_id = self._call_id(context, tool)
        if (has_failed := self._in_flight.pop(call_id, None)) is None:
            return
        self.turn.finished[call_id] = Outcome(result, has_failed(result), tool)
        self._note_wait()
        await self._report([call_id])
        self._note_handoff()

    async def run(self, step: internals.ToolsStep) -> Any:
        """Run the step and give its outcome, or None if a cut, a veto or a last call has ended it."""
        run, span = self._run, self._run.work(cuttable=True, is_tool=True)
        if not run.may_run_tools() or self.turn.handoff_call() in self._refused:
            return None
        span.is_spared = lambda: self.are_over
        self._note_handoff()
        self._note_wait()
        try:
            with span:
                outcome = await step.run()
        except (Interrupted, Stopped):
            if not (run.is_ending or self._refused):
                raise
            return None
        finally:
            self._in_flight.clear()
            self._note_wait(has_ended=True)
        return None if internals.is_pause(outcome) and not run.may_run_tools() else outcome

    async def answers(self, *, keep_results: bool) -> list[RunItem]:
        """Give an answer for each call of a turn that was cut, and show those to the policy."""
        await self._report([key for key in self.turn.local if key not in {*self.turn.finished, *self._refused}])
        return self.turn.answers(keep_results=keep_results)

    async def _report(self, call_ids: Iterable[str]) -> None:
        outcomes = [(call_id, self.turn.outcome(call_id)) for call_id in call_ids]
        for call_id, _ in outcomes:  # those of a resumed turn were asked for in an earlier run
            self._run.turns.expect(call_id, self.turn.name_of(call_id), self.turn.agent.name)
        for call_id, outcome in outcomes:
            await self._run.add_tool_result(call_id, result_text(outcome.result), is_error=outcome.failed)

    def _note_handoff(self) -> None:
        """Take a handoff to have begun once the other calls are over, since no hook comes before its callback."""
        turn, handoff = self.turn, self.turn.handoff_call()
        if handoff and turn.local.keys() <= {handoff, *turn.finished, *self._refused} and self._run.may_run_tools():
            turn.started.add(handoff)

    def _note_wait(self, *, has_ended: bool = False) -> None:
        """Keep idle limits from counting while an approval callback may be running. No hook says when one is."""
        is_waiting = self.turn.may_call_back and not (self._in_flight or has_ended)
        if is_waiting != self._is_waiting_for_person:
            self._is_waiting_for_person = is_waiting
            self._run.note_activity(1 if is_waiting else -1)

    def _call_id(self, context: RunContextWrapper[Any], tool: Tool) -> str:
        """Give the id of the call that a tool hook is about."""
        if isinstance(tool, FunctionTool) or field(tool, "type") == "custom":
            return str(field(context, "tool_call_id"))
        # Hooks get no id for the other kinds, and are not told of a call that is rejected or waits for approval.
        for call_id in self.turn.unfinished_calls_of(tool):
            is_rejected = call_id not in self._refused and context.is_tool_approved(tool.name, call_id) is False
            if internals.has_begun(context, call_id) and not is_rejected:
                return call_id
        return tool.name


def _failure_check(tool: Tool) -> Callable[[object], bool]:
    """Give a way to tell whether the call that is starting has failed. Hooks get its message like any result.

    Only the call's tracing span is told of an error, and a timeout leaves no mark but words that the user may choose.
    """
    span, errors, now = tracing_span_of_tool(), list[object](), asyncio.get_running_loop().time
    times_out_at = now() + (field(tool, "timeout_seconds") or math.inf)
    if span is not None and span.export() is None:  # tracing is off, and it would forget
        vars(span)["set_error"] = errors.append
    return lambda result: bool(errors or (span and span.error) or (isinstance(result, str) and now() >= times_out_at))
