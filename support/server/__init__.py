"""A loopback server for all five provider APIs. Its own count is the truth.

    with Server(lambda request: call("search") if request.number < 3 else "Done") as server:
        OpenAI(base_url=server.url), Anthropic(base_url=server.root), and so on

`Server.strict` also refuses a history that is not whole, and `Server.metered` bills by what it is sent.
"""

from ._formats import events_of, rendered
from ._http import Server
from ._meter import essay, limit_of, setting
from ._replies import Pieces, Raw, Rejection, Reply, call, search, text, think
from ._requests import APIS, Request
from ._rules import STRICT_APIS
from ._scripts import BindingClaude, until_told

__all__ = [
    "APIS",
    "STRICT_APIS",
    "BindingClaude",
    "Pieces",
    "Raw",
    "Rejection",
    "Reply",
    "Request",
    "Server",
    "call",
    "essay",
    "events_of",
    "limit_of",
    "rendered",
    "search",
    "setting",
    "text",
    "think",
    "until_told",
]
