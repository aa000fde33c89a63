"""A history that was cut is one that the provider accepts, with LangChain's Anthropic and OpenAI clients."""

import asyncio
import gc
import uuid

import pytest

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN
from support import NOTHING_MAY_SKIP
from support.server import STRICT_APIS, Reply, call, events_of, search, think

if not NOTHING_MAY_SKIP:
    pytest.importorskip("langchain")
    pytest.importorskip("langchain_anthropic")
    pytest.importorskip("langchain_openai")

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda

from support.builders.langchain import provider
from support.custom import never, veto
from support.drivers.langchain import LangChainThread, LangGraphThread, as_tool, before_stand_in, run_graph

RICH = think(), "Looking.", search(), think(), call("quick"), call("slow")


def graph_of(kind, policy, model, slow=lambda: "slow result"):
    tools = [as_tool(function) for function in (named("quick", lambda: "quick result"), named("slow", slow))]
    return kind(policy, None).build(model.bind_tools(tools) if kind is LangGraphThread else model, tools)


def named(name, function):
    function.__name__ = function.__doc__ = name
    return function


def new_thread():
    return {"configurable": {"thread_id": str(uuid.uuid4())}}


async def go_on(server, model, graph, thread):
    """With the bare model, which mends nothing, and in the graph's thread. Gives the last request."""
    server.script = [Reply("end")]
    assert (await model.ainvoke([*graph.get_state(thread).values["messages"], HumanMessage("again")])).text == "end"
    assert (await graph.ainvoke({"messages": "again"}, thread))["messages"][-1].text == "end"
    return str(server.accepted[-1])


@pytest.mark.slow_rows
@pytest.mark.parametrize("api", STRICT_APIS)
async def test_a_cut_at_each_event_of_a_reply(api):
    with provider(api) as (server, model):
        graph = graph_of(LangChainThread, never(), model)
        for events in [None, *range(len(events_of(Reply(*RICH), api)))]:
            server.script, thread = [Reply(*RICH, hang_after=events or 0)], new_thread()
            server.hanging.clear()
            with sw.RunHandle() as handle:
                mode = "plain" if events is None else "stream"
                running = asyncio.ensure_future(run_graph(graph, {"messages": "go"}, mode, thread))
            assert await asyncio.to_thread(server.hanging.wait, 60)
            await asyncio.sleep(0.01)  # for the client to read what was sent
            handle.stop()
            task, *kept = before_stand_in((await running)["messages"])
            assert task.text == "go" and len(kept) <= (events is not None)
            for message in kept:
                assert message.content and "Looking.".startswith(message.content) and not message.tool_calls
                assert message.response_metadata == {"stopwhen_cut": "true"}
            assert "'go'" in await go_on(server, model, graph, thread)


@pytest.mark.parametrize("api", STRICT_APIS)
@pytest.mark.parametrize("owner", ["middleware", "edges", "block"])
async def test_a_stream_that_a_condition_cuts_logs_no_error(api, owner, caplog):
    """ChatAnthropic reads each chunk in a task of its own."""

    class NoSecret(sw.TerminationCondition):
        def check_chunk(self, chunk):
            return "A secret" if "sk-1" in chunk.recent else None

    with provider(api, Reply("The key is", " sk-1", " and so on")) as (_, model):
        kind = LangGraphThread if owner == "edges" else LangChainThread
        graph = graph_of(kind, never() if owner == "block" else NoSecret(), model)
        async with sw.stop_when(NoSecret() if owner == "block" else never()) as handle:
            state = await run_graph(graph, {"messages": "go"}, "stream", new_thread())
    assert [stop.reason for stop in handle.stops] == ["A secret"] and "sk-1" not in state["messages"][-1].text
    del graph, handle, state
    await asyncio.sleep(0.01)  # asyncio reports a task's error when it frees the task
    gc.collect()
    assert not caplog.text


@pytest.mark.parametrize("api", STRICT_APIS)
async def test_langchain_does_not_retry_a_refused_summary(api):
    tries = []

    class Counting(BaseCallbackHandler):
        def on_chat_model_start(self, *arguments, **options):
            tries.append(True)

    with provider(api, "A summary") as (server, model):
        summarise = SummarizationMiddleware(model, trigger=("messages", 2), keep=("messages", 1))
        graph = create_agent(model, middleware=[summarise])
        with pytest.raises(sw.Interrupted), sw.stop_when(sw.MaxMessageTermination(0)):
            await graph.ainvoke({"messages": ["one", "two", "three"]}, {"callbacks": [Counting()]})
    assert len(tries) == 1 and not server.requests


@pytest.mark.parametrize("api", STRICT_APIS)
@pytest.mark.parametrize("mode", ["plain", "stream"])
async def test_a_cut_in_the_tools(api, mode):
    async def slow():
        handle.stop()
        await asyncio.Event().wait()

    with provider(api, Reply(*RICH)) as (server, model):
        graph, thread = graph_of(LangChainThread, never(), model, slow), new_thread()
        with sw.RunHandle() as handle:
            await run_graph(graph, {"messages": "go"}, mode, thread)
        request = await go_on(server, model, graph, thread)
        assert "Looking." in request and INTERRUPTED in request


@pytest.mark.parametrize("api", STRICT_APIS)
@pytest.mark.parametrize("mode", ["plain", "stream", "sync", "sync_stream"])
@pytest.mark.parametrize("kind", [LangChainThread, LangGraphThread], ids=["middleware", "edges"])
async def test_a_veto(api, mode, kind):
    with provider(api, Reply(*RICH)) as (server, model):
        graph, thread = graph_of(kind, veto(), model), new_thread()
        await run_graph(graph, {"messages": "go"}, mode, thread)
        request = await go_on(server, model, graph, thread)
        assert "Looking." in request and request.count(NOT_RUN) == 2


@pytest.mark.parametrize("api", STRICT_APIS)
@pytest.mark.parametrize("policy", [veto, lambda: sw.MaxMessageTermination(2)], ids=["veto", "count"])
@pytest.mark.parametrize("kind", [LangChainThread, LangGraphThread], ids=["middleware", "edges"])
async def test_a_call_whose_arguments_are_broken_is_answered_too(api, policy, kind):
    def break_last_call(message):
        if message.tool_calls:
            broken = {"type": "invalid_tool_call", "args": "{", "error": "not JSON"}
            message.invalid_tool_calls.append(message.tool_calls.pop() | broken)
        return message

    class Breaking(RunnableLambda):
        def bind_tools(self, *tools, **options):
            return self

    with provider(api, Reply(*RICH)) as (server, model):
        graph, thread = graph_of(kind, policy(), Breaking((model | break_last_call).invoke)), new_thread()
        await run_graph(graph, {"messages": "go"}, "sync" if api == "chat" else "plain", thread)
        assert ("quick result" in await go_on(server, model, graph, thread)) == (policy is not veto)
