import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, request_stop
from support import eventually
from support.budget_contract import CALL, DIME_A_CALL

SPENT = "stopwhen:v1:budget:{acme}:86400000:spent"
LIMITS = "stopwhen:v1:budget:{acme}:86400000:limits"
#: How to cause each refusal, how to end it, and what the reason calls it.
REFUSALS = {
    **{
        command: (f"ACL SETUSER default -{command}", f"ACL SETUSER default +{command}", "not permitted")
        for command in ("set", "hincrby", "hset", "evalsha")
    },
    "memory": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "out of memory"),
    "type of spent": (f"SET {SPENT} x", f"DEL {SPENT}", "holds something else"),
    "type of limits": (f"SET {LIMITS} x", f"DEL {LIMITS}", "holds something else"),
    "text for a total": (f"HSET {SPENT} tokens x", f"HDEL {SPENT} tokens", "holds something else"),
}


@pytest.mark.parametrize(("cause", "cure", "words"), REFUSALS.values(), ids=REFUSALS)
async def test_a_refused_charge_is_reported_and_lands_whole_and_once(client, caplog, cause, cure, words):
    budget = RedisBudget(client, "acme", 1000, period=timedelta(days=1), timeout=30)
    spend = sw.BudgetTermination(budget, **DIME_A_CALL)
    await budget.status()
    await client.execute_command(*cause.split())
    assert words in await spend.check([CALL])
    assert budget.unwritten == (100, Decimal("0.1")) and "100 tokens" in caplog.text
    if await client.type(SPENT) == b"hash":
        assert set(await client.hmget(SPENT, "tokens", "picousd")) <= {b"0", b"x", None}
    await client.execute_command(*cure.split())
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    status = await budget.status()
    assert (status.tokens, status.usd, budget.unwritten) == (100, Decimal("0.1"), (0, 0))
    assert int(await client.hget(SPENT, "ends")) == status.resets_at.timestamp() * 1000


async def test_a_refused_charge_blocks_no_later_run_but_counts_against_it(client):
    budget = RedisBudget(client, "acme", 200)
    spend = sw.BudgetTermination(budget)
    await client.config_set("maxmemory", 1)
    for verdict in (None, "Budget 'acme' spent: 200 of 200 tokens"):
        assert "refused a charge of 100 tokens" in await spend.fresh().check([CALL])
        assert await spend.fresh().check([]) == verdict
    await budget.clear()
    assert budget.unwritten == (0, 0)
    await eventually(lambda: len(asyncio.all_tasks()) == 1)


@pytest.mark.parametrize("amounts", [{"tokens": 2**63 - 1, "usd": 1}, {"tokens": 2**70}, {"tokens": 1, "usd": 10**7}])
async def test_a_charge_that_can_never_fit_is_dropped_alone(client, caplog, amounts):
    budget = RedisBudget(client, "acme", 1000)
    await budget.charge(tokens=5, usd=2)
    too_large, _ = await asyncio.gather(budget.charge(**amounts), budget.charge(tokens=1), return_exceptions=True)
    assert isinstance(too_large, ConnectionError) and "dropped" in str(too_large) and "kept" not in str(too_large)
    status = await budget.status()
    assert (status.tokens, status.usd, budget.unwritten) == (6, 2, (0, 0)) and "dropped" in caplog.text


async def test_a_full_server_still_delivers_a_request(client):
    await request_stop(client, "job")
    await client.config_set("maxmemory", 1)
    assert await RedisExternalTermination(client, "job").check([]) == "External termination requested"
