"""The hooks of one Pydantic AI run. They feed the policy, and end the run when it says so.

A stop replaces a node's result with `End`. That skips the output's validation and drops the last tool results, so the
hooks choose the output and add those results to the history.

`run_stream` is the odd one out. It validates the output and runs the last tools while the model's node is still open,
partly outside every hook, and any error reaches the stream's reader. So there a stop must raise nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from pydantic_ai import AgentRunResult, CallToolsNode, ModelRequestNode, RunContext, UserPromptNode
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolRetryError, UnexpectedModelBehavior
from pydantic_ai.messages import AgentStreamEvent, ModelResponse, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.result import FinalResult
from pydantic_ai.tools import ToolDefinition
from pydantic_graph import End

from ..._compat import AnyCondition
from ..._policy._record import StopRecord
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._refusal import Refusal
from ..._run._responses import NOT_RUN
from ..._run._span import Relay, Span, current
from ..._run._state import Role
from ..._run._streams import is_watched
from . import _internals as internals
from ._messages import trimmed, withheld
from ._output import Stopped, default_output
from ._pause import deferred_calls, pause, refuse_deferred_calls, resume
from ._reply import Reply
from ._reporter import Reporter
from ._steering import steer

if TYPE_CHECKING:
    from pydantic_ai.capabilities import AgentNode, NodeResult


class Hooks(AbstractCapability[Any]):
    """The hooks and the state of one run."""

    def __init__(self, policy: AnyCondition, *, stopped_output: Callable[[StopRecord], object] | None) -> None:
        self._policy, self._stopped_output = policy, stopped_output
        self._is_in_a_tool = internals.is_in_a_tool()
        #: The span of a streamed request, until its first reader takes over the cutting.
        self._opening: Span | None = None
        #: Whether the model's step has begun and not ended. Only `run_stream` calls tools in that time.
        self._in_model_step = False
        self._in_output_hook = False
        #: Whether the latest response has given an output, and whether the stop has kept a validator from checking it.
        self._has_output = self._is_unchecked = False
        #: The calls of the latest response that the hard caps have admitted.
        self._admitted: dict[str, ToolCallPart] = {}
        #: The latest step's context. That of `wrap_run` has stale messages.
        self._latest: RunContext[Any] | None = None
        #: The stop's output, once it is chosen. A list, because the output may be None.
        self._output: list[object] = []

    # The run.

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        self._run = DrivenRun(self._policy)
        self._source = (ctx.agent and ctx.agent.name) or "assistant"
        self._reporter, self._reply = Reporter(self._run, self._source), Reply(self._run, self._source)
        await self._run.start()
        failed = True
        try:
            if ctx.prompt is None:
                await resume(self._run, ctx.messages)
            self._relay = Relay(self._run)
            with internals.leaving_threads_at_cut(self._run), current.holding(self._relay):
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
                    self._answer_open_calls(self._latest)

    # Model calls.

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        """Make the agent's model call, if the policy allows one. A cut call gives a response of its text so far."""
        self._in_model_step, self._has_output, self._admitted = True, False, {}
        self._reply.call, self._reply.is_cut_short = None, False
        if ctx.pending_messages:
            await self._reporter.enqueued(ctx, only_asap=True)
        # Asked again here, as any time may pass between the steps of `iter`.
        if await self._run.may_continue():
            try:
                with self._run.model_call(Role.HOOK, self._source) as span:  # other capabilities' hooks are in it
                    self._reply.call, self._opening = span.call, span if request_context.streaming else None
                    self._relay.stand_for(self._opening)  # a stream may be opened in its reader's task
                    return await handler(request_context)
            except Interrupted:
                if not self._run.is_ending:
                    raise
            finally:
                self._relay.stand_for(None)
        self._reply.is_cut = True
        empty = ModelResponse([], model_name=request_context.model.model_name, state="interrupted")
        response = self._reply.marked(empty)
        if response.parts:
            await self._reporter.response(response, self._reply.call)
        elif not request_context.streaming:
            raise Interrupted(str(self._run.last_stop))
        # An exception would reach the stream's reader. `after_node_run` takes an empty response out of the history.
        return response

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._reply.call is not None:
            steer(self._run, self._reply.call, request_context)
        elif self._run.steerer.has_sent_last_call or not await self._run.may_call_model():
            raise Interrupted(str(self._run.last_stop))  # another capability has rejected a reply, and wants a second
        return request_context

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return False  # True would turn every plain request into a streamed one

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        opening, self._opening = self._opening, None
        self._relay.stand_for(None)
        if opening is not None and not self._reply.is_cut:
            return self._reply.until_cut(ctx, aiter(stream), opening)
        return _until_rejected(stream) if self._run.steerer.has_sent_last_call and not self._in_model_step else stream

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        call = self._reply.call
        is_short = call is not None and call.cut_text is not None
        if self._reply.is_cut:
            response = trimmed(self._reply.marked(response))
        elif is_short:
            response = self._reply.marked(response)
        self._reply.call, self._reply.has_come = None, True
        await self._reporter.response(response, call)
        if is_short:
            await self._reply.stop_at_cap(ctx)
        self._run.begin_checks()  # those of other capabilities, whose hooks come after this one
        return response

    # Tool calls.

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
        """Run a tool, or fail its call if a cap or the stop refuses it.

        A cut leaves a synchronous tool's thread to finish. Native tools and external calls never come here, so no cap
        holds them back.
        """
        call_id = call.tool_call_id
        # A call comes again if it has asked for approval, or if another capability retries it.
        is_back = call_id in self._admitted and (ctx.tool_call_approved or self._admitted[call_id] is call)
        if not (is_back or self._run.may_start_tool(call.tool_name, self._source)):
            raise ToolFailed(NOT_RUN)
        self._admitted[call_id] = call
        try:
            with self._run.tool_call(call_id):
                return await handler(args)
        except Interrupted:
            if not self._run.is_ending:
                raise
            raise ToolFailed(self._run.unfinished_result(call_id)) from None  # unlike ModelRetry, it uses up no retry

    # The output.

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """Process the output, or give the stop's output if the reply was cut or is an invalid last reply.

        `run_stream` would pass off such a reply as the output, or raise on it. Output functions and validators are not
        cut.
        """
        if self._reply.is_cut and not ctx.partial_output:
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
            is_cut_short = self._reply.is_cut_short and not isinstance(error, ValidationError)
            if not (is_cut_short or (self._run.steerer.has_sent_last_call and not ctx.partial_output)):
                raise
        finally:
            self._in_output_hook = False
        if ctx.partial_output:
            raise ModelRetry(str(self._run.last_stop))  # the stream skips this part
        self._reply.is_cut = True
        return self._output_of_stop(ctx)

    wrap_output_validate = wrap_output_process

    async def _unless_refused(self, role: Role, empty: object, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do the work, or give `empty` if the stop refuses it, since an error would reach the reader of a stream."""
        try:
            with self._run.work(role):
                return await work()
        except Interrupted:
            self._is_unchecked |= role is Role.CHECK and self._run.is_ending
            if self._in_output_hook or not self._run.is_ending:
                raise
            return empty

    # Nodes.

    async def before_node_run(self, ctx: RunContext[Any], *, node: AgentNode[Any]) -> AgentNode[Any]:
        self._reply.node = node if isinstance(node, ModelRequestNode) else None
        return node

    async def wrap_node_run(
        self,
        ctx: RunContext[Any],
        *,
        node: AgentNode[Any],
        handler: Callable[[AgentNode[Any]], Awaitable[NodeResult[Any]]],
    ) -> NodeResult[Any]:
        """Run a node. If the stop refuses a check on its output, end the run without that output."""
        try:
            with self._run.work(Role.NESTED if isinstance(node, CallToolsNode) else Role.HOOK):
                return await handler(node)
        except Refusal:
            if not (self._has_output and self._run.is_ending):
                raise
        self._is_unchecked = True
        return self._end(ctx)

    async def on_node_run_error(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], error: Exception
    ) -> NodeResult[Any]:
        """End the run if the error is the stop's doing or a rejected last reply, and otherwise raise it."""
        if not (self._reply.is_cut and isinstance(error, Interrupted)):
            is_no_answer = self._run.steerer.has_sent_last_call and isinstance(error, UnexpectedModelBehavior)
            if not (is_no_answer or self._run.has_refused(error)):
                raise error
            self._is_unchecked |= self._has_output and not is_no_answer
            if not isinstance(node, UserPromptNode):
                self._answer_open_calls(ctx)
        return self._end(ctx)

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], result: NodeResult[Any]
    ) -> NodeResult[Any]:
        has_response, self._reply.has_come = self._reply.has_come, False
        self._in_model_step, self._opening, self._latest = False, None, ctx
        if isinstance(node, UserPromptNode):
            await self._after_prompt(ctx, result)
            return result  # `ctx.messages` is stale here, so a stop is left to `wrap_model_request`
        if isinstance(node, ModelRequestNode):
            if self._reply.is_cut:
                internals.drop_empty_response(ctx)
                result = self._end(ctx)
            elif isinstance(result, CallToolsNode) and not has_response:  # another capability stood in for the model
                await self._reporter.response(result.model_response)
        elif isinstance(node, CallToolsNode):
            result = await self._after_tools(ctx, result)
        elif isinstance(result, End):  # the node with which `run_stream` ends
            self._accept(result.data)
            await self._reporter.streamed_output(result.data)
            result = self._end_if_deferred_calls_are_refused(ctx, result)
        return await self._before_next_node(ctx, result)

    async def _after_prompt(self, ctx: RunContext[Any], result: NodeResult[Any]) -> None:
        if self._run.watches_http and internals.SPEND:
            internals.wrap_unhooked(ctx, self._unless_refused)
        if is_watched(self._run):
            internals.wrap_deferred_handlers(ctx, self._run.waiting_for_person)
        await self._reporter.task(ctx.prompt, result.request if isinstance(result, ModelRequestNode) else None)

    async def _after_tools(self, ctx: RunContext[Any], result: NodeResult[Any]) -> NodeResult[Any]:
        """Report the tools' results. After refused deferred calls, go on to a last call that is due, or end."""
        if self._run.is_wrapping_up and (refusals := refuse_deferred_calls(self._run, result)) is not None:
            await self._reporter.results(ctx.messages[-1].parts)
            result = ModelRequestNode(refusals)
        else:
            result = self._end_if_deferred_calls_are_refused(ctx, result)
        if isinstance(result, End):
            self._accept(result.data)
        if isinstance(result, ModelRequestNode):
            await self._reporter.results(result.request.parts)
        elif ctx.messages[-1].run_id == ctx.run_id:
            await self._reporter.results(ctx.messages[-1].parts)
        return result

    async def _before_next_node(self, ctx: RunContext[Any], result: NodeResult[Any]) -> NodeResult[Any]:
        """Pause the run at deferred calls, or end it if the policy allows no further model call."""
        if deferred_calls(result) is not None:
            await pause(self._run, ctx.messages[-1])
        if isinstance(result, ModelRequestNode) and not await self._run.may_continue():
            internals.keep_request(ctx, result.request)
            result = self._end(ctx)
        if ctx.pending_messages and isinstance(result, End) and deferred_calls(result) is None:
            # They would turn the end into another model call.
            await self._reporter.enqueued(ctx, only_asap=False)
            if not await self._run.may_continue() or self._run.is_wrapping_up:  # it has just answered
                internals.keep_enqueued(ctx)
        return result

    def _accept(self, final: FinalResult[Any]) -> None:
        """Take the run's final result as its answer, unless it is the stop's own output."""
        self._run.accept_output(final.tool_call_id)
        if self._run.steerer.has_sent_last_call:  # an image is an answer too
            self._run.steerer.settle(is_answered=not self._output)

    # The end of a stopped run.

    def _end_if_deferred_calls_are_refused(self, ctx: RunContext[Any], result: NodeResult[Any]) -> NodeResult[Any]:
        if (refusals := refuse_deferred_calls(self._run, result)) is None:
            return result
        internals.keep_request(ctx, refusals)
        return self._end(ctx)

    def _end(self, ctx: RunContext[Any]) -> End[FinalResult[Any]]:
        return End(FinalResult(self._output_of_stop(ctx)))

    def _output_of_stop(self, ctx: RunContext[Any]) -> object:
        """Give the output of a run that ends without an answer, or raise the error that stands for one."""
        self._run.steerer.settle(is_answered=False)
        if self._is_unchecked:
            self._withhold_response(ctx)
        if self._run.state.error is not None:
            # The history is whole by now, and `run_stream` must not hand over a made-up output.
            raise self._run.state.error
        if not self._output:  # several hooks may ask, and the user's function is called once
            stop = self._run.last_stop
            assert stop is not None
            if self._stopped_output is not None:
                self._output.append(self._stopped_output(stop))
            else:
                self._output.append(default_output(self._run, ctx, stop, is_in_a_tool=self._is_in_a_tool))
        if isinstance(error := self._output[0], Interrupted):
            self._answer_open_calls(ctx)
            error.messages = list(ctx.messages)
            raise error
        return self._output[0]

    def _answer_open_calls(self, ctx: RunContext[Any]) -> None:
        internals.keep_request(ctx, self._reporter.missing_results(ctx.messages))

    def _withhold_response(self, ctx: RunContext[Any]) -> None:
        """Take the words of the latest response out of the history, because no validator has checked them."""
        if self._in_model_step and self._reply.node is not None:  # `run_stream` has yet to put it in the history
            internals.edit_streamed(self._reply.node, withheld)
        elif responses := [message for message in ctx.messages[-2:] if isinstance(message, ModelResponse)]:
            responses[-1].parts = withheld(responses[-1]).parts


async def _until_rejected(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    """Pass on the events, but not the error of a last reply that has used up the retries.

    The node raises that error again, to `on_node_run_error`.
    """
    with contextlib.suppress(UnexpectedModelBehavior):
        async for event in events:
            yield event
