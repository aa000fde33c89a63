import json
import time
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, loading_with
from support import eventually

INDIA = timezone(timedelta(hours=5, minutes=30), "IST")


@pytest.mark.parametrize(
    ("period", "zone", "stored", "in_key"),
    [
        ("day", None, "UTC", "day@UTC"),
        ("day", ZoneInfo("Etc/UTC"), "UTC", "day@UTC"),
        ("month", "Europe/Berlin", "Europe/Berlin", "month@Europe%2FBerlin"),
        ("month", ZoneInfo("Europe/Berlin"), "Europe/Berlin", "month@Europe%2FBerlin"),
        ("day", INDIA, "UTC+05:30", "day@UTC%2B05%3A30"),
    ],
)
async def test_the_stored_layout_and_config(client, period, zone, stored, in_key):
    """Format v1. Keys and configs written like this must open in every later release."""
    key = f"stopwhen:v1:budget:{{acme}}:{in_key}"
    await client.hset(f"{key}:spent", mapping={"tokens": 7, "picousd": 0})
    await client.hset(f"{key}:limits", "max_total_token", 50)
    budget = RedisBudget(client, "acme", 5, period=period, timezone=zone)
    status = await budget.charge(tokens=1)
    assert (status.tokens_left, status.resets_at.timestamp()) == (
        42,
        int(await client.hget(f"{key}:spent", "ends")) / 1000,
    )

    config = json.loads(sw.BudgetTermination(budget).dump_component().model_dump_json())
    link = {"store": "redis", "name": "acme", "prefix": "stopwhen", "timeout": 2.0, "on_error": "stop"}
    limits = {"max_total_token": 5, "max_usd": None}
    assert config["config"]["budget"] == {**link, **limits, "period": period, "timezone": stored}
    with loading_with(client):
        loaded = sw.TerminationCondition.load_component(config)
    assert repr(budget) in repr(loaded) and f"period={period!r}" in repr(budget)
    assert await loaded([]) is None and loaded.progress().used == 8


async def test_each_period_and_zone_is_an_account_of_its_own(client):
    for period, zone in ((timedelta(1), None), ("day", None), ("month", None), ("day", "Asia/Tokyo"), (None, None)):
        assert (await RedisBudget(client, "acme", 9, period=period, timezone=zone).charge(tokens=1)).tokens == 1


@pytest.mark.parametrize("period", ["day", "month"])
@pytest.mark.parametrize("days_off", [-400, -1, 1, 400])
async def test_the_servers_clock_decides(relay, far_client, monkeypatch, period, days_off):
    right = await RedisBudget(far_client, "acme", 9, period=period).charge(tokens=1)
    monkeypatch.setattr(
        "stopwhen.integrations.redis._budget._now_ms", lambda: int(time.time() + days_off * 86400) * 1000
    )
    budget = RedisBudget(far_client, "acme", 9, period=period)
    status = await budget.charge(tokens=1)
    assert (status.tokens, status.resets_at) == (2, right.resets_at)
    relay.round_trips = 0
    assert (await budget.charge(tokens=1)).tokens == 3 and relay.round_trips == 1


async def test_a_day_starts_from_zero_at_midnight(client):
    soon = (await client.time())[0] + 2
    budget = RedisBudget(client, "acme", 10**9, period="day", timezone=timezone(timedelta(seconds=-soon % 86400)))
    first = {}

    async def is_tomorrow():
        status = await budget.charge(tokens=1)
        first.setdefault(status.resets_at.timestamp(), status.tokens)
        return soon + 86400 in first

    await eventually(is_tomorrow)
    assert set(first.values()) == {1} and first.keys() <= {soon, soon + 86400}


async def test_a_zone_needs_a_name(client):
    class Office(tzinfo):
        def utcoffset(self, when):
            return timedelta(0)

        dst = utcoffset

    with pytest.raises(ValueError, match=r"timezone .* has no name .* Pass an IANA name"):
        RedisBudget(client, "acme", 1, period="day", timezone=Office())
