import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.anthropic import AnthropicChatCompletionClient

import stopwhen as sw
from support.agents import HangsOnce, Veto, run_until
from support.notes import notes_in
from support.scripted import Scripted
from support.server import Rejection, Reply, Server, call, think


def blocks(message, kind):
    return [block for block in message["content"] if isinstance(block, dict) and block["type"] == kind]


def last_text(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def fault_in(request):
    """Beyond the server's own rules: where a tool result stands, how a request ends, and thinking before a call."""
    waiting = set()
    for message in request["messages"]:
        if waiting != {block["tool_use_id"] for block in blocks(message, "tool_result")}:
            return "each tool_use needs its tool_result in the next message"
        if not message["content"] or any(not block.get("signature") for block in blocks(message, "thinking")):
            return "empty content, or thinking without a signature"
        waiting = {block["id"] for block in blocks(message, "tool_use")}
    last = request["messages"][-1]
    if waiting or last["role"] != "user":
        return "the conversation must end with a user message"
    if "thinking" in request and blocks(last, "tool_result") and not blocks(request["messages"][-2], "thinking"):
        return "a final assistant message must start with a thinking block"
    return None


def claude(*steps):
    """A server whose model thinks if it is asked to. A step of None hangs, in a stream within its first block."""

    def answer(request):
        if fault := fault_in(request.body):
            return Rejection(fault)
        step, thoughts = steps[min(request.number, len(steps) - 1)], [think()] * ("thinking" in request.body)
        return Reply(*thoughts, step or "Never.", hang_after=None if step else 3)

    return Server.strict(answer)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("cut", ["model", "tool", "veto"])
@pytest.mark.parametrize("next_task", [None, "Go on."])
async def test_a_cut_history_is_accepted(stream, thinking, cut, next_task):
    hang, button = HangsOnce(), sw.ExternalTermination()
    with claude(None if cut == "model" else call("slow"), "done") as server:
        client = AnthropicChatCompletionClient(
            model="claude-sonnet-4-6",
            base_url=server.root,
            api_key="none",
            model_info={**Scripted().model_info, "structured_output": False},
            **({"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinking else {}),
        )
        worker = AssistantAgent("a", client, tools=[hang.tool()], model_client_stream=stream)
        policy = (Veto() if cut == "veto" else button) | sw.TextMessageTermination("a")
        team = sw.supervise(RoundRobinGroupChat([worker], termination_condition=policy))
        if cut == "model":
            run = asyncio.ensure_future(team.run(task="go"))
            await asyncio.to_thread(server.hanging.wait, 60)
            button.set()
            await run
        else:
            await run_until(team, hang.hanging, button.set)
        assert (await team.run(task=next_task)).messages[-1].content == "done"
        assert (len(server.requests), server.calls, "thinking" in server.accepted[-1]) == (2, 2, thinking)
        await client.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("style", [{}, {"max_tool_iterations": 9}, {"reflect_on_tool_use": True}], ids=str)
async def test_a_last_call_is_accepted(stream, thinking, style):
    async def work() -> str:
        return "worked"

    with claude(call("work"), "done") as server:
        client = AnthropicChatCompletionClient(
            model="claude-sonnet-4-6",
            base_url=server.root,
            api_key="none",
            model_info={**Scripted().model_info, "structured_output": False},
            **({"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinking else {}),
        )
        worker = AssistantAgent("a", client, tools=[work], system_message="Work.", model_client_stream=stream, **style)
        policy = sw.MaxToolCallTermination(1).wrap_up("Answer now.")
        team = sw.supervise(RoundRobinGroupChat([worker], termination_condition=policy))
        assert (await team.run(task="go")).messages[-1].content == "done" and team.last_stop.wrapped_up
        last = server.accepted[-1]
        assert (last["system"], last["tool_choice"]) == ("Work.", {"type": "none"})
        assert notes_in(last_text(last)) == ["Answer now."]
        assert server.served == server.requests
        await client.close()
