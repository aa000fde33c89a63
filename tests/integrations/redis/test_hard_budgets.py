"""`hard=True` on a `RedisBudget`, through public names. The model server's bill is the truth."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget
from support import eventually, needs
from support.sdks import Chat, connected
from support.server import Reply, Server, essay
from support.shared_budgets import SharesAHardBudget

pytestmark = needs("openai", "genai_prices")
HOLDS = "stopwhen:v1:budget:{acme}:0:holds"


def hard(client, limit=None, **options):
    budget = RedisBudget(client, "acme", limit, **{"timeout": 30, **options})
    return budget, sw.BudgetTermination(budget, hard=True)


async def until_stopped(policy, sdk):
    with pytest.raises(sw.Interrupted) as caught:
        async with sw.stop_when(policy.fresh()):
            while True:
                await sdk.ask("Write.")
    return str(caught.value)


@pytest.mark.slow_rows
@pytest.mark.parametrize("mode", ["async", "sync", "async stream"])
async def test_fifty_runs_use_most_of_it_and_no_more(client, mode):
    budget, policy = hard(client, 60_000)
    with Server.metered(essay(400)) as model:
        async with connected("chat", mode, model) as sdk:
            reasons = await asyncio.gather(*(until_stopped(policy, sdk) for _ in range(50)))
    assert not await client.exists(HOLDS) and all("Budget 'acme' spent" in reason for reason in reasons)
    assert 59_000 < model.tokens == (await budget.status()).tokens <= 60_000


async def test_fifty_blocking_runs(client):
    budget, policy = hard(client, 60_000)

    def run(sdk):
        with contextlib.suppress(sw.Interrupted), sw.stop_when(policy.fresh()):
            while True:
                sdk.ask_sync("Write.")

    with Server.metered(essay(400)) as model, ThreadPoolExecutor(50) as pool, (sdk := Chat(model)).client:
        list(pool.map(run, [sdk] * 50))
    assert not await client.exists(HOLDS)
    assert 59_000 < model.tokens == (await budget.status()).tokens <= 60_000


async def test_a_stored_limit_in_dollars(client):
    await RedisBudget(client, "acme", 10**9).set_limits(max_usd=0.1)
    budget = RedisBudget(client, "acme", 10**9, timeout=30)
    policy = sw.BudgetTermination(budget, prices={"gpt-4o": (2, 10)}, hard=True)
    with Server.metered(essay(400)) as model:
        async with connected("chat", "async", model) as sdk:
            await asyncio.gather(*(until_stopped(policy, sdk) for _ in range(20)))
    bill = Decimal(2 * model.input_tokens + 10 * model.output_tokens) / 10**6
    assert Decimal("0.099") < bill == (await budget.status()).usd <= Decimal("0.1")


async def test_several_processes(server, client):
    with Server.metered(essay(400)) as model:
        body = f"""
import contextlib, openai
policy = sw.BudgetTermination(RedisBudget(client, "acme", 80_000, timeout=30), hard=True)
async def run():
    with contextlib.suppress(sw.Interrupted):
        async with sw.stop_when(policy.fresh()):
            while True:
                await sdk.chat.completions.create(model="gpt-4o", messages=[dict(role="user", content="Write.")])
async with openai.AsyncOpenAI(base_url={model.url!r}, api_key="none") as sdk:
    await client.incr("ready")
    while int(await client.get("ready")) < 3:
        await asyncio.sleep(0.01)
    await asyncio.gather(*(run() for _ in range(10)))
"""
        await asyncio.gather(*(server.in_another_process(body) for _ in range(3)))
    assert not await client.exists(HOLDS)
    assert 79_000 < model.tokens == (await RedisBudget(client, "acme", 1).status()).tokens <= 80_000


async def test_runs_stay_concurrent_with_room_to_spare(client):
    _, policy = hard(client, 21 * 16384)

    async def run(sdk):
        async with sw.stop_when(policy.fresh()):
            return (await sdk.ask("Hello")).text

    with Server.metered("Fine") as model:
        barrier = threading.Barrier(20)
        model.think = lambda: barrier.wait(60)
        async with connected("chat", "async", model) as sdk:
            assert await asyncio.gather(*(run(sdk) for _ in range(20))) == ["Fine"] * 20


async def test_a_cancelled_run_leaves_its_room_to_one_that_waits(client):
    budget, policy = hard(client, 3000)
    with Server.metered(Reply("Slow.", hang_after=0), essay(400)) as model:
        async with connected("chat", "async", model) as sdk:
            first = asyncio.ensure_future(until_stopped(policy, sdk))
            await eventually(model.hanging.is_set)
            second = asyncio.ensure_future(until_stopped(policy, sdk))
            first.cancel()
            await asyncio.wait([first])
            await second
    assert not await client.exists(HOLDS) and 2700 < (await budget.status()).tokens <= 3000


async def test_an_outage_sends_no_call(server, client):
    budget, policy = hard(client, 3000)
    with Server.metered("Fine") as model, pytest.raises(sw.Interrupted, match="Redis is unavailable"):
        async with connected("chat", "async", model) as sdk, sw.stop_when(policy):
            budget._link.timeout = 0.1
            server.kill()
            await sdk.ask("Hello")
    assert not model.requests
    server.start()


async def test_with_continue_one_worker_keeps_the_cap_through_an_outage(server, client):
    _, policy = hard(client, 3000, on_error="continue", timeout=0.1)
    server.kill()
    with Server.metered(essay(400)) as model, pytest.warns(sw.StopwhenWarning, match="goes on"):
        async with connected("chat", "async", model) as sdk:
            await asyncio.gather(*(until_stopped(policy, sdk) for _ in range(5)))
    server.start()
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    assert 2800 < model.tokens == (await RedisBudget(client, "acme", 1).status()).tokens <= 3000


class TestInRedis(SharesAHardBudget):
    @pytest.fixture
    def budget(self, client):
        return lambda limit: hard(client, limit)[0]
