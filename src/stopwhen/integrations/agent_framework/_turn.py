"""One `agent.run(...)` under a run: hooks around its model calls and tool calls."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from agent_framework import (
    Agent,
    AgentContext,
    AgentMiddleware,
    AgentResponse,
    AgentResponseUpdate,
    ChatContext,
    ChatMiddleware,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationContext,
    FunctionInvocationLayer,
    FunctionMiddleware,
    Message,
    MiddlewareTermination,
    ResponseStream,
)

from ..._compat import AnyCondition
from ..._context import Variable, new_variable
from ..._ledger._calls import Call
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import INTERRUPTED, NOT_RUN, stopped_subagent
from ..._run._span import Span
from ..._run._state import Role
from ..._run._steering import Steering
from ..._run._streams import add_chunk, wants_chunks
from ._cut import mark, trim
from ._history import History
from ._internals import agent_behind
from ._messages import (
    calls_of,
    chunk_of,
    latest_results,
    new_input,
    open_calls,
    result_text,
    task_of,
    text_of,
    usage_of,
)
from ._pause import pause_if_asked, resume_if_answered
from ._per_call import spare_write, unwritten_if_cut, watch_stream
from ._steering import ask_nobody, steered

Next = Callable[[], Awaitable[None]]
Item = TypeVar("Item")
_ADMITTED = "stopwhen_admitted"


async def start_run(
    policy: AnyCondition,
    messages: Sequence[Message],
    ending: contextlib.AsyncExitStack,
    context: AgentContext | None = None,
) -> DrivenRun:
    """Start a run that `ending` closes. Middleware that gives an early answer is no failure."""
    run = DrivenRun(policy)
    await run.start()
    ending.push_async_exit(lambda _, error, __: run.close(failed=not isinstance(error, MiddlewareTermination | None)))
    history, session = (messages, None) if context is None else (context.messages, context.session)
    await resume_if_answered(run, messages, history, session)
    await run.add_task(task_of(messages))
    return run


async def read(stream: AsyncIterator[Item], span: Span) -> Item | None:
    with span:
        return await anext(stream, None)


def is_watchable(agent: object) -> bool:
    return isinstance(agent, Agent) and isinstance(agent.client, ChatMiddlewareLayer)


def check_watchable(agent: object) -> None:
    if not is_watchable(agent):
        culprit = agent.client if isinstance(agent, Agent) else agent
        raise TypeError(
            f"The policy cannot see the model calls of agent {getattr(agent, 'name', None)!r}, because "
            f"{type(culprit).__name__} runs no chat middleware. Use an Agent whose client has ChatMiddlewareLayer."
        )


class _NoResponse(ChatResponse[Any]):
    """Ends the tool loop in place of a model call. Its type tells a second policy not to count it."""


class _Restarted(Exception):
    """Other middleware ran a stopped agent again, and might do so for ever."""


class Transient:
    """Middleware of one run. Agents and clients cache their last middleware, and a copy must not take the run along."""

    def __reduce__(self) -> tuple[type[_Idle], tuple[()]]:
        return _Idle, ()


class _Idle(AgentMiddleware):
    async def process(self, context: AgentContext, call_next: Next) -> None:
        await call_next()


class AgentTurn(Transient, ChatMiddleware):
    """With `usage_only` the policy sees the agent's tokens, and none of its messages."""

    def __init__(
        self,
        run: DrivenRun,
        context: AgentContext,
        *,
        answers: Iterable[str] = (),
        handoffs: Mapping[str, str] | None = None,
        usage_only: bool = False,
        has_parent: bool = False,
    ) -> None:
        """Begin a turn. Its input `answers` those calls of an earlier run, and `handoffs` maps tools to targets."""
        # The client caches its last middleware, so holding `context` would keep an abandoned stream alive.
        self._agent = cast("Agent[Any]", context.agent)
        self._run, self._handoffs, self._usage_only = run, handoffs or {}, usage_only
        self._source = self._agent.name or "assistant"
        self._history = History(self._agent, context.session, context.options)
        self._session, self._answers = context.session, set(answers)
        self._messages: list[Message] = []
        self._refused: ChatContext | None = None
        self._partial_reply: list[Message] = []
        #: What the agent has streamed of the latest model call.
        self._streamed: list[AgentResponseUpdate] = []
        self._input = list(context.messages)
        #: What this turn's tools have given, by call id.
        self._results: dict[str | None, Any] = {}
        #: The calls that were cut or refused on the way to a last call.
        self._given_up: set[str] = set()
        self._cut_tool = self.handed_off = self._was_thrown_out = False
        self._has_parent = has_parent
        #: Middleware and context providers may call a model on the way to the agent's answer, and to check it.
        self._span = run.work(Role.NESTED if usage_only else Role.HOOK)
        #: The messages of the answer, from when it has come.
        self._answer: list[Message] = []
        self.responses = 0
        #: Whether its model calls are cut, as tools are, to leave time for a last call.
        self.is_in_tool = False

    @property
    def halted(self) -> bool:
        """Whether the stop kept the agent from giving its final reply."""
        return self._refused is not None or self._cut_tool or self._was_thrown_out

    def _ends_at_refusal(self) -> bool:
        """Give up any last call, and say whether an `Interrupted` outside a tool is this run's doing."""
        if not self._usage_only:
            self._run.give_up_answer()
        return self._run.is_ending

    async def take(self, context: AgentContext, call_next: Next, ending: contextlib.AsyncExitStack) -> None:
        """Run the turn, as an agent middleware. A streamed one goes on after this returns, and takes `ending` along."""
        original = context.client_kwargs
        hooks: list[object] = [*original.get("middleware", ()), self]
        if isinstance(self._agent.client, FunctionInvocationLayer):
            hooks.append(_ToolHook(self.around_tool))
            if self._handoffs:
                hooks.insert(0, _ToolHook(self._before_handoff))
        context.client_kwargs = {**original, "middleware": hooks}
        ending.callback(setattr, context, "client_kwargs", original)  # middleware that retries passes it again
        ending.callback(self._history.after_turn)
        early_answer = None
        try:
            with self._span:
                await call_next()
        except _Restarted:
            context.result = AgentResponse(messages=self._messages)
        except Interrupted:
            if not self._ends_at_refusal():
                raise
            response = await self._salvage()
            context.result = ResponseStream(_stream_of(), finalizer=lambda _: response) if context.stream else response
        except MiddlewareTermination as termination:
            early_answer = termination
            context.result = termination.result if context.result is None else context.result
        if isinstance(context.result, ResponseStream):
            context.result = self._agent_stream(context.result, ending.pop_all())
        elif context.result is not None:
            context.result = await self._finish(context.result)
        if early_answer is not None:
            raise early_answer

    def _agent_stream(
        self, inner: ResponseStream[AgentResponseUpdate, AgentResponse[Any]], ending: contextlib.AsyncExitStack
    ) -> ResponseStream[AgentResponseUpdate, AgentResponse[Any]]:
        final: AgentResponse[Any] | None = None

        async def updates() -> AsyncIterator[AgentResponseUpdate]:
            nonlocal final
            async with ending:
                try:
                    async with inner:
                        while (update := await read(inner, self._span)) is not None:
                            self._streamed.append(update)
                            yield update
                        with self._span:
                            final = await inner.get_final_response()
                except _Restarted:
                    final = AgentResponse(messages=self._messages)
                except Interrupted:
                    if not self._ends_at_refusal():
                        raise
                    final = await self._salvage()
                final = await self._finish(final)

        return ResponseStream(updates(), finalizer=lambda _: final or inner.get_final_response())

    async def _salvage(self) -> AgentResponse[Any]:
        """Make a response of the turn so far, after the stop has refused a middleware's or a provider's call."""
        self._was_thrown_out = True
        results = [
            Content.from_function_result(call.call_id or "", id=call.id, result=self._results[call.call_id])
            if call.call_id in self._results
            else _failure(self._run.unfinished_result(call.call_id or ""), call.call_id, call.id)
            for call in open_calls(self._messages)
        ]
        messages = [*self._messages, *([Message("tool", results)] if results else [])]
        await self._history.keep_all([*self._input, *messages], unchecked=self._answer)
        return AgentResponse(messages=messages)

    async def _finish(self, response: AgentResponse[Any]) -> AgentResponse[Any]:
        await self._report_results(response.messages)
        if self._was_thrown_out or not self.halted:
            if not self._usage_only:
                parts: list[Message | AgentResponseUpdate] = [*response.messages, *self._streamed]
                await pause_if_asked(self._run, (one for part in parts for one in part.contents), self._session)
            if (
                self._was_thrown_out
                or self._usage_only
                or not self._run.steerer.has_sent_last_call
                or _is_valid(response)
            ):
                return response
            self._run.steerer.settle(is_answered=False)
            return self._unfinished(response)
        if self._refused is not None:
            self._history.forget_cut_call()
            await self._history.keep(self._refused.messages, self._partial_reply)
        elif not self.handed_off:  # then the workflow itself keeps the results, for the agent's next turn
            await self._history.keep(new_input(response.messages), [])
        return self._unfinished(response)

    def _unfinished(self, response: AgentResponse[Any]) -> AgentResponse[Any]:
        # One without a response format, or `value` would parse whatever the model last said on its way to the answer.
        fields = inspect.signature(AgentResponse).parameters.keys() - {"value", "response_format"}
        response = AgentResponse(**{name: value for name, value in vars(response).items() if name in fields})
        if self._has_parent and (stop := self._run.last_stop) is not None:  # which gets only its text
            notice = ("\n\n" if response.text else "") + stopped_subagent(stop.reason)
            response.messages = [*response.messages, Message("assistant", [notice], author_name=self._agent.name)]
        return response

    async def process(self, context: ChatContext, call_next: Next) -> None:
        await self._report_results(context.messages)
        if self.halted and self._refused is not context:
            raise _Restarted
        self._take_as_answer([])
        context.messages = self._history.before_call(context.messages)
        span = self._run.model_call(
            Role.NESTED if self._usage_only else Role.OWN, self._source, narrates=not self._usage_only
        )
        if self._agent.require_per_service_call_history_persistence:
            spare_write(context, span)
            span.is_tool = self.is_in_tool
        try:
            if await self._may_call_model():
                steerer = self._run.steerer
                with (
                    span,
                    steered(context, Steering() if self._usage_only else steerer.steer(span.call), steerer.notes),
                ):
                    await call_next()
                if isinstance(context.result, ResponseStream):
                    watch_stream(context, context.result)
                    context.result = self._model_stream(context, context.result, span)
                elif context.result is not None:
                    await self._report_response(context, context.result, span)
                    self._skip_tools(context, context.result)
                return
        except Interrupted:
            if not self._ends_at_refusal():
                raise
        response, said = self._refuse(context), _unstreamed(span.call)
        self._partial_reply = ChatResponse.from_updates(said).messages
        self._messages += self._partial_reply
        response.messages += self._partial_reply
        context.result = ResponseStream(_stream_of(said), finalizer=lambda _: response) if context.stream else response

    def _take_as_answer(self, messages: list[Message]) -> None:
        if not self._usage_only and (messages or self._answer):
            self._answer = list(messages)
            self._span.restate(Role.CHECK if messages else Role.HOOK)

    async def _may_call_model(self) -> bool:
        if self._usage_only:  # `may_continue` would end the turn of the agent that is waiting for this one
            return await self._run.may_call_model() and self._run.state.may_send(Role.NESTED)
        return await self._run.may_continue()

    def _refuse(self, context: ChatContext) -> _NoResponse:
        self._refused = context
        if isinstance(context.options, dict) and context.options.get("tool_choice") == "none":
            # Past one of its own limits, the tool loop would fill an empty response with a canned reply.
            context.options["tool_choice"] = "auto"
        return _NoResponse(messages=[])

    def _model_stream(
        self, context: ChatContext, inner: ResponseStream[ChatResponseUpdate, ChatResponse[Any]], span: Span
    ) -> ResponseStream[ChatResponseUpdate, ChatResponse[Any]]:
        final: ChatResponse[Any] | None = None

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            nonlocal final
            sent: list[ChatResponseUpdate] = []
            self._streamed, is_watched = [], wants_chunks(self._run)

            def mark_if_cut_short(response: ChatResponse[Any]) -> None:
                if _was_cut_short(span.call):
                    mark([*response.messages, *sent, *self._streamed])

            if any(run.meter.caps for run in (self._run, *self._run.parents.live())):
                with contextlib.suppress(RuntimeError):  # later middleware has begun to read it
                    inner.with_result_gate(mark_if_cut_short, phase="before_transform")  # per-call history is one
            try:
                async with inner, unwritten_if_cut(context):
                    while (update := await read(inner, span)) is not None:
                        if is_watched:
                            self._show(update, span.call)
                        sent.append(update)
                        yield update
                    final = await inner.get_final_response()
            except Interrupted:
                if not self._ends_at_refusal():
                    raise
            if final is not None:
                await self._report_response(context, final, span)
                answers = self._skip_tools(context, final)
            else:
                final = self._refuse(context)
                trim(sent)
                trim(self._streamed)
                for update in _unstreamed(span.call, "".join(update.text for update in sent)):
                    sent.append(update)
                    yield update
                self._partial_reply = ChatResponse.from_updates(sent).messages
                answers = _answer_as_not_run(self._partial_reply)
                self._messages += self._partial_reply
            if answers:
                yield ChatResponseUpdate(role="tool", contents=answers)

        return ResponseStream(updates(), finalizer=lambda _: final or inner.get_final_response())

    def _show(self, update: ChatResponseUpdate, call: Call | None) -> None:
        self._run.note_activity()
        for content in update.contents:
            add_chunk(self._run, call, *chunk_of(content), self._source)

    async def _report_response(self, context: ChatContext, response: ChatResponse[Any], span: Span) -> None:
        self._history.after_call()
        if isinstance(response, _NoResponse):
            return
        self.responses += 1
        if _was_cut_short(span.call):
            mark(response.messages)
        self._messages += response.messages
        is_read_in_http = span.call is not None and span.call.attempt is not None
        is_needed = self._run.evaluator.limits_spend and not is_read_in_http
        usage = usage_of(response.usage_details, response.raw_representation if is_needed else None)
        model = response.model or (context.options or {}).get("model")
        if self._usage_only:
            await self._run.add_usage(usage, model=model, source=self._source, call=span.call)
            return
        text, calls = text_of(response.messages), calls_of(response.messages)
        self._take_as_answer([] if calls else response.messages)
        await self._run.add_response(
            text,
            tool_calls=calls,
            usage=usage,
            model=model,
            source=self._source,
            thought=text_of(response.messages, "text_reasoning"),
            call=span.call,
        )
        if self._run.is_wrapping_up and text and not calls and not _asks_user(response):  # it has just answered
            self._run.give_up_answer()

    def _skip_tools(self, context: ChatContext, response: ChatResponse[Any]) -> list[Content]:
        """Answer a response's calls after a cut, a veto or a last call.

        The tool loop would put some up for approval.
        """
        if not (self._run.check_cut() or self._run.steerer.has_sent_last_call):
            if self._run.state.is_urgent:
                ask_nobody(context)
            return []
        answers = _answer_as_not_run(response.messages)
        self._cut_tool |= bool(answers)
        return answers

    async def _report_results(self, messages: Sequence[Message]) -> None:
        """Report the tool results in the messages. Function middleware misses unknown tools and others' answers."""
        awaited, self._answers = {*self._answers, *(call.id for call in self._run.turns.unanswered)}, set()
        results = latest_results(messages, awaited) if awaited and not self._usage_only else []
        if results:
            self._messages.append(Message("tool", [result for result, _ in results]))
        for result, name in results:
            if result.call_id in self._given_up:
                result.exception = "Interrupted"
            call_id, failed = result.call_id or "", result.exception is not None
            self._run.turns.expect(call_id, name, self._source)
            if name in self._handoffs and not failed:
                self.handed_off = True
                self._run.turns.hand_off(call_id, self._handoffs[name])
            await self._run.add_tool_result(call_id, result_text(result), is_error=failed)

    async def around_tool(self, context: FunctionInvocationContext, call_next: Next) -> None:
        call_id = context.metadata["call_id"]
        if not self._usage_only:  # it may have waited for an approval in an earlier run
            self._run.turns.expect(call_id, context.function.name, self._source)
        span = self._run.work(cuttable=True, is_tool=True) if self._usage_only else self._run.tool_call(call_id)
        watcher = _AgentAsTool(self._run, context)
        span.is_spared = watcher.cuts_itself.is_set
        try:
            if self._usage_only or self._may_start(context):
                with span, watcher:
                    await call_next()
                if watcher.turn is None or not watcher.turn.halted:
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
        self._cut_tool, context.result = True, None
        # The only way to give an error result its own text.
        raise MiddlewareTermination(result=_failure(text, call_id, context.metadata.get("function_call_occurrence_id")))

    async def _before_handoff(self, context: FunctionInvocationContext, call_next: Next) -> None:
        """Refuse a handoff that has no room, since the workflow's own middleware may answer it before `around_tool`."""
        is_refused = context.function.name in self._handoffs and not self._may_start(context)
        await (self.around_tool(context, call_next) if is_refused else call_next())

    def _may_start(self, context: FunctionInvocationContext) -> bool:
        """Middleware may retry a call, and with two policies only the first asks the blocks around them."""
        run, name, answers = self._run, context.function.name, context.metadata.setdefault(_ADMITTED, {})
        if (key := id(run)) not in answers:
            answers[key] = run.may_start_tool(name, self._source, alone=bool(answers))
        return bool(answers[key])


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

    def __init__(self, run: DrivenRun, call: FunctionInvocationContext) -> None:
        self._run, self._call, self._agent = run, call, agent_behind(call.function)
        self.turn: AgentTurn | None = None
        #: Its turn must store the answers to its calls, so the cut is left to that.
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
        self.turn = AgentTurn(self._run, context, usage_only=True)
        if self._agent.require_per_service_call_history_persistence:
            self.turn.is_in_tool = True
            self.cuts_itself.set()
        async with contextlib.AsyncExitStack() as ending:
            await self.turn.take(context, call_next, ending)


def _failure(text: str, call_id: str | None, occurrence_id: str | None) -> Content:
    return Content.from_function_result(call_id or "", id=occurrence_id, result=text, exception="Interrupted")


def _answer_as_not_run(reply: list[Message]) -> list[Content]:
    answers = [_failure(NOT_RUN, call.call_id, call.id) for call in open_calls(reply)]
    if answers:
        reply.append(Message("tool", answers))
    return answers


def _asks_user(response: ChatResponse[Any]) -> bool:
    return any(content.user_input_request for message in response.messages for content in message.contents)


def _is_valid(response: AgentResponse[Any]) -> bool:
    """Say whether the response fits its `response_format`, which is parsed only when the value is read."""
    try:
        _ = response.value
    except ValueError:
        return False
    return True


def _was_cut_short(call: Call | None) -> bool:
    return call is not None and call.cut_text is not None


def _unstreamed(call: Call | None, streamed: str = "") -> list[ChatResponseUpdate]:
    """Give the text of a cut reply that HTTP has shown and the framework has not streamed."""
    text = (call and call.cut_text) or ""
    if not (text.startswith(streamed) and (rest := text[len(streamed) :]).strip()):
        return []
    mark(said := [ChatResponseUpdate(role="assistant", contents=[Content.from_text(rest)])])
    return said


async def _stream_of(updates: Iterable[Any] = ()) -> AsyncIterator[Any]:
    for update in updates:
        yield update
