"""A policy for Pydantic AI: `Agent(..., capabilities=[TerminationCapability(policy)])`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from ..._compat import AnyCondition
from ..._ledger._calls import Call
from ..._policy._record import StopRecord
from ..._run._coverage import needs_of, warn_of_idle_conditions, warn_of_late_limits
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._refusal import Refusal
from ..._run._responses import NO_ANSWER, NOT_RUN, stopped_subagent
from ..._run._span import Relay, Span, current
from ..._run._state import Role
from ..._run._streams import add_chunk, is_watched, wants_chunks
from ..._validate import condition as checked
from ...conditions import HandoffTermination
from .._extras import requires

with requires("pydantic-ai", "'pydantic-ai-slim>=2.79,<3'"):
    from pydantic import ValidationError
    from pydantic_ai import AgentRunResult, CallToolsNode, ModelRequestNode, RunContext, UserPromptNode
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolRetryError, UnexpectedModelBehavior
    from pydantic_ai.messages import (
        AgentStreamEvent,
        FinalResultEvent,
        ModelRequest,
        ModelResponse,
        TextPart,
        ToolCallPart,
    )
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.output import OutputContext
    from pydantic_ai.result import FinalResult
    from pydantic_ai.tools import DeferredToolRequests, ToolDefinition
    from pydantic_graph import End

    from . import _internals as state
    from ._messages import Reporter, failure, marked, piece_of, trimmed, withheld
    from ._pause import pause, resume
    from ._steering import steer

if TYPE_CHECKING:
    from pydantic_ai.capabilities import AgentNode, NodeResult

__all__ = ["TerminationCapability", "Stopped"]


class Stopped(str):
    """The output of an untyped run that was stopped before it had one. It is false, and its words are neutral.

    In the tool of another agent it is the output of any run, and says why, for that agent's model.
    """

    __slots__ = ()

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Stopped({super().__repr__()})"


class TerminationCapability(AbstractCapability[Any]):
    """Ends each run gracefully when its own copy of `policy` fires.

    A run that is stopped before it has an output gives `stopped_output(record)`. Without that it gives `Stopped` if
    `output_type` allows text, None if it allows None, and otherwise raises `Interrupted`, which has its `messages`.
    """

    def __init__(self, policy: AnyCondition, *, stopped_output: Callable[[StopRecord], object] | None = None) -> None:
        self._policy = checked("policy", policy)
        needs = needs_of(policy)
        if needs.cuts:
            state.CUTS.require()
        if needs.limits_spend:
            state.SPEND.require()
        warn_of_late_limits(policy)
        warn_of_idle_conditions(policy, "Pydantic AI", HandoffTermination)
        if stopped_output is not None and (not callable(stopped_output) or inspect.iscoroutinefunction(stopped_output)):
            raise TypeError(
                f"stopped_output must be a plain function, got {stopped_output!r:.100}. "
                "Pass one that takes the stop record, such as `lambda stop: None`."
            )
        self._stopped_output = stopped_output

    def __repr__(self) -> str:
        return f"TerminationCapability({self._policy!r})"

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # a policy is not part of an agent spec

    def get_ordering(self) -> CapabilityOrdering:
        # Next to the model, so that a response which another capability rejects is still counted.
        return CapabilityOrdering(position="innermost")

    def durable_unsupported_reason(self, spec: object) -> str:
        return "a policy's clocks, buttons and counts would not be the same on replay"

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        return _RunHooks(self._policy, stopped_output=self._stopped_output)


class _RunHooks(TerminationCapability):
    """The hooks and state of one run."""

    def __init__(self, policy: AnyCondition, *, stopped_output: Callable[[StopRecord], object] | None) -> None:
        self._policy, self._stopped_output = policy, stopped_output
        #: The model call that has no response yet.
        self._call: Call | None = None
        #: That of a streamed request, until its first reader takes over the cutting.
        self._opening: Span | None = None
        #: Whether the model's step has begun and not ended. Only `run_stream` calls tools in that time.
        self._in_model_step = False
        self._answered = self._cut = self._in_output_hook = False
        #: Whether the stop has kept an output validator from checking the latest response.
        self._is_unchecked = self._has_output = False
        #: Whether the latest response is a text that a hard cap has cut short.
        self._is_cut_short = False
        #: The text of the chunk at which a condition cut the stream.
        self._withheld = ""
        self._node: ModelRequestNode[Any, Any] | None = None
        #: The calls of the latest response that the hard caps have let in.
        self._let_in: dict[str, ToolCallPart] = {}
        #: The latest step's context. That of `wrap_run` has stale messages.
        self._latest: RunContext[Any] | None = None
        self._output: list[object] = []
        self._is_in_a_tool = state.is_in_a_tool()

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        self._run = DrivenRun(self._policy)
        self._source = (ctx.agent and ctx.agent.name) or "assistant"
        self._reporter = Reporter(self._run, self._source)
        await self._run.start()
        failed = True
        try:
            if ctx.prompt is None:
                await resume(self._run, ctx.messages)
            self._relay = Relay(self._run)
            with state.leaving_threads_at_cut(self._run), current.holding(self._relay):
                result = await handler()
            failed = False
            if self._output or isinstance(result.output, Stopped):  # also if another policy has ended the run
                self._run.steerer.settle(is_answered=False)
            return result
        except Interrupted as error:
            if any(error is output for output in self._output):
                failed = False
            raise
        finally:
            try:
                await self._run.close(failed=failed)
            finally:
                if self._run.state.error is not None and self._latest is not None:
                    state.keep_request(self._latest, self._reporter.missing_results(self._latest.messages))

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        self._in_model_step, self._is_cut_short, self._call, self._let_in = True, False, None, {}
        self._has_output = False
        if ctx.pending_messages:
            await self._reporter.enqueued(ctx, only_asap=True)
        # Asked again here, as any time may pass between the steps of `iter`.
        if await self._run.may_continue():
            try:
                with self._run.model_call(Role.HOOK, self._source) as span:  # other capabilities' hooks are in it
                    self._call, self._opening = span.call, span if request_context.streaming else None
                    self._relay.stand_for(self._opening)  # a stream may be opened in its reader's task
                    return await handler(request_context)
            except Interrupted:
                if not self._run.is_ending:
                    raise
            finally:
                self._relay.stand_for(None)
        self._cut = True
        response = self._marked(ModelResponse([], model_name=request_context.model.model_name, state="interrupted"))
        if response.parts:
            await self._reporter.response(response, self._call)
        elif not request_context.streaming:
            raise Interrupted(str(self._run.last_stop))
        # An exception would reach the stream's reader. `after_node_run` takes an empty one out of the history again.
        return response

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._call is not None:
            steer(self._run, self._call, request_context)
        elif self._run.steerer.has_sent_last_call or not await self._run.may_call_model():
            raise Interrupted(str(self._run.last_stop))  # another capability has rejected a reply, and wants a second
        return request_context

    def _marked(self, response: ModelResponse) -> ModelResponse:
        return marked(response, sent=self._call.cut_text if self._call else None, withheld=self._withheld)

    async def _heed_cap(self, ctx: RunContext[Any]) -> None:
        """Half a text is no typed output, and to ask for another would use up a retry."""
        self._is_cut_short = not await self._run.may_call_model()
        self._cut |= self._is_cut_short and not state.may_output_str(ctx)

    async def before_node_run(self, ctx: RunContext[Any], *, node: AgentNode[Any]) -> AgentNode[Any]:
        self._node = node if isinstance(node, ModelRequestNode) else None
        return node

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return False  # True would turn every plain request into a streamed one

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        opening, self._opening = self._opening, None
        self._relay.stand_for(None)
        if opening is None or self._cut:
            return (
                _until_rejected(stream) if self._run.steerer.has_sent_last_call and not self._in_model_step else stream
            )
        return self._until_cut(ctx, aiter(stream), opening)

    async def _until_cut(
        self, ctx: RunContext[Any], events: AsyncIterator[AgentStreamEvent], opening: Span
    ) -> AsyncIterator[AgentStreamEvent]:
        """Cut a model's stream by ending it, which keeps the text so far and raises nothing in the reader."""
        opening.stop_cutting()
        call = opening.call
        assert call is not None
        heard = Call() if wants_chunks(self._run) else None  # the agent's other policies share the real one
        latest, ends_in_text = None, False
        while True:
            reading = self._run.work(Role.HOOK, cuttable=not self._answered)
            reading.call, reading.source = call, self._source  # the first read may send the request
            try:
                with reading:
                    event = await anext(events)
                if heard is not None and not call.is_in_http:
                    self._listen(heard, event)
            except StopAsyncIteration:
                if call.cut_text is not None and not self._answered:
                    await self._heed_cap(ctx)
                break
            except Exception as error:
                is_stop = isinstance(error, Interrupted) and self._run.is_ending  # and not another policy's
                if not (is_stop or (self._run.steerer.is_last(call) and self._run.has_refused(error))):
                    raise
                self._cut = not self._answered
                break
            ends_in_text |= isinstance(event, FinalResultEvent) and isinstance(getattr(latest, "part", None), TextPart)
            yield (latest := event)
        if self._node is not None and (self._cut or call.cut_text is not None):
            # If a call is the final result, `run_stream` raises when it finds that call gone.
            trim = functools.partial(trimmed, keep_calls=not ends_in_text) if self._cut else lambda response: response
            sent, unshown = call.cut_text, self._withheld
            state.edit_streamed(self._node, lambda response: trim(marked(response, sent=sent, withheld=unshown)))

    def _listen(self, call: Call, event: AgentStreamEvent) -> None:
        text, kind = piece_of(event)
        try:
            add_chunk(self._run, call, text, kind, self._source)
        except Interrupted:
            self._withheld = text if kind == "text" else ""
            raise

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        is_short = self._call is not None and self._call.cut_text is not None
        if self._cut:
            response = trimmed(self._marked(response))
        elif is_short:
            response = self._marked(response)
        call, self._call, self._answered = self._call, None, True
        await self._reporter.response(response, call)
        if is_short:
            await self._heed_cap(ctx)
        self._run.begin_checks()  # those of other capabilities, whose hooks come after this one
        return response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        execution = self._execute(ctx, call, handler, args)
        return await (self._reporter.watch_tool(call, execution) if self._in_model_step else execution)

    async def _execute(
        self, ctx: RunContext[Any], call: ToolCallPart, handler: Callable[[Any], Awaitable[Any]], args: dict[str, Any]
    ) -> Any:
        call_id = call.tool_call_id
        # A call comes again if it has asked for approval, or if another capability retries it.
        is_back = call_id in self._let_in and (ctx.tool_call_approved or self._let_in[call_id] is call)
        if not (is_back or self._run.may_start_tool(call.tool_name, self._source)):
            raise ToolFailed(NOT_RUN)
        self._let_in[call_id] = call
        try:
            with self._run.tool_call(call_id):
                return await handler(args)
        except Interrupted:
            if not self._run.is_ending:
                raise
            raise ToolFailed(self._run.unfinished_result(call_id)) from None  # unlike ModelRetry, it uses up no retry

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """Give the stop's output for a cut response, which `run_stream` would pass off as the output or raise on."""
        if self._cut and not ctx.partial_output:
            return self._output_of_stop(ctx)
        self._in_output_hook = True
        try:
            with self._run.work(Role.HOOK):  # an output function may call a model, and so may a validator
                output = await handler(output)
            if not ctx.partial_output:
                self._has_output = True
                self._run.begin_checks()
            return output
        except Interrupted:
            if not self._run.is_ending:
                raise
        except (ModelRetry, ToolRetryError, ValidationError) as error:
            is_cut_short = self._is_cut_short and not isinstance(error, ValidationError)
            if not (is_cut_short or (self._run.steerer.has_sent_last_call and not ctx.partial_output)):
                raise
        finally:
            self._in_output_hook = False
        if ctx.partial_output:
            raise ModelRetry(str(self._run.last_stop))  # the stream skips this part
        self._cut = True
        return self._output_of_stop(ctx)

    wrap_output_validate = wrap_output_process

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[[Any], Awaitable[dict[str, Any]]],
    ) -> dict[str, Any]:
        try:
            with self._run.work():
                return await handler(args)
        except Interrupted:
            if not self._run.is_ending:
                raise
            raise ToolFailed(NOT_RUN) from None

    async def wrap_node_run(
        self,
        ctx: RunContext[Any],
        *,
        node: AgentNode[Any],
        handler: Callable[[AgentNode[Any]], Awaitable[NodeResult[Any]]],
    ) -> NodeResult[Any]:
        try:
            with self._run.work(Role.NESTED if isinstance(node, CallToolsNode) else Role.HOOK):
                return await handler(node)
        except Refusal:
            if not (self._has_output and self._run.is_ending):
                raise
        self._is_unchecked = True
        return End(FinalResult(self._output_of_stop(ctx)))

    async def _unless_refused(self, role: Role, empty: object, work: Callable[[], Awaitable[Any]]) -> Any:
        """Give `empty` if the stop refuses the work, since an error would reach the reader of a stream."""
        try:
            with self._run.work(role):
                return await work()
        except Interrupted:
            self._is_unchecked |= role is Role.CHECK and self._run.is_ending
            if self._in_output_hook or not self._run.is_ending:
                raise
            return empty

    async def on_node_run_error(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], error: Exception
    ) -> NodeResult[Any]:
        if not (self._cut and isinstance(error, Interrupted)):
            is_no_answer = self._run.steerer.has_sent_last_call and isinstance(error, UnexpectedModelBehavior)
            if not (is_no_answer or self._run.has_refused(error)):
                raise error
            self._is_unchecked |= self._has_output and not is_no_answer
            if not isinstance(node, UserPromptNode):
                state.keep_request(ctx, self._reporter.missing_results(ctx.messages))
        return End(FinalResult(self._output_of_stop(ctx)))

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], result: NodeResult[Any]
    ) -> NodeResult[Any]:
        answered, self._answered, self._in_model_step = self._answered, False, False
        self._opening, self._latest = None, ctx
        if isinstance(node, ModelRequestNode):
            if self._cut:
                state.drop_empty_response(ctx)
                result = End(FinalResult(self._output_of_stop(ctx)))
            elif isinstance(result, CallToolsNode) and not answered:  # another capability stood in for the model
                await self._reporter.response(result.model_response)
        elif isinstance(node, UserPromptNode):
            if self._run.watches_http and state.SPEND:
                state.wrap_unhooked(ctx, self._unless_refused)
            if is_watched(self._run):
                state.wrap_deferred_handlers(ctx, self._run.waiting_for_person)
            await self._reporter.task(ctx.prompt, result.request if isinstance(result, ModelRequestNode) else None)
            return result  # `ctx.messages` is stale here, so a stop is left to `wrap_model_request`
        elif isinstance(node, CallToolsNode):
            result = await self._past_deferred_calls(ctx, result)
            if isinstance(result, End):
                self._accept(result.data)
            if isinstance(result, ModelRequestNode):
                await self._reporter.results(result.request.parts)
            elif ctx.messages[-1].run_id == ctx.run_id:
                await self._reporter.results(ctx.messages[-1].parts)
        elif isinstance(result, End):
            self._accept(result.data)
            await self._reporter.streamed_output(result.data)
            result = self._without_deferred_calls(ctx, result)

        if isinstance(result, End) and isinstance(result.data.output, DeferredToolRequests):
            await pause(self._run, ctx.messages[-1])
        if isinstance(result, ModelRequestNode) and not await self._run.may_continue():
            state.keep_request(ctx, result.request)
            result = End(FinalResult(self._output_of_stop(ctx)))
        if (
            ctx.pending_messages
            and isinstance(result, End)
            and not isinstance(result.data.output, DeferredToolRequests)
        ):
            # They would turn the end into another model call.
            await self._reporter.enqueued(ctx, only_asap=False)
            if not await self._run.may_continue() or self._run.is_wrapping_up:  # it has just answered
                state.keep_enqueued(ctx)
        return result

    def _accept(self, final: FinalResult[Any]) -> None:
        self._run.accept_output(final.tool_call_id)
        if self._run.steerer.has_sent_last_call:  # an image is an answer too
            self._run.steerer.settle(is_answered=not self._output)

    def _refuse_deferred_calls(self, result: NodeResult[Any]) -> ModelRequest | None:
        """Answer the deferred calls after a cut, a veto or a last call, so that none is left to approve or run."""
        run, requests = self._run, result.data.output if isinstance(result, End) else None
        if not isinstance(requests, DeferredToolRequests):
            return None
        if run.may_run_tools():
            return None
        parts = [failure(call, NOT_RUN) for call in requests.approvals]
        parts += [failure(call, run.unfinished_result(call.tool_call_id)) for call in requests.calls]
        vars(requests).update(vars(DeferredToolRequests()))  # `run_stream` gives its caller this very object
        return ModelRequest(parts)

    def _without_deferred_calls(self, ctx: RunContext[Any], result: NodeResult[Any]) -> NodeResult[Any]:
        if (refusals := self._refuse_deferred_calls(result)) is None:
            return result
        state.keep_request(ctx, refusals)
        return End(FinalResult(self._output_of_stop(ctx)))

    async def _past_deferred_calls(self, ctx: RunContext[Any], result: NodeResult[Any]) -> NodeResult[Any]:
        """Go on to the last call, if one is due."""
        if not self._run.is_wrapping_up or (refusals := self._refuse_deferred_calls(result)) is None:
            return self._without_deferred_calls(ctx, result)
        await self._reporter.results(ctx.messages[-1].parts)
        return ModelRequestNode(refusals)

    def _output_of_stop(self, ctx: RunContext[Any]) -> object:
        self._run.steerer.settle(is_answered=False)
        if self._is_unchecked:
            self._withhold_response(ctx)
        if self._run.state.error is not None:
            # The history is whole by now, and `run_stream` must not hand over a made-up output.
            raise self._run.state.error
        if not self._output:  # several hooks may ask, and the user's function is called once
            stop = self._run.last_stop
            assert stop is not None
            self._output.append(self._stand_in(ctx, stop))
        if isinstance(error := self._output[0], Interrupted):
            state.keep_request(ctx, self._reporter.missing_results(ctx.messages))
            error.messages = list(ctx.messages)
            raise error
        return self._output[0]

    def _withhold_response(self, ctx: RunContext[Any]) -> None:
        if self._in_model_step and self._node is not None:  # `run_stream` has yet to put it in the history
            state.edit_streamed(self._node, withheld)
        elif responses := [message for message in ctx.messages[-2:] if isinstance(message, ModelResponse)]:
            responses[-1].parts = withheld(responses[-1]).parts

    def _stand_in(self, ctx: RunContext[Any], stop: StopRecord) -> object:
        if self._stopped_output is not None:
            return self._stopped_output(stop)
        if self._is_in_a_tool:
            is_own = all(run.last_stop is not stop for run in self._run.parents.live())
            return Stopped(stopped_subagent(stop.reason) if is_own else stop.reason)
        if state.may_output_str(ctx):
            return Stopped(NO_ANSWER)
        if state.may_output_none(ctx):
            return None
        error = Interrupted(stop.reason)
        error.last_stop = stop
        return error


async def _until_rejected(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    """Keep from the reader that the last reply has used up the retries. Its node raises that again, to our hook."""
    with contextlib.suppress(UnexpectedModelBehavior):
        async for event in events:
            yield event
