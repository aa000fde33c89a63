"""A Redis that is short of memory does not refill a spent budget in silence."""

from datetime import timedelta

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget

SPENT = "stopwhen:v1:budget:{acme}:month@UTC:spent"


def monthly(client):
    return RedisBudget(client, "acme", 1000, period="month")


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl", "volatile-random"])
async def test_a_spent_budget_outlasts_the_apps_cache(client, policy):
    await monthly(client).charge(tokens=1000)
    await client.config_set("maxmemory-policy", policy)
    await client.config_set("maxmemory", (await client.info("memory"))["used_memory"] + 500_000)
    for number in range(300):
        await client.set(f"page:{number}", "x" * 20_000, ex=10**8)
    assert (await client.info("stats"))["evicted_keys"] > 100 and (await monthly(client).status()).is_spent


async def test_totals_that_were_stored_to_expire_carry_over_and_no_longer_do(client):
    """Format v1, as released. It must open in every later release."""
    ends = (await monthly(client).status()).resets_at
    await client.hset(SPENT, mapping={"tokens": 700, "picousd": 5 * 10**11})
    await client.pexpireat(SPENT, ends)
    status = await monthly(client).status()
    assert (status.tokens, status.usd, status.resets_at, await client.ttl(SPENT)) == (700, 0.5, ends, -1)
    assert (await monthly(client).charge(tokens=1)).tokens == 701


async def test_totals_whose_period_has_ended_count_for_nothing(client):
    began = (await monthly(client).status()).resets_at - timedelta(days=31)
    await client.hset(SPENT, mapping={"tokens": 1000, "picousd": 0, "ends": int(began.timestamp() * 1000)})
    assert ((await monthly(client).status()).tokens, (await monthly(client).charge(tokens=1)).tokens) == (0, 1)


async def test_where_any_key_may_go_it_warns_once(client):
    await client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.warns(sw.StopwhenWarning, match="allkeys.*Use noeviction") as caught:
        for name in ("one", "two"):
            await RedisBudget(client, name, 1000).charge(tokens=1)
    assert len(caught) == 1
