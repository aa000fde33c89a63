"""The tool calls of one agent's turn: which may start, what they give, and how they are answered at a stop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_framework import (
    AgentContext,
    AgentMiddleware,
    ChatContext,
    ChatResponse,
    Content,
    FunctionInvocationContext,
    FunctionMiddleware,
    Message,
    MiddlewareTermination,
)

from ..._context import Variable, new_variable
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import INTERRUPTED, NOT_RUN
from ._cut import answer_as_not_run, failure
from ._internals import agent_behind
from ._messages import latest_results, result_text
from ._middleware import Next, Transient, is_watchable
from ._steering import stub_pausing_tools

if TYPE_CHECKING:
    from ._turn import AgentTurn

_ADMITTED = "stopwhen_admitted"


class ToolCalls:
    """The tool calls of an `AgentTurn`, whose arguments it shares. `inner_turn` makes the turn of an `as_tool()` agent.

    A call that the user's function middleware answers without `call_next` is counted, but no cap can refuse it.
    """

    def __init__(
        self,
        run: DrivenRun,
        source: str,
        answers: Iterable[str],
        handoffs: Mapping[str, str],
        inner_turn: Callable[[AgentContext], AgentTurn],
        *,
        usage_only: bool,
    ) -> None:
        self._run, self._source, self._answers, self._handoffs = run, source, set(answers), handoffs
        self._inner_turn, self._usage_only = inner_turn, usage_only
        #: What the tools have given, by call id.
        self._results: dict[str | None, Any] = {}
        #: The calls that were cut or refused on the way to a last call.
        self._given_up: set[str] = set()
        #: Whether a cut or refused call has ended the tool loop.
        self.were_cut = False
        self.handed_off = False

    def added_to(self, middleware: list[object]) -> list[object]:
        """Give a client's middleware with the hooks for the tools."""
        first = [_ToolHook(self._before_handoff)] if self._handoffs else []
        return [*first, *middleware, _ToolHook(self._around_tool)]

    async def _around_tool(self, context: FunctionInvocationContext, call_next: Next) -> None:
        """Run a tool. A call that is refused or cut gets an error result, and ends the loop unless a last call is due.

        A cut leaves a synchronous tool's thread to finish, and drops its result.
        """
        call_id = context.metadata["call_id"]
        if not self._usage_only:  # it may have waited for an approval in an earlier run
            self._run.turns.expect(call_id, context.function.name, self._source)
        span = self._run.work(cuttable=True, is_tool=True) if self._usage_only else self._run.tool_call(call_id)
        subagent = _AgentAsTool(context, self._inner_turn)
        span.is_spared = subagent.cuts_itself.is_set
        try:
            if self._usage_only or self._may_start(context):
                with span, subagent:
                    await call_next()
                if subagent.turn is None or not subagent.turn.halted:
                    self._results[call_id] = context.result
                    return
        except Interrupted:
            if not self._run.is_ending:
                raise
        text = INTERRUPTED if span.started else NOT_RUN
        if self._run.is_wrapping_up and not self._usage_only:  # the loop must go on, so it is marked as an error later
            self._given_up.add(call_id)
            context.result = self._results[call_id] = text
            return
        self.were_cut, context.result = True, None
        # The only way to give an error result its own text.
        raise MiddlewareTermination(result=failure(text, call_id, context.metadata.get("function_call_occurrence_id")))

    async def _before_handoff(self, context: FunctionInvocationContext, call_next: Next) -> None:
        """Refuse a handoff that has no room, before the workflow's own middleware can answer it."""
        is_refused = context.function.name in self._handoffs and not self._may_start(context)
        await (self._around_tool(context, call_next) if is_refused else call_next())

    def _may_start(self, context: FunctionInvocationContext) -> bool:
        """Say whether the caps have room for a call. They are asked once, though middleware may retry the call.

        Of two policies on the agent, only the first asks the blocks around them.
        """
        run, name, answers = self._run, context.function.name, context.metadata.setdefault(_ADMITTED, {})
        if (key := id(run)) not in answers:
            answers[key] = run.may_start_tool(name, self._source, alone=bool(answers))
        return bool(answers[key])

    def skip_if_barred(self, context: ChatContext, response: ChatResponse[Any]) -> list[Content]:
        """Answer a response's calls as not run after a cut, a veto or a last call, and give those answers.

        Left to the tool loop, some of the calls would be put up for approval.
        """
        if not (self._run.check_cut() or self._run.steerer.has_sent_last_call):
            if self._run.state.is_urgent:
                stub_pausing_tools(context)
            return []
        answers = answer_as_not_run(response.messages)
        self.were_cut |= bool(answers)
        return answers

    async def report_results(self, messages: Sequence[Message]) -> list[Message]:
        """Report the new tool results in the messages, and give them as a message, if there are any.

        Function middleware would miss the results of unknown tools, and those that other middleware gives.
        """
        awaited, self._answers = {*self._answers, *(call.id for call in self._run.turns.unanswered)}, set()
        results = latest_results(messages, awaited) if awaited and not self._usage_only else []
        for result, name in results:
            if result.call_id in self._given_up:
                result.exception = "Interrupted"
            call_id, failed = result.call_id or "", result.exception is not None
            self._run.turns.expect(call_id, name, self._source)
            if name in self._handoffs and not failed:
                self.handed_off = True
                self._run.turns.hand_off(call_id, self._handoffs[name])
            await self._run.add_tool_result(call_id, result_text(result), is_error=failed)
        return [Message("tool", [result for result, _ in results])] if results else []

    def result_of(self, call: Content) -> Content:
        """Give the result of a call that the tool loop has left open: what its tool gave, or else an error."""
        call_id = call.call_id or ""
        if call.call_id in self._results:
            return Content.from_function_result(call_id, id=call.id, result=self._results[call.call_id])
        return failure(self._run.unfinished_result(call_id), call_id, call.id)


