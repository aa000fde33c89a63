"""One OpenAI Agents SDK run under a policy, from its start to a result that the conversation can go on from."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from agents import Agent, AgentsException, MaxTurnsExceeded, Runner, RunResult, RunResultStreaming, RunState

from ..._compat import AnyCondition
from ..._run._coverage import bounds_every_run
from . import _internals as internals
from ._hooks import Hooks, Stopped
from ._subagents import note_stop


async def run_plain(policy: AnyCondition, agent: Agent[Any], input: Any, options: Mapping[str, Any]) -> RunResult:
    hooks, failed = Hooks(policy, agent, input, options), True
    try:
        await hooks.start()
        with hooks.span, hooks.watching():
            # A task of its own, so that a cut cannot be mistaken for the caller's cancellation.
            task = asyncio.ensure_future(Runner.run(agent, input, **_with_hooks(options, hooks)))
        error = await _error_of(task)
        is_ours = isinstance(error, Stopped | MaxTurnsExceeded) or hooks.unchecked is not None
        if is_ours and isinstance(error, AgentsException) and error.run_data is not None and hooks.run.is_ending:
            hooks.run.give_up_answer()
            result = hooks.result_so_far(error.run_data)
        else:
            result = task.result()
        await _complete(result, hooks, input)
        failed = False
        return result
    finally:
        await hooks.run.close(failed=failed)


def run_streamed(policy: AnyCondition, agent: Agent[Any], input: Any, options: Mapping[str, Any]) -> RunResultStreaming:
    hooks = Hooks(policy, agent, input, options)
    sdk_loop: asyncio.Future[asyncio.Task[Any]] = asyncio.get_running_loop().create_future()

    async def watch() -> None:
        failed = True
        try:
            try:
                await hooks.start()
            except Exception:
                await asyncio.gather(await sdk_loop, return_exceptions=True)  # it fails at its first hook
                raise
            task = await sdk_loop
            ending = await _error_of(task)
            if (task.cancelled() and hooks.was_cut) or hooks.unchecked or hooks.is_refusal(ending):
                internals.end_cut_stream(result, ending)
            elif not isinstance(ending, Stopped):
                task.result()
            await _complete(result, hooks, input)
            failed = False
        finally:
            try:
                await hooks.run.close(failed=failed)
            except Exception as error:
                internals.raise_after_events(error)
                raise

    # Before the SDK's loop, which acts on approvals as soon as it starts.
    watcher = asyncio.ensure_future(watch())
    try:
        with hooks.span, hooks.watching():
            result = hooks.stream = Runner.run_streamed(agent, input, **_with_hooks(options, hooks))
    except BaseException:
        watcher.cancel()
        raise
    task = hooks.task = result.run_loop_task
    assert task is not None
    sdk_loop.set_result(task)
    # The stream's reader waits for this task, takes errors from it and cancels it.
    result.run_loop_task = watcher
    watcher.add_done_callback(lambda _: task.cancel())  # it may be cancelled before it starts
    return result


def _with_hooks(options: Mapping[str, Any], hooks: Hooks) -> dict[str, Any]:
    """Add our hooks, and lift the SDK's limit on turns only if the policy has one that takes its place."""
    return {**({"max_turns": None} if bounds_every_run(hooks.run.plan) else {}), **options, "hooks": hooks}


async def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    """Wait for the SDK's loop. Raises only a cancellation of the caller."""
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise
    return None if task.cancelled() else task.exception()


async def _complete(result: RunResult | RunResultStreaming, hooks: Hooks, input: object) -> None:
    """Put back the turn that a cut lost, in the result and the session."""
    await hooks.finish()
    if hooks.unchecked is not None:
        internals.withhold(result, hooks.unchecked)
    turn, pause, session = hooks.turn, hooks.pause, hooks.session
    if pause is not None and hooks.answers:
        pause.rewind(result)
        await internals.add_items(result, hooks.answers, None if pause.is_withheld else session)
    elif (
        (hooks.answers or hooks.cut_reply)
        and not (turn and any(response is turn.response for response in result.raw_responses))
        and (isinstance(input, RunState) or _input_was_accepted(result, hooks.input_guardrails))
    ):
        if turn is not None and hooks.answers:
            result.raw_responses = [*result.raw_responses, turn.response]
            await internals.add_items(result, [*turn.response_items(), *hooks.answers], session)
        else:
            await internals.add_items(result, hooks.cut_reply, session)
    if result.final_output is None and (hooks.was_cut or hooks.run.steerer.has_sent_last_call):
        hooks.run.steerer.settle(is_answered=False)
    states: dict[str, str] = {}
    if result.interruptions or (result.final_output is None and not hooks.run.stopped):
        await hooks.run.pause(states)
    internals.keep_paused_states(result, states)
    if hooks.run.stopped and result.final_output is None:
        note_stop(hooks.parent, hooks.run.last_stop)
        result.final_output_as = functools.partial(_no_output, str(hooks.run.last_stop))  # type: ignore[method-assign]


def _input_was_accepted(result: RunResult | RunResultStreaming, guardrails: Sequence[object]) -> bool:
    """Input guardrails run beside the first turn, which must not be kept without their verdict."""
    verdicts = result.input_guardrail_results
    return len(verdicts) >= len(guardrails) and not any(verdict.output.tripwire_triggered for verdict in verdicts)


def _no_output(reason: str, /, cls: object, raise_if_incorrect_type: bool = False) -> NoReturn:
    raise TypeError(
        f"The run was stopped before it gave a final output, so there is no {getattr(cls, '__name__', cls)}: {reason}. "
        "Check `result.final_output is None` first."
    )
