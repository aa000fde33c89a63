"""Runs inside and around an OpenAI Agents SDK run. Every model call costs 100 tokens."""

import asyncio

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen.messages import RequestUsage
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

from agents import Agent, RunContextWrapper, function_tool

from stopwhen.integrations.openai_agents import TerminationRunner
from support.drivers import Call, Model
from support.drivers.openai_agents import ScriptedModel, run_in, texts_of, unanswered_in

modes = pytest.mark.parametrize("mode", ["plain", "stream", "sync"])


async def ping() -> str:
    return "pong"


def agent_of(*steps, tool=ping):
    return Agent("assistant", model=ScriptedModel(Model(*steps)), tools=[function_tool(tool)])


def calls(agent):
    return len(agent.model.script.requests)


async def spent(budget):
    return (await budget.status()).tokens


@modes
@pytest.mark.parametrize("inner_mode", ["plain", "stream", "sync"])
async def test_a_run_in_a_tool_is_counted_and_ends_when_the_limit_fires(mode, inner_mode):
    inner = agent_of(Call("ping"))

    async def ask() -> str:
        result = await run_in(inner_mode, TerminationRunner(sw.MaxMessageTermination(9)), inner, "job")
        assert not unanswered_in(result.to_input_list())
        return texts_of(result.to_input_list())[-1]

    outer = agent_of(Call("ask"), tool=ask)
    with sw.RunHandle() as handle:
        result = await run_in(mode, TerminationRunner(sw.TokenUsageTermination(300)), outer, "go")
    assert (calls(outer), calls(inner)) == (1, 2) and "total token count: 300" in handle.last_stop.reason
    assert texts_of(result.to_input_list()) == ["go", "", "pong"]


@modes
async def test_a_loop_of_the_users_own_in_a_tool(mode):
    async def ask() -> str:
        made = 0
        async with sw.Run(sw.MaxMessageTermination(9)) as run:
            while await run.may_continue():
                made += 1
                await run.add_response("more", usage=RequestUsage(60, 40))
        return str(made)

    result = await run_in(mode, TerminationRunner(sw.TokenUsageTermination(400)), agent_of(Call("ask"), tool=ask), "go")
    assert texts_of(result.to_input_list()) == ["go", "", "3"]


@modes
async def test_an_inner_run_counts_only_its_own_calls_and_an_account_is_charged_once(mode):
    budget, inner = sw.Budget(10_000), agent_of(Call("ping"))

    async def ask() -> str:
        await TerminationRunner(sw.TokenUsageTermination(200) | sw.BudgetTermination(budget)).run(inner, "job")
        return "asked"

    outer = agent_of(Call("ask"), Call("ask"), "end", tool=ask)
    runner = TerminationRunner(sw.BudgetTermination(budget) | sw.BudgetTermination(budget))
    async with sw.Run(sw.BudgetTermination(budget)):
        assert (await run_in(mode, runner, outer, "go")).final_output == "end"
    assert (calls(outer), calls(inner), await spent(budget)) == (3, 4, 700)


@modes
async def test_a_run_around_it_stops_it(mode):
    agent = agent_of(Call("ping"))
    async with sw.Run(sw.TokenUsageTermination(200)) as run:
        result = await run_in(mode, TerminationRunner(sw.MaxMessageTermination(9)), agent, "go")
    assert run.stopped and texts_of(result.to_input_list()) == ["go", "", "pong", "", "pong"]


class NoArguments(BaseModel):
    pass


@modes
async def test_a_run_that_shares_the_context_of_an_agent_as_a_tool_is_charged_once(mode):
    budget = sw.Budget(10_000)
    runner = TerminationRunner(sw.BudgetTermination(budget))

    async def ask(context: RunContextWrapper) -> str:
        inner_mode = "stream" if mode == "stream" else "plain"
        return (await run_in(inner_mode, runner, agent_of("found"), "job", context=context)).final_output

    outer = agent_of(Call("middle"), "end")
    outer.tools = [agent_of(Call("ask"), "told", tool=ask).as_tool("middle", "", parameters=NoArguments)]
    result = await run_in(mode, runner, outer, "go")
    assert await spent(budget) == result.context_wrapper.usage.total_tokens == 500


@pytest.mark.parametrize("mode", ["plain", "stream"])
async def test_a_run_that_outlives_it_does_not_take_over_the_handle(mode):
    begun, over, jobs = asyncio.Event(), asyncio.Event(), []

    async def wait(request):
        begun.set()
        await over.wait()
        return "late"

    async def launch() -> str:
        jobs.append(
            asyncio.ensure_future(TerminationRunner(sw.TextMentionTermination("late")).run(agent_of(wait), "job"))
        )
        await begun.wait()
        return "launched"

    with sw.RunHandle() as handle:
        await run_in(mode, TerminationRunner(sw.MaxMessageTermination(2)), agent_of(Call("launch"), tool=launch), "go")
    over.set()
    assert (await jobs[0]).final_output == "late" and "Maximum number of messages" in handle.last_stop.reason
