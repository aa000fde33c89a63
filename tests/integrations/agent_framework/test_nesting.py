"""Runs inside an Agent Framework run, and who pays for a call. Each call costs 100 tokens."""

import pytest

import stopwhen as sw
from stopwhen.messages import RequestUsage
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agent_framework_orchestrations")

import agent_framework as af
from agent_framework_orchestrations import GroupChatBuilder

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination
from support.builders.agent_framework import Delegating, agent, choose, group, hanging, requests, run
from support.drivers import Call
from support.drivers.agent_framework import finish, output_messages, texts_of
from support.sdks import connected
from support.server import Server

pytestmark = pytest.mark.parametrize("mode", ["plain", "stream"])


def paying(budget):
    return sw.BudgetTermination(budget) | sw.MaxMessageTermination(20)


@pytest.mark.parametrize("inner_kind", ["agent", "own loop"])
@pytest.mark.parametrize("limited", ["first policy", "second policy", "workflow"])
async def test_a_spend_limit_counts_a_run_in_a_tool_and_ends_it(mode, inner_kind, limited):
    inner = agent("inner", Call("ping"), policy=sw.MaxMessageTermination(20))
    made = requests(inner)

    async def delegate() -> str:
        """Start a run."""
        with sw.RunHandle() as handle:
            if inner_kind == "agent":
                await finish(inner, mode, "sub")
            else:
                async with sw.Run(sw.MaxMessageTermination(20)) as own:
                    while await own.may_continue():
                        made.append(await own.add_response("hi", usage=RequestUsage(60, 40)))
        return handle.last_stop.reason

    limit, other = sw.TokenUsageTermination(300), sw.MaxMessageTermination(20)
    policies = {"first policy": [limit, other], "second policy": [other, limit], "workflow": [other]}[limited]
    outer = agent("outer", Call("delegate"), tools=[delegate], middleware=map(TerminationMiddleware, policies))
    if limited == "workflow":
        messages = output_messages(await finish(with_termination(group(outer).build(), limit), mode, "go"))
    else:
        messages = (await finish(outer, mode, "go")).messages
    assert (len(requests(outer)), len(made)) == (1, 2) and texts_of(messages) == [limit.last_stop.reason]


async def test_an_inner_limit_counts_only_its_own_calls(mode):
    helper = agent("helper", Call("ping"), policy=sw.TokenUsageTermination(200))
    policy = sw.TokenUsageTermination(600)
    boss = agent("boss", Call("helper"), policy=policy, tools=[helper.as_tool()], client=Delegating)
    _, stop = await run(boss, mode, "go")
    assert policy in stop and (len(requests(boss)), len(requests(helper))) == (2, 4)


async def test_an_agent_as_a_tool_with_its_own_policy_is_not_taken_for_finished_at_an_outer_stop(mode):
    helper = agent("helper", Call("ping"), policy=sw.MaxMessageTermination(20))
    policy = sw.TokenUsageTermination(300)
    boss = agent("boss", Call("helper"), policy=policy, tools=[helper.as_tool()], client=Delegating)
    (result,) = texts_of((await finish(boss, mode, "go")).messages)
    assert len(requests(helper)) == 2 and "stopped before this tool call finished" in result


async def test_an_account_pays_once_for_a_call_however_many_policies_name_it(mode):
    budget = sw.Budget(10**6)
    helper = agent("helper", Call("ping"), "found", policy=paying(budget))
    guards = [TerminationMiddleware(paying(budget) | sw.MaxToolCallTermination(1)) for _ in range(2)]
    boss = agent("boss", Call("helper"), middleware=guards, tools=[helper.as_tool()], client=Delegating)
    await finish(boss, mode, "go")
    assert (await budget.status()).tokens == 300
    async with sw.Run(paying(budget) | sw.TokenUsageTermination(400)) as outer:
        await finish(boss, mode, "go")
        assert not outer.stopped and (await budget.status()).tokens == 500
        await finish(boss, mode, "go")
        assert (await finish(boss, mode, "go")).messages == [] and outer.stopped
    assert (await budget.status()).tokens == 700 == 100 * (len(requests(boss)) + len(requests(helper)))


async def test_an_orchestrator_and_a_participant_with_policies_of_their_own_are_counted_once(mode):
    budget = sw.Budget(10**6)
    writer, boss = (
        agent("writer", "draft", policy=paying(budget)),
        agent("boss", choose("writer"), policy=paying(budget)),
    )
    policy = paying(budget) | sw.TokenUsageTermination(500)
    _, stop = await run(with_termination(group(writer, orchestrator_agent=boss).build(), policy), mode, "go")
    assert stop and (len(requests(boss)), len(requests(writer))) == (3, 2) and (await budget.status()).tokens == 500


async def test_an_orchestrator_with_a_policy_of_its_own_is_cut_quietly(mode, caplog):
    handle = sw.RunHandle()
    boss = agent("boss", choose("writer"), hanging(handle), policy=sw.MaxMessageTermination(20))
    builder = group(agent("writer", "draft"), orchestrator_agent=boss)
    result, stop = await run(with_termination(builder.build(), sw.MaxMessageTermination(20)), mode, "go", handle=handle)
    assert stop and texts_of(output_messages(result)) == ["draft"] and not caplog.records


async def test_a_run_in_a_context_provider_or_a_selection_function_is_counted(mode):
    budget, inner = sw.Budget(10**6), agent("inner", "writer", policy=sw.MaxMessageTermination(20))

    class Memory(af.ContextProvider):
        async def before_run(self, **state):
            await inner.run("recall")

    async def select(state):
        return (await inner.run("who?")).text

    await finish(agent("worker", "end", policy=paying(budget), context_providers=[Memory("memory")]), mode, "go")
    assert (await budget.status()).tokens == 200
    builder = GroupChatBuilder(participants=[agent("writer", "draft")], selection_func=select, max_rounds=1)
    await finish(with_termination(builder.build(), paying(budget)), mode, "go")
    assert (await budget.status()).tokens == 400


async def test_a_workflow_and_its_participant_both_count_an_agent_as_a_tool(mode):
    own, shared, helper = sw.Budget(10**6), sw.Budget(10**6), agent("helper", "found")
    policy = paying(own) | sw.MaxToolCallTermination(1)
    boss = agent("boss", Call("helper"), policy=policy, tools=[helper.as_tool()], client=Delegating)
    await finish(with_termination(group(boss, max_rounds=1).build(), paying(shared)), mode, "go")
    assert [(await budget.status()).tokens for budget in (own, shared)] == [200, 200]


async def test_a_parent_is_told_of_a_stop_in_its_subagents_context_provider(mode):
    class Memory(af.ContextProvider):
        async def before_run(self, **state):
            async with connected("chat", "async", server) as sdk:
                for _ in range(2):
                    await sdk.ask("Recall.")

    limit = sw.TokenUsageTermination(100)
    helper = agent("helper", "found", policy=limit, context_providers=[Memory("memory")])
    boss = agent("boss", Call("helper"), "end", tools=[helper.as_tool()], client=Delegating)
    with Server("Nothing.") as server:
        told, _ = texts_of((await finish(boss, mode, "go")).messages)
    assert told == f"The agent was stopped before it finished: {limit.last_stop.reason}"
