import asyncio
import copy
import pickle

import openai
import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import StructuredMessage
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel

import stopwhen as sw
from support.agents import HangsOnce, Veto, run_until, speakers, total
from support.scripted import Scripted, build_team
from support.server import Pieces, Rejection, Reply, Server, call

#: A stream sends its role and its text first.
HANG = Reply(Pieces(["HANG"]), hang_after=2)


def team_on(server, policy, stream, tools=None, **options):
    client = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=server.url, api_key="none", **options)
    worker = AssistantAgent("a", client, tools=tools, model_client_stream=stream)
    return client, sw.supervise(build_team("round_robin", [worker], policy))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hung_request_then_a_hung_tool_then_an_answer(stream):
    hang, button = HangsOnce(), sw.ExternalTermination()
    with Server.strict(HANG, call("slow"), "done") as server:
        client, team = team_on(server, button | sw.TextMentionTermination("done"), stream, [hang.tool()])
        async for item in team.run_stream(task="go"):
            if getattr(item, "content", None) == ("HANG" if stream else "go"):  # the last that comes before the hang
                await asyncio.to_thread(server.hanging.wait, 60)
                if not team.last_stop:
                    button.set()
        assert speakers(item) == (["user", "a"] if stream else ["user"])
        assert await asyncio.to_thread(server.client_left.wait, 60), "the connection is closed, so billing stops"
        await run_until(team, hang.hanging, button.set, task=None)
        assert (await team.run()).messages[-1].content == "done"
        assert not server.rejected
        await client.close()


async def test_streamed_replies_are_counted():
    with Server.strict("hello") as server:
        client, team = team_on(server, sw.TokenUsageTermination(200), stream=True)
        assert "total token count: 200," in (await team.run(task="go")).stop_reason
        assert len(server.accepted) == 2
        await client.close()


class Answer(BaseModel):
    text: str


@pytest.mark.parametrize("usage", [(None, 3), (4, None), (None, None)])
@pytest.mark.parametrize("structured", [False, True])
async def test_a_streamed_reply_with_a_null_token_count_is_kept_and_estimated(usage, structured):
    with Server.strict(Reply('{"text":"kept"}', usage=usage)) as server:
        client = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=server.url, api_key="none")
        worker = AssistantAgent(
            "a", client, model_client_stream=True, output_content_type=Answer if structured else None
        )
        types = [StructuredMessage[Answer]]
        team = sw.supervise(build_team("round_robin", [worker], None, max_turns=1, custom_message_types=types))
        assert (await team.run(task="go")).messages[-1].to_text() == '{"text":"kept"}'
        assert team.last_usage.prompt_tokens >= 4 and team.last_usage.completion_tokens >= 3
        assert len(server.accepted) == 1
        await client.close()


