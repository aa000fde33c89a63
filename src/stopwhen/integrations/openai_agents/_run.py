"""One OpenAI Agents SDK run under a policy, from its start to a result that the conversation can go on from."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from agents import (
    Agent,
    AgentsException,
    MaxTurnsExceeded,
    ModelResponse,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    Usage,
)
from agents.run import DEFAULT_MAX_TURNS

from ..._compat import AnyCondition
from ..._run._coverage import bounds_every_run
from . import _internals as internals
from ._checks import watch_checks
from ._hooks import Hooks
from ._items import task_of
from ._server import keep_unsent_results
from ._subagents import note_stop, tracing_span_of_tool
from ._tools import Stopped


class AgentsRun:
    """Starts the SDK's loop with our hooks, and makes its end, or our error that ended it, into a result."""

    def __init__(self, policy: AnyCondition, agent: Agent[Any], input: Any, options: Mapping[str, Any]) -> None:
        self._agent, self._input, self._task = agent, input, task_of(input)
        if isinstance(input, RunState) and input.get_interruptions():
            internals.TURNS.require()
            internals.APPROVALS.require()
        self._paused = internals.paused_states(input) if isinstance(input, RunState) else {}
        #: The tool call of another run that this one is part of.
        self._parent = tracing_span_of_tool()
        self._hooks = Hooks(policy, agent, input, options)
        self._hooks.lacks_saved_state = not self._paused and self._task is None
        self._run = self._hooks.run
        # The SDK's limit on turns is lifted only if the policy has one that takes its place.
        max_turns = None if bounds_every_run(self._run.plan) else DEFAULT_MAX_TURNS
        self._options = {"max_turns": max_turns, **options, "hooks": self._hooks}

    async def plain(self) -> RunResult:
        hooks, failed = self._hooks, True
        try:
            await self._start()
            with self._watching():
                # A task of its own, so that a cut cannot be mistaken for the caller's cancellation.
                task = asyncio.ensure_future(Runner.run(self._agent, self._input, **self._options))
            error = await _error_of(task)
            is_ours = isinstance(error, Stopped | MaxTurnsExceeded) or hooks.has_unchecked_output
            if is_ours and isinstance(error, AgentsException) and error.run_data is not None and self._run.is_ending:
                self._run.give_up_answer()
                result = hooks.progress.result(error.run_data, self._options["max_turns"])
            else:
                result = task.result()
            await self._complete(result)
            failed = False
            return result
        finally:
            await self._run.close(failed=failed)

    def streamed(self) -> RunResultStreaming:
        if self._hooks.session is not None:
            internals.STREAMED_SESSIONS.require()
        sdk_loop: asyncio.Future[asyncio.Task[Any]] = asyncio.get_running_loop().create_future()
        watcher = asyncio.ensure_future(self._watch_stream(sdk_loop))
        try:
            with self._watching():
                result = self._hooks.stream = Runner.run_streamed(self._agent, self._input, **self._options)
        except BaseException:
            watcher.cancel()
            raise
        task = result.run_loop_task
        assert task is not None
        sdk_loop.set_result(task)
        # The stream's reader waits for this task, takes errors from it and cancels it.
        result.run_loop_task = watcher
        watcher.add_done_callback(lambda _: task.cancel())  # it may be cancelled before it starts
        return result

    async def _watch_stream(self, sdk_loop: asyncio.Future[asyncio.Task[Any]]) -> None:
        """Start the policy's run, wait for a stream's loop, and complete the result before the reader sees the end."""
        hooks, failed = self._hooks, True
        try:
            try:
                await self._start()
            except Exception:
                await asyncio.gather(await sdk_loop, return_exceptions=True)  # it fails at its first hook
                raise
            task = await sdk_loop
            error = await _error_of(task)
            if not (isinstance(error, Stopped) or hooks.drops_first_turn or hooks.has_unchecked_output):
                task.result()
            assert hooks.stream is not None
            await self._complete(hooks.stream)
            failed = False
        finally:
            try:
                await self._run.close(failed=failed)
            except Exception as error:
                internals.raise_after_events(error)
                raise

    async def _start(self) -> None:
        try:
            await self._run.start()
            await self._run.resume(self._paused)
            await self._run.add_task(self._task)
        finally:
            self._hooks.has_started.set()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        watch_checks(self._hooks.session)
        with self._run.work(), internals.watch_steps(self._hooks):
            yield

    async def _complete(self, result: internals.Result) -> None:
        """Take out of a result what is no answer, and keep what the conversation needs to go on."""
        run = self._run
        result.raw_responses = [one for one in result.raw_responses if one is not self._hooks.cut_response]
        self._withhold_unchecked(result)
        if run.stopped and self._hooks.has_failed_call():  # `tool_use_behavior` may have made the error an output
            result.final_output = None
        if result.final_output is None and run.steerer.has_sent_last_call:
            run.steerer.settle(is_answered=False)
        states: dict[str, str] = {}
        if result.interruptions or (result.final_output is None and not run.stopped):
            await run.pause(states)
        internals.keep_paused_states(result, states)
        if run.stopped and result.final_output is None:
            note_stop(self._parent, run.last_stop)
            result.final_output_as = functools.partial(_no_output, str(run.last_stop))  # type: ignore[method-assign]
            self._keep_place_on_server(result)
            if not (isinstance(self._input, RunState) or self._hooks.has_checked_input(result)):
                result.to_state = _no_state  # type: ignore[method-assign]

    def _withhold_unchecked(self, result: internals.Result) -> None:
        """Take out of a result what the stop has kept an input or output guardrail from checking."""
        if self._hooks.drops_first_turn and not isinstance(self._input, RunState):
            internals.leave_out(result, lambda item: True)
            result.raw_responses, result.final_output = [], None
        elif self._hooks.has_unchecked_output:
            output = result.raw_responses.pop().output if result.raw_responses else []
            said = [raw for raw in output if raw.type in ("message", "reasoning")]
            internals.leave_out(result, lambda item: item.raw_item in said)
            result.output_guardrail_results, result.final_output = [], None

    def _keep_place_on_server(self, result: internals.Result) -> None:
        """Keep what a conversation that the provider stores needs in order to go on."""
        if result.raw_responses and self._hooks.session is None:
            keep_unsent_results(result.new_items, result.raw_responses[-1], self._options.get("conversation_id"))
        elif not result.raw_responses and (earlier := self._options.get("previous_response_id")):
            result.raw_responses = [ModelResponse([], Usage(), earlier)]  # or `last_response_id` would be None


async def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    """Wait for the SDK's loop, and give its error or None. Raises only a cancellation of the caller."""
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise
    return None if task.cancelled() else task.exception()


def _no_output(reason: str, /, cls: object, raise_if_incorrect_type: bool = False) -> NoReturn:
    raise TypeError(
        f"The run was stopped before it gave a final output, so there is no {getattr(cls, '__name__', cls)}: {reason}. "
        "Check `result.final_output is None` first."
    )


def _no_state() -> NoReturn:
    raise RuntimeError(
        "The run was stopped before its input guardrails had passed, and a RunState would go on without them. "
        "Run it again with `result.to_input_list()`."
    )
