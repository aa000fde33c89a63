"""One module for each framework: how to give it a model, run it in each mode, and read its history.

A test reaches every framework in one of two ways:

    for kind in installed():                     # on a scripted model, with the test's tools
        outcome = await kind(policy, Model(Call("ping"), "Done"), [ping]).run("Hello", "stream")

    async with on_server("langchain", "anthropic", "stream", server, policy, place="tool") as agent:
        outcome = await agent.run("Hello")       # on its real client; a second run goes on with the conversation
"""

from ._driver import EMPTY, Driver, Outcome, in_thread_with_loop
from ._frameworks import FRAMEWORKS, agent_on, installed, marks_for, on_server
from ._on_server import ASIDE, OnServer
from ._scripted import MODEL_NAME, TOKENS, Call, Model, Reply, Request

__all__ = [
    "ASIDE",
    "EMPTY",
    "FRAMEWORKS",
    "MODEL_NAME",
    "TOKENS",
    "Call",
    "Driver",
    "Model",
    "OnServer",
    "Outcome",
    "Reply",
    "Request",
    "agent_on",
    "in_thread_with_loop",
    "installed",
    "marks_for",
    "on_server",
]
