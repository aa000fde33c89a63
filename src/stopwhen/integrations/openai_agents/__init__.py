"""Stop an OpenAI Agents SDK run by a policy: use `TerminationRunner(policy)` in place of `Runner`."""

from __future__ import annotations

import asyncio
import contextlib
import warnings
from typing import TYPE_CHECKING, TypeVar

from ..._compat import AnyCondition
from ..._run._coverage import needs_of, warn_of_idle_conditions, warn_of_late_limits
from ..._validate import condition as checked
from .._extras import requires

with requires("openai-agents", "'openai-agents>=0.24,<1'"):
    from agents import Agent, RunResult, RunResultStreaming, RunState, TResponseInputItem

    from . import _internals as internals

from ._run import AgentsRun

if TYPE_CHECKING:
    from agents.run import RunOptions
    from typing_extensions import Unpack

__all__ = ["TerminationRunner"]

_Context = TypeVar("_Context")


class TerminationRunner:
    """Runs agents as `agents.Runner` does, and ends each run when its own copy of `policy` fires.

    The methods take what `Runner`'s take, `hooks` included, and give the SDK's own results. `max_turns` defaults to
    None if a limit on messages, tools, spend or time alone stops the run.

    A run that is stopped before its answer has a `final_output` of None, and its `final_output_as` raises `TypeError`.
    Read why it stopped from a `RunHandle`. Go on with the same session, or with `result.to_input_list()` and
    `result.last_agent`.
    """

    def __init__(self, policy: AnyCondition) -> None:
        self._policy = checked("policy", policy)
        internals.RESULTS.require()
        needs = needs_of(policy)
        if needs.cuts or needs.steers or needs.limits_spend:
            internals.TURNS.require()
            internals.MODEL_CALLS.require()
        warn_of_late_limits(self._policy)
        warn_of_idle_conditions(policy, "the OpenAI Agents SDK")

    async def run(
        self,
        starting_agent: Agent[_Context],
        input: str | list[TResponseInputItem] | RunState[_Context],
        **options: Unpack[RunOptions[_Context]],
    ) -> RunResult:
        """Run the agent as `Runner.run` does. A stop raises nothing, and gives a result of the turns so far."""
        return await AgentsRun(self._policy, starting_agent, input, options).plain()

    def run_streamed(
        self,
        starting_agent: Agent[_Context],
        input: str | list[TResponseInputItem] | RunState[_Context],
        **options: Unpack[RunOptions[_Context]],
    ) -> RunResultStreaming:
        """Start the agent as `Runner.run_streamed` does. A stop ends the stream.

        As with `Runner`, leaving the stream early does not end the run: call `result.cancel()`.
        """
        return AgentsRun(self._policy, starting_agent, input, options).streamed()

    def run_sync(
        self,
        starting_agent: Agent[_Context],
        input: str | list[TResponseInputItem] | RunState[_Context],
        **options: Unpack[RunOptions[_Context]],
    ) -> RunResult:
        """Run the agent as `run` does, from synchronous code. Raises `RuntimeError` inside a running event loop."""
        loop = _default_loop()
        task = loop.create_task(self.run(starting_agent, input, **options))
        try:
            return loop.run_until_complete(task)
        except BaseException as error:
            task.cancel()  # it is still going after Ctrl-C
            ended = asyncio.gather(task, return_exceptions=True)
            while not ended.done():
                try:
                    loop.run_until_complete(ended)
                except (KeyboardInterrupt, SystemExit) as again:
                    if again is not error:  # each task that passes the first one on ends the loop anew
                        raise
            raise


def _default_loop() -> asyncio.AbstractEventLoop:
    """Give the loop that `Runner.run_sync` uses and leaves open, because sessions and clients stay tied to it."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise RuntimeError("run_sync cannot be called while an event loop is running. Use `await runner.run(...)`.")
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.filterwarnings("ignore", "There is no current event loop", DeprecationWarning)
        loop = asyncio.get_event_loop()
        if not loop.is_closed():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop
