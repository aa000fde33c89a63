import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

import stopwhen as sw
from support.agents import HangsOnce, run_until, speakers
from support.openai_server import OpenAIServer
from support.scripted import build_team


def team_on(server, policy, stream, tools=None, **options):
    client = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=server.url, api_key="none", **options)
    worker = AssistantAgent("a", client, tools=tools, model_client_stream=stream)
    return client, sw.supervise(build_team("round_robin", [worker], policy))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hung_request_then_a_hung_tool_then_an_answer(stream):
    hang, button = HangsOnce(), sw.ExternalTermination()
    with OpenAIServer("HANG", {"tool": "slow"}, "done") as server:
        client, team = team_on(server, button | sw.TextMentionTermination("done"), stream, [hang.tool()])
        run = asyncio.ensure_future(team.run(task="go"))
        await asyncio.to_thread(server.hanging.wait, 60)
        button.set()
        assert speakers(await run) == ["user"]
        assert await asyncio.to_thread(server.client_left.wait, 60), "the connection is closed, so billing stops"
        await run_until(team, hang.hanging, button.set, task=None)
        assert (await team.run()).messages[-1].content == "done"
        assert server.rejected == 0
        await client.close()


async def test_streamed_replies_are_counted():
    with OpenAIServer("hello") as server:
        client, team = team_on(server, sw.TokenUsageTermination(200), stream=True)
        assert "total token count: 200," in (await team.run(task="go")).stop_reason
        assert len(server.requests) == 2
        await client.close()


async def test_a_choice_against_usage_stands_and_warns():
    with OpenAIServer("hello") as server:
        policy = sw.TokenUsageTermination(200) | sw.MaxMessageTermination(4)
        client, team = team_on(server, policy, stream=True, stream_options={"include_usage": False})
        with pytest.warns(sw.StopwhenWarning, match="no token usage"):
            assert len((await team.run(task="go")).messages) == 4
        await client.close()
