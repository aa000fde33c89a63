"""A framework on a scripted `Model`, with a test's own tools."""

import asyncio
import atexit
from dataclasses import dataclass
from typing import Any

#: In place of a policy: the hooks that an integration uses, doing nothing.
EMPTY = object()


@dataclass
class Outcome:
    """What a framework gave its caller."""

    texts: list[str]  # the text of every message and tool result that the caller can get
    unanswered: set[str]
    state: Any = None  # whatever the driver needs to continue the conversation


class Driver:
    """One agent object, named "assistant", with one policy (or None for no stopwhen at all).

    It calls the model until a reply has no tool calls. Each reply reports TOKENS and MODEL_NAME. `tools` are plain or
    async functions. One that raises gives the model an error result, by the framework's usual means.

    For the benchmark, a driver also takes EMPTY, and has `async def with_history(count)`: an Outcome to go on from,
    whose conversation has that many text messages.
    """

    #: "sync" runs in a worker thread, with the caller's context and no event loop.
    modes = ("plain", "stream", "sync")
    #: The modes in which a deadline or button cuts a call in flight.
    cuts_model_in = cuts_tool_in = modes
    #: False where the framework's object cannot serve two runs, so each takes `policy.fresh()`.
    copies_policy = True

    def __init__(self, policy, model, tools=()):
        self.policy, self.model, self.tools = policy, model, tools

    async def run(self, task, mode, after=None):
        """Give an Outcome. `after` is the Outcome whose conversation this run continues."""
        raise NotImplementedError


_idle_loops = []
atexit.register(lambda: [loop.close() for loop in _idle_loops])


async def in_thread_with_loop(function):
    """For a `run_sync` that uses its thread's event loop. Runs in a row get the same one, as in a real thread."""

    def work():
        try:
            loop = _idle_loops.pop()
        except IndexError:
            loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        try:
            return function()
        finally:
            asyncio.set_event_loop(None)
            loop._asyncgens_shutdown_called = False  # the SDK's own run_sync sets it, and later generators would warn
            _idle_loops.append(loop)

    return await asyncio.to_thread(work)
