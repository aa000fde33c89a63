"""`stop_when` over frameworks and their real clients, with no integration inside the block."""

import asyncio
import functools
import json
from contextlib import ExitStack, asynccontextmanager

import pytest

import stopwhen as sw
from support import needs
from support.server import Reply, Server, call, events_of

from . import delegation
from .delegation import BOSS, REPORT, TASK, WORKER, search

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")  # langgraph-supervisor calls it

TEAMS = []
team = functools.partial(delegation.team, TEAMS)
LANGCHAIN = ("langchain", "langchain_openai")
AUTOGEN = ("autogen_agentchat", "autogen_ext", "openai", "tiktoken")
QUESTION = {"messages": [("user", TASK)]}


def openai_client(server, *, is_async=True):
    import openai

    kind = openai.AsyncOpenAI if is_async else openai.OpenAI
    return kind(base_url=server.url, api_key="unused", http_client=http_client(is_async=is_async))


def http_client(*, is_async):
    import openai

    kind = openai.DefaultAsyncHttpxClient if is_async else openai.DefaultHttpxClient
    return kind(verify=False)  # loading certificates is slow


def chat_openai(server, http, **options):
    from langchain_openai import ChatOpenAI

    given = "http_async_client" if hasattr(http, "aclose") else "http_client"
    return ChatOpenAI(model="gpt-4o", base_url=server.url, api_key="unused", **{given: http}, **options)


def last_text(state):
    return state["messages"][-1].text


def langchain_boss(model, wrap=lambda agent: agent):
    from langchain.agents import create_agent
    from langchain_core.tools import StructuredTool

    def ask(task: str):
        return last_text(worker.invoke({"messages": [("user", task)]}))

    async def ask_async(task: str):
        return last_text(await worker.ainvoke({"messages": [("user", task)]}))

    worker = wrap(create_agent(model, [search], system_prompt=WORKER))
    tool = StructuredTool.from_function(ask, ask_async, name="worker", description="Asks the worker.")
    return wrap(create_agent(model, [tool], system_prompt=BOSS))


@team(*LANGCHAIN, modes=["invoke", "stream", "with_retry"])
def langchain(server, mode):
    with http_client(is_async=False) as http:
        model = chat_openai(server, http)
        if mode == "with_retry":
            boss = langchain_boss(model, lambda agent: agent.with_retry(wait_exponential_jitter=False))
        else:
            boss = langchain_boss(model)
        if mode == "stream":
            yield lambda: last_text(list(boss.stream(QUESTION, stream_mode=["messages", "values"]))[-1][1])
        else:
            yield lambda: last_text(boss.invoke(QUESTION))


@team(*LANGCHAIN, modes=["invoke", "stream"])
async def langchain_async(server, mode):
    async def run():
        if mode == "invoke":
            return last_text(await boss.ainvoke(QUESTION))
        return last_text([item async for item in boss.astream(QUESTION, stream_mode=["messages", "values"])][-1][1])

    async with http_client(is_async=True) as http:
        boss = langchain_boss(chat_openai(server, http))
        yield run


@team(*LANGCHAIN, "langgraph_supervisor", orders=[call("transfer_to_worker")])
def langgraph_supervisor(server):
    from langchain.agents import create_agent
    from langgraph_supervisor import create_supervisor

    with http_client(is_async=False) as http:
        model = chat_openai(server, http)
        worker = create_agent(model, [search], system_prompt=WORKER, name="worker")
        graph = create_supervisor([worker], model=model, prompt=BOSS).compile()
        yield lambda: last_text(graph.invoke(QUESTION))


@team(*LANGCHAIN, "langgraph_swarm", orders=[call("transfer_to_worker")], answer=REPORT)
async def langgraph_swarm(server):
    from langchain.agents import create_agent
    from langgraph_swarm import create_handoff_tool, create_swarm

    async def run():
        return last_text(await graph.ainvoke(QUESTION))

    async with http_client(is_async=True) as http:
        model = chat_openai(server, http)
        boss = create_agent(model, [create_handoff_tool(agent_name="worker")], system_prompt=BOSS, name="boss")
        worker = create_agent(model, [search], system_prompt=WORKER, name="worker")
        graph = create_swarm([boss, worker], default_active_agent="boss").compile()
        yield run


@team(*LANGCHAIN, "deepagents", orders=[call("task", description="Look.", subagent_type="worker")])
def deepagents(server):
    from deepagents import create_deep_agent

    with http_client(is_async=False) as http:
        worker = {"name": "worker", "description": "Searches.", "system_prompt": WORKER, "tools": [search]}
        model = chat_openai(server, http, use_responses_api=True)
        boss = create_deep_agent(model, system_prompt=BOSS, subagents=[worker])
        yield lambda: last_text(boss.invoke(QUESTION))


@team("pydantic_ai", "anthropic", modes=["run", "stream"])
async def pydantic_ai(server, mode):
    import anthropic
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def worker(context: RunContext, task: str):
        return (await searcher.run(task, usage=context.usage)).output

    async def run():
        if mode == "run":
            return (await boss.run(TASK)).output
        async with boss.run_stream(TASK) as result:
            return await result.get_output()

    http = anthropic.DefaultAsyncHttpxClient(verify=False)
    async with anthropic.AsyncAnthropic(base_url=server.root, api_key="unused", http_client=http) as client:
        model = AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(anthropic_client=client))
        searcher, boss = Agent(model, instructions=WORKER, tools=[search]), Agent(model, tools=[worker])
        yield run


