"""A server that is far away, hung or replaced, and a process that is busy."""

import asyncio
import socket
import time

import pytest
from redis.asyncio import Redis

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, request_stop
from stopwhen.messages import RequestUsage
from support import eventually
from support.budget_contract import CALL
from support.builders.redis import PRESSED
from support.redis_server import RedisServer

USAGE = RequestUsage(60, 40)


async def hang(policy, began):
    began.append(policy)
    async with sw.Run(policy, "go") as run:
        await run.call(asyncio.Event().wait)
    return run.last_stop.reason


async def test_a_request_reaches_every_run_whose_first_check_is_still_on_its_way(client, relay, far_client):
    relay.asking.clear()
    button, began = RedisExternalTermination(far_client, "job", timeout=60), []
    runs = asyncio.gather(*(hang(button, began) for _ in range(300)))
    await eventually(lambda: len(began) == 300)
    await request_stop(client, "job")
    await asyncio.sleep(0.05)
    relay.asking.set()
    assert await runs == [PRESSED] * 300
    async with sw.Run(button, "next") as run:
        assert await run.may_continue()


async def test_a_first_check_outside_a_run_hears_a_request_made_meanwhile(client, relay, far_client):
    relay.asking.clear()
    check = asyncio.ensure_future(RedisExternalTermination(far_client, "job", timeout=60).check([]))
    await asyncio.sleep(0)
    await request_stop(client, "job")
    assert await RedisExternalTermination(client, "job")([])
    relay.asking.set()
    assert await check == PRESSED


async def test_a_slow_answer_does_not_revive_a_request_that_is_used_up(server, relay, far_client):
    await RedisExternalTermination(far_client, "job")([])
    await server.in_another_process(
        'await request_stop(client, "job")\nassert await RedisExternalTermination(client, "job")([])'
    )
    await asyncio.sleep(0.3)
    relay.answering.clear()
    check = asyncio.ensure_future(RedisExternalTermination(far_client, "job", timeout=60).check([]))
    await asyncio.sleep(1.5)
    relay.answering.set()
    assert await check is None


async def test_a_crowd_shares_round_trips_and_sees_no_outage(relay, far_client):
    relay.delay = 0.02
    budget = RedisBudget(far_client, "acme", 10**9)
    policy = sw.BudgetTermination(budget) | RedisExternalTermination(far_client, "job") | sw.MaxMessageTermination(2)

    async def one():
        async with sw.Run(policy, "go") as run:
            while await run.may_continue():
                await run.add_response("hi", usage=USAGE)
        return run.last_stop.reason

    assert all(reason.startswith("Maximum") for reason in await asyncio.gather(*(one() for _ in range(600))))
    assert relay.round_trips < 200
    assert budget.unwritten == (0, 0) and (await budget.status()).tokens == 60_000


async def test_a_stalled_event_loop_is_no_outage(client):
    check = asyncio.ensure_future(sw.BudgetTermination(RedisBudget(client, "acme", 1000, timeout=1))([CALL]))
    await asyncio.sleep(0)
    time.sleep(1.1)
    assert await check is None


@pytest.mark.parametrize("on_error", ["stop", "continue"])
@pytest.mark.parametrize("stop", ["deadline", "button"])
async def test_a_hung_server_holds_up_no_stop(server, client, stop, on_error, clock):
    other = Redis.from_url(server.url)
    options = {"timeout": 3600, "on_error": on_error}
    budgets = [RedisBudget(each, f"b{i}", 1000, **options) for i, each in enumerate([client, other] * 2)]
    button, deadline = sw.ExternalTermination(), sw.TimeoutTermination(60)

    def pass_the_deadline():
        clock.skip_an_hour()
        deadline.check_again()

    policy = deadline if stop == "deadline" else button
    for budget in budgets:
        policy |= sw.BudgetTermination(budget)
    policy |= RedisExternalTermination(client, "a", **options) | RedisExternalTermination(other, "b", **options)
    async with sw.Run(policy, "go") as run:
        server.freeze()
        asyncio.get_running_loop().call_later(0.05, pass_the_deadline if stop == "deadline" else button.set)
        await run.add_response("hi", usage=USAGE)
        assert not await run.may_continue()
    assert "unavailable" not in run.last_stop.reason
    assert [budget.unwritten for budget in budgets] == [(100, 0)] * 4
    server.thaw()
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    assert [(await budget.status()).tokens for budget in budgets] == [100] * 4
    await other.aclose()


async def test_a_cut_run_returns_with_its_charge_written_to_a_far_server(client, relay, far_client):
    relay.delay = 0.1
    budget, button = RedisBudget(far_client, "acme", 1000, timeout=60), sw.ExternalTermination()
    async with sw.Run(sw.BudgetTermination(budget) | button) as run:
        asyncio.get_running_loop().call_later(0.01, button.set)
        await run.add_response("hi", usage=USAGE)
    assert run.last_stop.reason == PRESSED and budget.unwritten == (0, 0)
    assert (await RedisBudget(client, "acme", 1000).status()).tokens == 100


@pytest.fixture
async def fail_over(client, relay):
    """Demote the server behind the relay, whose connections stay open. Gives a client of the new primary."""
    with RedisServer() as new, socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        primary = Redis.from_url(new.url)

        async def switch(demotion="replica"):
            relay.server = new
            if demotion == "isolated":
                await client.config_set("min-replicas-to-write", 1)
            else:
                await client.config_set("replica-serve-stale-data", "yes" if demotion == "replica" else "no")
                await client.replicaof(*nobody.getsockname())
            return primary

        yield switch
        await primary.aclose()


@pytest.mark.parametrize("demotion", ["replica", "replica that serves nothing", "isolated"])
async def test_a_charge_follows_a_failover(far_client, fail_over, demotion):
    spend = sw.BudgetTermination(RedisBudget(far_client, "acme", 1000, timeout=30))
    await spend([CALL])
    primary = await fail_over(demotion)
    assert await spend([CALL]) is None
    assert (await RedisBudget(primary, "acme", 1).status()).tokens == 100


async def test_a_check_does_not_trust_a_former_primary(far_client, fail_over):
    spend = sw.BudgetTermination(RedisBudget(far_client, "acme", 100, timeout=30))
    assert await spend([CALL])
    await fail_over()
    assert await spend.fresh()([]) is None


async def test_a_waiting_run_hears_a_request_after_a_failover(client, far_client, fail_over):
    runs = [asyncio.ensure_future(hang(RedisExternalTermination(far_client, name, timeout=30), [])) for name in "ab"]
    await eventually(client.pubsub_channels)
    await asyncio.sleep(1.3)
    primary = await fail_over()
    await request_stop(primary, "a")
    assert await runs[0] == PRESSED
    await eventually(primary.pubsub_channels)
    await request_stop(primary, "b")
    assert await runs[1] == PRESSED


async def test_a_server_that_stays_a_replica_is_unavailable(client, fail_over):
    await fail_over()
    assert "Redis is unavailable" in await RedisExternalTermination(client, "job", timeout=0.3).check([])
    assert (await RedisBudget(client, "acme", 1).status()).tokens == 0
