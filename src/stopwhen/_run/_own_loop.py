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
    """One run of a loop of your own under a fresh copy of `policy`, on asyncio.

        async with Run(policy, task) as run:
            while await run.may_continue():
                text = await run.call(ask_model)
                await run.add_response(text, usage=RequestUsage(60, 40), model="gpt-4o")
        print(run.last_stop)

    Ask `may_continue()` before each model call, and report each response and tool result. `task` counts as one chat
    message from `user`. A `Run` is used once, and a condition's error is raised by the method that meets it.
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
        """Give the run that is going on. A condition's error is raised at once, since the caller has the reply."""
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
        """Why this run was stopped, or None if it was not. This stays readable after the run."""
        return None if self._run is None else self._run.last_stop

    @property
    def stopped(self) -> bool:
        """Whether the policy, a handle or an enclosing run has stopped this run."""
        return self.last_stop is not None

    def progress(self) -> Progress:
        """Give how near the policy is to its limits. Raises RuntimeError outside the `async with`."""
        return self._live_run().progress()

    async def may_continue(self) -> bool:
        """Say whether another model call may start. A turn that still lacks tool results ends without them."""
        await self._live_run().may_continue()
        return not self._live_run().stopped

    async def call(
        self,
        function: Callable[_Arguments, Awaitable[_Result]],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Await `function(*args, **kwargs)`, a model or tool call that a deadline or a button may cut.

        A cut raises `Interrupted`, which ends the `async with` quietly if you do not catch it.
        """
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
        """Report a model's response. The response's turn ends when each of its `tool_calls` has a result.

        Limits on tokens and money count `usage`, and price it by `model`. `source` names the agent, `thought` is its
        reasoning, and `handoff_to` names the agent that it hands the conversation to.
        """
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
        """Report the result of the tool call with that id.

        `name` and `source` are needed only for a call that an earlier run requested.
        """
        run = self._live_run()
        if any(call.id == call_id for call in run.turns.unanswered):
            await run.add_tool_result(call_id, content, is_error=is_error)
        else:
            run.turns.add_earlier_result(FunctionCall(call_id, "", name), source, content, is_error=is_error)
        self._live_run()

    async def add_usage(self, usage: RequestUsage, *, model: str | None = None, source: str = "assistant") -> None:
        """Report a model call that is no turn of the run, such as a tool's own.

        Leave out the calls of a run inside this one, which are counted already.
        """
        _check_usage(usage)
        await self._live_run().add_usage(usage, model=model, source=source, call=self._call_behind(usage))
        self._live_run()

    async def add_messages(self, messages: Sequence[Message]) -> None:
        """Report a whole turn that is already made of the classes in `stopwhen.messages`."""
        require_messages(messages)
        await self._live_run().add_messages(messages)
        self._live_run()


def _check_usage(usage: object) -> None:
    if not isinstance(usage, RequestUsage):
        raise TypeError(f"usage must be a RequestUsage(prompt_tokens, completion_tokens), got {shown(usage)}.")
