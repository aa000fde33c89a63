"""One run across the agents of a group chat or handoff workflow."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from agent_framework import (
    AgentContext,
    AgentExecutor,
    AgentExecutorResponse,
    AgentMiddleware,
    AgentResponse,
    Content,
    Executor,
    Message,
    ResponseStream,
    Workflow,
    WorkflowContext,
    WorkflowEvent,
    WorkflowRunResult,
)
from agent_framework_orchestrations import (
    AgentBasedGroupChatOrchestrator,
    BaseGroupChatOrchestrator,
    HandoffAgentExecutor,
    MagenticOrchestrator,
    clean_conversation_for_handoff,
)

from ..._compat import AnyCondition
from ..._run._driven import DrivenRun
from ..._run._responses import stopped_subagent
from ..._warn import warn
from . import _internals
from ._messages import answered_calls, new_input, text_of, usage_of
from ._middleware import Next, Transient, check_watchable, is_watchable, read
from ._turn import AgentTurn, start_run

_Context = WorkflowContext[Any, Any]
_Handler = Callable[[Any, _Context], Awaitable[None]]


class _NoDecision(BaseException):
    """Ends a round whose orchestrator agent was stopped. An `Exception` would be logged and retried."""


@dataclass
class _Progress:
    """What one run of the workflow has done so far."""

    run: DrivenRun
    #: An earlier run's tool calls that this run's input answers.
    answers: set[str]
    #: Whether the policy saw the model responses of the turn that is ending.
    turn_was_seen: bool = False
    #: Whether the latest turn has ended with a reply, so that no agent is at work.
    has_reply: bool = False
    #: The replies that the workflow has not output.
    withheld: list[Message] = field(default_factory=list)

    def skip_needless_last_call(self) -> None:
        """Make a wrap-up a plain stop, if the latest turn has just given a reply."""
        if self.has_reply:
            self.run.give_up_answer()


class Watcher:
    """Puts each run of one workflow under the policy, by wrapping its `run`, its agents and a group chat's rounds."""

    def __init__(self, workflow: Workflow, policy: AnyCondition) -> None:
        if not isinstance(workflow, Workflow):
            fix = "Call .build() first." if hasattr(workflow, "build") else "For an agent, use TerminationMiddleware."
            raise TypeError(f"workflow must be a Workflow, got {type(workflow).__name__}. {fix}")
        if "run" in vars(workflow) and isinstance(getattr(workflow.run, "__self__", None), Watcher):
            raise ValueError(f"workflow {workflow.name!r} already has a policy. Pass one, combined with `|`.")
        start = workflow.get_start_executor()
        if isinstance(start, MagenticOrchestrator) or not isinstance(
            start, BaseGroupChatOrchestrator | HandoffAgentExecutor
        ):
            raise ValueError(
                f"workflow must come from GroupChatBuilder or HandoffBuilder, got one that starts with "
                f"{type(start).__name__}. Give each of its agents a TerminationMiddleware instead."
            )
        (_internals.HANDOFFS if isinstance(start, HandoffAgentExecutor) else _internals.GROUP_CHATS).require()
        self._workflow, self._policy, self._start = workflow, policy, start
        self._run_workflow: Callable[..., Any] = workflow.run
        self._cancel_requests = workflow.cancel_pending_requests
        # A workflow refuses concurrent runs, so one slot is enough.
        self.progress: _Progress | None = None
        #: The state of a paused run. `cancel_pending_requests` brings back no request that would carry it.
        self._paused_states: Mapping[str, str] = {}

    def install(self) -> None:
        for executor in list(self._executors_with_agents()):
            member = _Member(self, executor, self._workflow.executors)
            _internals.set_agent(executor, _WatchedAgent(_internals.agent_of(executor), member))
        if isinstance(self._start, BaseGroupChatOrchestrator):
            _internals.wrap_rounds(self._start, self._on_input, self._on_reply)
        vars(self._workflow).update(run=self._run, cancel_pending_requests=self._cancel_pending_requests)

    def _executors_with_agents(self) -> Iterator[AgentExecutor | AgentBasedGroupChatOrchestrator]:
        """Yield the executors whose model calls the policy can see, and warn of any other participant."""
        for outer in self._workflow.get_executors_list():
            executor = outer.workflow.get_start_executor() if _internals.waits_for_approval(outer) else outer
            if isinstance(executor, HandoffAgentExecutor | AgentBasedGroupChatOrchestrator):
                check_watchable(_internals.agent_of(executor))
                yield executor
            elif isinstance(executor, AgentExecutor) and is_watchable(executor.agent):
                yield executor
            elif executor is not self._start:
                warn(
                    f"The policy cannot see inside the turns of participant {executor.id!r}: each reply counts as one "
                    "message, and is not cut. For more, make it an Agent whose client has ChatMiddlewareLayer.",
                    stacklevel=4,
                )

    def _run(self, message: Any = None, *, stream: bool = False, **options: Any) -> Any:
        inner = self._run_workflow(message, stream=stream, **options)
        responses: Mapping[str, object] = options.get("responses") or {}
        messages = [*new_input(_messages_in(message)), *_messages_in(list(responses.values()))]
        if not stream:
            return self._to_the_end(inner, messages)

        async def events() -> AsyncIterator[WorkflowEvent[Any]]:
            async with self._running(messages) as run, inner:
                span = run.work()
                while (event := await read(inner, span)) is not None:
                    yield event

        return ResponseStream(events(), finalizer=lambda _: inner.get_final_response())

    async def _cancel_pending_requests(self, *arguments: Any, **options: Any) -> WorkflowRunResult:
        """Cancel the requests under the policy, because that resumes the agents without going through `run`."""
        return await self._to_the_end(self._cancel_requests(*arguments, **options), [], cancels=True)

    async def _to_the_end(
        self, inner: Coroutine[Any, Any, WorkflowRunResult], messages: list[Message], *, cancels: bool = False
    ) -> WorkflowRunResult:
        with contextlib.closing(inner):  # never awaited if the run cannot start
            async with self._running(messages, cancels=cancels) as run:
                with run.work():
                    result = await inner
        if run.stopped:
            result[:] = [event for event in result if not _is_empty_output(event)]
        return result

    @contextlib.asynccontextmanager
    async def _running(self, messages: list[Message], *, cancels: bool = False) -> AsyncIterator[DrivenRun]:
        async with contextlib.AsyncExitStack() as ending:
            run = await start_run(self._policy, messages, ending)
            if cancels:
                await run.resume(self._paused_states)
            progress = self.progress = _Progress(run, answered_calls(messages))
            try:
                yield run
            finally:
                if self.progress is progress:  # an abandoned stream may be closed during a later run
                    self.progress, self._paused_states = None, run.pauses.latest or {}

    def current(self) -> _Progress:
        if self.progress is None:
            raise RuntimeError("This workflow's executors have a policy, so they run only through its own run().")
        return self.progress

    async def _on_input(self, handle: _Handler, messages: list[Message], context: _Context) -> None:
        await self._next_round(functools.partial(handle, messages, context), messages, None, context)

    async def _on_reply(self, handle: _Handler, reply: Any, context: _Context) -> None:
        """Report a participant's reply, unless its turn has done so, and go on to the next round."""
        progress, speaker = self.current(), context.get_source_executor_id()
        response = reply.agent_response if isinstance(reply, AgentExecutorResponse) else None
        messages = response.messages if response else [reply.message]
        # A reply that waited for approval was counted in the run that made it.
        waited = _internals.waits_for_approval(self._workflow.executors[speaker])
        if not progress.turn_was_seen and not waited and not (progress.run.stopped and not messages):
            usage = usage_of(response.usage_details if response else None)
            await progress.run.add_response(text_of(messages), usage=usage, source=speaker, call=None)
        progress.turn_was_seen, progress.has_reply = False, True
        if not self._workflow.is_terminal_executor(speaker):
            progress.withheld += messages
        news = clean_conversation_for_handoff(messages)
        await self._next_round(functools.partial(handle, reply, context), news, speaker, context)

    async def _next_round(self, go_on: Next, news: list[Message], speaker: str | None, context: _Context) -> None:
        """Let the orchestrator `go_on`, or at a stop end the chat with the run's replies as its output.

        `news` are the latest messages, from `speaker` or with None from the user.
        """
        progress = self.current()
        may_continue = await progress.run.may_continue()
        progress.skip_needless_last_call()
        if may_continue and not progress.run.stopped:
            try:
                await go_on()
                return
            except (_NoDecision, Exception) as error:
                if not (isinstance(error, _NoDecision) or progress.run.has_refused(error)):
                    raise
                progress.run.give_up_answer()
        else:
            _internals.remember(self._start, news)
        # The others must hear the last words, or the next run would go on without them.
        others = [name for name in self._workflow.executors if name not in (speaker, self._start.id)]
        if news:
            await _internals.broadcast(self._start, news, context, others)
        stop = progress.run.last_stop
        if stop is not None and not (speaker and text_of(news)) and _internals.is_inside_an_agent():
            progress.withheld.append(Message("assistant", [stopped_subagent(stop.reason)]))
        if progress.withheld:
            response: AgentResponse[Any] = AgentResponse(messages=progress.withheld)
            for output in response.to_updates() if context.is_streaming() else [response]:
                await context.yield_output(output)


