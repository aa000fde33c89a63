"""Tables of frameworks, APIs and modes for `agent_on`."""

import pytest

from support.drivers import FRAMEWORKS, marks_for


def cases(*, apis=None, streamed=False):
    return [
        pytest.param(name, api, mode, marks=marks_for(name, api))
        for name, framework in FRAMEWORKS.items()
        for api in framework.clients
        for mode in framework.modes
        if (apis is None or api in apis) and (mode.endswith("stream") or not streamed)
        if api == "chat" or not mode.startswith("sync")
    ]


ways = pytest.mark.parametrize(("name", "api", "mode"), cases())
chats = pytest.mark.parametrize(("name", "api", "mode"), cases(apis=["chat"]))
streams = pytest.mark.parametrize(("name", "api", "mode"), cases(streamed=True))
chat_streams = pytest.mark.parametrize(("name", "api", "mode"), cases(apis=["chat"], streamed=True))
owners = pytest.mark.parametrize("owner", ["run", "block"])

#: Where a deadline cuts a tool.
cutting = pytest.mark.parametrize(
    ("name", "api", "mode"),
    [case for case in cases(apis=["chat"]) if case.values[0] != "langgraph" and "sync" not in case.values[2].split()],
)
