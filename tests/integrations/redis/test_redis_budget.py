import asyncio
import copy
import json
import pickle
from datetime import timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest
import redis
from redis.asyncio import Redis

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, loading_with, request_stop
from stopwhen.messages import RequestUsage
from support import eventually
from support.budget_contract import CALL, BudgetContract
from support.redis_server import PASSWORD

SPENDER = """
policy, calls = sw.BudgetTermination(RedisBudget(client, "shared", 20_000, timeout=30)), []
async def spend():
    async with sw.Run(policy, "go") as run:
        while await run.may_continue():
            calls.append(1)
            await asyncio.sleep(0.02)
            await run.add_response("more", usage=sw.messages.RequestUsage(60, 40))
await asyncio.gather(*(spend() for _ in range(5)))
print(len(calls))
"""


class TestInRedis(BudgetContract):
    @pytest.fixture
    def make(self, client):
        return partial(RedisBudget, client, "acme")


async def test_processes_share_one_account(server, client):
    calls = sum(map(int, await asyncio.gather(*(server.in_another_process(SPENDER) for _ in range(3)))))
    assert (await RedisBudget(client, "shared", 1).status()).tokens == calls * 100
    assert 200 <= calls < 200 + 3 * 5


async def test_a_raised_limit_reaches_other_processes(server, client):
    await server.in_another_process('await RedisBudget(client, "acme", max_usd=1).set_limits(max_usd=7.5)')
    assert (await RedisBudget(client, "acme", max_usd=1).status()).max_usd == Decimal("7.5")


async def test_the_stored_layout(client):
    """Format v1. Keys written like this must open in every later release."""
    await client.hset("app:v1:budget:{a%20b}:0:spent", mapping={"tokens": 7, "picousd": 1_500_000_000_000})
    await client.hset("app:v1:budget:{a%20b}:0:limits", mapping={"max_total_token": 50, "max_usd": "2.5"})
    status = await RedisBudget(client, "a b", 1, prefix="app").charge(tokens=1)
    assert (status.tokens, status.usd, status.tokens_left, status.usd_left) == (8, Decimal("1.5"), 42, 1)
    (receipt,) = await client.keys("app:v1:budget:{a%20b}:0:charge:*")
    assert 0 < await client.ttl(receipt) <= 86400
    await client.hset("stopwhen:v1:stop:{job}", "request", "abc")
    assert await RedisExternalTermination(client, "job")([])


async def test_a_name_is_only_data(client):
    names = ["a", "a}:0", "a%7D:0", "a*", "a b\r\nFLUSHALL", "'); return 1 --", "客户", "\ud800", "\0"]
    for tokens, name in enumerate(names, 1):
        await RedisBudget(client, name, 99).charge(tokens=tokens)
    assert [(await RedisBudget(client, name, 99).status()).tokens for name in names] == list(range(1, len(names) + 1))


async def test_a_period_follows_the_servers_clock(client):
    daily, brief = (RedisBudget(client, "acme", 10, period=period) for period in (timedelta(1), timedelta(0, 0.05)))
    status = await daily.charge(tokens=3)
    assert (
        int(await client.hget("stopwhen:v1:budget:{acme}:86400000:spent", "ends"))
        == status.resets_at.timestamp() * 1000
    )
    assert status.resets_at.timestamp() % 86400 == 0
    assert (await brief.charge(tokens=10)).is_spent

    async def starts_anew():
        return not (await brief.status()).is_spent

    await eventually(starts_anew)


@pytest.fixture
async def lossy(server):
    """A client behind a proxy that counts scripts, and can drop the connection in place of a script's reply."""
    state = {"scripts": 0, "drop": 0, "awaiting": False}
    handlers = []

    async def pipe(reader, writer, from_client):
        while data := await reader.read(65536):
            if from_client:
                state["awaiting"] = b"EVAL" in data
                state["scripts"] += state["awaiting"]
            elif state["awaiting"] and state["drop"]:
                state["drop"] -= 1
                break
            writer.write(data)
        writer.close()

    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        upstream = await asyncio.open_unix_connection(server.socket)
        await asyncio.gather(pipe(reader, upstream[1], True), pipe(upstream[0], writer, False))

    async with await asyncio.start_unix_server(handle, f"{server.folder}/proxy"):
        client = Redis(unix_socket_path=f"{server.folder}/proxy", password=PASSWORD, decode_responses=True)
        yield client, state
        await client.aclose()
        await asyncio.gather(*handlers)


async def test_a_charge_is_one_round_trip_and_a_retry_does_not_charge_twice(lossy):
    client, state = lossy
    budget = RedisBudget(client, "acme", 1000, timeout=30)
    await sw.BudgetTermination(budget)([CALL])
    assert state["scripts"] == 1
    state["drop"] = 2
    await sw.BudgetTermination(budget)([CALL])
    assert state["scripts"] == 4 and (await budget.status()).tokens == 200


@pytest.mark.parametrize("outage", ["kill", "freeze"])
async def test_an_outage_stops_the_run_and_loses_no_charge(server, client, caplog, outage):
    budget = RedisBudget(client, "acme", 1000, timeout=0.5)
    async with sw.Run(sw.BudgetTermination(budget), "go") as run:
        await run.add_response("one", usage=RequestUsage(60, 40))
        getattr(server, outage)()
        await run.add_response("two", usage=RequestUsage(60, 40))
        assert not await run.may_continue()
    assert run.last_stop.reason.startswith("Budget 'acme' could not be checked: Redis is unavailable")
    assert run.last_stop.firings[0].details["unavailable"]
    assert budget.unwritten == (100, 0) and "100 tokens" in caplog.text
    server.start() if outage == "kill" else server.thaw()
    await eventually(lambda: budget.unwritten == (0, 0) and len(asyncio.all_tasks()) == 1)
    assert (await RedisBudget(client, "acme", 1, timeout=30).status()).tokens == 200


