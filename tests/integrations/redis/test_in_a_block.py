"""Redis budgets and buttons under both forms of `stop_when`, on the client that the program also uses itself."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, request_stop
from support import eventually, needs
from support.builders.redis import until_stopped
from support.sdks import connected
from support.server import Reply, Server

pytestmark = [
    needs("openai"),
    pytest.mark.parametrize("mode", ["sync", "async", "async stream"]),
    pytest.mark.parametrize("form", ["with", "async with"]),
]


async def test_a_budget_spans_blocks(client, form, mode):
    budget = RedisBudget(client, "acme", 500, timeout=30)
    await budget.charge(tokens=100)
    with Server("Fine.") as server:
        async with connected("chat", mode, server) as sdk:
            for most in (1, 9, 9):
                reason = await until_stopped(form, sw.BudgetTermination(budget) | sw.MaxMessageTermination(most), sdk)
    assert "500 of 500" in reason and server.calls == 4 and (await budget.status()).tokens == 500


async def test_a_remote_stop_cuts_a_call_and_that_call_is_charged(client, form, mode):
    budget = RedisBudget(client, "acme", 10**6, timeout=30)
    policy = RedisExternalTermination(client, "run-7", timeout=30) | sw.BudgetTermination(budget)
    with Server(Reply("Slow.", hang_after=0)) as server:
        async with connected("chat", mode, server) as sdk:
            stopped = asyncio.ensure_future(until_stopped(form, policy, sdk))
            await eventually(server.hanging.is_set)
            await request_stop(client, "run-7")
            assert await stopped == "External termination requested"
            await eventually(server.client_left.is_set)
    assert server.calls == 1 and (await budget.status()).tokens > 0


async def test_a_double_click_spares_the_next_block(client, form, mode):
    policy = RedisExternalTermination(client, "run-7", timeout=30) | sw.MaxMessageTermination(3)
    with Server(Reply("Slow.", hang_after=0), "Fine.") as server:
        async with connected("chat", mode, server) as sdk:
            stopped = asyncio.ensure_future(until_stopped(form, policy, sdk))
            await eventually(server.hanging.is_set)
            await request_stop(client, "run-7", only_if_running=True)
            assert await stopped == "External termination requested"
            await request_stop(client, "run-7", only_if_running=True)
            assert (await until_stopped(form, policy, sdk)).startswith("Maximum")
