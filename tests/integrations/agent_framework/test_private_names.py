import subprocess
import sys

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agent_framework_orchestrations")

from agent_framework_orchestrations import BaseGroupChatOrchestrator

from stopwhen.integrations.agent_framework import TerminationMiddleware, _internals, with_termination


def test_these_are_all():
    assert [" ".join(names.values()).split() for names in _internals.PRIVATE_NAMES.values()] == [
        ["_wrapped_agent", "_current_run_identity"],
        [
            "_agent",
            "_agent",
            "_handle_messages",
            "_handle_response",
            "_append_messages",
            "_broadcast_messages_to_participants",
            "_autonomous_mode_turns",
            "get_handoff_tool_name",
            "AgentApprovalExecutor",
        ],
    ]


def test_a_version_that_lacks_one_is_named(monkeypatch):
    policy = sw.MaxMessageTermination(2)
    monkeypatch.delattr(BaseGroupChatOrchestrator, "_append_messages")
    with pytest.raises(
        RuntimeError, match=r"agent-framework-orchestrations \S+ has no \S+_append_messages.*pip install"
    ):
        with_termination(None, policy)
    TerminationMiddleware(policy)

    tool, _ = _internals.PRIVATE_NAMES[_internals.CORE]
    monkeypatch.delattr(tool, "_wrapped_agent")
    with pytest.raises(RuntimeError, match=r"agent-framework-core \S+ has no FunctionTool._wrapped_agent"):
        TerminationMiddleware(policy)


def test_one_agent_needs_no_orchestrations():
    code = """
import asyncio, sys
sys.modules["agent_framework_orchestrations"] = None
import agent_framework as af, stopwhen as sw
from stopwhen.integrations.agent_framework import TerminationMiddleware

class Client(af.FunctionInvocationLayer, af.ChatMiddlewareLayer, af.BaseChatClient):
    async def _inner_get_response(self, **request):
        return af.ChatResponse(messages=[af.Message("assistant", [af.Content.from_function_call("1", "ping")])])

guard = TerminationMiddleware(sw.MaxMessageTermination(2))
agent = af.Agent(Client(), tools=[af.tool(lambda: "pong", name="ping")], middleware=[guard])
print(asyncio.run(agent.run("go")).messages[-1].contents[0].result)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == "pong\n", done.stderr