@team("agents", orders=[call("left", input="Look."), call("right", input="Look.")], width=2, modes=["run", "stream"])
async def openai_agents(server, mode):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    async def run():
        if mode == "run":
            return (await Runner.run(boss, TASK)).final_output
        result = Runner.run_streamed(boss, TASK)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async with openai_client(server) as client:
        model = OpenAIResponsesModel("gpt-4o", client)
        worker = Agent("worker", instructions=WORKER, model=model, tools=[function_tool(search)])
        boss = Agent("boss", model=model, tools=[worker.as_tool(name, "Searches.") for name in ("left", "right")])
        yield run


@team("agent_framework_orchestrations", "agent_framework_openai", orders=["Look."], answer=REPORT)
async def agent_framework(server):
    from agent_framework import Agent
    from agent_framework_openai import OpenAIChatCompletionClient
    from agent_framework_orchestrations import SequentialBuilder

    async def run():
        return (await sequence.run(TASK)).get_outputs()[-1].text

    async with openai_client(server) as client:
        model = OpenAIChatCompletionClient("gpt-4o", async_client=client)
        agents = [Agent(model, BOSS, name="boss"), Agent(model, WORKER, name="worker", tools=[search])]
        sequence = SequentialBuilder(participants=agents).build()
        yield run


@team(*AUTOGEN, modes=["agent_tool", "stream", "plain_tool"])
async def autogen(server, mode, termination_condition=None):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_agentchat.tools import AgentTool
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    def worker(task: str) -> str:
        """AutoGen runs a plain function in an executor's thread."""
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        messages = [{"role": "system", "content": WORKER}, {"role": "user", "content": task}]
        with openai_client(server, is_async=False) as client:
            for _ in range(20):
                reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
                if not reply.tool_calls:
                    break
                (asked,) = reply.tool_calls
                found = search(**json.loads(asked.function.arguments))
                messages += [reply, {"role": "tool", "tool_call_id": asked.id, "content": found}]
        return reply.content

    async def run():
        return (await group.run(task=TASK)).messages[-1].content

    settings = {"base_url": server.url, "api_key": "unused", "http_client": http_client(is_async=True)}
    if mode == "stream_with_usage":
        settings["stream_options"] = {"include_usage": True}
    model = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", **settings)
    options = {"max_tool_iterations": 20, "model_client_stream": "stream" in mode}
    searcher = AssistantAgent("worker", model, system_message=WORKER, tools=[search], **options)
    boss = AssistantAgent("boss", model, tools=[worker if mode == "plain_tool" else AgentTool(searcher)], **options)
    group = RoundRobinGroupChat([boss], termination_condition=termination_condition, max_turns=1)
    try:
        yield run
    finally:
        await model.close()


@pytest.mark.parametrize("team", TEAMS)
class TestFrameworks(delegation.Contract):
    pass


@needs(*LANGCHAIN)
def test_a_framework_that_swallows_the_refusal_returns_and_only_the_handle_tells():
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelRetryMiddleware

    with Server(delegation.for_ever) as server, http_client(is_async=False) as http:
        retries = ModelRetryMiddleware(), ModelRetryMiddleware(initial_delay=0, retry_on=(Exception,))
        default, agent = (create_agent(chat_openai(server, http), [search], middleware=[one]) for one in retries)
        with sw.stop_when(sw.MaxMessageTermination(5)) as handle:
            answer = last_text(agent.invoke(QUESTION))
            with pytest.raises(sw.Interrupted):
                default.invoke(QUESTION)
    assert len(server.requests) == 5 and handle.last_stop.reason in answer


@needs("openai")
def test_results_are_heard_from_a_framework_that_loses_the_ids_of_tool_calls():
    """CrewAI does, when it streams through litellm."""
    messages, cap = [{"role": "user", "content": TASK}], sw.MaxToolCallTermination(3)
    with (
        Server(delegation.for_ever) as server,
        openai_client(server, is_async=False) as client,
        pytest.raises(sw.Interrupted),
        sw.stop_when(cap),
    ):
        for _ in range(10):
            reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
            messages.append({"role": "assistant", "tool_calls": [{**reply.tool_calls[0].model_dump(), "id": None}]})
            messages.append({"role": "tool", "tool_call_id": None, "name": "search", "content": "Found."})
    assert server.calls == 3


@needs("anthropic")
def test_a_stream_that_is_left_open_after_its_stop_reason_is_heard_before_the_next_call():
    """litellm does not wait for Anthropic's last event, which says nothing."""
    import anthropic

    request = {"model": "claude-sonnet-4-6", "max_tokens": 100, "messages": [{"role": "user", "content": TASK}]}
    with (
        Server(Reply(REPORT, hang_after=len(events_of(Reply(REPORT), "anthropic")) - 1)) as server,
        anthropic.Anthropic(base_url=server.root, api_key="unused") as client,
        ExitStack() as streams,
        pytest.raises(sw.Interrupted),
        sw.stop_when(sw.TokenUsageTermination(300)) as handle,
    ):
        for _ in range(10):
            stream = streams.enter_context(client.messages.create(**request, stream=True))
            while next(stream).type != "message_delta":
                pass
    assert (server.calls, handle.usage.total_tokens, handle.usage.estimated) == (3, 300, False)


@needs(*AUTOGEN)
@pytest.mark.parametrize("mode", ["agent_tool", "stream_with_usage", "plain_tool"])
async def test_a_budget_that_both_a_plain_team_and_the_block_name_is_charged_once(mode):
    budget = sw.Budget(10_000)
    orders = delegation.Team(None, [call("worker", task="Look.")])
    with Server(delegation.script(orders, delegation.twice)) as server:
        built = asynccontextmanager(autogen)(server, mode, sw.BudgetTermination(budget))
        async with built as run, sw.stop_when(sw.BudgetTermination(budget)) as handle:
            assert await run() == delegation.ANSWER
    assert (await budget.status()).tokens == handle.usage.total_tokens == server.tokens == 500
