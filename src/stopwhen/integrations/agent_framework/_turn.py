"""One `agent.run(...)` under a Run: hooks around its model calls and tool calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, cast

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

from ..._run._responses import INTERRUPTED, NOT_RUN
from ..._run._run import Interrupted, Run, unfinished_result
from ._cut import trim
from ._history import History
from ._messages import calls_of, latest_results, open_calls, result_text, text_of, usage_of

Next = Callable[[], Awaitable[None]]
#: Awaited once when a turn is over, with whether it failed.
OnEnd = Callable[[bool], Awaitable[None]]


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


class Turn:
    """With `usage_only` the policy sees the agent's tokens, and none of its messages."""

    def __init__(
        self,
        run: Run,
        context: AgentContext,
        *,
        answers: Iterable[str] = (),
        handoffs: Mapping[str, str] | None = None,
        usage_only: bool = False,
    ) -> None:
        """`answers` are an earlier run's calls that the input answers. `handoffs` maps tool names to targets."""
        # The client caches its last middleware, so holding `context` would keep an abandoned stream alive.
        self._agent = cast("Agent[Any]", context.agent)
        self._run, self._handoffs, self._usage_only = run, handoffs or {}, usage_only
        self._source = self._agent.name or "assistant"
        self._history = History(self._agent, context.session, context.options)
        #: The calls whose results the policy has yet to see.
        self._awaited = set(answers)
        #: The latest of those results, each with its tool's name.
        self._results: list[tuple[Content, str]] = []
        self._messages: list[Message] = []
        self._refused: ChatContext | None = None
        self._partial_reply: list[Message] = []
        #: What the agent has streamed of the latest model call.
        self._streamed: list[AgentResponseUpdate] = []
        self._cut_tool = False
        self.responses = 0

    @property
    def halted(self) -> bool:
        """Whether the stop kept the agent from giving its final reply."""
        return self._refused is not None or self._cut_tool

    async def take(self, context: AgentContext, call_next: Next, on_end: OnEnd | None = None) -> None:
        """The body of an agent middleware. A streamed turn goes on after this returns."""
        original = context.client_kwargs
        hooks: list[object] = [*original.get("middleware", ()), _ModelHook(self)]
        if isinstance(self._agent.client, FunctionInvocationLayer):
            hooks.append(_ToolHook(self))
        context.client_kwargs = {**original, "middleware": hooks}

        async def end(failed: bool) -> None:
            context.client_kwargs = original  # middleware that retries passes the same context again
            if failed:
                self._history.after_failure()
            if on_end is not None:
                await on_end(failed)

        try:
            await call_next()
        except _Restarted:
            context.result = AgentResponse(messages=self._messages)
        except MiddlewareTermination as termination:  # an early answer, not a failure
            context.result = termination.result if context.result is None else context.result
            await self._settle(context, end)
            raise
        except BaseException:
            await end(True)
            raise
        await self._settle(context, end)

    async def _settle(self, context: AgentContext, end: OnEnd) -> None:
        if isinstance(context.result, ResponseStream):
            context.result = self._agent_stream(context.result, end)
            return
        failed = True
        try:
            if context.result is not None:
                await self._finish(context.result)
            failed = False
        finally:
            await end(failed)

    def _agent_stream(
        self, inner: ResponseStream[AgentResponseUpdate, AgentResponse[Any]], end: OnEnd
    ) -> ResponseStream[AgentResponseUpdate, AgentResponse[Any]]:
        final: AgentResponse[Any] | None = None

        async def updates() -> AsyncIterator[AgentResponseUpdate]:
            nonlocal final
            failed = True
            try:
                try:
                    async with inner:
                        async for update in inner:
                            self._streamed.append(update)
                            yield update
                        final = await inner.get_final_response()
                except _Restarted:
                    final = AgentResponse(messages=self._messages)
                await self._finish(final)
                failed = False
            finally:
                await end(failed)

        async def finalize(_: object) -> AgentResponse[Any]:
            return final or await inner.get_final_response()

        return ResponseStream(updates(), finalizer=finalize)

    async def _finish(self, response: AgentResponse[Any]) -> None:
        await self._report_results(response.messages)
        if not self.halted:
            return
        # Otherwise `value` would parse whatever the model last said on its way to the answer.
        response._value, response._value_parsed = None, True
        if self._refused is not None:
            self._history.forget_cut_call()
            await self._history.keep(self._refused.messages, self._partial_reply)
        elif not any(name in self._handoffs and result.exception is None for result, name in self._results):
            # After a handoff the workflow itself keeps the results, for the agent's next turn.
            await self._history.keep([Message("tool", [result for result, _ in self._results])], [])

    async def around_model(self, context: ChatContext, call_next: Next) -> None:
        await self._report_results(context.messages)
        if self.halted and self._refused is not context:
            raise _Restarted
        context.messages = self._history.before_call(context.messages)
        try:
            if await self._may_continue():
                await self._run.call(call_next)
                if isinstance(context.result, ResponseStream):
                    context.result = self._model_stream(context, context.result)
                elif context.result is not None:
                    await self._report_response(context, context.result)
                    self._skip_tools(context.result)
                return
        except Interrupted:
            if not self._run.stopped:
                raise
        response = self._refuse(context)
        context.result = ResponseStream(_no_updates(), finalizer=lambda _: response) if context.stream else response

    async def _may_continue(self) -> bool:
        if not self._usage_only:
            return await self._run.may_continue()
        # `may_continue` would end the turn of the agent that is waiting for this one.
        await self._run._running().observe(())
        return not self._run.stopped

    def _refuse(self, context: ChatContext) -> _NoResponse:
        self._refused = context
        if isinstance(context.options, dict) and context.options.get("tool_choice") == "none":
            # Past one of its own limits, the tool loop would fill an empty response with a canned reply.
            context.options["tool_choice"] = "auto"
        return _NoResponse(messages=[])

    def _model_stream(
        self, context: ChatContext, inner: ResponseStream[ChatResponseUpdate, ChatResponse[Any]]
    ) -> ResponseStream[ChatResponseUpdate, ChatResponse[Any]]:
        final: ChatResponse[Any] | None = None

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            nonlocal final
            sent, self._streamed = [], []
            try:
                async with inner:
                    while (update := await self._run.call(_next_update, inner)) is not None:
                        sent.append(update)
                        yield update
                    final = await inner.get_final_response()
            except Interrupted:
                if not self._run.stopped:
                    raise
            if final is not None:
                await self._report_response(context, final)
                answers = self._skip_tools(final)
            else:
                final = self._refuse(context)
                trim(sent)
                trim(self._streamed)
                self._partial_reply = ChatResponse.from_updates(sent).messages
                answers = _answer_as_not_run(self._partial_reply)
                self._messages += self._partial_reply
            if answers:
                yield ChatResponseUpdate(role="tool", contents=answers)

        async def finalize(_: object) -> ChatResponse[Any]:
            return final or await inner.get_final_response()

        return ResponseStream(updates(), finalizer=finalize)

    async def _report_response(self, context: ChatContext, response: ChatResponse[Any]) -> None:
        self._history.after_call()
        if isinstance(response, _NoResponse):
            return
        self.responses += 1
        self._messages += response.messages
        usage, model = usage_of(response.usage_details), response.model or (context.options or {}).get("model")
        calls = calls_of(response.messages)
        self._awaited = {call.id for call in calls}
        if self._usage_only:
            await self._run.add_usage(usage, model=model, source=self._source)
            return
        await self._run.add_response(
            text_of(response.messages),
            tool_calls=calls,
            usage=usage,
            model=model,
            source=self._source,
            thought=text_of(response.messages, "text_reasoning"),
            handoff_to=next((self._handoffs[call.name] for call in calls if call.name in self._handoffs), None),
        )

    def _skip_tools(self, response: ChatResponse[Any]) -> list[Content]:
        """After a cut or a veto, answer the calls here. The tool loop would put some of them up for approval."""
        if not self._run._going_on().is_interrupted():
            return []
        answers = _answer_as_not_run(response.messages)
        self._cut_tool |= bool(answers)
        return answers

    async def _report_results(self, messages: Sequence[Message]) -> None:
        """From the messages, because function middleware misses unknown tools and what other middleware answers."""
        if not self._awaited:
            return
        results = self._results = latest_results(messages, self._awaited)
        self._awaited.clear()
        if results:
            self._messages.append(Message("tool", [result for result, _ in results]))
        for result, name in () if self._usage_only else results:
            failed = result.exception is not None
            await self._run.add_tool_result(
                result.call_id or "", result_text(result), is_error=failed, name=name, source=self._source
            )

    async def around_tool(self, context: FunctionInvocationContext, call_next: Next) -> None:
        call_id = context.metadata["call_id"]
        self._awaited.add(call_id)  # new if it waited for an approval in an earlier run
        delegate = getattr(context.function, "_wrapped_agent", None)
        try:
            with _AgentAsTool(self._run).watching(delegate if is_watchable(delegate) else None) as watcher:
                await self._run.call(call_next)
            if not watcher.halted:
                return
            text = INTERRUPTED
        except Interrupted as error:
            if not self._run.stopped:
                raise
            text = unfinished_result(error)
        self._cut_tool, context.result = True, None
        # The only way to give an error result its own text.
        raise MiddlewareTermination(result=_failure(text, call_id, context.metadata.get("function_call_occurrence_id")))


