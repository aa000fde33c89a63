"""What a predicate must do in any library's group chat of a writer and a critic, who speak in turn."""

import re
from pathlib import Path

import pytest

import stopwhen as sw

from .server import Server

#: A policy, the replies, how many of them are made, and how the reason ends.
STOPS = pytest.mark.parametrize(
    ("policy", "replies", "calls", "reason"),
    [
        (sw.MaxMessageTermination(4), ["More."], 3, "current message count: 4"),
        (sw.KeywordTermination("APPROVE", sources="critic"), ["APPROVE", "No.", "A draft.", "APPROVE"], 4, "'critic'"),
        (sw.LoopTermination(), ["The same."], 4, "said nothing new"),
    ],
    ids=["a limit", "a verdict", "a loop"],
)


async def assert_stops_each_chat(chat, policy, replies, calls, reason):
    """`chat(server, predicate)` runs one new chat. A second one on the same predicate starts from nothing."""
    predicate = sw.as_predicate(policy)
    for _ in range(2):
        with Server(*replies) as server:
            await chat(server, predicate)
        assert server.calls == calls, server.calls
        assert predicate.last_stop.reason.endswith(reason), predicate.last_stop


def run_recipe(library, **names):
    """Run the manual's recipe for a library, which finds those names defined. Gives what it has defined itself."""
    page = (Path(__file__).parents[1] / "docs" / "group-chats.md").read_text(encoding="utf-8")
    exec(re.search(rf"```python {library}\n(.*?)```", page, re.DOTALL)[1], names)
    return names
