"""`Run`: the driver for a loop of the user's own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import ParamSpec, TypeVar

from .. import _validate
from .._compat import AnyCondition, BaseChatMessage, FunctionCall, Message, RequestUsage
from .._ledger._calls import Call
from .._policy._calling import require_messages
from .._policy._progress import Progress
from .._policy._record import StopRecord
from .._validate import shown
from ._driven import DrivenRun
from ._interrupt import Interrupted
from ._state import Kind

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Run:
    """One run under its own copy of `policy`, on asyncio. `task` counts as one chat message from `user`.

    Use it in `async with`. Ask `may_continue()` before each model call, and report each response and tool result.
    """

    def __init__(self, policy: AnyCondition, task: str | BaseChatMessage | None = None) -> None:
        if not isinstance(task, str | BaseChatMessage | None):
            raise TypeError(f"task must be a string or a chat message, got {shown(task)}. Pass the user's text.")
        self._policy, self._task = _validate.condition("policy", policy), task
        self._run: DrivenRun | None = None

    async def __aenter__(self) -> Run:
        if self._run is not None:
            raise RuntimeError("A Run is used once. Create another with Run(policy).")
        run = self._run = DrivenRun(self._policy, Kind.REPORTED)
        await run.start()
        try:
            await run.add_task(self._task)
            self._live_run()
        except BaseException:
            await run.close(failed=True)
            raise
        self._block = run.work().__enter__()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> bool:
        assert self._run is not None
        self._block.__exit__(None, None, None)
        ended_by_policy = kind is not None and issubclass(kind, Interrupted) and self.stopped
        await self._run.close(failed=kind is not None and not ended_by_policy)
        return ended_by_policy

    def _live_run(self) -> DrivenRun:
        """Give the live run. A condition's error is raised at once, since the caller has the reply in hand."""
        if self._run is None or self._run.state.is_closed:
            raise RuntimeError("The run is not going on. Use it inside `async with Run(policy) as run:`.")
        if self._run.state.error is not None:
            raise self._run.state.error
        return self._run

    def _call_behind(self, usage: RequestUsage | None) -> Call:
        """Give the call that had this usage. A team around this run may have metered the client already."""
        return self._live_run().meter.call_behind(usage, usage, made_inside=False)

    @property
    def last_stop(self) -> StopRecord | None:
        """Why this run was stopped, or None."""
        return None if self._run is None else self._run.last_stop

    @property
    def stopped(self) -> bool:
        return self.last_stop is not None

    def progress(self) -> Progress:
        return self._live_run().progress()

    async def may_continue(self) -> bool:
        """Say whether another model call may start."""
        await self._live_run().may_continue()
        return not self._live_run().stopped

    async def call(
        self,
        function: Callable[_Arguments, Awaitable[_Result]],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Await a model or tool call that a deadline or a button may cut, which raises `Interrupted`."""
        try:
            with self._live_run().work(cuttable=True):
                return await function(*args, **kwargs)
        except Interrupted:
            self._live_run()
            raise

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
        if not isinstance(tool_calls, Sequence) or not all(isinstance(call, FunctionCall) for call in tool_calls):
            raise TypeError(f"tool_calls must be FunctionCall(id, arguments, name) objects, got {shown(tool_calls)}.")
        if usage is not None:
            _check_usage(usage)
        run = self._live_run()
        await run.add_response(
            text,
            tool_calls=tool_calls,
            usage=usage,
            model=model,
            source=source,
            thought=thought,
            handoff_to=handoff_to,
            call=self._call_behind(usage),
        )
        self._live_run()

    async def add_tool_result(
        self, call_id: str, content: str, *, is_error: bool = False, name: str = "", source: str = "assistant"
    ) -> None:
        """Report a tool's result. `name` and `source` are needed only for a call that an earlier run requested."""
        run = self._live_run()
        if any(call.id == call_id for call in run.turns.unanswered):
            await run.add_tool_result(call_id, content, is_error=is_error)
        else:
            run.turns.add_earlier_result(FunctionCall(call_id, "", name), source, content, is_error=is_error)
        self._live_run()

    async def add_usage(self, usage: RequestUsage, *, model: str | None = None, source: str = "assistant") -> None:
        """Report a model call that is no turn of the run, and that no run inside this one has reported."""
        _check_usage(usage)
        await self._live_run().add_usage(usage, model=model, source=source, call=self._call_behind(usage))
        self._live_run()

    async def add_messages(self, messages: Sequence[Message]) -> None:
        """Report a whole turn that is already in our vocabulary."""
        require_messages(messages)
        await self._live_run().add_messages(messages)
        self._live_run()


def _check_usage(usage: object) -> None:
    if not isinstance(usage, RequestUsage):
        raise TypeError(f"usage must be a RequestUsage(prompt_tokens, completion_tokens), got {shown(usage)}.")