class _ToolHook(Transient, FunctionMiddleware):
    def __init__(self, around: Callable[[FunctionInvocationContext, Next], Awaitable[None]]) -> None:
        self._around = around

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        await self._around(context, call_next)


class _AgentAsTool(Transient, AgentMiddleware):
    """Counts the tokens of one call of `agent.as_tool()`. Other uses of the agent meanwhile pass through."""

    #: Set for every tool, so that a job which an agent's tool starts is not taken for that agent's call.
    _current: Variable[FunctionInvocationContext | None] = new_variable("stopwhen_tool_call", default=None)
    _lock = threading.Lock()

    def __init__(self, call: FunctionInvocationContext, make_turn: Callable[[AgentContext], AgentTurn]) -> None:
        self._call, self._make_turn, self._agent = call, make_turn, agent_behind(call.function)
        self.turn: AgentTurn | None = None
        #: Set if the agent writes history at each call. Its turn must store the answers to its calls, so the cut is
        #: left to that. It is an object of its own, because the tool's span keeps it and must not keep the run.
        self.cuts_itself = asyncio.Event()

    def __enter__(self) -> _AgentAsTool:
        # The tool takes no middleware for its run, so this one joins the agent's for the length of the call.
        # It comes first, so that it sees a stop before a policy of the agent's own answers for the model.
        if is_watchable(self._agent):
            with self._lock:
                self._agent.middleware = [self, *(self._agent.middleware or ())]
        self._token = self._current.set(self._call)
        return self

    def __exit__(self, *error: object) -> None:
        if is_watchable(self._agent):
            with self._lock:
                self._agent.middleware = [other for other in self._agent.middleware or () if other is not self] or None
        self._current.reset(self._token)

    async def process(self, context: AgentContext, call_next: Next) -> None:
        if self._current.get() is not self._call:
            await call_next()
            return
        self.turn = self._make_turn(context)
        if self._agent.require_per_service_call_history_persistence:
            self.cuts_itself.set()
        async with contextlib.AsyncExitStack() as ending:
            await self.turn.take(context, call_next, ending)
