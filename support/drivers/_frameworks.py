"""Which frameworks there are, what each needs and can do, and how to get its classes."""

import contextlib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import stopwhen as sw
from support import AUTOGEN_07, NOTHING_MAY_SKIP, needs, needs_autogen_07
from support.server import APIS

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


def installed():
    """The `Driver` classes of each module here whose framework is installed."""
    packages = {framework.module: framework.package for framework in FRAMEWORKS.values()} | {"own_loop": "stopwhen"}
    drivers = []
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        available = find_spec(packages.get(path.stem, path.stem)) and (path.stem != "autogen" or AUTOGEN_07)
        if available or NOTHING_MAY_SKIP:
            drivers += import_module(f"{__package__}.{path.stem}").DRIVERS
    return drivers


@contextlib.asynccontextmanager
async def on_server(name, api, mode, server, policy, **options):
    async with contextlib.AsyncExitStack() as ending:
        kind = import_module(f"{__package__}.{FRAMEWORKS[name].module}").ON_SERVER[name]
        agent = kind(api, mode, server, policy, ending, **options)
        agent.build()
        yield agent


@contextlib.asynccontextmanager
async def agent_on(server, name, api, mode, policy, owner="run", **options):
    """Start the server too, and give the policy to the run or to a block around it."""
    own, handle = (policy, sw.RunHandle()) if owner == "run" else (sw.ExternalTermination(), sw.stop_when(policy))
    with server, handle:
        async with on_server(name, api, mode, server, own, **options) as agent:
            agent.handle = handle
            yield agent
