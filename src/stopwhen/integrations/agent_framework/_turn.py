"""One `agent.run(...)` under a run: the middleware around the agent, and around each of its model calls.

A stop ends the framework's tool loop with an empty response in place of the next model call, so the agent's run ends by
its normal path and writes its history. Only a refusal in other middleware or in a context provider comes as an error,
and then the turn makes the response and writes the history itself. Those two are never cut.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, cast

from agent_framework import (
    Agent,
    AgentContext,
    AgentResponse,
    AgentResponseUpdate,
    ChatContext,
    ChatMiddleware,
    ChatResponse,
    ChatResponseUpdate,
    FunctionInvocationLayer,
    Message,
    MiddlewareTermination,
    ResponseStream,
)

from ..._compat import AnyCondition
from ..._ledger._calls import Call
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import stopped_subagent
from ..._run._span import Span
from ..._run._state import Role
from ..._run._steering import Steering
from ..._run._streams import add_chunk, wants_chunks
from ._cut import answer_as_not_run, mark, trim, unstreamed, was_cut_short
from ._history import History
from ._messages import (
    calls_of,
    chunk_of,
    new_input,
    open_calls,
    task_of,
    text_of,
    usage_of,
)
from ._middleware import Next, Transient, read, stream_of
from ._pause import pause_if_asked, resume_if_answered
from ._per_call import spare_write, unwritten_if_cut, watch_stream
from ._steering import steered
from ._tools import ToolCalls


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


class _NoResponse(ChatResponse[Any]):
    """Ends the tool loop in place of a model call. Its type tells a second policy not to count it."""


class _Restarted(Exception):
    """Ends middleware that has run a stopped agent again, and might do so for ever."""


class AgentTurn(Transient, ChatMiddleware):
    """One agent's turn in a run. It is the chat middleware of that turn's model calls.

    Its input `answers` those calls of an earlier run, and `handoffs` maps tools to their targets. With `usage_only` the
    policy sees the agent's tokens and none of its messages, as for an orchestrator. An agent that `has_parent` tells
    that agent of a stop. The model calls of one that `is_in_tool` are cut as tools are, to leave time for a last call.
    """

    def __init__(
        self,
        run: DrivenRun,
        context: AgentContext,
        *,
        answers: Iterable[str] = (),
        handoffs: Mapping[str, str] | None = None,
        usage_only: bool = False,
        has_parent: bool = False,
        is_in_tool: bool = False,
    ) -> None:
        # The client caches its last middleware, so holding `context` would keep an abandoned stream alive.
        self._agent, self._session = cast("Agent[Any]", context.agent), context.session
        self._run, self._source = run, self._agent.name or "assistant"
        self._usage_only, self._has_parent, self._is_in_tool = usage_only, has_parent, is_in_tool
        self._history = History(self._agent, context.session, context.options)
        inner_turn = functools.partial(AgentTurn, run, usage_only=True, is_in_tool=True)
        self.tools = ToolCalls(run, self._source, answers, handoffs or {}, inner_turn, usage_only=usage_only)
        #: Middleware and context providers may call a model on the way to the agent's answer, and to check it.
        self._span = run.work(Role.NESTED if usage_only else Role.HOOK)

        self._input = list(context.messages)
        #: The turn's messages so far, and among them those of the answer, from when it has come.
        self._messages: list[Message] = []
        self._answer: list[Message] = []
        #: What the agent has streamed of the latest model call.
        self._streamed: list[AgentResponseUpdate] = []
        self.has_responded = False

        #: The model call that the stop has refused or cut, and what is left of its reply.
        self._refused: ChatContext | None = None
        self._partial_reply: list[Message] = []
        #: Whether a refusal has left the agent's run as an error, so that the framework has stored nothing.
        self._was_aborted = False

    @property
    def halted(self) -> bool:
        """Whether the stop kept the agent from giving its final reply."""
        return self._refused is not None or self.tools.were_cut or self._was_aborted

    def _ends_at_refusal(self) -> bool:
        """Give up any last call, and say whether an `Interrupted` outside a tool is this run's doing."""
        if not self._usage_only:
            self._run.give_up_answer()
        return self._run.is_ending

    # The agent's run.

    async def take(self, context: AgentContext, call_next: Next, ending: contextlib.AsyncExitStack) -> None:
        """Run the turn, as an agent middleware. A streamed one goes on after this returns, and takes `ending` along."""
        original = context.client_kwargs
        hooks: list[object] = [*original.get("middleware", ()), self]
        if isinstance(self._agent.client, FunctionInvocationLayer):
            hooks = self.tools.added_to(hooks)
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
            context.result = ResponseStream(stream_of(), finalizer=lambda _: response) if context.stream else response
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
        """Wrap the agent's stream, so that each read is in the turn's span and the last one ends the turn."""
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
        self._was_aborted = True
        results = [self.tools.result_of(call) for call in open_calls(self._messages)]
        messages = [*self._messages, *([Message("tool", results)] if results else [])]
        await self._history.keep_all([*self._input, *messages], unchecked=self._answer)
        return AgentResponse(messages=messages)

    async def _finish(self, response: AgentResponse[Any]) -> AgentResponse[Any]:
        """Give the turn's response. Store what a stop has left unsent, or pause if the response asks for approvals."""
        self._messages += await self.tools.report_results(response.messages)
        if self.halted and not self._was_aborted:
            await self._keep_unsent(response)
            return self._unfinished(response)
        if self._usage_only:
            return response
        parts: list[Message | AgentResponseUpdate] = [*response.messages, *self._streamed]
        await pause_if_asked(self._run, (content for part in parts for content in part.contents), self._session)
        if self._was_aborted:
            return self._unfinished(response)
        if not self._run.steerer.has_sent_last_call or _is_valid(response):
            return response
        self._run.steerer.settle(is_answered=False)
        return self._unfinished(response)

    async def _keep_unsent(self, response: AgentResponse[Any]) -> None:
        if self._refused is not None:
            self._history.forget_cut_call()
            await self._history.keep(self._refused.messages, self._partial_reply)
        elif not self.tools.handed_off:  # then the workflow itself keeps the results, for the agent's next turn
            await self._history.keep(new_input(response.messages), [])

    def _unfinished(self, response: AgentResponse[Any]) -> AgentResponse[Any]:
        """Copy a response that has no answer, without its response format, and with a notice for any parent.

        With the format, `value` would parse whatever the model last said on its way to the answer.
        """
        fields = inspect.signature(AgentResponse).parameters.keys() - {"value", "response_format"}
        response = AgentResponse(**{name: value for name, value in vars(response).items() if name in fields})
        if self._has_parent and (stop := self._run.last_stop) is not None:  # which gets only its text
            notice = ("\n\n" if response.text else "") + stopped_subagent(stop.reason)
            response.messages = [*response.messages, Message("assistant", [notice], author_name=self._agent.name)]
        return response

    # Each model call.

    async def process(self, context: ChatContext, call_next: Next) -> None:
        """Make a model call if the policy allows one. A refused or cut call gives a response of its text so far."""
        self._messages += await self.tools.report_results(context.messages)
        if self.halted and self._refused is not context:
            raise _Restarted
        self._take_as_answer([])
        context.messages = self._history.before_call(context.messages)
        role = Role.NESTED if self._usage_only else Role.OWN
        span = self._run.model_call(role, self._source, narrates=not self._usage_only)
        if self._agent.require_per_service_call_history_persistence:
            spare_write(context, span)
            span.is_tool = self._is_in_tool
        try:
            if await self._may_call_model():
                with span, steered(context, self._steering_for(span.call), self._run.steerer.notes):
                    await call_next()
                if isinstance(context.result, ResponseStream):
                    watch_stream(context, context.result)
                    context.result = self._model_stream(context, context.result, span)
                elif context.result is not None:
                    await self._report_response(context, context.result, span)
                    self.tools.skip_if_barred(context, context.result)
                return
        except Interrupted:
            if not self._ends_at_refusal():
                raise
        response, said = self._refuse(context), unstreamed(span.call)
        self._partial_reply = ChatResponse.from_updates(said).messages
        self._messages += self._partial_reply
        response.messages += self._partial_reply
        context.result = ResponseStream(stream_of(said), finalizer=lambda _: response) if context.stream else response

    def _steering_for(self, call: Call | None) -> Steering:
        return Steering() if self._usage_only else self._run.steerer.steer(call)

    def _take_as_answer(self, messages: list[Message]) -> None:
        """Note the answer, so that later calls of middleware count as checks on it. An empty list withdraws it."""
        if not self._usage_only and (messages or self._answer):
            self._answer = list(messages)
            self._span.restate(Role.CHECK if messages else Role.HOOK)

    async def _may_call_model(self) -> bool:
        if self._usage_only:  # `may_continue` would end the turn of the agent that is waiting for this one
            return await self._run.may_call_model() and self._run.state.may_send(Role.NESTED)
        return await self._run.may_continue()

    def _refuse(self, context: ChatContext) -> _NoResponse:
        """Give the empty response that ends the tool loop in place of a model call."""
        self._refused = context
        if isinstance(context.options, dict) and context.options.get("tool_choice") == "none":
            # Past one of its own limits, the tool loop would fill an empty response with a canned reply.
            context.options["tool_choice"] = "auto"
        return _NoResponse(messages=[])

    def _model_stream(
        self, context: ChatContext, inner: ResponseStream[ChatResponseUpdate, ChatResponse[Any]], span: Span
    ) -> ResponseStream[ChatResponseUpdate, ChatResponse[Any]]:
        """Wrap a model's stream, so that conditions read it and a cut leaves a reply that the provider accepts."""
        final: ChatResponse[Any] | None = None

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            nonlocal final
            sent: list[ChatResponseUpdate] = []
            self._streamed, is_watched = [], wants_chunks(self._run)

            def mark_if_cut_short(response: ChatResponse[Any]) -> None:
                if was_cut_short(span.call):
                    mark([*response.messages, *sent, *self._streamed])

            # History that is written at each call is a transform of the stream, and must see the mark. A reply that is
            # not streamed has no such hook, so a provider that serialises it stores it unmarked.
            if any(run.meter.caps for run in (self._run, *self._run.parents.live())):
                with contextlib.suppress(RuntimeError):  # later middleware has begun to read it
                    inner.with_result_gate(mark_if_cut_short, phase="before_transform")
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
                answers = self.tools.skip_if_barred(context, final)
            else:
                final = self._refuse(context)
                trim(sent)
                trim(self._streamed)  # this misses updates that later agent middleware has replaced or buffered
                for update in unstreamed(span.call, "".join(update.text for update in sent)):
                    sent.append(update)
                    yield update
                self._partial_reply = ChatResponse.from_updates(sent).messages
                answers = answer_as_not_run(self._partial_reply)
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
        self.has_responded = True
        if was_cut_short(span.call):
            mark(response.messages)
        self._messages += response.messages
        is_read_in_http = span.call is not None and span.call.attempt is not None
        needs_details = self._run.evaluator.limits_spend and not is_read_in_http
        usage = usage_of(response.usage_details, response.raw_representation if needs_details else None)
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


def _asks_user(response: ChatResponse[Any]) -> bool:
    return any(content.user_input_request for message in response.messages for content in message.contents)


def _is_valid(response: AgentResponse[Any]) -> bool:
    """Say whether the response fits its `response_format`, which is parsed only when the value is read."""
    try:
        _ = response.value
    except ValueError:
        return False
    return True
