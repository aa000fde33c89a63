"""Each framework on its real clients for a `Server`, behind one interface, and the bills to show them.

    async with on_server("langchain", "anthropic", "stream", server, policy, place="tool") as agent:
        outcome = await agent.run("Hello")      # a second run goes on with the conversation

The agent has the tool `work`. At its `place`, code asks the server twice about `ASIDE`.
"""

import asyncio
import contextlib
import functools
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from support import needs, needs_autogen_07
from support.sdks import SDKS
from support.server import APIS

ASIDE = "A question on the side"
_SDK_MODULES = {"chat": "openai", "responses": "openai", "anthropic": "anthropic", "gemini": "google.genai"}
_SDK_MODULES["bedrock"] = "boto3"


class Framework(NamedTuple):
    module: str
    package: str
    #: For each API that it has a client for, the package with that client.
    clients: dict
    modes: tuple
    places: tuple


def _clients(prefix):
    return {
        api: prefix + name
        for api, name in zip(APIS, ("openai", "openai", "anthropic", "gemini", "bedrock"), strict=True)
    }


_LANGCHAIN = _clients("langchain_") | {"gemini": "langchain_google_genai", "bedrock": "langchain_aws"}
_TWO, _THREE = ("async", "stream"), ("async", "stream", "sync")
_FOUR = (*_THREE, "sync stream")
_ANYWHERE = ("tool", "def tool", "subagent", "condition")
_GUARDRAILS = ("input", "parallel", "output", "tool")
FRAMEWORKS = {
    "autogen": Framework(
        "autogen", "autogen_agentchat", {"chat": "autogen_ext"}, _TWO,
        (*_ANYWHERE, "team tool", "selector", "selector_func", "summariser", "custom agent"),
    ),
    "langchain": Framework(
        "langchain", "langchain", _LANGCHAIN, _FOUR,
        (*_ANYWHERE, "before_agent", "before_model", "after_model", "after_agent", "wrap_model_call"),
    ),
    "langgraph": Framework("langchain", "langchain", _LANGCHAIN, _FOUR, (*_ANYWHERE, "node", "router")),
    "pydantic_ai": Framework(
        "pydantic_ai", "pydantic_ai", dict.fromkeys(APIS, "pydantic_ai"), _FOUR,
        (*_ANYWHERE, "instructions", "history processor", "after_model_request", "output validator", "args_validator"),
    ),
    "openai_agents": Framework(
        "openai_agents", "agents", dict.fromkeys(APIS[:2], "agents"), _THREE,
        (*_ANYWHERE, "instructions", "input filter", *(f"{kind} guardrail" for kind in _GUARDRAILS)),
    ),
    "agent_framework": Framework(
        "agent_framework", "agent_framework", _clients("agent_framework_"), _TWO,
        (*_ANYWHERE, "before_run", "after_run", "chat middleware", "agent middleware", "selection_func"),
    ),
}  # fmt: skip


def marks_for(name, api="chat"):
    framework, sdk = FRAMEWORKS[name], _SDK_MODULES[api]
    sdk = sdk if find_spec(sdk.partition(".")[0]) else sdk.partition(".")[0]
    marks = [needs(framework.package, framework.clients[api], sdk, "genai_prices")]
    return [*marks, needs_autogen_07] if name == "autogen" else marks


class Agent:
    """A framework's class gives `build()`, and `run(task)`, whose `Outcome` is of the whole conversation.

    `kept()` gives the texts that are left after an error, and `forget()` starts a new conversation.
    `cut_texts()` gives the replies in the history that are marked as cut, and `seen()` the text streamed so far.
    """

    question = ASIDE

    def __init__(self, api, mode, server, policy, ending, *, place=None, model=None, retries=0, caches=False):
        self.api, self.mode, self.server, self.policy, self.place = api, mode, server, policy, place
        self.model, self._ending, self._retries = model or SDKS[api].model, ending, retries
        self._caches, self.is_curious, self._worked = caches, True, []
        self.streams, self.blocks = mode.endswith("stream"), mode.startswith("sync")
        self._loop = ending.enter_context(contextlib.closing(asyncio.new_event_loop())) if self.blocks else None

    def _connect(self, mode):
        options = {} if self.api in ("gemini", "bedrock") else {"max_retries": self._retries}
        sdk = SDKS[self.api](self.server, mode if self.api != "bedrock" else "sync", **options)
        self.at_end(sdk.close)
        return sdk.client

    def at_end(self, close):
        """On the loop that the client was used on."""

        async def on_its_loop():
            await self.in_thread(lambda: self._loop.run_until_complete(close()))

        self._ending.push_async_callback(on_its_loop if self.blocks else close)

    async def in_thread(self, function):
        def work():
            asyncio.set_event_loop(self._loop)
            try:
                return function()
            finally:
                asyncio.set_event_loop(None)

        return await asyncio.to_thread(work)

    @functools.cached_property
    def sdk(self):
        return self._connect("async")

    @functools.cached_property
    def sync_sdk(self):
        return self._connect("sync")

    def ask_sync(self, place):
        for _ in range(2 * (place == self.place and self.is_curious)):
            self.sync_sdk.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": self.question}]
            )

    async def ask(self, place):
        for _ in range(2 * (place == self.place and self.is_curious)):
            await self.sdk.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": self.question}]
            )

    async def ask_in_tool(self):
        await self.ask("tool")

    @property
    def tool_runs(self):
        return len(self._worked)

    def tool(self):
        def plain() -> str:
            """Does the work."""
            self._worked.append(1)
            self.ask_sync(self.place if self.place in ("tool", "def tool") else "")
            return "worked"

        async def work() -> str:
            """Does the work."""
            self._worked.append(1)
            await self.ask_in_tool()
            return "worked"

        plain.__name__ = "work"
        return plain if self.place == "def tool" or self.blocks else work


@contextlib.asynccontextmanager
async def on_server(name, api, mode, server, policy, **options):
    async with contextlib.AsyncExitStack() as ending:
        kind = import_module(f"{__name__}.{FRAMEWORKS[name].module}").AGENTS[name]
        agent = kind(api, mode, server, policy, ending, **options)
        agent.build()
        yield agent
