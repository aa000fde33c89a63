"""LangGraph's other ways to pause and to go on."""

import contextlib
import time

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP, needs
from support.drivers import Call, Model
from support.server import Server, call

if not NOTHING_MAY_SKIP:
    pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support.drivers.langchain import Scripted

CONFIG = {"configurable": {"thread_id": "1"}}


def pay() -> str:
    """Pay the invoice."""
    return "paid"


def reviewed(policy, model, saver=None):
    middleware = [TerminationMiddleware(policy), HumanInTheLoopMiddleware({"pay": True})]
    return create_agent(Scripted(script=model), [pay], middleware=middleware, checkpointer=saver or InMemorySaver())


def inputs(graph, decision):
    yield {"messages": ["Pay."]}
    for _ in range(9):
        if graph.get_state(CONFIG).next:
            yield Command(resume={"decisions": [{"type": decision}]})


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_reader_may_leave_the_stream_at_the_interrupt(is_async):
    graph = reviewed(sw.TokenUsageTermination(300), model := Model(Call("pay")))
    for given in inputs(graph, "approve"):
        if is_async:
            async with contextlib.aclosing(graph.astream(given, CONFIG)) as chunks:
                async for chunk in chunks:
                    if "__interrupt__" in chunk:
                        break
        else:
            any("__interrupt__" in chunk for chunk in graph.stream(given, CONFIG))
    assert len(model.requests) == 3


def test_rejections_that_quote_their_calls_ids_are_a_loop():
    graph = reviewed(sw.LoopTermination(), model := Model(Call("pay")))
    for given in inputs(graph, "reject"):
        graph.invoke(given, CONFIG)
    assert len(model.requests) == 4


def test_results_that_update_state_gives_count():
    middleware, model = [TerminationMiddleware(sw.ToolErrorTermination(3))], Model(Call("pay"))
    options = {"middleware": middleware, "checkpointer": InMemorySaver(), "interrupt_before": ["tools"]}
    graph = create_agent(Scripted(script=model), [pay], **options)
    state = graph.invoke({"messages": ["Pay."]}, CONFIG)
    while graph.get_state(CONFIG).next and len(model.requests) < 9:
        denial = ToolMessage("No.", tool_call_id=state["messages"][-1].tool_calls[0]["id"], status="error")
        graph.update_state(CONFIG, {"messages": [denial]}, as_node="tools")
        state = graph.invoke(None, CONFIG)
    assert len(model.requests) == 3


def test_a_stop_does_not_change_the_writes_that_a_checkpointer_is_reading():
    def slowly(writes):
        for write in writes:
            time.sleep(0.005)
            yield write

    class Slow(InMemorySaver):
        def put_writes(self, config, writes, *arguments):
            super().put_writes(config, list(slowly(writes)), *arguments)

    graph = reviewed(sw.MaxToolCallTermination(2), model := Model(Call("pay")), Slow())
    for given in inputs(graph, "approve"):
        graph.invoke(given, CONFIG)
    assert len(model.requests) == 2


@needs("langchain_openai")
def test_an_edge_lets_the_tools_run_whose_response_the_wire_has_stopped_on():
    from langchain_openai import ChatOpenAI
    from openai import DefaultHttpxClient

    policy = sw.TokenUsageTermination(200)
    with Server(call("pay")) as server, DefaultHttpxClient() as http:
        client = ChatOpenAI(model="gpt-4o", base_url=server.url, api_key="none", http_client=http)
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([pay]))
        builder.add_node("model", lambda state: {"messages": [client.invoke(state["messages"])]})
        for node, then in ((START, "model"), ("tools", "model"), ("model", tools_condition)):
            builder.add_conditional_edges(node, unless_stopped(policy, then))
        messages = builder.compile().invoke({"messages": ["Pay."]})["messages"]
    assert [message.content for message in messages if isinstance(message, ToolMessage)] == ["paid"] * server.calls
    assert server.calls == 2
