"""The life cycle of a run, in the terms of a loop around a model API. Every integration is built on it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import ParamSpec, TypeVar

from .._compat import (
    AnyCondition,
    BaseChatMessage,
    FunctionCall,
    FunctionExecutionResult,
    Message,
    RequestUsage,
    TextMessage,
    ToolCallExecutionEvent,
)
from .._policy._condition import require_messages
from .._policy._copy import fresh_copy
from .._policy._progress import Progress
from .._policy._record import StopRecord
from .._validate import condition as checked
from ._policy_run import PolicyRun
from ._responses import INTERRUPTED, NOT_RUN, Response, usage_event

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Interrupted(Exception):
    """`Run.call` was cut, or not started, because of a deadline or a stop button."""

    #: False if the call never began, so that it cannot have had any effect.
    started = True


def unfinished_result(error: Interrupted) -> str:
    """What to record for the tool call that `error` ended."""
    return INTERRUPTED if error.started else NOT_RUN


class Run:
    """One run under its own copy of `policy`, on asyncio. `task` counts as one chat message from `user`.

    Use it in `async with`. Ask `may_continue()` before each model call, and report each response and tool result.
    """

    def __init__(self, policy: AnyCondition, task: str | BaseChatMessage | None = None) -> None:
        if not isinstance(task, str | BaseChatMessage | None):
            raise TypeError(f"task must be a string or a chat message, got {task!r:.100}. Pass the user's text.")
        self._task = TextMessage(source="user", content=task) if isinstance(task, str) else task
        self._policy = checked("policy", policy)
        self._core: PolicyRun | None = None
        self._closed = False
        self._open: list[Response] = []
        #: Events that belong to no response of this run. They are judged before the next model call.
        self._strays: list[Message] = []
        #: Results of an earlier run's parallel calls, by source. They are judged together, like any others.
        self._resumed: dict[str, list[FunctionExecutionResult]] = {}

    async def __aenter__(self) -> Run:
        await self._start(self._prepare())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> bool:
        ended_by_policy = kind is not None and issubclass(kind, Interrupted) and self.stopped
        await self._close(failed=kind is not None and not ended_by_policy)
        return ended_by_policy

    def _prepare(self, *, blocking: bool = False) -> PolicyRun:
        if self._core is not None:
            raise RuntimeError("A Run is used once. Create another with Run(policy).")
        self._core = PolicyRun(fresh_copy(self._policy), original=self._policy, blocking=blocking)
        return self._core

    async def _start(self, core: PolicyRun) -> None:
        try:
            await core.start()
            if self._task is not None:
                await core.end_turn([self._task], [self._task])
            self._running()
        except BaseException:
            await self._close(failed=True)
            raise

    async def _close(self, *, failed: bool = False) -> None:
        if self._closed or self._core is None:
            return
        try:
            if not failed:
                await self._end_open_turns()
                if self._core.error is not None:
                    raise self._core.error
        finally:
            self._closed = True
            await self._core.close(hurry=failed)

    def _going_on(self) -> PolicyRun:
        if self._core is None or self._closed:
            raise RuntimeError("The run is not going on. Use it inside `async with Run(policy) as run:`.")
        return self._core

    def _running(self) -> PolicyRun:
        core = self._going_on()
        if core.error is not None:
            raise core.error
        return core

    @property
    def last_stop(self) -> StopRecord | None:
        """Why this run was stopped, or None."""
        return None if self._core is None else self._core.stop

    @property
    def stopped(self) -> bool:
        return self.last_stop is not None

    def progress(self) -> Progress:
        return self._running().plan.progress()

    async def may_continue(self) -> bool:
        """Whether another model call may start."""
        core = self._running()
        if self._open or self._strays or self._resumed:
            await self._end_open_turns()
        if core.stop is None:
            await core.between_turns()
        self._running()
        return not self.stopped

    async def call(
        self,
        function: Callable[_Arguments, Awaitable[_Result]],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Await a model or tool call that a deadline or a button may cut, which raises `Interrupted`."""
        core = self._running()
        started = not core.is_interrupted()
        if started:
            with core.interrupter.block():
                return await function(*args, **kwargs)
        self._running()
        interrupted = Interrupted(str(core.stop))
        interrupted.started = started
        raise interrupted

    async def add_response(
        self,
        text: str | None = None,
        *,
        tool_calls: Sequence[FunctionCall] = (),
        usage: RequestUsage | None = None,
        model: str | None = None,
        source: str = "assistant",
        thought: str | None = None,
        handoff_to: str | None = None,
    ) -> None:
        """Report a model response. Its turn ends when each of its tool calls has a result."""
        core = self._running()
        if not all(isinstance(call, FunctionCall) for call in tool_calls):
            raise TypeError(f"tool_calls must be FunctionCall(id, arguments, name) objects, got {tool_calls!r:.100}.")
        if usage is not None:
            _check_usage(usage)
        await self._add_resumed()
        # Zero rather than None, so that a token or cost limit warns that it is blind.
        response = Response(source, text or "", tool_calls, usage or RequestUsage(0, 0), model, thought, handoff_to)
        if not tool_calls:
            await self._end_turn(response)
            return
        self._open.append(response)
        response.add_request()
        if core.may_veto:  # apart, because a spent budget lets the tools run and a veto does not
            await core.observe([usage_event(source, response.usage, model)])
            await core.observe(response.events_without_usage(), may_veto=True)
        else:
            await core.observe(response.events)
        self._running()

    async def add_tool_result(
        self, call_id: str, content: str, *, is_error: bool = False, name: str = "", source: str = "assistant"
    ) -> None:
        """Report a tool's result. `name` and `source` are needed only for a call that an earlier run requested."""
        for response in self._open:
            for index, call in enumerate(response.unanswered):
                if call.id == call_id:
                    del response.unanswered[index]
                    result = FunctionExecutionResult(
                        call_id=call_id, name=call.name, content=content, is_error=is_error
                    )
                    response.results.append(result)
                    if not response.unanswered:
                        self._open.remove(response)
                        await self._end_turn(response)
                    return
        result = FunctionExecutionResult(call_id=call_id, name=name, content=content, is_error=is_error)
        self._running()
        self._resumed.setdefault(source, []).append(result)

    async def _add_resumed(self) -> None:
        while self._resumed:
            source, results = self._resumed.popitem()
            await self._add_stray(ToolCallExecutionEvent(source=source, content=results))

    async def add_usage(self, usage: RequestUsage, *, model: str | None = None, source: str = "assistant") -> None:
        """Report a model call that is no turn of the run, such as a tool's own."""
        _check_usage(usage)
        await self._add_stray(usage_event(source, usage, model))

    async def _add_stray(self, event: Message) -> None:
        self._strays.append(event)
        await self._running().observe([event])
        self._running()

    async def add_messages(self, messages: Sequence[Message]) -> None:
        """Report a whole turn that is already in our vocabulary."""
        require_messages(messages)
        await self._judge_turn(messages, messages)

    async def _judge_turn(self, batch: Sequence[Message], unobserved: Sequence[Message]) -> None:
        await self._add_resumed()
        strays, self._strays = self._strays, []
        await self._running().end_turn([*strays, *batch], unobserved)
        self._running()

    async def _end_open_turns(self) -> None:
        while self._open:
            await self._end_turn(self._open.pop(0))
        if self._strays or self._resumed:
            await self.add_messages([])

    async def _end_turn(self, response: Response) -> None:
        ending = response.ending()
        batch = [*response.events, *ending]
        await self._judge_turn(batch, ending if response.calls else batch)


class DrivenRun(Run):
    """A run inside a framework. A condition's error ends it as a cut does, and is raised only when it closes.

    By then the framework has stored the reply that was paid for. Such a run is `stopped`, and has no `last_stop`.
    """

    def _running(self) -> PolicyRun:
        return self._going_on()

    def accept_output(self, call_id: str | None) -> None:
        """That call is the run's typed answer. Say so before its result."""
        for response in self._open:
            response.output = next((call.arguments for call in response.calls if call.id == call_id), response.output)

    @property
    def stopped(self) -> bool:
        return self._core is not None and (self._core.stop is not None or self._core.error is not None)


def _check_usage(usage: object) -> None:
    if not isinstance(usage, RequestUsage):
        raise TypeError(f"usage must be a RequestUsage(prompt_tokens, completion_tokens), got {usage!r:.100}.")