async def test_going_on_through_an_outage_warns_once_and_still_limits_this_process(server, client):
    budget = RedisBudget(client, "acme", 400, timeout=0.5, on_error="continue")
    condition = sw.BudgetTermination(budget)
    await condition([CALL])
    server.kill()
    with pytest.warns(sw.StopwhenWarning, match="goes on") as caught:
        assert [await condition.check([CALL]) for _ in range(3)] == [
            None,
            None,
            "Budget 'acme' spent: 400 of 400 tokens",
        ]
    assert len(caught) == 1
    server.start()
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    assert (await RedisBudget(client, "acme", 1, timeout=30).status()).tokens == 400


def test_charges_that_are_never_written_are_logged(server, caplog):
    server.kill()
    assert asyncio.run(sw.BudgetTermination(RedisBudget(Redis.from_url(server.url), "a", 9, timeout=0.05))([CALL]))
    assert "could not write 100 tokens" in caplog.text


async def test_no_password_is_shown_and_a_config_loads_with_a_client(server, client):
    budget = RedisBudget(client, "acme", 5, 0.5, period=timedelta(days=1), on_error="continue")
    policy = sw.BudgetTermination(budget, prices={"m": (1, 2)}) | RedisExternalTermination(client, "job", timeout=1)
    stored = policy.dump_component().model_dump_json()
    assert PASSWORD not in repr(policy) + stored + str(policy.progress())
    with pytest.raises(ValueError, match="loading_with"):
        sw.TerminationCondition.load_component(json.loads(stored))
    with loading_with(client):
        assert repr(sw.TerminationCondition.load_component(json.loads(stored))) == repr(policy)

    wrong = Redis(unix_socket_path=server.socket, password=PASSWORD + "-wrong")
    assert PASSWORD not in await RedisExternalTermination(wrong, "job").check([])
    await wrong.aclose()
    for not_a_client in (server.url, redis.Redis(unix_socket_path=server.socket, password=PASSWORD)):
        with pytest.raises(TypeError, match=r"redis\.asyncio\.Redis") as caught:
            RedisBudget(not_a_client, "acme", 5)
        assert PASSWORD not in str(caught.value)


async def test_configs_stored_by_earlier_releases_open_whole(client):
    stored = json.loads((Path(__file__).parents[2] / "data" / "redis_configs_v1.json").read_text())
    with loading_with(client):
        assert [repr(sw.TerminationCondition.load_component(config)) for config in stored.values()] == list(stored)


async def test_a_period_ends_during_an_outage_too(server, client, recwarn):
    budget = RedisBudget(client, "acme", 10, period=timedelta(seconds=0.2), timeout=0.5, on_error="continue")
    assert (await budget.charge(tokens=10)).is_spent
    server.kill()
    assert await sw.BudgetTermination(budget)([]) is None


async def test_a_manual_charge_in_an_outage_says_not_to_repeat_it(server, client):
    budget = RedisBudget(client, "acme", 1000, timeout=0.5)
    server.kill()
    with pytest.raises(ConnectionError, match="do not repeat it"):
        await budget.charge(tokens=100)
    server.start()
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    assert (await RedisBudget(client, "acme", 1, timeout=30).status()).tokens == 100


async def test_each_period_starts_from_zero(client):
    budget, first = RedisBudget(client, "acme", 10**9, period=timedelta(milliseconds=10), timeout=30), {}
    while len(first) < 50:
        status = await budget.charge(tokens=1)
        first.setdefault(status.resets_at, status.tokens)
    assert max(first.values()) == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
async def test_a_copy_made_during_a_run_shares_the_account_and_the_name(client, duplicate):
    budget, twins = RedisBudget(client, "acme", 1000, timeout=30), []

    class Copying(RedisExternalTermination):
        async def check(self, messages):
            twins.append(duplicate(self))
            return await super().check(messages)

    async with sw.Run(Copying(client, "job", timeout=30) | sw.BudgetTermination(budget), "go"):
        spend = duplicate(sw.BudgetTermination(duplicate(budget)))
    async with sw.Run(twins[0] | spend) as run:
        await run.add_response("hi", usage=RequestUsage(60, 40))
        await request_stop(client, "job")
        await run.call(asyncio.Event().wait)
    assert run.last_stop.reason == "External termination requested" and (await budget.status()).tokens == 100


async def test_pickling_says_what_to_do_instead(client):
    for live in (sw.BudgetTermination(RedisBudget(client, "acme", 1)), RedisExternalTermination(client, "job")):
        with pytest.raises(TypeError, match="dump_component") as caught:
            pickle.dumps(live | sw.MaxMessageTermination(1))
        assert PASSWORD not in str(caught.value)


async def test_a_cleared_budget_is_not_spent_in_an_outage(server, client):
    budget = RedisBudget(client, "acme", 100, on_error="continue")
    await budget.charge(tokens=100)
    await budget.clear()
    server.kill()
    with pytest.warns(sw.StopwhenWarning):
        assert await sw.BudgetTermination(budget)([]) is None