class _ModelHook(Transient, ChatMiddleware):
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def process(self, context: ChatContext, call_next: Next) -> None:
        await self._turn.around_model(context, call_next)


class _ToolHook(Transient, FunctionMiddleware):
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        await self._turn.around_tool(context, call_next)


class _AgentAsTool(Transient, AgentMiddleware):
    """Counts the tokens of one call of `agent.as_tool()`. Other uses of the agent meanwhile pass through."""

    _current: ContextVar[_AgentAsTool | None] = ContextVar("stopwhen_agent_as_tool", default=None)
    _lock = threading.Lock()

    def __init__(self, run: Run) -> None:
        self._run = run
        self._turn: Turn | None = None

    @property
    def halted(self) -> bool:
        return self._turn is not None and self._turn.halted

    @contextlib.contextmanager
    def watching(self, agent: Agent[Any] | None) -> Iterator[_AgentAsTool]:
        """Entered for every tool, so that a job which an agent's tool starts is not taken for that agent's call."""
        # The tool takes no middleware for its run, so this one joins the agent's for the length of the call.
        if agent is not None:
            with self._lock:
                agent.middleware = [*(agent.middleware or ()), self]
        token = self._current.set(self)
        try:
            yield self
        finally:
            if agent is not None:
                with self._lock:
                    agent.middleware = [other for other in agent.middleware or () if other is not self] or None
            self._current.reset(token)

    async def process(self, context: AgentContext, call_next: Next) -> None:
        if self._current.get() is not self:
            await call_next()
            return
        self._turn = Turn(self._run, context, usage_only=True)
        await self._turn.take(context, call_next)


def _failure(text: str, call_id: str | None, occurrence_id: str | None) -> Content:
    return Content.from_function_result(call_id or "", id=occurrence_id, result=text, exception="Interrupted")


def _answer_as_not_run(reply: list[Message]) -> list[Content]:
    answers = [_failure(NOT_RUN, call.call_id, call.id) for call in open_calls(reply)]
    if answers:
        reply.append(Message("tool", answers))
    return answers


async def _next_update(stream: AsyncIterator[ChatResponseUpdate]) -> ChatResponseUpdate | None:
    return await anext(stream, None)


async def _no_updates() -> AsyncIterator[ChatResponseUpdate]:
    return
    yield
