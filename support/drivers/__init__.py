"""Each module here runs a real framework on a scripted model, behind one interface, for the conformance suite."""

import asyncio
import atexit
import itertools
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from support import AUTOGEN_07, NOTHING_MAY_SKIP

MODEL_NAME = "gpt-4o"
TOKENS = (60, 40)
#: In place of a policy: the hooks that an integration uses, doing nothing.
EMPTY = object()
#: The module that a driver file needs, if its name does not say so.
_REQUIRES = {"openai_agents": "agents", "own_loop": "stopwhen", "autogen": "autogen_agentchat"}
_call_ids = itertools.count()


@dataclass
class Call:
    """A call of a tool. Tools take no arguments."""

    name: str
    id: str = ""


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Request:
    """What a framework sent to its model."""

    task: str  # the latest user message
    texts: list[str]  # the text of every message and tool result
    unanswered: set[str]  # the ids of tool calls without a result


@dataclass
class Outcome:
    """What a framework gave its caller."""

    texts: list[str]  # the text of every message and tool result that the caller can get
    unanswered: set[str]
    state: Any = None  # whatever the driver needs to continue the conversation


class Model:
    """Gives its steps in order, then repeats the last. A step is text, a Call, a Reply, an error or a function."""

    def __init__(self, *steps):
        self.steps, self.requests = steps, []

    def _begin(self, request):
        assert not request.unanswered, "a real API rejects a tool call without a result"
        self.requests.append(request)
        step = self.steps[min(len(self.requests), len(self.steps)) - 1]
        return step(request) if callable(step) else step

    def _finish(self, step):
        if isinstance(step, Exception):
            raise step
        reply = Reply(step) if isinstance(step, str) else Reply(calls=[step]) if isinstance(step, Call) else step
        return Reply(reply.text, [Call(call.name, f"call_{next(_call_ids)}") for call in reply.calls])

    async def reply(self, request):
        step = self._begin(request)
        return self._finish(await step if asyncio.iscoroutine(step) else step)

    def reply_blocking(self, request):
        step = self._begin(request)
        return self._finish(asyncio.run(step) if asyncio.iscoroutine(step) else step)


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


def installed():
    drivers = []
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        available = find_spec(_REQUIRES.get(path.stem, path.stem)) and (path.stem != "autogen" or AUTOGEN_07)
        if available or NOTHING_MAY_SKIP:
            drivers += import_module(f"{__name__}.{path.stem}").DRIVERS
    return drivers
