"""What the providers' clients send as a last call, and an edge, whose nodes are steered in HTTP."""

import pytest

import stopwhen as sw
from stopwhen._run._responses import NOT_RUN
from support import NOTHING_MAY_SKIP
from support.server import STRICT_APIS, Reply, call

if not NOTHING_MAY_SKIP:
    for module in ("langchain", "langchain_anthropic", "langchain_openai"):
        pytest.importorskip(module)

from langchain.agents import create_agent
from langchain.agents.middleware import after_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support.builders.langchain import LAST, NOTE, PING, Answer, calls, ping, provider
from support.custom import veto
from support.drivers import Model
from support.drivers.langchain import Scripted, unanswered

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")


def carrying(server, text):
    return [number for number, request in enumerate(server.accepted) if text in str(request)]


def graph_of(policy, model, tools=None, ask=None, **options):
    def ask_model(state):
        return {"messages": [model.bind_tools([ping]).invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node("model", ask or ask_model).add_node("tools", tools or ToolNode([ping]))
    builder.add_node("report", lambda state: {"messages": [AIMessage("Stopped")]})
    for node, then in ((START, "model"), ("tools", "model"), ("model", tools_condition)):
        builder.add_conditional_edges(node, unless_stopped(policy, then, on_stop="report"))
    return builder.compile(**options)


def texts(state):
    assert not unanswered(state["messages"])
    return [str(message.text) for message in state["messages"][1:] if message.text]


@pytest.mark.parametrize("api", STRICT_APIS)
@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
async def test_a_provider_accepts_the_last_call_for_a_typed_answer(run, api, strategy):
    answer = call("Answer", value=7) if strategy is ToolStrategy else '{"value": 7}'
    with provider(api, Reply(call("ping")), Reply(answer)) as (server, model):
        middleware = [TerminationMiddleware(calls(1).wrap_up(LAST))]
        state, stop = await run(create_agent(model, [ping], middleware=middleware, response_format=strategy(Answer)))
    last = server.accepted[-1]
    assert state["structured_response"] == Answer(value=7) and stop.wrapped_up and carrying(server, LAST) == [1]
    assert api != "anthropic" or last["tools"] == server.accepted[0]["tools"]
    assert (last["tool_choice"] in ("none", {"type": "none"})) == (type(answer) is str)


async def test_an_edge_goes_past_vetoed_tools_to_the_last_call_and_then_to_on_stop(run):
    with provider("chat", Reply(call("ping")), Reply("Done")) as (_, model):
        state, stop = await run(graph_of(veto().wrap_up(), model))
    assert texts(state) == [NOT_RUN, "Done", "Stopped"] and stop.wrapped_up


async def test_an_edge_goes_to_on_stop_after_an_answer_that_needs_no_last_call(run):
    with provider("chat", Reply("Done")) as (server, model):
        state, stop = await run(graph_of(sw.TokenUsageTermination(1).wrap_up(), model))
    assert texts(state) == ["Done", "Stopped"] and not stop.wrapped_up and len(server.accepted) == 1


async def test_a_call_in_a_tool_node_of_ones_own_takes_no_note(run):
    def tools(state):
        call_id = state["messages"][-1].tool_calls[0]["id"]
        return {"messages": [ToolMessage(model.invoke("Help.").text, tool_call_id=call_id)]}

    with provider("chat", Reply(call("ping")), Reply("Helped"), Reply("Done")) as (server, model):
        state, _ = await run(graph_of(sw.TokenUsageTermination(1).nudge(NOTE) | calls(9), model, tools))
    assert texts(state) == ["Helped", "Done"] and carrying(server, NOTE) == [2]


@pytest.mark.parametrize(("value", "expected"), [(7, ["value=7"]), ("seven", [])])
async def test_a_nodes_typed_answer(run, value, expected):
    def ask(state):
        typed = model.with_structured_output(Answer, method="function_calling")
        return {"messages": [AIMessage(str(typed.invoke(state["messages"])))]}

    with provider("chat", Reply(call("Answer", value=value))) as (_, model):
        state, stop = await run(graph_of(sw.MaxMessageTermination(1).wrap_up(), model, ask=ask))
    assert texts(state) == [*expected, "Stopped"] and stop.wrapped_up is bool(expected)


async def test_an_edge_wraps_up_after_a_pause(run):
    saver = InMemorySaver()
    with provider("chat", Reply(call("ping")), Reply("Done")) as (server, model):
        for given in ({"messages": "go"}, None):
            policy = sw.TokenUsageTermination(1).wrap_up(LAST)
            state, stop = await run(graph_of(policy, model, checkpointer=saver, interrupt_before=["tools"]), given)
    assert texts(state) == ["pong", "Done", "Stopped"] and stop.wrapped_up and carrying(server, LAST) == [1]


@pytest.mark.parametrize("policy", [lambda: calls(1).wrap_up(), lambda: calls(1).nudge(NOTE) | calls(2)])
async def test_an_edge_warns_that_it_cannot_steer_a_model_in_this_process(run, policy):
    with pytest.warns(UserWarning, match="only its nodes' calls in HTTP"):
        state, stop = await run(graph_of(policy(), Scripted(script=(model := Model(PING)))))
    assert texts(state)[-1] == "Stopped" and not stop.wrapped_up and len(model.requests) == 2


async def test_a_graph_that_calls_no_model_still_stops(run):
    builder = StateGraph(MessagesState).add_node("idle", lambda state: {})
    policy = sw.MaxMessageTermination(1).wrap_up()
    for node in (START, "idle"):
        builder.add_conditional_edges(node, unless_stopped(policy, "idle"))
    _, stop = await run(builder.compile(), recursion_limit=5)
    assert not stop.wrapped_up


async def test_a_guardrail_may_ask_a_model_about_the_answer(run):
    verdicts = []
    with provider("chat", Reply(call("ping")), Reply("Done"), Reply("Safe")) as (server, model):
        guard = after_agent(lambda state, _: verdicts.append(model.invoke("Is it safe?").text), name="Guard")
        middleware = [TerminationMiddleware(sw.TokenUsageTermination(1).wrap_up(LAST)), guard]
        _, stop = await run(create_agent(model, [ping], middleware=middleware))
    assert verdicts == ["Safe"] and stop.wrapped_up and carrying(server, LAST) == [1]