class _Member(Transient, AgentMiddleware):
    """The middleware that makes each run of one executor's agent a turn of the workflow's run."""

    def __init__(self, watcher: Watcher, executor: Executor, names: Iterable[str]) -> None:
        self._watcher, self._executor = watcher, executor
        targets = names if isinstance(executor, HandoffAgentExecutor) else ()
        self._handoffs = {_internals.handoff_tool_name(target): target for target in targets}

    async def process(self, context: AgentContext, call_next: Next) -> None:
        progress, executor = self._watcher.current(), self._executor
        is_orchestrator = isinstance(executor, AgentBasedGroupChatOrchestrator)
        answers = set() if is_orchestrator else progress.answers & answered_calls(context.messages)
        progress.answers -= answers
        progress.skip_needless_last_call()
        turn = AgentTurn(progress.run, context, answers=answers, handoffs=self._handoffs, usage_only=is_orchestrator)

        def on_end(failure: object, *_: object) -> None:
            progress.turn_was_seen = (turn.has_responded or turn.halted) and not is_orchestrator
            if not is_orchestrator:
                progress.has_reply = not (turn.tools.handed_off or progress.run.pauses.latest is not None)
            if is_orchestrator and turn.halted:
                progress.run.give_up_answer()
            progress.skip_needless_last_call()
            if failure is None and progress.run.stopped:
                if is_orchestrator and (
                    turn.halted or not turn.has_responded
                ):  # a policy of its own may have stopped first
                    raise _NoDecision
                if isinstance(executor, HandoffAgentExecutor):
                    # An autonomous agent then asks the user like any other, so the chat can go on.
                    _internals.use_up_autonomous_turns(executor)

        async with contextlib.AsyncExitStack() as ending:
            ending.push(on_end)
            await turn.take(context, call_next, ending)


class _WatchedAgent:
    """Stands in for an agent in one executor, so that the agent itself is not changed."""

    def __init__(self, agent: Any, member: _Member) -> None:
        self._agent, self._member = agent, member

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_agent"), name)

    def run(self, *arguments: Any, **options: Any) -> Any:
        options["middleware"] = [*(options.get("middleware") or ()), self._member]
        return self._agent.run(*arguments, **options)


def _messages_in(value: object) -> list[Message]:
    """Give the messages in a workflow's input, or in responses to its requests."""
    if isinstance(value, Message):
        return [value]
    if isinstance(value, str | Content):
        return [Message("user", [value])]
    if isinstance(value, list | tuple):
        return [message for item in value for message in _messages_in(item)]
    return _messages_in(value.messages) if hasattr(value, "messages") else []


def _is_empty_output(event: WorkflowEvent[Any]) -> bool:
    is_output = event.type in ("output", "intermediate")
    return is_output and isinstance(event.data, AgentResponse) and not event.data.messages
