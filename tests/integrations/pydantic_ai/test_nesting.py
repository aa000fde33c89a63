"""Runs inside a Pydantic AI run, and who pays for a call. Each call costs 100 tokens."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen.messages import RequestUsage
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("pydantic_ai")

from pydantic_ai import Agent, RetryModelRequest, TextOutput
from pydantic_ai.capabilities import AbstractCapability

from stopwhen.integrations.pydantic_ai import Stopped, TerminationCapability
from support.drivers import Call, Model
from support.drivers.pydantic_ai import PydanticAI, run_in


@pytest.fixture(params=["plain", "stream", "events", "sync"])
def mode(request):
    return request.param


def ping() -> str:
    return "pong"


def agent(policies, *steps, tools=(), capabilities=(), **options):
    """Gives the agent, and the list of its model's requests."""
    model = Model(*steps)
    capabilities = [*map(TerminationCapability, policies), *capabilities]
    scripted = PydanticAI(None, model).make_model()
    return Agent(scripted, tools=[ping, *tools], capabilities=capabilities, **options), model.requests


def paying(budget):
    return sw.BudgetTermination(budget) | sw.MaxMessageTermination(20)


@pytest.mark.parametrize("inner_kind", ["agent", "sync agent", "own loop"])
@pytest.mark.parametrize("position", [0, 1])
async def test_a_spend_limit_counts_a_run_in_a_tool_and_ends_it(mode, inner_kind, position):
    inner, made = agent([sw.MaxMessageTermination(20)], Call("ping"))

    async def delegate():
        if inner_kind != "own loop":
            return (await run_in("plain" if inner_kind == "agent" else "sync", inner, "sub"))[0]
        async with sw.Run(sw.MaxMessageTermination(20)) as run:
            while await run.may_continue():
                made.append(await run.add_response("hi", usage=RequestUsage(60, 40)))
        return run.last_stop.reason

    policies = [sw.MaxMessageTermination(20)]
    policies.insert(position, sw.TokenUsageTermination(300))
    outer, requests = agent(policies, Call("delegate"), tools=[delegate])
    output, messages = await run_in(mode, outer, "go")
    assert (len(requests), len(made)) == (1, 2) and isinstance(output, Stopped)
    assert "Token usage limit reached" in messages[-1].parts[0].content


async def test_both_policies_count_a_job_that_starts_after_its_tool_has_returned():
    jobs, returned = [], asyncio.Event()
    inner, _ = agent([sw.MaxMessageTermination(20)], "found")

    async def job():
        await returned.wait()
        await inner.run("sub")

    async def start():
        jobs.append(asyncio.ensure_future(job()))

    async def wait():
        returned.set()
        await jobs[0]

    budgets = [sw.Budget(10**6), sw.Budget(10**6)]
    outer, _ = agent(map(paying, budgets), Call("start"), Call("wait"), "end", tools=[start, wait])
    await outer.run("go")
    assert [(await budget.status()).tokens for budget in budgets] == [400, 400]


async def test_an_inner_limit_counts_only_its_own_calls(mode):
    inner, made = agent([sw.TokenUsageTermination(200)], Call("ping"))

    async def delegate():
        return (await inner.run("sub")).output

    outer, _ = agent([sw.TokenUsageTermination(10**6)], Call("ping"), Call("delegate"), "end", tools=[delegate])
    assert (await run_in(mode, outer, "go"))[0] == "end" and len(made) == 2


async def test_an_account_pays_once_for_a_call_however_many_policies_name_it(mode):
    budget = sw.Budget(10**6)
    inner, _ = agent([paying(budget)], Call("ping"), "found")

    async def delegate():
        return (await inner.run("sub")).output

    outer, _ = agent([paying(budget), paying(budget)], Call("delegate"), "end", tools=[delegate])
    await run_in(mode, outer, "go")
    assert (await budget.status()).tokens == 400
    async with sw.Run(paying(budget) | sw.TokenUsageTermination(200)) as run:
        await run_in(mode, outer, "go")
        assert not run.stopped and (await budget.status()).tokens == 500
        await run_in(mode, outer, "go")
        assert isinstance((await run_in(mode, outer, "go"))[0], Stopped) and run.stopped
    assert (await budget.status()).tokens == 600


async def test_an_agent_that_runs_before_the_request_or_in_an_output_function_is_counted_apart(mode):
    budget = sw.Budget(10**6)
    inner, _ = agent([sw.MaxMessageTermination(20)], "found")

    class Summarise(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await inner.run("summarise")
            return request_context

    async def polish(text: str) -> str:
        return (await inner.run(text)).output

    outer, _ = agent([paying(budget)], "end", capabilities=[Summarise()], output_type=TextOutput(polish))
    assert (await run_in(mode, outer, "go"))[0] == "found" and (await budget.status()).tokens == 300


@pytest.mark.parametrize("mode", ["plain", "events"])
async def test_each_attempt_at_a_request_is_paid_once(mode):
    class Picky(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            if response.text == "bad":
                raise RetryModelRequest
            return response

    budget = sw.Budget(10**6)
    outer, requests = agent([paying(budget), paying(budget)], "bad", "bad", "end", capabilities=[Picky()])
    assert (await run_in(mode, outer, "go"))[0] == "end"
    assert len(requests) == 3 and (await budget.status()).tokens == 300
