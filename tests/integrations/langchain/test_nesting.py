"""Runs inside runs, and accounts that several policies name. Every scripted call costs 100 tokens."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen.messages import RequestUsage
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import StructuredTool
from langgraph.graph import END, START, MessagesState, StateGraph

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support.drivers import Call, Model
from support.drivers.langchain import Scripted, before_stand_in, run_graph, unanswered

GO = {"messages": "go"}
pytestmark = pytest.mark.parametrize("mode", ["plain", "stream", "sync", "sync_stream"])


def ping() -> str:
    """Answer at once."""
    return "pong"


def agent(policy, *steps, tools=(ping,), after=()):
    model = Model(*steps)
    return create_agent(Scripted(script=model), list(tools), middleware=[TerminationMiddleware(policy), *after]), model


def as_delegate(inner):
    async def ask():
        return (await inner.ainvoke(GO))["messages"][-1].content

    return StructuredTool.from_function(lambda: inner.invoke(GO)["messages"][-1].content, ask, "delegate", "Ask.")


def around(node, *policies, at_start=True):
    """A graph that goes back to `node` until one of `policies` fires."""
    edge = "node"
    for policy in policies:
        edge = unless_stopped(policy, edge)
    builder = StateGraph(MessagesState).add_node("node", node).add_conditional_edges("node", edge, ["node", END])
    return (
        builder.add_conditional_edges(START, edge, ["node", END]) if at_start else builder.add_edge(START, "node")
    ).compile()


def paying(budget, messages=99):
    return sw.BudgetTermination(budget) | sw.MaxMessageTermination(messages)


async def spent(budget):
    return (await budget.status()).tokens


async def test_a_spent_outer_limit_ends_a_subagent_gracefully(mode):
    limit = sw.TokenUsageTermination(400)
    inner, inner_model = agent(sw.MaxMessageTermination(99), Call("ping"))
    outer, model = agent(limit, Call("delegate"), tools=[as_delegate(inner)])
    with sw.RunHandle() as handle:
        state = await run_graph(outer, GO, mode)
    assert (len(model.requests), len(inner_model.requests)) == (1, 3)
    assert limit in handle.last_stop and [one.type for one in state["messages"]] == ["human", "ai", "tool", "ai"]


async def test_a_run_of_the_users_own_in_a_tool_is_counted(mode):
    calls = []

    async def loop():
        async with sw.Run(sw.MaxMessageTermination(99)) as run:
            while await run.may_continue():
                calls.append(await run.add_response("more", usage=RequestUsage(60, 40)))
        return "done"

    delegate = StructuredTool.from_function(lambda: asyncio.run(loop()), loop, "delegate", "Ask.")
    outer, model = agent(sw.TokenUsageTermination(400), Call("delegate"), tools=[delegate])
    assert (await run_graph(outer, GO, mode))["messages"][-2].content == "done"
    assert (len(model.requests), len(calls)) == (1, 3)


async def test_a_subagent_counts_only_its_own_calls_and_one_account_pays_once(mode):
    budget = sw.Budget(10_000)
    inner, inner_model = agent(paying(budget) | sw.TokenUsageTermination(200), Call("ping"))
    outer, model = agent(paying(budget, 3), Call("delegate"), tools=[as_delegate(inner)])
    await run_graph(outer, GO, mode)
    assert (len(model.requests), len(inner_model.requests), await spent(budget)) == (2, 4, 600)


async def test_two_policies_on_one_agent_pay_once(mode):
    class Second(TerminationMiddleware):
        """LangChain wants each middleware's name to differ."""

    budget = sw.Budget(10_000)
    graph, model = agent(paying(budget) | sw.TokenUsageTermination(300), Call("ping"), after=[Second(paying(budget))])
    await run_graph(graph, GO, mode)
    assert (len(model.requests), await spent(budget)) == (3, 300)


async def test_a_run_around_an_agent_counts_its_calls_and_pays_once(mode):
    budget = sw.Budget(10_000)
    graph, model = agent(paying(budget), Call("ping"))
    async with sw.Run(paying(budget) | sw.TokenUsageTermination(300)) as run:
        state = await run_graph(graph, GO, mode)
    assert run.stopped and not unanswered(state["messages"])
    assert (len(model.requests), await spent(budget)) == (3, 300)


async def test_an_agent_that_other_middleware_asks_is_paid_for_too(mode):
    class Guard(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            guard.invoke(GO)
            return handler(request)

        async def awrap_model_call(self, request, handler):
            await guard.ainvoke(GO)
            return await handler(request)

    budget = sw.Budget(10_000)
    guard, guard_model = agent(sw.MaxMessageTermination(9), "safe")
    graph, model = agent(paying(budget, 3), Call("ping"), after=[Guard()])
    await run_graph(graph, GO, mode)
    assert (len(model.requests), len(guard_model.requests), await spent(budget)) == (2, 2, 400)


@pytest.mark.parametrize("place", ["node", "subgraph", "function"])
async def test_an_agent_in_a_node_is_inside_the_run_of_the_edges(mode, place):
    budget, limit = sw.Budget(10_000), sw.TokenUsageTermination(300)
    node, model = agent(paying(budget), Call("ping"))
    inner = node
    if place == "subgraph":
        node = StateGraph(MessagesState).add_node("agent", inner).add_edge(START, "agent").compile()
    elif place == "function":
        node = lambda state: {"messages": inner.invoke(state)["messages"][-2].content}  # noqa: E731
    with sw.RunHandle() as handle:
        state = await run_graph(around(node, paying(budget), limit | paying(budget)), GO, mode)
    assert (len(model.requests), await spent(budget)) == (3, 300)
    assert limit in handle.last_stop and before_stand_in(state["messages"])[-1].content == "pong"


@pytest.mark.parametrize("at_start", [True, False])
async def test_two_edges_with_different_policies_pay_once(mode, at_start):
    budget, model = sw.Budget(10_000), Model("more")
    chat = Scripted(script=model)
    graph = around(
        lambda state: {"messages": [chat.invoke(state["messages"])]},
        paying(budget) | sw.TokenUsageTermination(300),
        paying(budget),
        at_start=at_start,
    )
    await run_graph(graph, GO, mode)
    assert (len(model.requests), await spent(budget)) == (3, 300)


async def test_a_predicate_that_asks_an_agent_is_not_asked_about_that_agents_calls(mode):
    judge, judge_model = agent(sw.MaxMessageTermination(9), "fine")
    budget, asks = sw.Budget(10_000), sw.FunctionalTermination(lambda batch: bool(batch and not judge.invoke(GO)))
    asks.mid_turn = True
    chat = Scripted(script=Model("more"))
    await run_graph(
        around(lambda state: {"messages": [chat.invoke(state["messages"])]}, asks | paying(budget, 2)), GO, mode
    )
    assert len(judge_model.requests) == 2