async def test_unpatched_a_choice_against_usage_stands_and_warns(monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", "0")
    with Server.strict("hello") as server:
        policy = sw.TokenUsageTermination(200) | sw.MaxMessageTermination(4)
        client, team = team_on(server, policy, stream=True, stream_options={"include_usage": False})
        with pytest.warns(sw.StopwhenWarning, match="no token usage"):
            assert len((await team.run(task="go")).messages) == 4
        await client.close()


@pytest.mark.parametrize("stream", [False, True])
async def test_the_history_of_a_vetoed_call_is_accepted(stream):
    with Server.strict(call("slow"), "done") as server:
        client, team = team_on(server, Veto() | sw.TextMentionTermination("done"), stream, [HangsOnce().tool()])
        assert (await team.run(task="go")).stop_reason == "vetoed"
        assert (await team.run(task="Leave it.")).messages[-1].content == "done"
        assert "was not run" in server.accepted[-1]["messages"][-2]["content"]
        await client.close()


def refusal(request, status, message="refused"):
    """One of an invalid request names its fields."""
    return Rejection(f"{message}, with {list(request.body)}" if status in (400, 422) else message, status)


def refusing_usage(status):
    return lambda request: refusal(request, status) if "stream_options" in request.body else "hello"


def asked_for_usage(server):
    return ["stream_options" in request.body for request in server.requests]


@pytest.mark.parametrize("status", [400, 422])
async def test_a_server_that_refuses_to_report_usage_is_asked_once(status):
    with Server.strict(refusing_usage(status)) as server:
        client, team = team_on(server, sw.MaxMessageTermination(3), stream=True)
        for _ in range(2):
            assert speakers(await team.run(task="go")) == ["user", "a", "a"]
        assert asked_for_usage(server) == [True, False, False, False, False]
        await client.close()


async def test_unpatched_a_limit_that_the_refusal_blinds_says_so(monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", "0")
    with Server.strict(refusing_usage(400)) as server:
        client, team = team_on(server, sw.TokenUsageTermination(50) | sw.MaxMessageTermination(4), stream=True)
        with pytest.warns(sw.StopwhenWarning, match="no token usage"):
            await team.run(task="go")
        await client.close()


async def test_after_the_refusal_a_limit_holds_by_estimates_and_nobody_asks_again():
    with Server.strict(refusing_usage(400)) as server:
        client, team = team_on(server, sw.TokenUsageTermination(200), stream=True)
        assert "Token usage limit" in (await team.run(task="go")).stop_reason
        await client.close()
    assert asked_for_usage(server) == [True] + [False] * len(server.accepted)


@pytest.mark.parametrize(("status", "attempts"), [(400, [True, False]), (401, [True]), (500, [True])])
async def test_another_error_is_neither_masked_nor_remembered(status, attempts):
    with Server.strict(lambda request: refusal(request, status, f"refused attempt {len(server.requests)}")) as server:
        client, team = team_on(server, sw.MaxMessageTermination(2), stream=True, max_retries=0)
        with pytest.raises(RuntimeError, match=f"{status}.*refused attempt {len(attempts)}"):
            await team.run(task="go")
        server.script = ["hello"]
        await team.run(task="go")
        assert asked_for_usage(server) == [*attempts, True] and total(team.last_usage) == 100
        await client.close()


class Router(Scripted):
    def __init__(self, *clients):
        super().__init__()
        self.routes = list(clients)

    def create_stream(self, messages, **options):
        return self.routes[0].create_stream(messages, **options)


WRAPPERS = {
    "cache": ChatCompletionCache,
    "two caches": lambda client: ChatCompletionCache(ChatCompletionCache(client)),
    "router outside": lambda client: Router(ChatCompletionCache(client)),
    "router inside": lambda client: ChatCompletionCache(Router(client)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("supervised_first", [False, True])
async def test_plain_and_supervised_runs_share_a_caches_entries(wrapper, supervised_first):
    with Server.strict("hello") as server:
        inner = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=server.url, api_key="none")
        client = WRAPPERS[wrapper](inner)
        for supervised in (supervised_first, not supervised_first):
            worker = AssistantAgent("a", client, model_client_stream=True)
            team = build_team("round_robin", [worker], sw.MaxMessageTermination(2))
            team = sw.supervise(team) if supervised else team
            assert (await team.run(task="go")).messages[-1].content == "hello"
            if supervised and supervised_first:
                assert total(team.last_usage) == 100
        assert asked_for_usage(server) == [supervised_first]
        await inner.close()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda client: pickle.loads(pickle.dumps(client))])
async def test_the_client_can_be_copied_during_a_run(duplicate):
    twins = []

    async def clone() -> str:
        twins.append(duplicate(client))
        return "cloned"

    with Server.strict(call("clone"), "hello") as server:
        client, team = team_on(server, sw.MaxMessageTermination(2), stream=False, tools=[clone])
        await team.run(task="go")
        await twins[0].create([])
        assert (total(client.total_usage()), total(twins[0].total_usage())) == (100, 200)
        await client.close()
        await twins[0].close()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_without_a_price_is_kept(stream):
    with Server.strict("paid for") as server:
        client = OpenAIChatCompletionClient(
            model="house-7b",
            base_url=server.url,
            api_key="none",
            model_info={**Scripted().model_info, "structured_output": False},
        )
        worker, seen = AssistantAgent("a", client, model_client_stream=stream), []
        with pytest.raises(RuntimeError, match="house-7b"):
            async for item in sw.supervise(build_team("round_robin", [worker], sw.CostTermination(1))).run_stream(
                task="go"
            ):
                seen.append(item)
        assert (seen[-1].type, seen[-1].content, len(server.accepted)) == ("TextMessage", "paid for", 1)
        await client.close()


@pytest.mark.parametrize("steps", range(8))
async def test_a_stream_that_is_cut_as_it_opens_is_closed(steps):
    handle, responses = sw.RunHandle(), []

    def stop_after(steps):
        if steps:
            asyncio.get_running_loop().call_soon(stop_after, steps - 1)
        else:
            handle.stop()

    async def on_response(response):
        responses.append(response)
        stop_after(steps)

    with Server.strict(HANG) as server, handle:
        http = openai.DefaultAsyncHttpxClient(event_hooks={"response": [on_response]})
        client, team = team_on(server, None, stream=True, http_client=http)
        await team.run(task="go")
        assert [response.is_closed for response in responses] == [True]
        assert await asyncio.to_thread(server.client_left.wait, 60)
        await client.close()
